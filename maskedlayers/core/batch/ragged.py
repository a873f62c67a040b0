"""Sequences of different lengths in a list that holds their real tokens and nothing else."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from maskedlayers.core.batch.sequences import Sequences, memoized, widen
from maskedlayers.core.runtime.modes import is_eager

# embedding_bag adds one token after another, so its rounding error grows with the size of a bag.
_MAX_BAG = 256
# From this many elements in a row on, cutting the sequences apart costs less than their padding.
_LONG = 1024


class Ragged(Sequences):
    """`size` tokens in sequences of these `lengths`, which are on the host and at most `width`.

    Eager reductions work on the list itself. In a graph they are the base class's, on rows.
    """

    is_even = False

    def __init__(self, lengths: Tensor, size: int, width: int, device: torch.device) -> None:
        super().__init__(lengths.shape[0], width, device)
        self._lengths, self.size = lengths, size
        self._list: list[int] | None = None

    def to(self, device: torch.device) -> Sequences:
        return Ragged(self.lengths, self.size, self.width, device)

    @property
    def lengths(self) -> Tensor:
        return self._lengths

    def tolist(self) -> list[int]:
        if self._list is None:  # In torch 2.6, a compiled backward pass cannot read them again.
            self._list = self.lengths.tolist()
        return self._list

    @memoized
    def owners(self) -> Tensor:
        return self.put(torch.repeat_interleave(self.lengths, output_size=self.size))

    @memoized
    def positions(self) -> Tensor:
        return self.put(count_from(torch.zeros_like(self.lengths), self.lengths, self.size))

    def _continued(self, past: Tensor) -> Tensor:
        return self.positions + self.repeat(past)

    @memoized
    def slots(self) -> Tensor:
        """Each token's place in the flattened result of `to_rows`."""
        firsts = self.width * torch.arange(self.count, device=self.lengths.device)
        return self.put(count_from(firsts, self.lengths, self.size))

    def to_rows(self, tokens: Tensor, fill: float = 0) -> Tensor:
        rows = tokens.new_full((self.count * self.width, *tokens.shape[1:]), fill)
        return super().to_rows(rows.index_copy(0, self.slots, tokens))

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows[self.owners, self.positions]

    def sum(self, tokens: Tensor, index: Tensor | None = None) -> Tensor:
        """With `index`, those entries of `tokens` are the list, and it need not be gathered."""
        if is_eager() and tokens.numel() and (index is None or tokens.element_size() >= 4):
            return _bag_sum(widen(tokens), self, index)
        return super().sum(tokens) if index is None else self.sum(tokens.index_select(0, index))

    def is_worth_cutting(self, x: Tensor) -> bool:
        slots = self.count * self.width
        return is_eager() and (slots * x.shape[-1] > _LONG * self.count or slots > 4 * self.size)

    def max(self, tokens: Tensor) -> Tensor:
        if not is_eager():
            return super().max(tokens)
        best = tokens.new_full((self.count, tokens.shape[1]), -torch.inf)
        owners = self.owners[:, None].expand_as(tokens)
        return self.unless_empty(best.scatter_reduce(0, owners, tokens, "amax"))

    def affine(self, tokens: Tensor, shift: Tensor, scale: Tensor | None = None) -> Tensor:
        shift = self.repeat(shift)
        return shift + tokens if scale is None else shift.addcmul(tokens, self.repeat(scale))


def count_from(firsts: Tensor, lengths: Tensor, total: int) -> Tensor:
    """For each of `firsts`, so many consecutive numbers: [5, 0] and [2, 1] give [5, 6, 0]."""
    shifts = (firsts + lengths - lengths.cumsum(0)).repeat_interleave(lengths, output_size=total)
    return torch.arange(total, device=lengths.device) + shifts


def _bag_sum(tokens: Tensor, sequences: Ragged, index: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() or forward_ad.unpack_dual(tokens).tangent is not None:
        return _BagSum.apply(tokens, sequences, index)
    if index is None:
        index = sequences.memo("all", lambda: torch.arange(len(tokens), device=tokens.device))
    starts, owners = sequences.memo("bags", lambda: _bags(sequences))
    sums = torch.embedding_bag(tokens.detach(), index, starts)[0]
    if owners is None:
        return sums
    wide = sums.double() if sums.is_cpu else sums
    return wide.new_zeros(sequences.count, sums.shape[1]).index_add_(0, owners, wide).to(sums)


def _bags(sequences: Ragged) -> tuple[Tensor, Tensor | None]:
    """Where each bag starts, and its sequence if some have several."""
    lengths = sequences.lengths
    starts = lengths.cumsum(0) - lengths
    if sequences.width <= _MAX_BAG:
        return sequences.put(starts), None
    bags = (lengths + _MAX_BAG - 1) // _MAX_BAG
    owners = torch.repeat_interleave(bags)
    nth = count_from(torch.zeros_like(bags), bags, len(owners))
    return sequences.put(starts[owners] + nth * _MAX_BAG), sequences.put(owners)


class _BagSum(torch.autograd.Function):
    """The backward is our own, because that of `embedding_bag` has no derivative in turn."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sequences: Ragged, index: Tensor | None) -> Tensor:
        ctx.sequences, ctx.index, ctx.entries = sequences, index, len(tokens)
        return _bag_sum(tokens, sequences, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.index is None:
            return ctx.sequences.repeat(gradient), None, None
        rows = ctx.index.new_zeros(ctx.entries).scatter_(0, ctx.index, ctx.sequences.owners + 1)
        return F.pad(gradient, (0, 0, 1, 0)).index_select(0, rows), None, None  # Row 0 is zeros.

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _bag_sum(tangent, ctx.sequences, ctx.index)
