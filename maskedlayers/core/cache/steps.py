"""A step is one call with a cache. It is all or nothing, and no layer in it may forget the past."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from torch import Tensor, nn

from maskedlayers.core.cache.contexts import Context
from maskedlayers.core.cache.states import Keys, Past
from maskedlayers.core.runtime.modes import is_in_backward, is_traced

T = TypeVar("T")


class Scope:
    """A `with` block in which a `step` is under way, or with None, in which steps are paused.

    Tasks and generators may end their blocks in any order, and even in another thread. So each
    block closes only itself.
    """

    def __init__(self) -> None:
        self.step: Step | None = None
        self.task: object = None
        self.is_open = False

    def __enter__(self) -> None:
        self.task, self.is_open = _current_task(), True
        _thread.scopes = (*_open_scopes(), self)

    def __exit__(self, *_: Any) -> None:
        self.step, self.is_open = None, False  # A step holds the cache's old tensors.
        _thread.scopes = _open_scopes()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: tuple[Scope, ...] = ()  # In the order in which they began.


_thread = _Thread()


def _open_scopes() -> tuple[Scope, ...]:
    return tuple([scope for scope in _thread.scopes if scope.is_open])


def _current_task() -> object:
    if is_traced():
        return None
    try:
        return asyncio.current_task()
    except RuntimeError:  # No event loop is running.
        return None


def _current_step() -> "Step | None":
    """The one that this code runs in, unless it is paused. Another task's does not count."""
    task = _current_task()
    for scope in reversed(_open_scopes()):
        if task is None or scope.task is None or scope.task is task:
            return scope.step
    return None


class ForgottenCache(TypeError):
    """Its `layer` broke the rule."""

    layer: nn.Module


def require_whole_sequences(layer: nn.Module) -> None:
    """Refuse a `layer` that needs whole sequences, if it is called in a step and so on a chunk."""
    if not _thread.scopes or (step := _current_step()) is None or is_in_backward():
        return
    parts = () if step.owner is None else step.owner.named_modules()
    path = next((f" '{name}'" for name, part in parts if part is layer and name), "")
    fix = "Pass the cache on: `layer(x, mask, cache=cache)`."
    if not getattr(layer, "takes_cache", False):
        fix = "It takes no cache, so on the chunk use a causal layer, with `cache=cache`."
    error = ForgottenCache(
        f"the {type(layer).__name__}{path} was called without the cache during a step, so it "
        f"would treat a chunk as the whole sequence. {fix} If it runs on the context, call "
        "`cache.once(self, layer, context, context_mask)`. If it needs no past here, or you keep "
        "that yourself, call it inside `with KVCache.paused():`."
    )
    error.layer = layer
    raise error


def refuse_in_a_step(function: str) -> None:
    """`require_whole_sequences`, for a function."""
    if _thread.scopes and _current_step() is not None and not is_in_backward():
        raise TypeError(
            f"{function} was called during a step, where a chunk would miss its past. Keep the "
            "tokens that you need with cache.recall and cache.remember. If its input is no chunk, "
            "or holds the past too, call it inside `with KVCache.paused():`."
        )


def refuse_cache(what: str, fix: str) -> NoReturn:
    raise TypeError(f"{what} takes no cache: fed in chunks, it would give a wrong answer. {fix}")


def refuse_pairs(name: str) -> NoReturn:
    raise ValueError(
        f"{name} cannot be used with a cache, as a chunk's pairs leave out its past. Run whole "
        "sequences without one, or use a score_bias, which knows only positions."
    )


