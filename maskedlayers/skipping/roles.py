"""What each changed module does in place of its own `forward`, which it is handed and still calls.

A *model* notes what it was asked for. A *stack*, which is a model that holds layers, also gives
them a `Plan`. Each *layer* then runs on one row of tokens, and so does the vocabulary's *head*.
Whatever cannot be made cheaper runs as before.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.core.faster import faster_forms, has_faster_product
from maskedlayers.core.runtime.internals import pytree
from maskedlayers.core.runtime.modes import is_eager, is_in_backward
from maskedlayers.skipping import habits
from maskedlayers.skipping.attention import PackedMask
from maskedlayers.skipping.habits import Arguments
from maskedlayers.skipping.packing import PackedCache, PackedKeys, Packing
from maskedlayers.skipping.plan import Plan, Request

Names = tuple[str, ...]
"""Those of a `forward`'s parameters."""
Role = Callable[..., Any]
"""Is given the old `forward`, its `Names`, the module, and the arguments of the call."""

_PLAN = "maskedlayers_plan"  # The keyword by which a stack reaches its layers.


class _Call(NamedTuple):
    """The call of a changed model that is under way. A model need not pass its keywords on."""

    request: Request
    plans: list[Plan]
    """Those of the stacks that have run in it."""


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def as_model(forward: Callable, names: Names, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_eager():
        return forward(module, *args, **kwargs)
    call = _begin(module, _by_name(names, args, kwargs))
    return _during(call, forward, module, args, kwargs)


def as_stack(forward: Callable, names: Names, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_eager():
        return forward(module, *args, **kwargs)
    call = _begin(module, _by_name(names, args, kwargs))
    kwargs[_PLAN] = plan = Plan(module, call.request)
    call.plans.append(plan)
    if plan.trial is not None:
        plan.trial.plans.append(plan)
    return _during(call, forward, module, args, kwargs)


def as_layer(forward: Callable, names: Names, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    plan = kwargs.pop(_PLAN, None)
    if plan is None or plan.is_declined or not is_eager():
        return forward(module, *args, **kwargs)
    given = _by_name(names, args, kwargs)
    if not plan.packs(module, names, given):
        return forward(module, *args, **kwargs)

    x, packing = given[names[0]], plan.packing
    given = {name: _packed(name, value, packing) for name, value in given.items()}
    given[names[0]] = row = packing.gather(x)
    with faster_forms(has_faster_product(row)):
        out = forward(module, **given)
    if not is_in_backward():
        plan.packed.append(module)
    if isinstance(out, Tensor):
        return packing.scatter(out, x)
    if habits.has_tensor(out[1:]):
        raise TypeError(f"a {type(module).__name__} returns more than its hidden states")
    return packing.scatter(out[0], x), *out[1:]


def as_head(forward: Callable, names: Names, module: Any, /, input: Tensor) -> Tensor:
    if (packing := _packing_behind(input)) is None:
        return forward(module, input)
    with faster_forms(has_faster_product(input)):
        logits = forward(module, packing.layout.pack(input))
    return packing.padded_logits(logits)


def language_loss(own: Callable, logits: Tensor, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
    """transformers' `own` next-token loss, without its softmax over the slots that were skipped."""
    if (packing := _packing_behind(logits)) is not None:
        shifted = kwargs.get("shift_labels")
        if shifted is None:
            unscored = kwargs.get("ignore_index", habits.UNSCORED)
            shifted = F.pad(labels[..., 1:], (0, 1), value=unscored)
        shifted = shifted.to(logits.device).reshape(logits.shape[:2])
        logits, kwargs["shift_labels"] = packing.gather(logits), packing.gather(shifted)
    return own(logits, labels, *args, **kwargs)


def _by_name(names: Names, args: tuple, kwargs: Arguments) -> Arguments:
    return dict(zip(names, args, strict=False)) | kwargs


def _begin(model: nn.Module, given: Arguments) -> _Call:
    """A call of `model`, which is part of the call under way if that is of a model around it."""
    outer = _call.get()
    # A hook may run another model, or this one again, which has nothing to do with that call.
    if outer is None or not _is_inside(model, outer.request.model):
        outer = _Call(Request([], None, None), [])
    mask = given.get(habits.MASK)
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        mask = outer.request.mask  # A multimodal model builds its text model's 4-D masks itself.
    calls = [*outer.request.calls, (model, given)]
    return _Call(Request(calls, mask, habits.obstacle_in_cache(given)), outer.plans)


def _is_inside(part: nn.Module, model: nn.Module) -> bool:
    return part is not model and any(part is each for each in model.modules())


def _during(call: _Call, forward: Callable, model: nn.Module, args: tuple, kwargs: dict) -> Any:
    token = _call.set(call)
    try:
        return forward(model, *args, **kwargs)
    finally:
        _call.reset(token)


def _packing_behind(x: Tensor) -> Packing | None:
    """That of the one stack which has run in this call, if it packed all of `x`."""
    call = _call.get() if is_eager() else None
    if call is None or len(call.plans) != 1 or not call.plans[0].packed:
        return None
    packing = call.plans[0].packing
    return packing if packing.fits(x) else None


def _packed(name: str, value: Any, packing: Packing) -> Any:
    if name == habits.MASK:
        return PackedMask(packing, value)
    if name in habits.POSITIONS:
        return pytree.tree_map_only(Tensor, packing.gather, value)
    if name == habits.SHARED_KEYS and value is not None:
        return PackedKeys(packing, value)
    return PackedCache(packing, value) if habits.is_cache(value) else value
