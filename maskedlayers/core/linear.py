"""Faster forms of `F.linear`, for large float32 weights on a CPU.

A module is always called as usual, so whatever watches or patches it still does. Only the product
that it then asks of torch is swapped.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskedlayers.core.modes import is_eager

_FEW_TOKENS, _SLICE, _LARGE_WEIGHT, _LARGE_PRODUCT = 64, 64, 130_000, 100_000_000

# There, a convolution does a product twice as fast as torch's BLAS, which leaves AVX-512 unused.
_AMD_WITH_AVX512 = (
    hasattr(torch.cpu, "get_capabilities")
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def apply_linear(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, with a faster product if it is a large linear layer."""
    sizes = layer.__dict__
    if sizes.get("in_features", 0) * sizes.get("out_features", 0) < _LARGE_WEIGHT or not is_eager():
        return layer(x)
    with _FasterProducts():
        return layer(x)


class _FasterProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (linear if func is _LINEAR and not kwargs else func)(*args, **kwargs or {})


_LINEAR = F.linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    return _LINEAR(x, weight, bias)
