"""Running a model on a few padded tokens, to see whether a change has kept its results."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.calling.forwards import parameters_of
from maskedlayers.core.checks import describe
from maskedlayers.core.runtime.hooks import home_of, is_sharded
from maskedlayers.core.runtime.internals import pytree
from maskedlayers.core.trials import Widened, on_trial, temporarily, unsharded
from maskedlayers.skipping import habits
from maskedlayers.skipping.habits import Obstacle
from maskedlayers.skipping.plan import Plan, Trial

# As many rows as slots, so that a multiple-choice head can take each row for a choice.
_ROWS = "11111111 11110000 00000111 11000011 10000000 01000110 00011000 11100000"
_MASK = [[*map(int, row)] for row in _ROWS.split()]
_BANNED_LOGIT = 1e4  # A logit of this size is a ban, and would drown the others in a norm.


def run_unchanged(model: Any) -> tuple[list[Tensor], dict[nn.Module, Obstacle | None]]:
    """What the model gives, and for each layer that it calls, why its arguments cannot pack."""
    obstacles: dict[nn.Module, Obstacle | None] = {}

    def note(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        names, shape = parameters_of(type(layer).forward), (len(_MASK), len(_MASK[0]))
        given = dict(zip(names, args, strict=False)) | kwargs
        obstacles[layer] = habits.obstacle_in_arguments(layer, names or ("",), given, shape)

    with ExitStack() as hooks:
        for layer in habits.layers_in(model):
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        return _run(model, Trial(packs=False)), obstacles


def run_changed(model: Any) -> tuple[list[Tensor], list[Plan]]:
    """What the model gives, and what its stacks did."""
    trial = Trial(packs=True)
    return _run(model, trial), trial.plans


def agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    def is_close(one: Tensor, other: Tensor) -> bool:
        tolerance = 1e-4 if one.is_cpu else 1e-2  # An accelerator may multiply more coarsely.
        usable = other.abs() < _BANNED_LOGIT
        return bool((one[usable] - other[usable]).norm() <= tolerance * other[usable].norm())

    return all(is_close(*pair) for pair in zip(found, expected, strict=True))


def _run(model: Any, trial: Trial) -> list[Tensor]:
    """The floats in the model's output, at the real tokens if they are laid out as those are."""
    mask, parts = torch.tensor(_MASK, device=model.device), list(model.modules())
    ids = 3 + torch.arange(mask.numel(), device=mask.device).view_as(mask) * 5 % 7
    ids %= getattr(model.config.get_text_config(), "vocab_size", None) or mask.numel()
    causal = any(getattr(part, "is_causal", False) for part in parts)
    configs = [part.config for part in parts if hasattr(part, "config")]
    # On some CPUs, an evaluation pass makes these repack their weights, and they no longer train.
    quantized = [part for part in parts if home_of(type(part)).startswith("bitsandbytes.")]
    with (
        on_trial(parts),
        temporarily(quantized, training=True),
        temporarily(parts, _padding_trial=trial),
        temporarily(configs, use_cache=causal, output_router_logits=False),
        torch.autocast(mask.device.type, enabled=False),
        _in_float32(model),
    ):
        out = model(input_ids=ids, attention_mask=mask)
    leaves = [x for x in pytree.tree_leaves(out) if isinstance(x, Tensor) and x.is_floating_point()]
    if not leaves:
        raise TypeError(f"it returns {describe(out)}, which holds no floats to compare")
    return [x[mask.cpu() == 1] if x.shape[:2] == mask.shape else x for x in leaves]


def _in_float32(model: Any) -> AbstractContextManager[Any]:
    if is_sharded(model):
        return unsharded(model.modules())
    half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters())
    return Widened(torch.float32) if half else nullcontext()
