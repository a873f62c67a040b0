"""Positions, counted in real tokens: added to the input, or rotated into attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.cache import KVCache, cache_step
from maskedlayers.checks import check_features, check_sizes, check_values, is_traced
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import zero_padding
from maskedlayers.masks import as_mask, token_positions


class LengthLimit(MaskedLayer):
    """Refuses rows of more than `max_length` real tokens, and passes the others through.

    It gives a model with rotary positions the limit that `LearnedPositions` has of itself.

    >>> LengthLimit(2)(torch.ones(1, 3, 1), torch.tensor([[0, 1, 1]])).flatten()
    tensor([0., 1., 1.])
    """

    def __init__(self, max_length: int) -> None:
        super().__init__()
        check_sizes(max_length=max_length)
        self.max_length = max_length

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, cache: KVCache | None = None
    ) -> Tensor:
        check_features(x)
        mask = as_mask(mask, x)
        positions = _advance(self, mask, cache, self.max_length)
        return zero_padding(x, mask & (positions >= 0))  # Using them keeps the check in a graph.

    def extra_repr(self) -> str:
        return f"max_length={self.max_length}"


class LearnedPositions(MaskedLayer):
    """Adds a learned vector for each position to `x`, (batch, time, dim).

    A row may have `max_length` real tokens; the padded batch may be wider. `weight` starts normal
    with deviation `std`.

    >>> LearnedPositions(2, 8)(torch.randn(1, 3, 8), torch.tensor([[0, 1, 1]])).shape
    torch.Size([1, 3, 8])
    """

    def __init__(self, max_length: int, dim: int, *, std: float = 0.02) -> None:
        super().__init__()
        check_sizes(max_length=max_length, dim=dim)
        self.max_length, self.dim, self.std = max_length, dim, std
        self.weight = nn.Parameter(torch.empty(max_length, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, cache: KVCache | None = None
    ) -> Tensor:
        check_features(x, self.dim)
        mask = as_mask(mask, x)
        positions = _advance(self, mask, cache, self.max_length)
        return zero_padding(x + F.embedding(positions, self.weight).to(x.dtype), mask)

    def extra_repr(self) -> str:
        return f"{self.max_length}, {self.dim}"


class SinusoidalPositions(MaskedLayer):
    """Adds the original Transformer's waves to `x`: sines in even features, cosines in odd ones.

    >>> SinusoidalPositions(2)(torch.zeros(1, 2, 2))
    tensor([[[0.0000, 1.0000],
             [0.8415, 0.5403]]])
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_sizes(dim=dim)
        self.dim = dim

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, cache: KVCache | None = None
    ) -> Tensor:
        check_features(x, self.dim)
        mask = as_mask(mask, x)
        angles = _angles(_advance(self, mask, cache), self.dim, 10000, x.dtype)
        waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., : self.dim]
        return zero_padding(x + waves.to(x.dtype), mask)

    def extra_repr(self) -> str:
        return f"{self.dim}"


class RotaryEmbedding(nn.Module):
    """Rotary positions, for a self-attention layer's `rotary=`. Layers may share one.

    Feature `i` turns with feature `i + head_dim / 2`, as in transformers' Llama. It is called with
    queries and keys, (..., heads, head_dim), and their positions, (...), and returns both rotated.

    >>> q = torch.tensor([[[1.0, 0.0]]])
    >>> RotaryEmbedding(2)(q, q, torch.tensor([1]))[0]
    tensor([[[0.5403, 0.8415]]])
    """

    def __init__(self, head_dim: int, *, base: float = 10000) -> None:
        super().__init__()
        check_sizes(head_dim=head_dim)
        if head_dim % 2 or not base > 0:
            raise ValueError(
                f"head_dim must be even and base positive, got head_dim={head_dim}, base={base}"
            )
        self.head_dim, self.base = head_dim, base

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = _angles(positions[..., None], self.head_dim, self.base, q.dtype)
        cos, sin = angles.cos(), angles.sin()

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

        return rotate(q), rotate(k)

    def extra_repr(self) -> str:
        return f"{self.head_dim}, base={self.base}"


def _angles(positions: Tensor, dim: int, base: float, dtype: torch.dtype) -> Tensor:
    """(..., dim / 2). The frequencies are no buffer, which casting the model would round."""
    dtype = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, dim, 2, dtype=dtype, device=positions.device) / dim
    return positions[..., None] * (1 / base**exponents)


def _advance(
    layer: nn.Module, mask: Tensor, cache: KVCache | None, max_length: int | None = None
) -> Tensor:
    """The positions of a chunk's tokens. The cache, if any, moves on past them."""
    with cache_step(cache, whole=False):
        history = mask if cache is None else cache.extend(layer, mask)[0]
        slots = history.shape[1]
        positions = token_positions(history)[:, slots - mask.shape[1] :]
        if max_length is None or (not is_traced() and slots <= max_length):
            return positions
        message = (
            f"a row has more real tokens (got {{}}) than max_length={max_length}. "
            "Shorten it, or build the model with a larger max_length."
        )
        return check_values(positions + 1, positions < max_length, message) - 1
