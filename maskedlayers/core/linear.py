"""Matrix products for the few tokens of a decoding step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from maskedlayers.core.modes import has_values, is_hooked, is_traced

_FEW_TOKENS, _SLICE, _LARGE = 64, 64, 130_000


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
    """`F.linear` of (tokens, dim). On few tokens, a CPU does slices up to three times as fast."""
    if weight.numel() < _LARGE or not has_values(x) or len(x) > _FEW_TOKENS:
        return F.linear(x, weight, bias)
    plain = x.is_cpu and x.dtype == torch.float32 and type(weight) in (Tensor, nn.Parameter)
    if not plain or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    even = len(weight) - len(weight) % _SLICE
    slices = weight[:even].unflatten(0, (even // _SLICE, _SLICE))
    rows = x.expand(len(slices), -1, -1)
    parts = torch.bmm(slices, rows.mT).mT if len(x) <= 4 else torch.bmm(rows, slices.mT)
    out = parts.transpose(0, 1).flatten(1).contiguous()
    if even < len(weight):
        out = torch.cat([out, F.linear(x, weight[even:])], dim=1)
    return out if bias is None else out.add_(bias)
