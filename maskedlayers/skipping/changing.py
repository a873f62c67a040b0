"""Changing a model's classes, and keeping the change only if the model still gives its results."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maskedlayers.calling.forwards import parameters_of
from maskedlayers.core.checks import describe
from maskedlayers.core.runtime.internals import pytree
from maskedlayers.core.trials import Widened, on_trial, temporarily
from maskedlayers.skipping.classes import is_changed, is_stock, with_role
from maskedlayers.skipping.roles import Request, serving

Model = TypeVar("Model", bound=nn.Module)

# As many rows as slots, so that a multiple-choice head can take each row for a choice.
_MASK = "11111111 11110000 00000111 11000011 10000000 01000110 00011000 11100000"


def skip_padding(model: Model) -> Model:
    """Make a transformers `model`, or those inside a module, skip the padding. Returns `model`.

    Outputs at real tokens, losses and gradients stay the model's own, and so do its names, its
    signature and its `state_dict`. Outputs at the padding are no longer computed. The model is run
    on a few tokens with and without the change, and is left as it was if this raises.

    >>> from transformers import BertConfig, BertModel
    >>> bert = skip_padding(BertModel(BertConfig(hidden_size=12, num_hidden_layers=1)))
    >>> mask = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0]])
    >>> bert(input_ids=7 * mask, attention_mask=mask).last_hidden_state.shape
    torch.Size([2, 4, 12])
    """
    transformers: Any = sys.modules.get("transformers")
    kind = () if transformers is None else transformers.PreTrainedModel
    if not (found := [*_outermost(model, kind)]):
        raise TypeError(
            f"there is no transformers model in this {type(model).__name__}. Our own layers skip "
            "the padding already. For a pipeline, pass its `model`."
        )
    if int(transformers.__version__.split(".")[0]) < 5:
        raise RuntimeError(
            f"skip_padding needs transformers 5, got {transformers.__version__}. Upgrade it, or "
            "convert the model with convert.from_transformers."
        )
    with ExitStack() as undo:
        for each in found:
            # A decoder reads the encoder's padding only through the mask.
            inner = each.get_encoder() if getattr(each.config, "is_encoder_decoder", 0) else each
            each = inner if isinstance(inner, kind) else each
            layers = [*_outermost(each, transformers.GradientCheckpointingLayer)]
            if not (is_changed(each) and any(map(is_changed, layers))):
                _check_kind(each)
                _change(each, layers, kind, undo)
        undo.pop_all()
    return model


def _outermost(module: Any, kinds: Any) -> Iterator[Any]:
    if isinstance(module, kinds):
        yield module
    elif isinstance(module, nn.Module):
        for child in module.children():
            yield from _outermost(child, kinds)


def _check_kind(model: Any) -> None:
    name, attention = type(model).__name__, model.config._attn_implementation
    if "QuestionAnswering" in name or "start_positions" in parameters_of(type(model).forward):
        raise ValueError(
            f"a {name} takes a softmax over all slots, so its results depend on the padding. Use "
            "the base model, and a span head of your own with functional.masked_log_softmax."
        )
    if attention != "sdpa" and model._supports_sdpa:
        raise ValueError(
            f"skip_padding needs attn_implementation='sdpa', but this {name} has {attention!r}. "
            "Call model.set_attn_implementation('sdpa') first."
        )
    if "forward" in vars(model) or any(weight.is_meta for weight in model.parameters()):
        raise ValueError(
            f"this {name} is offloaded, on the meta device, or has a replaced forward. Call "
            "skip_padding once the weights are loaded, and before accelerate or another tool."
        )


def _change(model: Any, layers: list[nn.Module], model_class: Any, undo: ExitStack) -> None:
    """Try every layer, and keep those that were seen to pack."""
    name = type(model).__name__
    try:
        expected, _ = _try(model)
    except Exception as error:
        cause = f"the check cannot run it on input_ids and an attention_mask ({error!r})"
        raise _refusal(name, cause) from error

    def give_roles(layers: list[nn.Module], undo: ExitStack) -> None:
        for part, role in _roles(model, layers, model_class).items():
            if not is_changed(part):
                kind: Any = type(part)
                undo.callback(setattr, part, "__class__", kind)
                part.__class__ = with_role(kind, role)

    try:
        with ExitStack() as trial:
            give_roles(layers, trial)
            _, packed = _try(model)
        give_roles(packed, undo)
        found, packed = _try(model)
        same = all(_agree(*pair) for pair in zip(found, expected, strict=True))
    except Exception as error:
        raise _refusal(name, f"its layers fail on a packed row ({error!r})") from error
    if not packed:
        needs = "the usual mask, SDPA, and no hook or foreign module inside"
        raise _refusal(name, f"no layer has what that takes, which is {needs}")
    if not same:
        raise _refusal(name, "it then gives other results, so it reads the padding or counts slots")


def _refusal(name: str, cause: str) -> ValueError:
    return ValueError(
        f"this {name} cannot skip its padding, and is left as it was: {cause}. MPNet and T5 skip "
        "it once converted with convert.from_transformers. For others, try the text model inside."
    )


def _roles(model: Any, layers: list[nn.Module], model_class: type) -> dict[nn.Module, str]:
    roles: dict[nn.Module, str] = {model: "model"} | dict.fromkeys(layers, "layer")
    for part in model.modules():
        inside = (_outermost(child, (model_class, *map(type, layers))) for child in part.children())
        if isinstance(part, model_class) and any(each in layers for own in inside for each in own):
            roles[part] = "stack"  # type: ignore[index]
    if is_stock(type(model)) and type(head := model.get_output_embeddings()) is nn.Linear:
        roles[head] = "head"
    return roles


def _try(model: Any) -> tuple[list[Tensor], list[nn.Module]]:
    """What the model gives for a few real tokens, and the layers that packed them."""
    mask = torch.tensor([[*map(int, row)] for row in _MASK.split()], device=model.device)
    ids = 3 + torch.arange(mask.numel(), device=mask.device).view_as(mask) * 5 % 7
    causal = any(getattr(part, "is_causal", False) for part in model.modules())
    half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters())
    configs = [part.config for part in model.modules() if hasattr(part, "config")]
    with (
        on_trial(model.modules()),
        temporarily(configs, use_cache=causal, output_router_logits=False),
        torch.autocast(mask.device.type, enabled=False),
        Widened(torch.float32) if half else nullcontext(),
        serving(Request()) as request,
    ):
        out = model(input_ids=ids, attention_mask=mask)
    leaves = [x for x in pytree.tree_leaves(out) if isinstance(x, Tensor) and x.is_floating_point()]
    if not leaves:
        raise TypeError(f"it returns {describe(out)}, which holds no floats to compare")
    real = [x[mask.cpu() == 1] if x.shape[:2] == mask.shape else x for x in leaves]
    return real, [layer for packing in request.packings for layer in packing.layers]


def _agree(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 if found.is_cpu else 1e-2  # An accelerator may multiply more coarsely.
    usable = expected.abs() < 1e4  # The others are banned logits.
    return bool((found[usable] - expected[usable]).norm() <= tolerance * expected[usable].norm())
