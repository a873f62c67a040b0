"""Pairs of batches on which a right model gives the same real outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from maskedlayers.testing.batch import Batch, is_staircase


@dataclass
class Probe:
    cause: str
    """What differs, to follow "real outputs depend on"."""
    before: Batch
    after: Batch
    rows: list[int] | None = None
    """Which of the user's rows those of `before` are, if not the same."""
    in_training: bool = True

    def __post_init__(self) -> None:
        """Cutting or moving valid rows can leave a staircase. With its rows reversed it is none."""
        batches = (self.after, *(self.after.past or ()), self.before)
        comparable = self.before.documents is None and len(self.before.mask) == len(self.after.mask)
        if comparable and any(is_staircase(batch.mask) for batch in batches):
            order = [*reversed(range(len(self.before.mask)))]
            self.before, self.after = self.before.take(order), self.after.take(order)
            self.rows = self.rows[::-1] if self.rows else order

    @property
    def moves_tokens(self) -> bool:
        """Whether the two differ in more than values, so that other kernels and draws serve."""
        return self.after.past is not None or not torch.equal(self.before.mask, self.after.mask)

    @property
    def narrows(self) -> bool:
        """Whether `after` is smaller than the user's batch, which a right model may refuse."""
        return self.after.past is None and self.after.mask.numel() < self.before.mask.numel()

    @property
    def shifts_tokens(self) -> bool:
        """Whether a token's slot has another number in the two."""
        before, after = (batch.watched.nonzero()[:, 1] for batch in (self.before, self.after))
        return not torch.equal(before, after)


