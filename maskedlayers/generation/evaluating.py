"""Running a model in evaluation mode, and putting everything back however that ends."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch
from torch import nn

from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import Undo

T = TypeVar("T")

# The modules that each call holds out of training mode. The last call to end puts a module back.
_holds: dict[object, set[nn.Module]] = {}
_lock = threading.RLock()


def evaluate(model: nn.Module, cache: KVCache, work: Callable[[], T]) -> T:
    """`work()`, without dropout or gradients. Unless this returns, `cache` stays as it was.

    Ctrl-C can strike in the cleanup too, which is why this is no context manager: each step of
    the cleanup may be repeated, and after any exception all of them run a second time.
    """
    call, gradients, undo = object(), torch.is_grad_enabled(), Undo(cache.ledger)
    try:
        try:
            _hold(call, model)
            return work()
        except BaseException:
            undo()
            raise
        finally:
            _release(call, gradients)
    except BaseException:
        with suppress(RuntimeError):  # It is raised unless this thread was stopped with the lock.
            _lock.release()
        _release(call, gradients)
        undo()
        raise


def _hold(call: object, model: nn.Module) -> None:
    torch.set_grad_enabled(False)
    with _lock:
        held = set().union(*_holds.values())
        _holds[call] = {part for part in model.modules() if part.training or part in held}
        for part in _holds[call]:
            part.training = False


def _release(call: object, gradients: bool) -> None:
    torch.set_grad_enabled(gradients)
    if call in _holds:
        with _lock:
            others = [parts for other, parts in _holds.items() if other is not call]
            for part in _holds[call].difference(*others):
                part.training = True
            del _holds[call]  # Last, so that a release that was cut short can be repeated.
