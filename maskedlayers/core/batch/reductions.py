"""Reductions over each sequence of a flat list of tokens, (tokens, dim) to (sequences, dim)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.modes import is_eager, is_readable

# embedding_bag adds one token after another, so its rounding error grows with the size of a bag.
_MAX_BAG = 256
# From this many elements in a sequence on, a call for each is faster than one scatter.
_LONG = 4096


def widen(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x if x.element_size() >= 4 else x.float()


def segment_sum(tokens: Tensor, sequences: Sequences) -> Tensor:
    """In at least float32."""
    if sequences.ragged and is_eager() and tokens.numel():
        return bag_sum(widen(tokens), sequences, None)
    return sequences.to_rows(tokens).sum(1, dtype=torch.promote_types(tokens.dtype, torch.float32))


def counts(sequences: Sequences) -> Tensor:
    """What a mean divides by, (sequences, 1)."""
    return sequences.remember(
        "counts", lambda: sequences.put(sequences.lengths).clamp(min=1).unsqueeze(1)
    )


def segment_max(tokens: Tensor, sequences: Sequences) -> Tensor:
    """Zeros for an empty sequence."""
    if not sequences.ragged or not is_eager():
        best = amax(sequences.to_rows(tokens, -torch.inf))
    elif is_long(tokens, sequences):
        return torch.stack([amax(piece) for piece in tokens.split(sequences.tolist())])
    else:
        best = tokens.new_full((sequences.count, tokens.shape[1]), -torch.inf)
        best = best.scatter_reduce(0, sequences.owners[:, None].expand_as(tokens), tokens, "amax")
    return torch.where(sequences.put(sequences.lengths)[:, None] > 0, best, 0)


def is_long(x: Tensor, sequences: Sequences) -> bool:
    """Whether the sequences can be cut apart, and are worth a call each."""
    return (
        sequences.ragged and is_eager() and sequences.size * x.shape[-1] > _LONG * sequences.count
    )


def amax(x: Tensor) -> Tensor:
    # amax refuses an empty axis, whose sum is the zeros that we want.
    return x.sum(-2) if x.shape[-2] == 0 else x.amax(-2)


def segment_moments(
    tokens: Tensor, sequences: Sequences, groups: int | None = None, *, spend: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A rough mean, the tokens less that, their remaining mean, and their variance.

    A norm magnifies the rounding of a mean, so it is taken twice. With `groups`, features share
    their statistics. With `spend`, the second result is overwritten where that saves a copy.
    """

    def mean(sums: Tensor) -> Tensor:
        means = sums / counts(sequences)
        if groups is None:
            return means
        grouped = means.unflatten(1, (groups, -1))
        return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)

    with torch.no_grad():
        rough = mean(segment_sum(tokens.detach(), sequences))
    centred = shifted(tokens, sequences, -rough)
    if sequences.ragged and is_eager() and centred.requires_grad:
        sums, squares = _Powers.apply(centred, sequences)
    else:
        sums = segment_sum(centred, sequences)
        spare = spend and is_readable(centred) and not torch.is_grad_enabled()
        squares = segment_sum(centred.mul_(centred) if spare else centred * centred, sequences)
    rest = mean(sums)
    return rough, centred, rest, torch.addcmul(mean(squares), rest, rest, value=-1).relu()


def shifted(
    tokens: Tensor, sequences: Sequences, shift: Tensor, scale: Tensor | None = None
) -> Tensor:
    """`tokens * scale + shift`, where each token meets the values of its own sequence."""
    if sequences.ragged and is_eager():
        out = _Repeat.apply(shift, sequences) if shift.requires_grad else sequences.repeat(shift)
        if scale is None:
            return out.add_(tokens)
        return out.addcmul_(tokens, _Repeat.apply(scale, sequences))
    rows = sequences.to_rows(tokens)
    return sequences.from_rows((rows if scale is None else rows * scale[:, None]) + shift[:, None])


def bag_sum(tokens: Tensor, sequences: Sequences, layout: Layout | None) -> Tensor:
    """A sum that copies nothing. With a `layout`, it picks the tokens from a flattened batch."""
    if torch.is_grad_enabled() or forward_ad.unpack_dual(tokens).tangent is not None:
        return _BagSum.apply(tokens, sequences, layout)
    index = None if layout is None else layout.index
    if index is None:
        index = sequences.remember(
            "all", lambda: torch.arange(sequences.size, device=tokens.device)
        )
    starts, owners = sequences.remember("bags", lambda: _bags(sequences))
    sums = torch.embedding_bag(tokens.detach(), index, starts)[0]
    if owners is None:
        return sums
    wide = sums.double() if sums.is_cpu else sums
    return wide.new_zeros(sequences.count, sums.shape[1]).index_add_(0, owners, wide).to(sums)


class _BagSum(torch.autograd.Function):
    """The backward is our own, because that of `embedding_bag` has no derivative in turn."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sequences: Sequences, layout: Layout | None) -> Tensor:
        ctx.sequences, ctx.layout = sequences, layout
        return bag_sum(tokens, sequences, layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.layout is None:
            return ctx.sequences.repeat(gradient), None, None
        rows = ctx.layout.unpack(ctx.sequences.owners + 1).flatten()  # Row 0 is the padding's.
        return F.pad(gradient, (0, 0, 1, 0)).index_select(0, rows), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return bag_sum(tangent, ctx.sequences, ctx.layout)


class _Repeat(torch.autograd.Function):
    """`Sequences.repeat`, with a backward that is several times as fast as `index_add`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, sequences: Sequences) -> Tensor:
        ctx.sequences = sequences
        return sequences.repeat(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return segment_sum(gradient, ctx.sequences).to(gradient.dtype), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return ctx.sequences.repeat(tangent)


class _Powers(torch.autograd.Function):
    """The sums of the tokens and of their squares, with one pass back in place of five."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        ctx.save_for_forward(tokens)
        ctx.sequences = sequences
        return segment_sum(tokens, sequences), segment_sum(tokens * tokens, sequences)

    @staticmethod
    def backward(ctx: Any, of_sums: Tensor, of_squares: Tensor) -> tuple[Tensor, None]:
        return shifted(ctx.saved_tensors[0], ctx.sequences, of_sums, 2 * of_squares), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, Tensor]:
        squares = 2 * ctx.saved_tensors[0] * tangent
        return segment_sum(tangent, ctx.sequences), segment_sum(squares, ctx.sequences)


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
