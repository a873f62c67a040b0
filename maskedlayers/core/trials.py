"""Running somebody's model on a few tokens, exactly, and without leaving a trace."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskedlayers.core.runtime.internals import forward_hooks_without, pytree
from maskedlayers.core.runtime.modes import is_distributed
from maskedlayers.core.runtime.watchers import split_by


@contextmanager
def on_trial(parts: Iterable[nn.Module]) -> Iterator[None]:
    """In evaluation mode, uncompiled and without gradients. The random state is put back."""
    with (
        temporarily(parts, training=False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


@contextmanager
def temporarily(owners: Iterable[object], **settings: object) -> Iterator[None]:
    """Change these attributes on the owners that have them."""
    with ExitStack() as stack:
        for owner, (name, value) in product(owners, settings.items()):
            if hasattr(owner, name):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


@contextmanager
def unsharded(parts: Iterable[nn.Module]) -> Iterator[None]:
    """Run without FSDP, in float32, and gather each weight as it is used.

    A pass through FSDP would leave its root unsharded, and forbid sharding further modules.
    """

    def splits_weights(code: Any) -> bool:
        return split_by(code) == "weights"

    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(temporarily([part], **forward_hooks_without(part, splits_weights)))
            if splits_weights(vars(part).get("forward")):
                stack.callback(setattr, part, "forward", vars(part).pop("forward"))
        with _Gathered(torch.float32):
            yield


class Widened(TorchFunctionMode):
    """Runs each operation in `dtype`, and on `device` if one is given, however weights are stored.

    In half precision, rounding alone is as large as a real fault. Casting a whole model would
    change it or take several times its memory, where this holds one wide matrix at a time. Each
    key of `stand_ins` is read as its value.
    """

    def __init__(
        self, dtype: torch.dtype, device: str | None = None, stand_ins: dict | None = None
    ) -> None:
        super().__init__()
        self._dtype, self._device, self._stand_ins = dtype, device, stand_ins or {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: self._stand_ins.get(x, x), (args, kwargs)
        )
        if func is Tensor.float:
            return self._widen(args[0].to(self._dtype))
        if getattr(func, "__name__", None) == "__get__":  # A shape or a dtype needs no copy.
            return func(*args)
        args, kwargs = pytree.tree_map(self._widen, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return self._widen(result) if isinstance(result, Tensor) else result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self._device).to(self._widen(value.dtype))
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return self._dtype
        return torch.device(self._device or value) if isinstance(value, torch.device) else value


class _Gathered(Widened):
    def _widen(self, value: Any) -> Any:
        return super()._widen(value.full_tensor() if is_distributed(value) else value)
