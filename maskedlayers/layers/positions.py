"""Positions, counted in real tokens: added to the input, or rotated into attention."""

import functools
import math

import torch
from einops import rearrange
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import checked_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import require_whole_sequences
from maskedlayers.core.checks import check_sizes, check_values
from maskedlayers.core.runtime.modes import has_values, is_any_export, is_eager, is_readable
from maskedlayers.layers.embeddings import Table

_TICKS = 2**32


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

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        layout = checked_layout(x, mask)
        positions = _advance(self, layout, cache, self.max_length)
        # A compiler would drop the check of the positions unless the output depended on them.
        return layout.unpack(layout.pack(x) + (0 * positions[:, None]).to(x.dtype))

    def extra_repr(self) -> str:
        return f"max_length={self.max_length}"


class LearnedPositions(Table):
    """Adds a learned vector for each position to `x`, (batch, time, dim).

    A row may have `max_length` real tokens; the padded batch may be wider. `weight` starts normal
    with deviation `std`.

    >>> LearnedPositions(2, 8)(torch.randn(1, 3, 8), torch.tensor([[0, 1, 1]])).shape
    torch.Size([1, 3, 8])
    """

    def __init__(self, max_length: int, dim: int, *, std: float = 0.02) -> None:
        check_sizes(max_length=max_length, dim=dim)
        super().__init__(max_length, dim, std)
        self.max_length = max_length

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        layout = checked_layout(x, mask, self.dim)
        positions = _advance(self, layout, cache, self.max_length)
        return layout.unpack(layout.pack(x) + self._look_up(positions).to(x.dtype))


class SinusoidalPositions(MaskedLayer):
    """Adds the original Transformer's waves to `x`: sines in even features, cosines in odd ones.

    It sets no limit on the length.

    >>> SinusoidalPositions(2)(torch.zeros(1, 2, 2))
    tensor([[[0.0000, 1.0000],
             [0.8415, 0.5403]]])
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_sizes(dim=dim)
        self.dim = dim

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        layout = checked_layout(x, mask, self.dim)
        positions, width = _advance(self, layout, cache), layout.sequences.width
        if cache is None and has_values(x):
            table = _wave_table(1 << width.bit_length(), self.dim, x.dtype, x.device)
            waves = table.index_select(0, positions)
        else:
            waves = _waves(positions, self.dim, x.dtype)
        return layout.unpack(layout.pack(x) + waves)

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
        dtype = torch.promote_types(q.dtype, torch.float32)
        angles = _angles(positions[..., None], self.frequencies(dtype, q.device))
        cos, sin = angles.cos(), angles.sin()

        def rotate(x: Tensor) -> Tensor:
            a, b = x.chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

        return rotate(q), rotate(k)

    def frequencies(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Radians for each position, (head_dim / 2,). Override it to stretch the context."""
        return _frequencies(self.head_dim, self.base, dtype, device)

    def extra_repr(self) -> str:
        return f"{self.head_dim}, base={self.base}"


def _waves(positions: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    angles = _angles(positions, _frequencies(dim, 10000, dtype, positions.device))
    waves = rearrange([angles.sin(), angles.cos()], "wave tokens pair -> tokens (pair wave)")
    return waves[:, :dim].to(dtype)


def _angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    """Each position times each frequency. In float32, far positions would lose whole radians."""
    is_plain = frequencies.dtype == torch.float64 or positions.is_floating_point()
    # Runtimes narrow the integers below to 32 bits, and their constant to float16.
    if is_plain or frequencies.requires_grad or is_any_export():
        return positions[..., None] * frequencies
    # With a turn cut into `_TICKS`, integers drop the whole turns exactly.
    speeds = (frequencies * (_TICKS / math.tau)).round().long()
    ticks = positions.long()[..., None] * speeds % _TICKS
    return ticks.to(frequencies.dtype) * (math.tau / _TICKS)


@functools.lru_cache(maxsize=4)
def _wave_table(length: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _waves(torch.arange(length, device=device), dim, dtype)


def _frequencies(dim: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(dim / 2,), in at least float32. They are no buffer, which casting the model would round."""
    dtype = torch.promote_types(dtype, torch.float32)
    return 1 / base ** (torch.arange(0, dim, 2, dtype=dtype, device=device) / dim)


def _advance(
    layer: nn.Module, layout: Layout, cache: KVCache | None, max_length: int | None = None
) -> Tensor:
    """The positions of a chunk's tokens, (tokens,). The cache, if any, moves on past them."""
    sequences = layout.sequences
    if cache is None:
        require_whole_sequences(layer)
        positions, lengths = sequences.positions, sequences.lengths
        if max_length is not None and is_eager() and sequences.width <= max_length:
            return positions
    else:
        past = cache.ledger.past(layer, layout)
        cache.ledger.advance(layer, layout, past)
        positions, lengths = past.positions(sequences), cache.ledger.pasts[layer].lengths
    if max_length is None or (
        is_readable(lengths) and max(lengths.tolist(), default=0) <= max_length
    ):
        return positions
    message = (
        f"a sequence has more real tokens (got {{}}) than max_length={max_length}. "
        "Shorten it, or build the model with a larger max_length."
    )
    if lengths.is_cpu and not positions.is_cpu and is_eager():
        check_values(lengths, lengths <= max_length, message)
    wait = not sequences.is_bounded
    return check_values(positions + 1, positions < max_length, message, wait) - 1