class Undo:
    """Calling it puts the ledger and the thread back as they were when this was made."""

    def __init__(self, ledger: Any) -> None:
        self.ledger, self.pasts, self.contexts = ledger, dict(ledger.pasts), dict(ledger.contexts)
        self.rest = ledger.has_model, ledger.step, ledger.output, ledger.resized
        self.scopes = _thread.scopes

    def __call__(self) -> None:
        """For a call that failed, and so may have left blocks open. No other task has run since."""
        _thread.scopes = self.scopes
        self.restore_ledger()

    def restore_ledger(self) -> None:
        ledger, (has_model, step, *layouts) = self.ledger, self.rest
        if step is not None and not step.members:  # It has ended, in another thread.
            if step.has_failed:
                return
            step = None
        ledger.has_model, ledger.step, (ledger.output, ledger.resized) = has_model, step, layouts
        ledger.pasts, ledger.contexts = dict(self.pasts), dict(self.contexts)
        for layer, (lengths, state, turns) in self.pasts.items():
            if isinstance(state, Keys) and state.keys.shape[1] > state.slots:
                # The failed call may have written to the spare room, perhaps NaN.
                clean = state.cut(state.forgotten, lengths, state.slots)
                ledger.pasts[layer] = Past(lengths, clean, turns)


class Step:
    """One call of the `owner`, a layer or a model. Of nested steps, the outer one counts.

    A step is `whole` if no further layers follow it with the same chunk. None leaves that to the
    first step inside.

    A step that another thread starts inside this one is its *guest*. A timeout does not stop a
    thread, so the step ends, and is undone if it has failed, only once its guests have left too.
    """

    def __init__(self, ledger: Any, whole: bool | None, owner: nn.Module | None = None) -> None:
        ledger.refuse_export()
        _refuse_abandoned(ledger)
        self.ledger, self.whole, self.owner = ledger, whole, owner
        self.members: list[None] = []  # One entry for its own block, and one for each guest.
        self.has_failed = False
        self.host: Step | None = None
        self.undo, self.scope = Undo(ledger), Scope()
        self.seen: dict[object, bool] = {}
        self.comparisons: list[tuple[tuple, tuple[Context, bool]]] = []
        self.counts: list[Tensor] = []  # How far each call of `KVCache.positions` has counted.

    def join(self, whole: bool | None) -> None:
        """Take in a step that starts inside this one."""
        if self.whole is None:
            self.whole = whole

    def __enter__(self) -> None:
        outer = self.ledger.step
        if outer is None:
            self.members.append(None)
            self.ledger.step = outer = self
        elif all(scope.step is not outer for scope in _thread.scopes):
            outer.members.append(None)
            self.host = outer
        outer.join(self.whole)
        self.scope.step = outer
        self.scope.__enter__()
        if outer is self and self.scope.task is not None:
            _awaited.set(self)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.scope.__exit__()
        if self.ledger.step is self:
            self.has_failed = error is not None
            if self.scope.task is not None:
                _awaited.set(None)
            self._leave()
        elif self.host is not None:
            self.host._leave()

    def _leave(self) -> None:
        self.members.pop()
        if self.members:
            return
        if self.has_failed:
            self.undo.restore_ledger()
        else:
            self.ledger.has_model |= self.whole is True and len(self.seen) > 0
            self.ledger.step = None


# The step of a task. `asyncio.to_thread` hands it on to its thread, which may outlive that step.
_awaited: ContextVar[Step | None] = ContextVar("awaited", default=None)


def _refuse_abandoned(ledger: Any) -> None:
    is_thread = not is_traced() and _current_task() is None
    for step in (ledger.step, _awaited.get() if is_thread else None):
        if step is not None and step.has_failed and step.ledger is ledger:
            raise RuntimeError(
                "a step of this cache has failed, as after a timeout, but its thread is running. "
                "Wait for that thread. The cache is then as it was before the step."
            )


def as_step(ledger: Any, layer: Any, call: Callable[..., T], args: tuple, kwargs: dict) -> T:
    """`call(layer, *args, **kwargs)`, as a step of its own unless one is under way."""
    if (current := _current_step()) is not None and current is ledger.step:
        current.join(layer._whole_step)
        return call(layer, *args, **kwargs)
    step = Step(ledger, layer._whole_step, layer)
    try:
        with step:
            return call(layer, *args, **kwargs)
    except BaseException:  # An interrupt may come while the step is ending.
        step.undo()
        raise
