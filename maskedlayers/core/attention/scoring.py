"""Which keys a query sees, and what is added to their scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.checks import describe
from maskedlayers.core.runtime.modes import is_eager

ScoreBias = Callable[[Tensor, Tensor], Tensor]


class Grid:
    """Where a rectangle of queries and keys stands in its sequences. A batch's layers share it.

    Args:
        lengths: (rows,), the position at which each row's real keys end. None if all are real.
        first_query, first_key: the positions of those, for all rows or for each.
    """

    def __init__(
        self, lengths: Tensor | None, first_query: int | Tensor = 0, first_key: int | Tensor = 0
    ) -> None:
        self.lengths, self.first_query, self.first_key = lengths, first_query, first_key
        self._made: dict[tuple, Any] = {}

    def memo(self, key: tuple, make: Callable[[], Any]) -> Any:
        """`make()`, for the first layer that asks."""
        if not is_eager():
            return make()
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def block(self, queries: int, keys: int) -> "Grid":
        """The part that starts so many queries and keys further on."""
        return self.memo(
            ("block", queries, keys),
            lambda: Grid(self.lengths, self.first_query + queries, self.first_key + keys),
        )

    def starts(self) -> tuple[int, int] | None:
        """The first query's and the first key's position, if they are the same in all rows."""
        if isinstance(self.first_query, Tensor) or isinstance(self.first_key, Tensor):
            return None
        return self.first_query, self.first_key


class Sight(NamedTuple):
    """What SDPA is told."""

    mask: Tensor | None = None
    """To broadcast to (rows, heads, queries, keys)."""
    is_causal: bool = False
    sees: Tensor | None = None
    """False for the queries whose output must be cleared, as every key is blocked."""


class Scoring(NamedTuple):
    """The options of an attention layer, as the kernel needs them."""

    heads: int
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    bias: ScoreBias | None = None
    dropout: float = 0.0
    causal_mask: Callable[[torch.device], Tensor] | None = None
    """Gives the layer's cached causal mask."""
    last_query: Tensor | None = None
    """The position of the last real query, if that is not the last real key's."""
    generator: torch.Generator | None = None
    """Where dropout draws from, if it must be drawn again."""
    pair_mask: Tensor | None = None
    """That of one rectangle, (rows, heads or 1, queries, keys), as is `pair_bias`."""
    pair_bias: Tensor | None = None

    def with_pairs(self, pair_mask: Tensor | None, pair_bias: Tensor | None) -> "Scoring":
        *options, _, _ = self  # torch 2.6 cannot trace `_replace`.
        return Scoring(*options, pair_mask, pair_bias)  # type: ignore[call-arg, arg-type]

    def has_bias(self) -> bool:
        return self.bias is not None or self.pair_bias is not None

    def sight(self, grid: Grid, q: Tensor, k: Tensor) -> Sight:
        """For (rows, time, ...) queries and keys. It has a mask only if nothing else will do."""
        if self.has_bias():
            mask = self.biased(grid, q, k)
            sees = (mask != -torch.inf).any(-1, keepdim=True)
            return Sight(torch.where(sees, mask, 0).contiguous(), sees=sees)
        if self.pair_mask is not None:
            allowed = self.allowed(grid, q, k)
            sees = allowed.any(-1, keepdim=True)
            return Sight((allowed | ~sees).contiguous(), sees=sees)
        if self.window is None:
            if self.causal and grid.starts() == (0, 0):  # Padding comes last, so this hides it too.
                return Sight(is_causal=True)
            # A single causal query, as in a decoding step, comes after every key.
            if grid.lengths is None and (not self.causal or q.shape[1] == 1):
                return Sight()
            if (cached := self._cached(grid, q, k)) is not None:
                return Sight(cached)

        def make() -> Tensor:
            allowed = self.allowed(grid, q, k)
            # Kernels disagree on a query with no key. It is padding, so let it see them all.
            return allowed | ~allowed.any(-1, keepdim=True)

        return Sight(grid.memo(("mask", self.causal, self.window, q.shape[1], k.shape[1]), make))

    def allowed(self, grid: Grid, q: Tensor, k: Tensor) -> Tensor:
        """True where causality, the window, the padding and `pair_mask` let a query see a key."""
        query, key = _positions(grid.first_query, q)[..., None], _positions(grid.first_key, k)
        query, key = query[:, None], key[:, None, None]
        if self.causal:
            allowed = query >= key if (cached := self._cached(grid, q, k)) is None else cached
        elif grid.lengths is not None:
            allowed = key < grid.lengths[:, None, None, None]
        else:
            allowed = key >= 0
        if self.window is not None:
            allowed = allowed & ((query - key).abs() < self.window)
        return allowed if self.pair_mask is None else allowed & self.pair_mask

    def _cached(self, grid: Grid, q: Tensor, k: Tensor) -> Tensor | None:
        """The part of the layer's causal mask that this grid needs, if it lies inside."""
        if self.causal_mask is None or (starts := grid.starts()) is None or not is_eager():
            return None
        part = self.causal_mask(q.device)[starts[0] :, starts[1] :][: q.shape[1], : k.shape[1]]
        return part[None, None] if part.shape == (q.shape[1], k.shape[1]) else None

    def biased(self, grid: Grid, q: Tensor, k: Tensor) -> Tensor:
        """The sum of the biases where a pair is `allowed`, and -inf elsewhere."""
        bias: Any = self.pair_bias
        if self.bias is not None:
            by_position = self._by_position(grid, q, k)
            bias = by_position if bias is None else bias + by_position
        return torch.where(self.allowed(grid, q, k), bias.to(q.dtype), -torch.inf)

    def _by_position(self, grid: Grid, q: Tensor, k: Tensor) -> Tensor:
        """The user's `score_bias` for this grid, (rows or 1, heads or 1, queries, keys)."""
        query, key = _positions(grid.first_query, q), _positions(grid.first_key, k)
        if grid.lengths is not None:  # A table of biases need not reach as far as the padding.
            key = key.minimum(last := last_position(grid.lengths))
            query = query.minimum(last) if self.last_query is None else query
        if self.last_query is not None:
            query = query.minimum(self.last_query)
        if key.shape[0] == 1:
            return self.biases(query.flatten(), key[0]).unflatten(1, query.shape).transpose(0, 1)
        rows = zip(query.expand(len(key), -1), key, strict=True)
        return torch.stack([self.biases(own.clone(), keys) for own, keys in rows])

    def biases(self, query: Tensor, key: Tensor) -> Tensor:
        """The user's `score_bias` for these positions, (heads or 1, queries, keys)."""
        assert self.bias is not None
        bias, sizes = self.bias(query, key), (query.shape[0], key.shape[0])
        floats = isinstance(bias, Tensor) and bias.is_floating_point()
        if not floats or bias.shape[1:] != sizes or bias.shape[0] not in (1, self.heads):
            raise ValueError(
                f"score_bias must return floats of shape ({self.heads} or 1, queries, keys), where "
                f"those are {sizes}; got {describe(bias)}. To block a pair, give it -inf."
            )
        return bias


def _positions(first: int | Tensor, rows: Tensor) -> Tensor:
    """Those of (rows, time, ...) that start at `first`: (rows or 1, time)."""
    start = first[:, None] if isinstance(first, Tensor) else first
    return torch.arange(rows.shape[1], device=rows.device)[None] + start


def last_position(lengths: Tensor) -> Tensor:
    return F.pad(lengths, (0, 1), value=1).max() - 1
