"""The inputs of the module under test, and the ways to rearrange them together."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from maskedlayers.core.batch.sequences import keep
from maskedlayers.testing.sandbox import generator

X = ""
"""The name of `x` among the per-token inputs, which no keyword can have."""
Fill = Callable[[Tensor], Tensor | float]


@dataclass(frozen=True)
class Batch:
    per_token: dict[str, Tensor]
    per_sequence: dict[str, Tensor]
    mask: Tensor
    documents: Tensor | None = None
    """The ids, if a row may hold several sequences."""
    only: Tensor | None = None
    """The run of tokens in each row whose outputs are compared, if not all the real ones."""
    past: tuple["Batch", ...] | None = None
    """The chunks before this one, if it goes through a cache."""
    per_pair: dict[str, Tensor] = field(default_factory=dict)

    @property
    def x(self) -> Tensor:
        return self.per_token[X]

    @property
    def watched(self) -> Tensor:
        return self.mask if self.only is None else self.mask & self.only

    @property
    def rows(self) -> Tensor:
        """Each row's number, (batch, 1)."""
        return torch.arange(len(self.mask), device=self.mask.device)[:, None]

    @property
    def used_rows(self) -> list[int]:
        return self.mask.any(1).nonzero()[:, 0].tolist()

    @property
    def slots(self) -> Tensor:
        """Each slot's number, (time,)."""
        return torch.arange(self.mask.shape[1], device=self.mask.device)

    @property
    def lengths(self) -> Tensor:
        """The real tokens in each row, (batch, 1)."""
        return self.mask.sum(1, keepdim=True)

    def watching(self, only: Tensor) -> "Batch":
        return replace(self, only=self.mask & only)

    def within(self, mask: Tensor) -> "Batch":
        """With the tokens outside `mask` turned into padding."""
        return replace(self, mask=self.mask & mask)

    @property
    def real_pairs(self) -> Tensor:
        """True for two real tokens of one sequence, (batch, time, time)."""
        sequences = self.sequences()
        return (sequences[:, :, None] == sequences[:, None]) & self.mask[:, None]

    def copied(self, copy: Callable[[Tensor], Tensor] = torch.clone) -> "Batch":
        """With a `copy` of each input and of the mask."""
        kinds = {"per_token": self.per_token, "per_pair": self.per_pair}
        copies: Any = {kind: {k: copy(v) for k, v in own.items()} for kind, own in kinds.items()}
        return replace(self, mask=self.mask.clone(), **copies)

    def arranged(self, arrange: Callable[[Tensor], Tensor]) -> "Batch":
        """With `arrange` applied to everything that is (batch, time, ...). The pairs follow."""
        per_token = {name: arrange(each) for name, each in self.per_token.items()}
        only = None if self.only is None else arrange(self.only)
        per_pair = {name: self._followed(each, arrange) for name, each in self.per_pair.items()}
        mask = arrange(self.mask)
        return replace(self, per_token=per_token, per_pair=per_pair, mask=mask, only=only)

    def _followed(self, pairs: Tensor, arrange: Callable[[Tensor], Tensor]) -> Tensor:
        """Each pair where its two slots have gone. A slot that is new has zeros."""
        rows, times = map(arrange, torch.broadcast_tensors(self.rows, self.slots))
        is_old = arrange(torch.ones_like(self.mask))
        moved = pairs[rows[:, :, None], times[:, :, None], times[:, None]]
        return keep(moved, is_old[:, :, None] & is_old[:, None])

    def take(self, rows: list[int]) -> "Batch":
        per_sequence = {name: each[rows] for name, each in self.per_sequence.items()}
        past = self.past and tuple(chunk.take(rows) for chunk in self.past)
        return replace(self.arranged(lambda each: each[rows]), per_sequence=per_sequence, past=past)

    def cut(self, start: int, stop: int) -> "Batch":
        return self.arranged(lambda each: each[:, start:stop])

    def keep(self, slots: Tensor) -> "Batch":
        """With only these slots, of which every row has equally many."""
        return self.arranged(lambda each: each[slots].unflatten(0, (len(slots), -1)))

    def alone(self, row: int) -> "Batch":
        """This row's real tokens in every row, since a model may insist on the batch's size."""
        copies = self.take([row] * len(self.mask))
        return copies.keep(copies.mask)

    def moved(self, mask: Tensor) -> "Batch":
        """With the real tokens, in reading order, in the slots of `mask`, and zeros around them."""
        return self.arranged(
            lambda t: t.new_zeros(*mask.shape, *t.shape[2:]).index_put((mask,), t[self.mask])
        )

    def filled(self, where: Tensor, fill: Fill, fill_pairs: Fill | None = None) -> "Batch":
        """With `fill(input)` in these slots of each input, and in the pairs that have one."""

        def put(old: Tensor, where: Tensor, fill: Fill) -> Tensor:
            places = where[(...,) + (None,) * (old.ndim - where.ndim)]
            return torch.where(places, fill(old), old).to(old.dtype)

        pairs = where[:, :, None] | where[:, None]
        per_token = {name: put(each, where, fill) for name, each in self.per_token.items()}
        per_pair = {k: put(each, pairs, fill_pairs or fill) for k, each in self.per_pair.items()}
        return replace(self, per_token=per_token, per_pair=per_pair)

    def altered(self, where: Tensor, seed: int, *, extreme: bool = False) -> "Batch":
        """With other tokens in these slots, from the range of the real ones, so they are valid."""
        random = generator(seed, self.mask.device)

        def other(old: Tensor) -> Tensor:
            real, draw = old[self.mask], torch.rand(old.shape, generator=random, device=old.device)
            if old.is_floating_point():
                low, high = real.amin(0), real.amax(0)
                high = torch.where(high > low, high, low + low.abs() + 1)
                return torch.lerp(low, high, (draw.round() if extreme else draw).to(old.dtype))
            # Token types may have no second value.
            return _another(old.long(), real.long(), draw, may_invent=old is self.x)

        def other_pairs(old: Tensor) -> Tensor:
            """Floats may be a mask too. A token keeps its pair with itself, and so has a key."""
            real, flat = self.real_pairs, old.flatten(1, 2)
            draw = torch.rand(flat.shape, generator=random, device=old.device)
            may_invent = old.is_floating_point() or old.dtype == torch.bool
            new = _another(flat.float(), old[real].float(), draw, may_invent).view(old.shape)
            own = real & (self.slots[:, None] == self.slots)
            return new.to(old.dtype).index_put((own,), old[own])

        return self.filled(where, other, other_pairs)

    def sequences(self) -> Tensor:
        """The sequence that each token belongs to, from 0 in reading order, and -1 at padding."""
        ids = self.mask if self.documents is None else self.documents
        pairs = torch.stack([self.rows.expand_as(ids), ids.long()], dim=-1)[self.mask]
        numbers = pairs.unique_consecutive(dim=0, return_inverse=True)[1]
        return torch.full_like(ids, -1, dtype=torch.long).masked_scatter(self.mask, numbers)

    def apart(self) -> "Batch":
        """With one sequence a row, padded on the right."""
        lengths = self.sequences()[self.mask].bincount()[:, None]
        return replace(self.moved(self.slots < lengths), documents=None)


def _another(old: Tensor, real: Tensor, draw: Tensor, may_invent: bool) -> Tensor:
    """In each slot, one of the `real` values that it does not hold.

    Whole values, since each field of one may have a vocabulary of its own.
    """
    known = real.unique(dim=0)
    if len(known) == 1 and may_invent:
        known = torch.cat([known, (known == 0).to(known.dtype)])
    fields = "batch time ... -> batch time (...)"
    pick = (rearrange(draw, fields)[..., 0] * len(known)).long()
    same = rearrange(known[pick] == old, fields).all(-1)
    return known[(pick + same) % len(known)]


def is_staircase(mask: Tensor) -> bool:
    """Whether our layers would refuse this padding mask, as one that is likely causal."""
    return mask.shape[1] == len(mask) >= 16 and torch.equal(mask, torch.ones_like(mask).tril())
