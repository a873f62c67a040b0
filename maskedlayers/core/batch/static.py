"""Sequences whose lengths may not be read, so that every shape must be fixed in advance."""

import torch
from torch import Tensor

from maskedlayers.core.batch.ragged import Ragged
from maskedlayers.core.batch.sequences import Sequences, flatten, keep, memoized
from maskedlayers.core.runtime.sizes import is_computed


class Static(Sequences):
    """The sequences of `mask`, (count, width), which is padded on the right.

    The list has every slot of the mask, with stand-ins for the padding. With a `size`, it has only
    that many entries: all the real tokens first, and then stand-ins.
    """

    is_even, has_stand_ins = False, True
    slots: Tensor | None = None
    """With a `size`, each entry's place in the flattened result of `to_rows`."""

    def __init__(self, mask: Tensor, size: int | None = None) -> None:
        super().__init__(mask.shape[0], mask.shape[1], mask.device)
        self._mask = mask
        if size is not None:
            self.size, self.is_bounded, self.slots = size, True, real_slots_first(mask, size)

    @memoized
    def lengths(self) -> Tensor:
        return self._mask.sum(1)

    @property
    def mask(self) -> Tensor:
        return self._mask

    @memoized
    def real(self) -> Tensor:
        """False at the stand-ins, (size,)."""
        return self._chosen(self._mask.flatten())

    def _chosen(self, every_slot: Tensor) -> Tensor:
        """(count * width, ...) to (size, ...)."""
        return every_slot if self.slots is None else every_slot.index_select(0, self.slots)

    def _listed(self, values: Tensor) -> Tensor:
        return self._chosen(super()._listed(values))

    def _continued(self, past: Tensor) -> Tensor:
        return self._chosen(super()._continued(past))

    def read(self) -> Sequences:
        lengths = self.lengths.cpu()
        return Ragged(lengths, int(lengths.sum()), self.width, self.device)

    def clear(self, tokens: Tensor, fill: float = 0) -> Tensor:
        return keep(tokens, self.real, fill)

    def fill_in(self, tokens: Tensor) -> Tensor:
        return with_stand_ins(tokens, self.real)

    def to_rows(self, tokens: Tensor, fill: float = 0) -> Tensor:
        if self.slots is None:
            return super().to_rows(tokens, fill)
        rows = tokens.new_full((self.count * self.width, *tokens.shape[1:]), fill)
        rows = rows.index_put_((self.slots,), self.clear(tokens, fill))
        return torch.unflatten(rows, 0, (self.count, self.width))

    def from_rows(self, rows: Tensor) -> Tensor:
        return self.clear(self._chosen(flatten(rows)))

    def end(self, last: bool) -> Tensor:
        if self.is_bounded:
            return super().end(last)
        firsts = self.width * torch.arange(self.count, device=self.device)
        return (firsts + self.lengths - 1 if last else firsts) * (self.lengths > 0)


def closed_up(mask: Tensor) -> Tensor:
    """Where each slot goes, along the last axis, if the real ones are to come first."""
    real = mask.long()
    count = real.sum(-1, keepdim=True)
    return torch.where(mask, real.cumsum(-1), count + (1 - real).cumsum(-1)) - 1


def inverse(permutation: Tensor) -> Tensor:
    places = torch.arange(permutation.shape[0], device=permutation.device)
    return torch.zeros_like(permutation).scatter(0, permutation, places)


def real_slots_first(mask: Tensor, size: int) -> Tensor:
    """`size` distinct slots of the flattened `mask`: all the real ones in order, then padding."""
    slots = inverse(closed_up(flatten(mask)))
    # A slice would have to compare two sizes that a graph may not know.
    return slots.index_select(0, torch.arange(size, device=mask.device))


def with_stand_ins(tokens: Tensor, real: Tensor) -> Tensor:
    """A list of tokens in which the first real one has taken the place of all padding.

    Zeros will not do, as code such as `x / x.norm()` is not finite there.
    """
    if not is_computed(tokens.numel()) and tokens.numel() == 0:
        return tokens
    real = real[(...,) + (None,) * (tokens.ndim - 1)]
    first = real.flatten().int().argmax(0, keepdim=True)
    stand_in = torch.where(
        real.index_select(0, first), tokens.detach().index_select(0, first), ordinary(tokens)
    )
    return torch.where(real, tokens, stand_in)


def ordinary(x: Tensor) -> Tensor:
    """Features for when there is no real token to copy: positive and not constant, or id 0."""
    if x.ndim == 1 or not x.is_floating_point():
        return x.new_zeros(())
    return torch.linspace(0.25, 0.75, x.shape[-1], device=x.device).to(x.dtype)