def with_padding(batch: Batch) -> Batch:
    """The batch, with its rows shortened if it has no padding. Widening could pass a limit."""
    if not batch.mask[batch.mask.any(1)].all():
        return batch
    rows, time = batch.mask.shape
    lengths = torch.linspace(time - time // 2, time, rows, device=batch.mask.device).long()
    return batch.within(batch.slots < lengths[:, None])


def content_probes(batch: Batch, rows: list[int] | None = None) -> Iterator[Probe]:
    for extreme in (False, True):
        after = batch.altered(~batch.mask, int(extreme), extreme=extreme)
        yield Probe("what is stored in the padding", batch, after, rows)


def alone_probes(batch: Batch, *, rows_mix: bool = False) -> Iterator[Probe]:
    """Each row against its real tokens. If `rows_mix`, it has no other row beside it in either."""
    for row in batch.used_rows:
        before = batch.take([row] * len(batch.mask)) if rows_mix else batch
        own, after = batch.rows == row, batch.alone(row)
        cause = f"the amount of padding (row {row} in its batch against that row alone)"
        yield Probe(cause, before.watching(own), after.watching(own), in_training=False)


def amount_probes(batch: Batch) -> Iterator[Probe]:
    """The same real tokens with more padding and with less, so that batch statistics agree too."""
    rows, time = batch.used_rows, len(batch.slots)
    batch = batch.take(rows)
    shortest, middle, longest = (int(f(batch.lengths)) for f in (min, torch.median, max))
    # Very short rows expose a maximum that the padding's zeros can win.
    widths = {longest, middle, shortest, max(shortest // 2, min(shortest, 4)), 1}
    if batch.mask[:, [0, -1]].all():  # With holes alone, every row keeps both its ends.
        widths = {max(width, 2) for width in widths}
    for width in sorted(widths - {time}, reverse=True):
        before = batch.within(_shortened(batch, width))
        after = before.keep(before.mask | ((~before.mask).cumsum(1) > time - width))
        cause = f"the amount of padding (a batch {width} wide against {time})"
        if width < longest:
            cause += f", once the rows are cut to {width}"
        # The statistics of a handful of tokens magnify rounding.
        enough = width >= min(shortest, max(longest // 2, 4))
        yield Probe(cause, before, after, rows, in_training=enough)


def move_probes(batch: Batch) -> Iterator[Probe]:
    slots, lengths = batch.slots, batch.lengths
    right, half = slots < lengths, (lengths + 1) // 2
    holed = (slots < half) | (slots.flip(0) < lengths - half)
    for side, mask in (("right", right), ("left", right.flip(1)), ("middle", holed)):
        yield Probe(f"where the padding is (moved to the {side})", batch, batch.moved(mask))


def strict_probes(batch: Batch, pooled: bool) -> Iterator[Probe]:
    yield from move_probes(batch)
    floats = any(each.is_floating_point() for each in (batch.per_token | batch.per_pair).values())
    for poison in (torch.nan, torch.inf) if floats else (-100,):
        yield Probe(f"{poison} in the padding", batch, _poisoned(batch, poison))
    # What follows a pool sees an empty row as one more vector, so in training it may count it.
    more = batch.take([*range(len(batch.mask)), 0])
    after = more.within(more.rows < len(batch.mask))
    yield Probe("an empty row in the batch", batch, after.moved(after.mask), in_training=not pooled)
    yield from other_rows_probes(batch)


def other_rows_probes(batch: Batch) -> Iterator[Probe]:
    """New values in all rows but the first, and in all but the last."""
    for row in (batch.used_rows[0], batch.used_rows[-1]):
        yield _neighbours_probe("the other rows", batch.watching(batch.rows == row), row)


def future_probes(batch: Batch) -> Iterator[Probe]:
    """One for each slot, since a leak may cross a single boundary only."""
    mask, slots = batch.mask, batch.slots
    cuts = [c for c in range(1, len(slots)) if (mask[:, :c].any(1) & mask[:, c:].any(1)).any()]
    for cut in cuts:
        before = batch.watching(slots < cut)
        after = before.altered(mask & (slots >= cut), cut)
        yield Probe(f"later tokens (those from position {cut} on)", before, after)
    half = cuts[len(cuts) // 2]
    cause = f"how many later tokens there are (from position {half} on)"
    yield Probe(cause, batch.watching(slots < half), batch.cut(0, half), in_training=False)


def cache_probes(batch: Batch) -> Iterator[Probe]:
    """Each chunk against its part of the full pass. `batch` has no padding."""
    slots, time = batch.slots, len(batch.slots)
    prompt = (time + 1) // 2
    lengths = torch.linspace(1, prompt, len(batch.mask), device=slots.device).long()[:, None]
    later = (slots >= prompt) & ~((batch.rows == 0) & (slots == prompt + 1))
    right, left = slots < lengths, (slots >= prompt - lengths) & (slots < prompt)
    for first, mask, rows in (
        (prompt, batch.mask, "even rows"),
        (1, batch.mask, "even rows"),
        (prompt, right | later, "uneven rows whose first chunk is padded on the right"),
        (prompt, left | later, "uneven rows whose first chunk is padded on the left"),
    ):
        whole = batch.within(mask)
        edges = sorted({min(edge, time) for edge in accumulate((0, first, 1, 1, 2, 3, 1, time))})
        past: tuple[Batch, ...] = ()
        for start, stop in pairwise(edges):
            before = whole.watching((slots >= start) & (slots < stop)).moved(slots < whole.lengths)
            chunk = whole.cut(start, stop)
            cause = f"the cache (chunk {start}:{stop} against the full pass, on {rows})"
            yield Probe(cause, before, replace(chunk, past=past), in_training=False)
            past += (chunk,)


def document_probes(batch: Batch) -> Iterator[Probe]:
    sequences, apart = batch.sequences(), batch.apart()
    each = [batch.watching(sequences == number) for number in range(len(apart.mask))]
    for number, before in enumerate(each):
        yield _neighbours_probe("the other documents", before, number)
    for number, before in enumerate(each):
        cause = "a document's place in its row (against that document alone)"
        yield Probe(cause, before, apart.take([number]).alone(0), in_training=False)
    yield Probe("how the documents are packed (against one document a row)", batch, apart)


def _neighbours_probe(cause: str, before: Batch, watched: int) -> Probe:
    """Every sequence but the `watched` one gets new tokens, and its neighbour's other inputs."""
    after = before.altered(before.mask & ~before.watched, watched)
    others = {name: each.roll(1, 0) for name, each in before.per_sequence.items()}
    for name, each in others.items():
        each[watched] = before.per_sequence[name][watched]
    return Probe(cause, before, replace(after, per_sequence=others), in_training=False)


def _poisoned(batch: Batch, poison: float) -> Batch:
    return batch.filled(~batch.mask, lambda each: poison if each.is_floating_point() else -100)


def _shortened(batch: Batch, length: int) -> Tensor:
    """The mask with at most `length` tokens a row, and no kind of padding that it did not have."""
    mask, rank = batch.mask, batch.mask.cumsum(1)
    if not mask[:, -1].all():
        return mask & (rank <= length)
    if not mask[:, 0].all():
        return mask & (rank > batch.lengths - length)
    return mask & ((rank < length) | (rank == batch.lengths))
