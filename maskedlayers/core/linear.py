"""Matrix products for the few tokens of a decoding step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.modes import has_values

_FEW_TOKENS, _SLICE = 64, 256


def few_token_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`. For the few tokens of a decoding step, a CPU does slices about twice as fast."""
    few = has_values(x) and x.is_cpu and not torch.is_grad_enabled() and len(x) <= _FEW_TOKENS
    if not few or x.dtype != torch.float32 or len(weight) < 8 * _SLICE:
        return F.linear(x, weight)
    even = len(weight) - len(weight) % _SLICE
    slices = weight[:even].unflatten(0, (-1, _SLICE))
    rows = x.expand(len(slices), -1, -1)
    parts = torch.bmm(slices, rows.mT).mT if len(x) <= 2 else torch.bmm(rows, slices.mT)
    return torch.cat([parts.transpose(0, 1).flatten(1), F.linear(x, weight[even:])], dim=1)
