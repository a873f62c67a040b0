"""Pairs of batches on which a right model gives the same real outputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from maskedlayers.testing._old import close_up, reopen, zero_padding


@dataclass(frozen=True)
class Batch:
    x: Tensor
    mask: Tensor
    only: Tensor | None = None
    """The slots whose outputs are compared, if not all the real ones."""

    @property
    def watched(self) -> Tensor:
        return self.mask if self.only is None else self.mask & self.only

    def cut(self, width: int) -> "Batch":
        return Batch(self.x[:, :width], self.mask[:, :width])

    def take(self, rows: Tensor) -> "Batch":
        return Batch(self.x[rows], self.mask[rows])

    def filled(self, values: Tensor | float) -> "Batch":
        """With `values` in the padding."""
        return Batch(torch.where(_along(self.mask, self.x), self.x, values), self.mask)


@dataclass(frozen=True)
class Probe:
    cause: str
    """What differs, to follow "real outputs depend on"."""
    before: Batch
    after: Batch
    rows: Tensor | None = None
    """Which of the user's rows these are, if not all."""
    in_training: bool = True
    narrows: bool = False
    """Whether `after` is narrower than the user's batch, which a right model may refuse."""

    @property
    def moves_tokens(self) -> bool:
        return not torch.equal(self.before.mask, self.after.mask)


def other_values(batch: Batch, seed: int, *, extreme: bool = False) -> Tensor:
    """A replacement for every token, from the range of the real ones, so that it is valid input."""
    x, real = batch.x, batch.x[batch.mask]
    draw = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)).to(x.device)
    if x.is_floating_point():
        low, high = real.amin(0), real.amax(0)
        high = torch.where(high > low, high, low + low.abs() + 1)
        return torch.lerp(low, high, (draw.round() if extreme else draw).to(x.dtype))
    # Whole tokens, since each field of one may have a vocabulary of its own.
    known = real.long().unique(dim=0)
    known = (torch.cat([known, (known == 0).long()]) if len(known) == 1 else known).to(x.dtype)
    pick = (draw.reshape(*x.shape[:2], -1)[..., 0] * len(known)).long()
    same = (known[pick] == x).reshape(*x.shape[:2], -1).all(-1)
    return known[(pick + same) % len(known)]


def with_padding(batch: Batch) -> Batch:
    """The batch, with its rows shortened if it has no padding. Widening could pass a limit."""
    if not batch.mask.all():
        return batch
    rows, time = batch.mask.shape
    lengths = torch.linspace(time - time // 2, time, rows, device=batch.mask.device).long()
    return Batch(batch.x, torch.arange(time, device=lengths.device) < lengths[:, None])


def content_probes(batch: Batch) -> Iterator[Probe]:
    for extreme in (False, True):
        after = batch.filled(other_values(batch, int(extreme), extreme=extreme))
        yield Probe("what is stored in the padding", batch, after)


def amount_probes(batch: Batch) -> Iterator[Probe]:
    """The same real tokens at full width and cut off, so that batch statistics agree as well."""
    slots = torch.arange(batch.mask.shape[1], device=batch.mask.device)
    ends = _ends(batch.mask)
    ends = ends[ends > 0]
    shortest = int(ends.min())
    # Very short rows expose a maximum that the padding's zeros can win.
    widths = {
        int(ends.max()),
        int(ends.median()),
        shortest,
        max(shortest // 2, min(shortest, 4)),
        1,
    }
    for width in sorted(widths - {len(slots)}, reverse=True):
        rows = batch.mask[:, :width].any(1).nonzero()[:, 0]
        if len(rows):
            before = Batch(batch.x, batch.mask & (slots < width)).take(rows)
            cause = f"the amount of padding (a batch {width} wide against {len(slots)})"
            if width < shortest:
                cause += f", once the rows are cut to {width}"
            whole = width >= shortest and len(rows) == len(ends)
            yield Probe(cause, before, before.cut(width), rows, in_training=whole, narrows=True)


def strict_probes(batch: Batch, pooled: bool) -> Iterator[Probe]:
    x, mask = batch.x, batch.mask
    slots = torch.arange(mask.shape[1], device=mask.device)
    lengths = mask.sum(1, keepdim=True)
    right, half = slots < lengths, (lengths + 1) // 2
    holed = (slots < half) | (slots.flip(0) < lengths - half)
    for cause, moved in (("right", right), ("left", right.flip(1)), ("middle", holed)):
        after = Batch(reopen(close_up(x, mask), moved), moved)
        yield Probe(f"where the padding is (moved to the {cause})", batch, after)

    for poison in (torch.nan, torch.inf) if x.is_floating_point() else (-100,):
        yield Probe(f"{poison} in the padding", batch, batch.filled(poison))

    # What follows a pool sees an empty row as one more vector, so in training it may count it.
    empty = torch.zeros_like(mask[:1])
    after = Batch(torch.cat([x, zero_padding(x[:1], empty)]), torch.cat([mask, empty]))
    yield Probe("an empty row in the batch", batch, after, in_training=not pooled)

    yield other_rows_probe(batch)


def other_rows_probe(batch: Batch) -> Probe:
    """New values in all rows but the shortest."""
    x, mask, own = batch.x, batch.mask, _only_row(batch, _shortest(batch))
    changed = torch.where(_along(own, x), x, other_values(batch, 2))
    return Probe(
        "the other rows", Batch(x, mask, own), Batch(changed, mask, own), in_training=False
    )


def alone_probe(batch: Batch) -> Probe:
    """The shortest row with no longer one beside it, for models that trim a batch themselves."""
    row = _shortest(batch)
    alone = batch.take(row[None]).cut(int(_ends(batch.mask)[row]))
    cause = "the amount of padding (a row in its batch against that row alone)"
    before = Batch(batch.x, batch.mask, _only_row(batch, row))
    return Probe(cause, before, alone, in_training=False, narrows=True)


def future_probes(batch: Batch) -> Iterator[Probe]:
    """One for each slot, since a leak may cross a single boundary only."""
    x, mask = batch.x, batch.mask
    slots = torch.arange(mask.shape[1], device=mask.device)
    for cut in range(1, len(slots)):
        earlier, later = mask & (slots < cut), mask & (slots >= cut)
        if (earlier.any(1) & later.any(1)).any():
            changed = torch.where(_along(later, x), other_values(batch, cut), x)
            cause = f"later tokens (those from position {cut} on)"
            yield Probe(cause, Batch(x, mask, earlier), Batch(changed, mask, earlier))
    half = (int(_ends(mask).max()) + 1) // 2
    cause = f"how many later tokens there are (from position {half} on)"
    yield Probe(
        cause, Batch(x, mask, slots < half), batch.cut(half), in_training=False, narrows=True
    )


def _ends(mask: Tensor) -> Tensor:
    """The slot after each row's last real token."""
    return (torch.arange(1, mask.shape[1] + 1, device=mask.device) * mask).amax(1)


def _shortest(batch: Batch) -> Tensor:
    ends = _ends(batch.mask)
    return ends.masked_fill(ends == 0, batch.mask.shape[1] + 1).argmin()


def _only_row(batch: Batch, row: Tensor) -> Tensor:
    return (torch.arange(len(batch.mask), device=row.device) == row)[:, None]


def _along(mask: Tensor, x: Tensor) -> Tensor:
    return mask[(...,) + (None,) * (x.ndim - mask.ndim)]
