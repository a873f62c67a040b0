"""Faster forms of `F.linear`, for float32 inference with large weights on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from maskedlayers.core.modes import has_values, is_hooked, is_traced

_FEW_TOKENS, _SLICE, _LARGE_WEIGHT, _LARGE_PRODUCT = 64, 64, 130_000, 100_000_000

# There, a convolution does a product twice as fast as torch's BLAS, which leaves AVX-512 unused.
_AMD_WITH_AVX512 = (
    hasattr(torch.cpu, "get_capabilities")
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def apply_linear(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, by way of `linear` if it is a plain `nn.Linear` that nobody watches."""
    if torch.is_grad_enabled() or type(layer) is not nn.Linear or is_traced() or is_hooked(layer):
        return layer(x)
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return layer(x)
    own = layer._parameters  # Looking them up as attributes costs a fifth of a small product.
    weight = own.get("weight")
    return layer(x) if weight is None or "bias" not in own else linear(x, weight, own["bias"])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of (tokens, dim)."""
    if weight.numel() >= _LARGE_WEIGHT and _is_plain_inference(x, weight):
        if len(x) <= _FEW_TOKENS:
            return _in_slices(x, weight, bias)
        if _AMD_WITH_AVX512 and len(x) * weight.numel() >= _LARGE_PRODUCT:
            image = x[None, None].permute(0, 3, 1, 2)  # Its channels stay last in memory.
            return F.conv2d(image, weight[:, :, None, None], bias)[0, :, 0].T.contiguous()
    return F.linear(x, weight, bias)


def _is_plain_inference(x: Tensor, weight: Tensor) -> bool:
    if torch.is_grad_enabled() or not has_values(x) or torch.is_autocast_enabled("cpu"):
        return False
    plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
    return plain and x.is_cpu and x.dtype == torch.float32 and x.ndim == 2


def _in_slices(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For the few tokens of a decoding step, this is up to three times as fast."""
    even = len(weight) - len(weight) % _SLICE
    slices = weight[:even].unflatten(0, (even // _SLICE, _SLICE))
    rows = x.expand(len(slices), -1, -1)
    parts = torch.bmm(slices, rows.mT).mT if len(x) <= 4 else torch.bmm(rows, slices.mT)
    out = parts.transpose(0, 1).flatten(1).contiguous()
    if even < len(weight):
        out = torch.cat([out, F.linear(x, weight[even:])], dim=1)
    return out if bias is None else out.add_(bias)
