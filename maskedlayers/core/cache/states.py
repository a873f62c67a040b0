"""What one layer remembers. A state never changes, so undoing a call only puts the old one back."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.batch.sequences import Sequences, keep
from maskedlayers.core.runtime.devices import recurring, upload
from maskedlayers.core.runtime.modes import is_eager, is_readable

ROOM_STEP = 128


class Summary(NamedTuple):
    """Batch-first tensors that sum up the past, such as a convolution's tail."""

    tensors: Any

    def truncate(self, before: Tensor, after: Tensor) -> "Summary | None":
        """The state at shorter lengths, or None if it no longer knows them."""
        return self if ((after == before) | (after == 0)).all() else None


class Keys(NamedTuple):
    """An attention layer's keys and values, (batch, room, heads, head_dim), with zeros after each
    row's own. Only those zeros are ever written in place."""

    keys: Tensor
    values: Tensor
    slots: int = 0
    """No row holds more tokens than this."""
    forgotten: Tensor | None = None
    """How many of each row's first tokens are gone, since a window no longer sees them."""
    window: int = 1

    @staticmethod
    def empty(rows: int, k: Tensor, v: Tensor) -> "Keys":
        return Keys(k.new_zeros(rows, 0, *k.shape[1:]), v.new_zeros(rows, 0, *v.shape[1:]))

    def extend(self, k: Tensor, v: Tensor, chunk: Sequences, past: Tensor) -> "Keys":
        """Add a chunk, (tokens, heads, head_dim), to rows that have seen `past` tokens."""
        held = self._held(past)
        if is_readable(held) and not chunk.has_stand_ins:
            slots = max(map(sum, zip(held.tolist(), chunk.tolist(), strict=True)), default=0)
        else:
            slots = self.slots + chunk.width

        keys = _with_room(self.keys, slots, k.dtype)
        values = _with_room(self.values, slots, v.dtype)
        if (level := chunk.level(held)) is not None:
            keys[:, level:slots], values[:, level:slots] = chunk.to_rows(k), chunk.to_rows(v)
        else:
            places = chunk.owners, chunk.continued(held)
            keys.index_put_(places, chunk.clear(k))
            values.index_put_(places, chunk.clear(v))
        return Keys(keys, values, slots, self.forgotten, self.window)

    def forget(self, lengths: Tensor, window: int) -> "Keys":
        """Drop what later queries cannot see, once that is most of it."""
        if self.slots < 2 * window + 16:
            return self
        return Keys(*self[:4], window).cut((lengths - window + 1).clamp(min=0), lengths, window - 1)

    def truncate(self, before: Tensor, after: Tensor) -> "Keys | None":
        """The state at shorter lengths, or None if it no longer knows them."""
        if self.forgotten is None:
            return self.cut(None, after, max(after.tolist(), default=0))
        first = self.forgotten.to(after.device) * (after > 0)
        if ((first > 0) & (after - first < self.window - 1)).any():
            return None
        return self.cut(first, after, max((after - first).tolist(), default=0))

    def cut(self, first: Tensor | None, end: Tensor, slots: int) -> "Keys":
        """A copy that holds each row's positions from `first` to `end`, in `slots`."""
        start = torch.zeros_like(end) if first is None else upload(first, end.device)
        device = self.keys.device
        places = torch.arange(slots, device=device)
        real = places < upload(end - start, device)[:, None]
        places = (places + upload(self._held(start), device)[:, None]) * real
        rows = torch.arange(len(end), device=device)[:, None]
        keys, values = (keep(store[rows, places], real) for store in (self.keys, self.values))
        return Keys(keys, values, slots, first, self.window)

    def _held(self, lengths: Tensor) -> Tensor:
        """How many of each row's first `lengths` tokens are still here."""
        if self.forgotten is None:
            return lengths
        return lengths - upload(self.forgotten, lengths.device)


def recurring_room(slots: int) -> int:
    """`slots`, rounded up for an accelerator, where cuDNN builds a plan for each size or stride."""
    return recurring(slots, ROOM_STEP, steps=2)


def _with_room(store: Tensor, slots: int, dtype: torch.dtype) -> Tensor:
    """`store` if it has more than `slots` and may be written to, or else a copy."""
    room, wanted = store.shape[1], slots
    # A store that autograd may have saved has no spare room, so it is never written to.
    if not torch.is_grad_enabled() and is_eager():
        writable = torch.is_inference_mode_enabled() or not store.is_inference()
        if slots < room and writable and store.dtype == dtype:
            return store
        wanted = slots + slots // 2 + 16 if store.is_cpu else recurring_room(slots + 1)
    return F.pad(store.to(dtype), (0, 0, 0, 0, 0, wanted - room))


class Past(NamedTuple):
    """One layer's part of the cache."""

    lengths: Tensor
    """The tokens that it has seen in each row. On the host, unless a mask could not be read."""
    state: Any = None
    """`Keys`, a `Summary`, or None."""
    turns: int = 0
    """The chunks that it has seen."""

    def positions(self, chunk: Sequences) -> Tensor:
        """Those of the next chunk's tokens, (tokens,), counting on from this past."""
        return chunk.clear(chunk.continued(self.lengths))
