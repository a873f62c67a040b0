"""Positions as a bias on attention's scores, for `score_bias=`. Layers may share one."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from maskedlayers.core.checks import check_sizes
from maskedlayers.core.runtime.devices import upload
from maskedlayers.core.runtime.modes import has_values, is_capturing


class ALiBi(nn.Module):
    """Attention with linear biases: each head subtracts its own slope times the distance.

    >>> ALiBi(8)(torch.tensor([2]), torch.tensor([0, 1, 3]))[0]
    tensor([[-1.0000, -0.5000, -0.5000]])
    """

    def __init__(self, num_heads: int) -> None:
        super().__init__()
        check_sizes(num_heads=num_heads)
        self.num_heads = num_heads
        # Heads beyond a power of two take every other slope of the next one. The slopes are no
        # buffer, which casting the model would round.
        whole = 2 ** int(math.log2(num_heads))
        steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (num_heads - whole), 2)]
        self.slopes = [2 ** (-4 * step / whole) for step in steps]

    def forward(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        distances = (query_positions[:, None] - key_positions).abs()
        if has_values(distances) and is_capturing(distances.device):  # A capture refuses an upload.
            slopes = torch.stack([torch.full((), s, device=distances.device) for s in self.slopes])
        else:
            slopes = upload(torch.tensor(self.slopes, device="cpu"), distances.device)
        return slopes[:, None, None] * -distances

    def extra_repr(self) -> str:
        return f"{self.num_heads}"


class RelativePositionBias(nn.Module):
    """T5's bias: one learned number for each head and bucket of distances.

    Half of the buckets hold one distance each, and the others ever more, up to `max_distance`. If
    `bidirectional`, keys after the query have buckets of their own.

    >>> RelativePositionBias(4)(torch.arange(2), torch.arange(5)).shape
    torch.Size([4, 2, 5])
    """

    def __init__(
        self,
        num_heads: int,
        *,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
    ) -> None:
        super().__init__()
        check_sizes(num_heads=num_heads)
        check_sizes(4 if bidirectional else 2, num_buckets=num_buckets)
        check_sizes(num_buckets // (4 if bidirectional else 2) + 1, max_distance=max_distance)
        self.num_heads, self.num_buckets = num_heads, num_buckets
        self.max_distance, self.bidirectional = max_distance, bidirectional
        self.weight = nn.Parameter(torch.empty(num_buckets, num_heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def forward(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        back = query_positions[:, None] - key_positions
        count = self.num_buckets // 2 if self.bidirectional else self.num_buckets
        distance, exact = back.abs() if self.bidirectional else back.clamp(min=0), count // 2
        share = (distance.clamp(min=1).float() / exact).log() / math.log(self.max_distance / exact)
        far = (exact + (share * (count - exact)).long()).clamp(max=count - 1)
        buckets = torch.where(distance < exact, distance, far)
        if self.bidirectional:
            buckets = buckets + count * (back < 0)
        return rearrange(F.embedding(buckets, self.weight), "query key heads -> heads query key")

    def extra_repr(self) -> str:
        sizes = f"num_buckets={self.num_buckets}, max_distance={self.max_distance}"
        return f"{self.num_heads}, {sizes}, bidirectional={self.bidirectional}"
