"""Which keys a query sees, and what is added to their scores."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.checks import describe
from maskedlayers.core.modes import is_eager

ScoreBias = Callable[[Tensor, Tensor], Tensor]


class Span(NamedTuple):
    """`size` consecutive positions from `start`: one for all rows, or (rows,)."""

    start: int | Tensor
    size: int

    def positions(self, device: torch.device) -> Tensor:
        """(rows or 1, size)"""
        start = self.start[:, None] if isinstance(self.start, Tensor) else self.start
        return torch.arange(self.size, device=device)[None] + start


class Scoring(NamedTuple):
    """The options of an attention layer, as the kernel needs them."""

    heads: int
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    bias: ScoreBias | None = None
    dropout: float = 0.0
    triangle: Tensor | None = None
    """Memory for a causal mask, used by the calls that fit in it."""
    last_query: Tensor | None = None
    """The position of the last real query, if that is not the last real key's."""

    def mask(
        self, queries: Span, keys: Span, lengths: Tensor | None, like: Tensor
    ) -> Tensor | None:
        """For SDPA: bool, or float with a bias, to broadcast to (rows, heads, queries, keys).

        A row's keys are real before position `lengths`, or all if that is None. The result is None
        if every query sees every key.
        """
        query, key = queries.positions(like.device), keys.positions(like.device)
        allowed = None
        if self.causal:  # This hides the padding too, as it comes last.
            allowed = self._earlier(query, key, queries, keys)
        elif lengths is not None:
            allowed = key[:, None] < lengths[:, None, None]
        if self.window is not None:
            near = (query[:, :, None] - key[:, None]).abs() < self.window
            allowed = near if allowed is None else allowed & near
        if self.bias is None:
            return None if allowed is None else allowed[:, None]

        if lengths is not None:  # A table of biases need not reach as far as the padding.
            last = last_position(lengths)
            key = key.minimum(last)
            query = query.minimum(last) if self.last_query is None else query
        if self.last_query is not None:
            query = query.minimum(self.last_query)
        if key.shape[0] == 1:
            bias = self.biases(query.flatten(), key[0]).unflatten(1, query.shape).transpose(0, 1)
        else:
            rows = zip(query.expand(len(key), -1), key, strict=True)
            bias = torch.stack([self.biases(*row) for row in rows])
        bias = bias.to(like.dtype)
        return bias if allowed is None else torch.where(allowed[:, None], bias, -torch.inf)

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

    def _earlier(self, query: Tensor, key: Tensor, queries: Span, keys: Span) -> Tensor:
        """(rows or 1, queries, keys), True where the key is not after the query."""
        room, start = self.triangle, queries.start
        shared = isinstance(start, int) and isinstance(keys.start, int)
        if room is not None and shared and is_eager():
            room = room.data[start : start + queries.size, keys.start : keys.start + keys.size]
            fits = room.shape == (queries.size, keys.size) and room.dtype == torch.bool
            writable = torch.is_inference_mode_enabled() or not room.is_inference()
            if fits and writable and room.device == query.device and all(room.stride()):
                # Loaders leave garbage in buffers, and checking costs as much as writing anew.
                return torch.ge(query.mT, key, out=room)[None]
        return query[:, :, None] >= key[:, None]


def last_position(lengths: Tensor) -> Tensor:
    return F.pad(lengths, (0, 1), value=1).max() - 1


def attention_weights(
    q: Tensor, k: Tensor, queries: Layout, keys: Layout, scoring: Scoring
) -> Tensor:
    """(batch, heads, queries, keys), before dropout. Blocked pairs and padding are zero."""
    own, other, dtype = (
        queries.sequences,
        keys.sequences,
        torch.promote_types(q.dtype, torch.float32),
    )
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    scores = einsum(
        own.to_rows(q).to(dtype),
        other.to_rows(k).to(dtype),
        "rows queries heads dim, rows keys heads dim -> rows heads queries keys",
    ) * (scoring.scale or q.shape[-1] ** -0.5)
    allowed = other.mask[:, None, None]
    if scores.numel():
        mask = scoring.mask(Span(0, own.width), Span(0, other.width), keys.lengths, scores)
        if mask is not None and mask.dtype == torch.bool:
            allowed = allowed & mask
        elif mask is not None:
            scores = scores + mask
    weights = own.from_rows(safe_softmax(scores, allowed, -1).transpose(1, 2))

    # Each query's weights go to the slots of its own keys, in the row where those lie.
    places = keys.unpack(other.positions + 1)
    owners = keys.unpack(other.owners)
    row = own.owners
    if keys.has_documents:
        rows = torch.arange(keys.shape[0], device=q.device)[:, None].expand(keys.shape)
        row = own.repeat(other.to_rows(keys.pack(rows))[:, :1].sum(1))
    places = places[row] * (owners[row] == own.owners[:, None])
    weights = F.pad(weights, (1, 0)).gather(2, places[:, None].expand(-1, q.shape[1], -1))
    return queries.unpack(weights).transpose(1, 2).to(q.dtype)


def safe_softmax(scores: Tensor, allowed: Tensor | None, dim: int) -> Tensor:
    """Softmax over the `allowed` entries that are not -inf; zero elsewhere, and if none is."""
    allowed = scores != -torch.inf if allowed is None else allowed & (scores != -torch.inf)
    blocked = scores.new_zeros(()).masked_fill(allowed.any(dim, keepdim=True), -torch.inf)
    return torch.where(allowed, torch.where(allowed, scores, blocked).softmax(dim), 0)
