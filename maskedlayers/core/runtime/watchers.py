"""Whether somebody's code would see where the tokens are, and so must be shown the user's batch.

Any hook or patch might, but for those of FSDP and of tensor parallelism that split only weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import nn

from maskedlayers.core.runtime.hooks import additions_to, home_of, is_patched, parts_of
from maskedlayers.core.runtime.internals import COMPOSABLE, SHARDING, compiled_as_constant, pytree

_TENSOR_PARALLEL = (
    "torch.distributed.tensor.",
    "transformers.distributed.tensor_parallel",
    "transformers.integrations.tensor_parallel",
)
_FEATURE_AXES = (-1, 2)


def watchers_of(module: nn.Module) -> list[Callable]:
    """Among its own hooks, and any `forward` that was assigned to it."""
    added = additions_to(module)
    return added and [code for code in added if split_by(code) != "weights"]


def is_watched(module: nn.Module) -> bool:
    """Whether it, or any of its `parts_of`, has a watcher or a patch."""
    if watchers_of(module) or is_patched(module):
        return True
    return bool(module._modules) and any(watchers_of(p) or is_patched(p) for p in parts_of(module))


@compiled_as_constant
def split_by(code: Any) -> Literal["weights", "slots"] | None:
    """What a hook or an assigned `forward` splits among the ranks, or None if it is a user's.

    With the weights go the features of a token. The slots are the batch or time.
    """
    if home_of(code).startswith((SHARDING, COMPOSABLE)):
        return "weights"
    if not home_of(code).startswith(_TENSOR_PARALLEL):
        return None
    # Only its closure tells which style made it, and with which layouts.
    cells = (cell.cell_contents for cell in code.__closure__ or ())
    held = dict(zip(code.__code__.co_freevars, cells, strict=True))
    if "original_forward" in held and not _is_own_forward(held["original_forward"]):
        return None
    style, settings = _style_of(held.get("input_fn") or held.get("output_fn") or held.get("self"))
    if style is not None and not home_of(style).startswith(_TENSOR_PARALLEL):
        return None
    axes = [each.dim for each in pytree.tree_leaves(settings) if "Shard" in type(each).__name__]
    is_along_time = "Sequence" in getattr(style, "__qualname__", "")
    return "slots" if is_along_time or set(axes) - set(_FEATURE_AXES) else "weights"


def _style_of(held: Any) -> tuple[Any, list]:
    """The class or the function of a style, and what it was given."""
    if held is None:
        return None, []
    if isinstance(held, partial):
        return held.func, list(held.args)
    style = getattr(held, "__self__", held)
    return type(style), list(vars(style).values())


def _is_own_forward(method: Any) -> bool:
    return hasattr(method, "__func__") and method.__func__ is type(method.__self__).forward
