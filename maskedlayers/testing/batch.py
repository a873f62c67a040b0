"""An input for the module under test, and the ways to rearrange it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from maskedlayers.testing.sandbox import generator


@dataclass(frozen=True)
class Batch:
    x: Tensor
    mask: Tensor
    only: Tensor | None = None
    """The run of tokens in each row whose outputs are compared, if not all the real ones."""
    documents: Tensor | None = None
    """The ids, if a row may hold several sequences."""
    past: tuple["Batch", ...] | None = None
    """The chunks before this one, if it goes through a cache."""

    @property
    def watched(self) -> Tensor:
        return self.mask if self.only is None else self.mask & self.only

    @property
    def rows(self) -> Tensor:
        """Each row's number, (batch, 1)."""
        return torch.arange(len(self.mask), device=self.mask.device)[:, None]

    @property
    def slots(self) -> Tensor:
        """Each slot's number, (time,)."""
        return torch.arange(self.mask.shape[1], device=self.mask.device)

    @property
    def lengths(self) -> Tensor:
        """The real tokens in each row, (batch, 1)."""
        return self.mask.sum(1, keepdim=True)

    def watching(self, only: Tensor) -> "Batch":
        return replace(self, only=only)

    def take(self, rows: Tensor | list[int]) -> "Batch":
        return Batch(self.x[rows], self.mask[rows])

    def cut(self, start: int, stop: int) -> "Batch":
        return Batch(self.x[:, start:stop], self.mask[:, start:stop])

    def keep(self, slots: Tensor) -> "Batch":
        """With only these slots, of which every row has equally many."""
        shape = (len(slots), -1)
        return Batch(self.x[slots].unflatten(0, shape), self.mask[slots].unflatten(0, shape))

    def moved(self, mask: Tensor) -> "Batch":
        """With the real tokens, in reading order, in the slots of `mask`, and zeros around them."""
        x = self.x.new_zeros(*mask.shape, *self.x.shape[2:])
        x[mask] = self.x[self.mask]
        return Batch(x, mask, mask.masked_scatter(mask, self.watched[self.mask]))

    def filled(self, where: Tensor, values: Tensor | float) -> "Batch":
        where = where[(...,) + (None,) * (self.x.ndim - 2)]
        return replace(self, x=torch.where(where, values, self.x))

    def altered(self, where: Tensor, seed: int, *, extreme: bool = False) -> "Batch":
        """With other tokens in these slots, from the range of the real ones, so they are valid."""
        x, real = self.x, self.x[self.mask]
        draw = torch.rand(x.shape, generator=generator(seed, x.device), device=x.device)
        if x.is_floating_point():
            low, high = real.amin(0), real.amax(0)
            high = torch.where(high > low, high, low + low.abs() + 1)
            weight = draw.round() if extreme else draw
            return self.filled(where, torch.lerp(low, high, weight.to(x.dtype)))
        # Whole tokens, since each field of one may have a vocabulary of its own.
        known = real.long().unique(dim=0)
        known = (torch.cat([known, (known == 0).long()]) if len(known) == 1 else known).to(x.dtype)
        pick = (draw.reshape(*x.shape[:2], -1)[..., 0] * len(known)).long()
        same = (known[pick] == x).reshape(*x.shape[:2], -1).all(-1)
        return self.filled(where, known[(pick + same) % len(known)])

    def sequences(self) -> Tensor:
        """The sequence that each token belongs to, from 0 in reading order, and -1 at padding."""
        ids = self.mask if self.documents is None else self.documents
        pairs = torch.stack([self.rows.expand_as(ids), ids.long()], dim=-1)[self.mask]
        numbers = pairs.unique_consecutive(dim=0, return_inverse=True)[1]
        return torch.full_like(ids, -1, dtype=torch.long).masked_scatter(self.mask, numbers)

    def apart(self) -> "Batch":
        """With one sequence a row, padded on the right."""
        return self.moved(self.slots < self.sequences()[self.mask].bincount()[:, None])
