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

from maskedlayers.core.runtime.internals import beneath_other_modes
from maskedlayers.core.runtime.modes import is_readable, is_traced

_FEW_TOKENS, _SLICE, _LARGE_WEIGHT, _LARGE_PRODUCT = 64, 64, 65_000, 100_000_000
_TORCHS_LINEAR, _PLAIN = F.linear, {Tensor, nn.Parameter, type(None)}

# There, a convolution does a product twice as fast as torch's BLAS, which leaves AVX-512 unused.
_AMD_WITH_AVX512 = (
    hasattr(torch.cpu, "get_capabilities")
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def apply_linear(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, with a faster product if it is a large linear layer."""
    sizes = layer.__dict__
    if _faster_form(x, sizes.get("out_features", 0), sizes.get("in_features", 0)) is None:
        return layer(x)
    with beneath_other_modes(_FasterProducts()):
        return layer(x)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, for a weight that has no module."""
    if _faster_form(x, *weight.shape) is None:
        return F.linear(x, weight)
    with beneath_other_modes(_FasterProducts()):
        return F.linear(x, weight)


class _FasterProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not _TORCHS_LINEAR or kwargs or set(map(type, args)) - _PLAIN:
            return func(*args, **kwargs or {})
        x, weight = args[:2]
        dense = weight.ndim == 2 and weight.layout == torch.strided
        if not dense or (form := _faster_form(x, *weight.shape)) is None:
            return func(*args)
        return form(x.flatten(0, -2), *args[1:]).unflatten(0, x.shape[:-1])


def _faster_form(x: Tensor, outputs: int, inputs: int) -> Callable | None:
    if (size := outputs * inputs) < _LARGE_WEIGHT or is_traced():
        return None
    if x.numel() > _FEW_TOKENS * inputs:
        form, pays = _by_convolution, _AMD_WITH_AVX512 and x.numel() * outputs >= _LARGE_PRODUCT
    else:
        form, pays = _in_slices, size >= 2 * _LARGE_WEIGHT and not torch.is_grad_enabled()
    fits = x.ndim > 1 and x.shape[-1] == inputs  # Otherwise torch has the better message.
    return form if pays and fits and _is_plain_float32(x) else None


def _is_plain_float32(x: Tensor) -> bool:
    if not torch.backends.mkldnn.enabled or torch.is_autocast_enabled("cpu"):
        return False
    return is_readable(x) and x.dtype == torch.float32


def _by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    image = x[None, None].permute(0, 3, 1, 2)  # Its channels stay last in memory.
    # A dilation changes nothing here, but without one, torch skips oneDNN on a single thread.
    out = F.conv2d(image, weight[:, :, None, None], bias, dilation=2)
    return out.permute(0, 2, 3, 1).flatten(0, 2).contiguous()


def _in_slices(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For the few tokens of a decoding step, this is up to three times as fast."""
    even = len(weight) - len(weight) % _SLICE
    slices = weight[:even].unflatten(0, (even // _SLICE, _SLICE))
    rows = x.expand(len(slices), -1, -1)
    parts = torch.bmm(slices, rows.mT).mT if len(x) <= 4 else torch.bmm(rows, slices.mT)
    out = parts.transpose(0, 1).flatten(1).contiguous()
    if even < len(weight):
        out = torch.cat([out, _TORCHS_LINEAR(x, weight[even:])], dim=1)
    return out if bias is None else out.add_(bias)
