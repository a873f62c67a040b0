"""Reductions over each sequence of a flat list of tokens, (tokens, dim) to (sequences, dim)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.layout import Layout
from maskedlayers.core.modes import is_eager
from maskedlayers.core.sequences import Sequences

# embedding_bag adds one token after another, so its rounding error grows with the size of a bag.
_MAX_BAG = 256
# From this many elements in a sequence on, a call for each is faster than one scatter.
_LONG = 4096


def widen(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def segment_sum(tokens: Tensor, sequences: Sequences) -> Tensor:
    """In at least float32."""
    if sequences.ragged and is_eager() and tokens.numel():
        return BagSum.apply(widen(tokens), sequences, None)
    return sequences.to_rows(tokens).sum(1, dtype=torch.promote_types(tokens.dtype, torch.float32))


def segment_mean(tokens: Tensor, sequences: Sequences) -> Tensor:
    return segment_sum(tokens, sequences) / counts(sequences)


def counts(sequences: Sequences) -> Tensor:
    """What a mean divides by, (sequences, 1)."""
    return sequences.put(sequences.lengths).clamp(min=1)[:, None]


def segment_max(tokens: Tensor, sequences: Sequences) -> Tensor:
    """Zeros for an empty sequence."""
    if not sequences.ragged or not is_eager():
        best = amax(sequences.to_rows(tokens, -torch.inf))
    elif tokens.numel() > _LONG * sequences.count:
        return torch.stack([amax(piece) for piece in tokens.split(sequences.tolist())])
    else:
        best = tokens.new_full((sequences.count, tokens.shape[1]), -torch.inf)
        best = best.scatter_reduce(0, sequences.owners[:, None].expand_as(tokens), tokens, "amax")
    return torch.where(sequences.put(sequences.lengths)[:, None] > 0, best, 0)


def amax(x: Tensor) -> Tensor:
    # amax refuses an empty axis, whose sum is the zeros that we want.
    return x.sum(-2) if x.shape[-2] == 0 else x.amax(-2)


def segment_moments(
    tokens: Tensor, sequences: Sequences, groups: int | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A rough mean, the tokens less that, their remaining mean, and their variance.

    A norm magnifies the rounding of a mean, so it is taken twice. With `groups`, features share
    their statistics.
    """

    def mean(tokens: Tensor) -> Tensor:
        means = segment_mean(tokens, sequences)
        if groups is None:
            return means
        grouped = means.unflatten(1, (groups, -1))
        return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)

    rough = mean(tokens.detach())
    centred = with_own(torch.sub, tokens, sequences, rough)
    rest = mean(centred)
    return rough, centred, rest, (mean(centred * centred) - rest * rest).clamp(min=0)


def with_own(
    operation: Callable[..., Tensor], tokens: Tensor, sequences: Sequences, *values: Tensor
) -> Tensor:
    """`operation(tokens, *values)`, where each token meets the values of its own sequence."""
    if sequences.ragged:
        return operation(tokens, *(sequences.repeat(each) for each in values))
    rows = tokens.reshape(sequences.count, sequences.width, tokens.shape[1])
    return sequences.from_rows(operation(rows, *(each[:, None] for each in values)))


class BagSum(torch.autograd.Function):
    """A sum that copies nothing. With a `layout`, it picks the real tokens from a flattened batch.

    The backward is our own, because that of `embedding_bag` has no derivative in turn.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sequences: Sequences, layout: Layout | None) -> Tensor:
        ctx.sequences, ctx.layout = sequences, layout
        index = None if layout is None else layout.index
        index = torch.arange(sequences.size, device=tokens.device) if index is None else index
        starts, owners = sequences.remember("bags", lambda: _bags(sequences))
        sums = F.embedding_bag(index, tokens.detach(), starts, mode="sum")
        if owners is None:
            return sums
        wide = sums.double() if sums.is_cpu else sums
        return wide.new_zeros(sequences.count, sums.shape[1]).index_add_(0, owners, wide).to(sums)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.layout is None:
            return ctx.sequences.repeat(gradient), None, None
        rows = ctx.layout.unpack(ctx.sequences.owners + 1).flatten()  # Row 0 is the padding's.
        return F.pad(gradient, (0, 0, 1, 0)).index_select(0, rows), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return BagSum.apply(tangent, ctx.sequences, ctx.layout)


def _bags(sequences: Sequences) -> tuple[Tensor, Tensor | None]:
    """Where each bag starts, and its sequence if some have several."""
    lengths = sequences.lengths
    starts = lengths.cumsum(0) - lengths
    if sequences.width <= _MAX_BAG:
        return sequences.put(starts), None
    bags = (lengths + _MAX_BAG - 1) // _MAX_BAG
    owners = torch.repeat_interleave(bags)
    nth = torch.arange(len(owners), device="cpu") - (bags.cumsum(0) - bags)[owners]
    return sequences.put(starts[owners] + nth * _MAX_BAG), sequences.put(owners)
