"""Running a conversion beside its source, so that whatever it does not reproduce is refused."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskedlayers.core.runtime.hooks import is_altered
from maskedlayers.core.runtime.internals import pytree

Outputs = tuple[Tensor, Tensor]  # Ours, and the source's.
_TOLERANCE = 1e-5  # Of the largest output. Rounding in float64 stays far below it.


def prove(
    ours: nn.Module,
    source: nn.Module,
    outputs: Callable[[], Outputs],
    stand_ins: dict[Tensor, Tensor],
    fix: str = "Convert the source without that change, and then make it in the result.",
) -> None:
    """Refuse unless `outputs()`, which runs both modules, gives the same result twice.

    Each key of `stand_ins` is read as its value, so weights can be tried before they are written.
    """
    parts = dict([*source.named_modules(prefix="source"), *ours.named_modules(prefix="model")])
    with (
        temporarily(parts.values(), training=False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        _Float64OnCpu(stand_ins),
    ):
        actual, expected = outputs()
    if actual.shape != expected.shape:
        difference = f"shape {tuple(actual.shape)} against {tuple(expected.shape)}"
    else:
        tolerance = _TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item()
        if torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
            return
        difference = f"by {(actual - expected).abs().max():.2g}"
    cause = "A layer or a setting was changed after it was built."
    if suspects := [path for path, part in parts.items() if is_altered(part)]:
        cause = f"There is a hook or a replaced forward on {', '.join(suspects[:5])}."
    raise ValueError(
        f"our model and the {type(source).__name__} differ on a few tokens ({difference}). "
        f"{cause} {fix}"
    )


@contextmanager
def temporarily(owners: Iterable[object], **settings: object) -> Iterator[None]:
    """Change these attributes on the owners that have them."""
    with ExitStack() as stack:
        for owner, (name, value) in product(owners, settings.items()):
            if hasattr(owner, name):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


class _Float64OnCpu(TorchFunctionMode):
    """Runs each operation in float64 on the CPU, wherever and however the weights are stored.

    In half precision, rounding alone is as large as a real fault. Casting a whole model would
    change it or take four times its memory, where this holds one wide matrix at a time.
    """

    def __init__(self, stand_ins: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: self._stand_ins.get(x, x), (args, kwargs)
        )
        if func is Tensor.float:
            func = Tensor.double
        elif getattr(func, "__name__", None) == "__get__":  # A shape or a dtype needs no copy.
            return func(*args)
        args, kwargs = pytree.tree_map(_widen, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return _widen(result) if isinstance(result, Tensor) else result


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.cpu().double() if value.is_floating_point() else value.cpu()
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value
