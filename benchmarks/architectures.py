"""Audit `skip_padding` on every text architecture of transformers, tiny and with shaken weights.

Says which skip and which are refused, and fails if one that skips gives other outputs, losses or
gradients than it did. The rows are far longer than those of `skip_padding`'s own check.
"""

import argparse
import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from benchmarks.audit import PAD, TINY
from maskedlayers import lengths_to_mask, skip_padding

HEADS = {
    "base": "MODEL",
    "language": "MODEL_FOR_CAUSAL_LM",
    "masked": "MODEL_FOR_MASKED_LM",
    "sequence": "MODEL_FOR_SEQUENCE_CLASSIFICATION",
    "token": "MODEL_FOR_TOKEN_CLASSIFICATION",
}
CLASSES = {head: getattr(modeling_auto, f"{name}_MAPPING_NAMES") for head, name in HEADS.items()}
SIZES = {
    **TINY,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim"], 16),
    **dict.fromkeys(["shared_expert_intermediate_size", "intermediate_size_mlp", "ffn_dim"], 48),
    **dict.fromkeys(["sliding_window", "local_attention", "attention_chunk_size"], 12),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **{"num_experts_per_tok": 2, "qk_rope_head_dim": 16, "word_embed_proj_dim": 32},
    **{"num_hidden_layers": 4, "floor_scale": 16, "cls_token_id": 0, "sep_token_id": 2},
}
MOST_PARAMETERS, TIME = 20_000_000, 70


def sizes_for(config: Any) -> dict[str, Any]:
    known = {*vars(config), *config.attribute_map}
    sizes = {name: value for name, value in SIZES.items() if name in known}
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            sizes[name] = {"model_type": inner.model_type, **sizes_for(inner)}
    return sizes


def build(model_type: str, head: str) -> nn.Module:
    sizes = sizes_for(transformers.AutoConfig.for_model(model_type))
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    config.pad_token_id = PAD
    if head == "language" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    kind = getattr(transformers, CLASSES[head][model_type])
    with torch.device("meta"):
        if sum(each.numel() for each in kind(copy.deepcopy(config)).parameters()) > MOST_PARAMETERS:
            raise ValueError("too large")
    model = kind(config).eval()
    for parameter in model.parameters():  # Branches that start near zero would hide a fault.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def batches(head: str) -> Iterator[dict[str, Tensor]]:
    lengths = [TIME, 9, 41, 1]
    holes = torch.rand(len(lengths), TIME) < 0.5
    sides = [lengths_to_mask(lengths, side=side) for side in ("right", "left")]
    for mask in (*sides, holes, sides[1][2:3]):
        ids = torch.randint(3, 64, mask.shape).where(mask, PAD)
        batch = {"input_ids": ids, "attention_mask": mask.long()}
        scored = mask | (torch.rand(mask.shape) < 0.1)  # Some of the padding, too.
        if head == "sequence":
            batch["labels"] = ids[:, 0] % 2
        elif head != "base":
            batch["labels"] = (ids % 2 if head == "token" else ids).where(scored, -100)
        yield batch


def results(model: nn.Module, batch: dict[str, Tensor]) -> list[Tensor]:
    """Each output at the real tokens, the hidden states' shapes, and all gradients together."""
    out, real = model(**batch, output_hidden_states=True), batch["attention_mask"] == 1
    found = [each for each in out.values() if isinstance(each, Tensor)]
    found += out.get("hidden_states") or ()
    shapes = torch.tensor([size for each in found for size in each.shape]).float()
    found = [each[real] if each.shape[:2] == real.shape else each for each in found]
    weights = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(found[0].sin().sum(), weights, materialize_grads=True)
    return [shapes, *found, torch.cat([each.flatten() for each in gradients])]


def verdict(model_type: str, head: str, dtype: torch.dtype = torch.float32) -> str:
    torch.manual_seed(0)
    try:
        model, inputs = build(model_type, head).to(dtype), list(batches(head))
        expected = [results(model, batch) for batch in inputs]
        model = copy.deepcopy(model)
    except Exception:
        return "not built"
    try:
        skip_padding(model)
    except ValueError as error:
        return f"refused: {error}"
    for batch, wanted in zip(inputs, expected, strict=True):
        for one, other in zip(results(model, batch), wanted, strict=True):
            if not (one - other).nan_to_num().norm() <= 1e-3 * other.nan_to_num().norm():
                # Rounding may have put a ReLU's input on the other side of zero.
                exact = dtype != torch.float64 and verdict(model_type, head, torch.float64)
                return "skips" if exact == "skips" else "differs"
    return "skips"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as bert or qwen3")
    parser.add_argument("--verbose", action="store_true", help="print every verdict in full")
    args = parser.parse_args()
    text = {name for head in HEADS if head != "base" for name in CLASSES[head]}
    if unknown := set(args.names) - set(CLASSES["base"]) - text:
        parser.error(f"transformers has no model type {', '.join(unknown)}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    found = defaultdict(list)
    for name in args.names or sorted(text):
        for head in (head for head in HEADS if name in CLASSES[head]):
            said = verdict(name, head)
            found[said.partition(":")[0]].append(name)
            if args.verbose:
                print(f"{name} ({head}) {said}", flush=True)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    for said, names in found.items():
        kinds = dict.fromkeys(names)
        print(f"\n{said}: {len(names)} models of {len(kinds)} architectures\n{' '.join(kinds)}")
    if set(found) == {"not built"}:
        sys.exit("no model could be built, so nothing was compared")
    sys.exit("differs" in found)


if __name__ == "__main__":
    main()
