"""transformers' models as ours, and back.

Each converter is a file with two functions. `build(source, weights)` makes our model and links its
parameters to the source's; `outputs(model, source, tokens, mask)` runs both, for comparison.
"""

from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maskedlayers import MaskedPool
from maskedlayers.convert import encoders, gpt2, llama, parts, t5
from maskedlayers.convert.bert import Bert
from maskedlayers.convert.proof import Outputs, prove
from maskedlayers.convert.weights import Weights
from maskedlayers.core.trials import temporarily

Source = TypeVar("Source", bound=nn.Module)
UntiedEmbedding = parts.UntiedEmbedding  # Pickles of release 0.1.0 look for it here.

_ENCODERS = ("Bert", "Roberta", "XLMRoberta", "DistilBert", "MPNet")
_TASKS = ("Model", "ForSequenceClassification", "ForTokenClassification")
_ARCHITECTURES = {
    "GPT2LMHeadModel": gpt2,
    "LlamaForCausalLM": llama,
    "T5ForConditionalGeneration": t5,
    **{family + task: encoders for family in _ENCODERS for task in _TASKS},
}
# These settings may show only in rows longer than those that the proof runs.
_LONG_RANGE = ("window", "base", "stretch", "max_distance")


def from_transformers(model: nn.Module, *, pool: MaskedPool | None = None) -> Any:
    """Convert GPT-2 or Llama to a `GPT`, T5 to a `Seq2Seq`, and BERT to an encoder or classifier.

    RoBERTa, XLM-RoBERTa, DistilBERT and MPNet convert as BERT does. The result is a copy, and has
    given its source's outputs on a few tokens. `pool` is for an encoder without a head, such as a
    `BertModel`, whose pooler is left behind. It defaults to the mean.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> source = GPT2LMHeadModel(GPT2Config(n_embd=8, n_head=2, n_layer=1))
    >>> from_transformers(source)(torch.tensor([[1, 2, 3]])).shape
    torch.Size([1, 3, 50257])
    """
    skeleton, weights = _build(model)
    if pool is not None and not isinstance(skeleton, Bert):
        raise ValueError("pool= is for BertModel and its kin, and this gives logits. Leave it out.")
    if pool is not None and getattr(pool, "ends_time", False) is not True:
        raise TypeError(f"pool must be a MaskedPool such as MaskedFirstPool(), got {pool!r}")

    ours = weights.load(skeleton)
    if not weights.is_meta:
        prove(ours, model, partial(_outputs, ours, model), weights.exact_buffers)
    if pool is not None:
        ours.pool = pool.to(ours.embedding.weight).train(model.training)
    return ours


def to_transformers(model: nn.Module, source: Source) -> Source:
    """Write a converted `model`'s weights back into `source`, and return `source`.

    `source` keeps its dtype, device and mode. Nothing is written unless it then computes what
    `model` does. The tied head of a Flan-T5 is untied if `model` has a head of its own.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> source = GPT2LMHeadModel(GPT2Config(n_embd=8, n_head=2, n_layer=1))
    >>> model = from_transformers(source)
    >>> _ = nn.init.ones_(model.embedding.weight[0])
    >>> to_transformers(model, source).lm_head.weight[0].mean().item()
    1.0
    """
    if not isinstance(model, nn.Module) or type(model).__name__ in _ARCHITECTURES:
        raise TypeError(f"pass our model first and then its source, got a {type(model).__name__}")
    state = model.state_dict()
    with ExitStack() as undo:
        if _architecture(source) is t5 and "embedding.head" in state:
            t5.untie_head(source, undo)
        skeleton, weights = _build(source)
        _check_weights(state, skeleton.state_dict())
        _check_settings(model, skeleton)
        if weights.is_meta or any(value.is_meta for value in state.values()):
            raise ValueError(
                f"the {'source' if weights.is_meta else 'model'} is on the meta device, where "
                "weights have no values. Load it, or build it on a real device."
            )
        staged = weights.stage(skeleton, state)
        fix = "Only weights are written back, so make the same change in both or in neither."
        prove(model, source, partial(_outputs, model, source), staged | weights.exact_buffers, fix)
        undo.pop_all()
    with torch.inference_mode():  # Under no_grad, a source that was loaded in it would refuse.
        for parameter, value in staged.items():
            parameter.copy_(value)
    return source


def _build(source: nn.Module) -> tuple[Any, Weights]:
    """Our model for `source`, on the meta device, and the links between their parameters."""
    architecture, weights = _architecture(source), Weights(source)
    try:
        with torch.device("meta"):
            return architecture.build(source, weights), weights
    except AttributeError as error:
        raise ValueError(
            f"cannot convert this {type(source).__name__}: {error}. One of its layers was replaced "
            "or removed, or transformers is older than 4.45 and needs upgrading."
        ) from error


def _architecture(source: nn.Module) -> ModuleType:
    merge = "If it is an adapter, merge it first, as peft's merge_and_unload() does."
    name = type(source).__name__
    if name not in _ARCHITECTURES:
        raise TypeError(
            f"cannot convert a {name}: the source must be one of transformers' "
            f"{', '.join(_ARCHITECTURES)}. Reload it as one of those only if it was saved from "
            f"that class, as another would drop its head or give it a random one. {merge}"
        )
    for path, part in source.named_modules(prefix="source"):
        if not type(part).__module__.startswith(("transformers.", "torch.nn.modules.")):
            raise TypeError(
                f"cannot convert {path}, a {type(part).__name__}: it is custom code. {merge}"
            )
    return _ARCHITECTURES[name]


def _outputs(model: nn.Module, source: Any) -> Outputs:
    length = min(8, getattr(model, "max_length", 8))
    vocab_size = source.get_input_embeddings().weight.shape[0]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocab_size, (2, length), generator=generator, device="cpu")

    # These options change only how the source computes, in ways that the proof cannot run.
    kernel = source.config._attn_implementation or ""
    configs = [part.config for part in source.modules() if hasattr(part, "config")]
    fused = configs if "flash" in kernel or "flex" in kernel else []
    with (
        temporarily(fused, _attn_implementation="eager"),
        temporarily(configs, return_dict=True),
        temporarily(source.modules(), reorder_and_upcast_attn=False, chunk_size_feed_forward=0),
    ):
        return _architecture(source).outputs(model, source, tokens, torch.ones_like(tokens))


def _check_weights(state: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    faults = []
    if extra := [name for name in state if name not in expected]:
        faults.append(f"the source has no place for {_some(extra)}")
    if missing := [name for name in expected if name not in state]:
        faults.append(f"the model lacks {_some(missing)}")
    if faults:
        raise ValueError(
            f"{', and '.join(faults)}. Pass what from_transformers made of such a source, with "
            "adapters merged (merge_and_unload), outside any wrapper such as torch.compile's, and "
            "without a head or a learned pool of your own, which you must save apart."
        )
    for name, value in expected.items():
        if state[name].shape != value.shape:
            raise ValueError(
                f"the model's '{name}' has shape {tuple(state[name].shape)}, and the source needs "
                f"{tuple(value.shape)}. Pass a source with the model's sizes."
            )


def _check_settings(model: nn.Module, skeleton: nn.Module) -> None:
    for path, part in skeleton.named_modules():
        ours: Any = model
        for name in path.split(".") if path else ():
            ours = getattr(ours, name, None)
        for name in _LONG_RANGE:
            if (found := getattr(ours, name, None)) != (expected := getattr(part, name, None)):
                raise ValueError(
                    f"the model's '{path}' has {name}={found}, and the source's config gives "
                    f"{expected}. Only weights are written back, so the two must agree."
                )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
