"""Audit stock transformers architectures, tiny and random, for padding leaks.

Each verdict of `check_padding` is held against the truth: every row run alone, in float64.
Prints the verdicts of docs/debugging.md, and fails if the two disagree.
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from maskedlayers import lengths_to_mask
from maskedlayers.testing import LeakError, check_padding

PAD = 1
# A config takes those of these that it has.
TINY = {
    **{"vocab_size": 64, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2},
    **dict.fromkeys(["hidden_size", "embedding_size", "d_model", "output_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "d_ff", "hidden_dim"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
    **{"head_dim": 16, "rotary_dim": 8, "conv_dim": (8, 8), "conv_kernel": (6, 3)},
    **{"conv_stride": (3, 2), "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
}


def token_ids() -> tuple[Tensor, list[int]]:
    return torch.randint(3, 64, (3, 12)), [12, 7, 9]


def waveforms() -> tuple[Tensor, list[int]]:
    return torch.randn(3, 160), [160, 100, 124]


def spectrograms() -> tuple[Tensor, list[int]]:
    return torch.randn(3, 40, 16), [40, 24, 31]


@dataclass
class Architecture:
    model_type: str
    make_input: Callable[[], tuple[Tensor, list[int]]] = token_ids
    options: dict[str, Any] = field(default_factory=dict)

    def build(self) -> nn.Module:
        stock = transformers.AutoConfig.for_model(self.model_type)
        known = {*vars(stock), *stock.attribute_map}
        sizes = {name: value for name, value in TINY.items() if name in known}
        config = transformers.AutoConfig.for_model(self.model_type, **sizes | self.options)
        model = transformers.AutoModel.from_config(config)
        # Branches that start near zero would hide their leaks.
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        return model.get_encoder() if config.is_encoder_decoder else model


LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
ARCHITECTURES = {
    "ALBERT": Architecture("albert"),
    "BART's encoder": Architecture("bart"),
    "BERT": Architecture("bert"),
    "ConvBERT": Architecture("convbert"),
    "DeBERTa-v2": Architecture("deberta-v2"),
    "DistilBERT": Architecture("distilbert"),
    "FNet": Architecture("fnet"),
    "MobileBERT": Architecture("mobilebert"),
    "ModernBERT": Architecture("modernbert"),
    "MPNet": Architecture("mpnet"),
    "Nystromformer": Architecture("nystromformer"),
    "RoBERTa": Architecture("roberta"),
    "RoFormer": Architecture("roformer"),
    "T5's encoder": Architecture("t5"),
    "BLOOM": Architecture("bloom"),
    "Falcon": Architecture("falcon"),
    "Gemma 2": Architecture("gemma2"),
    "GPT-2": Architecture("gpt2"),
    "GPT-NeoX": Architecture("gpt_neox"),
    "Llama": Architecture("llama"),
    "Mamba": Architecture("mamba", options={"conv_kernel": 4}),
    "Mixtral": Architecture("mixtral", options={"experts_implementation": "eager"}),
    "OPT": Architecture("opt", options={"word_embed_proj_dim": 32}),
    "Qwen3": Architecture("qwen3"),
    "RWKV": Architecture("rwkv", options={"attention_hidden_size": 32, "use_cache": False}),
    "Data2VecAudio": Architecture("data2vec-audio", waveforms),
    "HuBERT": Architecture("hubert", waveforms),
    "Wav2Vec2": Architecture("wav2vec2", waveforms),
    "Wav2Vec2, layer norm": Architecture("wav2vec2", waveforms, LAYER_NORM),
    "Wav2Vec2-BERT": Architecture(
        "wav2vec2-bert", spectrograms, {"feature_projection_input_dim": 16}
    ),
    "Wav2Vec2-Conformer, layer norm": Architecture("wav2vec2-conformer", waveforms, LAYER_NORM),
    "WavLM, layer norm": Architecture("wavlm", waveforms, LAYER_NORM),
}


def hidden_states(model: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    if not x.is_floating_point():  # Some models find the padding by its id.
        x = x.masked_fill(~mask, PAD)
    return model(x, attention_mask=mask.long()).last_hidden_state


@torch.no_grad()
def true_gap(model: nn.Module, x: Tensor, mask: Tensor, side: str) -> float:
    """The most that a real output in the batch differs from that of its row alone."""
    out, exact = hidden_states(model.eval(), x, mask), copy.deepcopy(model).double()
    gaps = []
    for row, real, batched in zip(
        x.double() if x.is_floating_point() else x, mask, out, strict=True
    ):
        alone = hidden_states(exact, row[real][None], real[real][None])[0]
        batched = batched[: len(alone)] if side == "right" else batched[-len(alone) :]
        gaps.append((batched - alone).abs().max() / alone.abs().max())
    return float(torch.stack(gaps).max())


def audit(name: str, side: str) -> tuple[str | None, bool]:
    """The checker's culprit, or None if it passes, and whether the model truly leaks."""
    torch.manual_seed(0)
    model, (x, lengths) = ARCHITECTURES[name].build(), ARCHITECTURES[name].make_input()
    mask = lengths_to_mask(lengths, side=side)
    x[~mask] = 0
    leaks = not true_gap(model, x, mask, side) < 1e-4
    try:
        check_padding(model, x, mask, call=hidden_states)
    except LeakError as error:
        return error.culprit, leaks
    return None, leaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(ARCHITECTURES))
    names = parser.parse_args().names or ARCHITECTURES
    if unknown := set(names) - set(ARCHITECTURES):
        parser.error(f"no architecture is called {', '.join(unknown)}: see --help")
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "the random code of")  # SpecAugment

    print(f"transformers {transformers.__version__}, torch {torch.__version__}\n")
    print("| Architecture | Padded on the right | Padded on the left |\n| --- | --- | --- |")
    disagreements = []
    for name in names:
        cells = []
        for side in ("right", "left"):
            culprit, leaks = audit(name, side)
            cells.append({None: "clean", "": "its own code"}.get(culprit, f"`{culprit}`"))
            if leaks != (culprit is not None):
                disagreements.append(f"{name} ({side})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if disagreements:
        sys.exit(f"The checker and the rows alone disagree on {', '.join(disagreements)}.")
    print(f"\nAll {2 * len(names)} verdicts agree with the rows alone.")


if __name__ == "__main__":
    main()
