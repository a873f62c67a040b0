"""What one layer remembers. A state never changes, so undoing a call only puts the old one back."""

import operator
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from maskedlayers.core.batch.sequences import Sequences, keep
from maskedlayers.core.checks import check_values
from maskedlayers.core.modes import has_values, is_eager, is_readable, is_traced

Stamp = tuple[Tensor, Any, int, bool] | None


class State(Protocol):
    def select(self, rows: Tensor) -> "State":
        """A copy with these rows."""

    def truncate(self, before: Tensor, after: Tensor) -> "State | None":
        """The state at shorter lengths, or None if it no longer knows them."""


def grown(lengths: Tensor, chunk: Sequences) -> Tensor:
    """`lengths` after a chunk. They stay on the host if both are there."""
    if chunk.full:
        return lengths + chunk.width
    if lengths.device == chunk.lengths.device:
        return lengths + chunk.lengths
    return chunk.put(lengths) + chunk.put(chunk.lengths)


def select_rows(tensors: Any, rows: Tensor) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[rows.to(tensor.device)], tensors)


class Summary(NamedTuple):
    """Batch-first tensors that sum up the past, such as a convolution's tail."""

    tensors: Any

    def select(self, rows: Tensor) -> "Summary":
        return Summary(select_rows(self.tensors, rows))

    def truncate(self, before: Tensor, after: Tensor) -> "Summary | None":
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

    def extend(self, k: Tensor, v: Tensor, new: Sequences, past: Tensor) -> "Keys":
        """Add a chunk, (tokens, heads, head_dim), to rows that have seen `past` tokens."""
        held = past if self.forgotten is None else past - self.forgotten.to(past.device)
        level = None  # The one length of all rows, if they have one.
        if new.static or not is_readable(held):
            slots = self.slots + new.width
        else:
            lengths = held.tolist()
            slots = max(map(operator.add, lengths, new.tolist()), default=0)
            level = lengths[0] if new.full and len(set(lengths)) == 1 else None

        keys, values = self._with_room(slots)
        if level is not None:
            keys[:, level:slots], values[:, level:slots] = new.to_rows(k), new.to_rows(v)
        else:
            places = new.owners, new.continued(held, padding_too=True)
            keys.index_put_(places, new.clear(k).to(keys.dtype))
            values.index_put_(places, new.clear(v).to(values.dtype))
        return Keys(keys, values, slots, self.forgotten, self.window)

    def _with_room(self, slots: int) -> tuple[Tensor, Tensor]:
        """The stores if they may be written to and have more than `slots`, or else copies."""
        room, wanted = self.keys.shape[1], slots
        # A store that autograd may have saved has no spare room, so it is never written to.
        if not torch.is_grad_enabled() and is_eager():
            writable = torch.is_inference_mode_enabled() or not self.keys.is_inference()
            if slots < room and writable:
                return self.keys, self.values
            wanted += slots // 2 + 16
        sides = 0, 0, 0, 0, 0, wanted - room
        return F.pad(self.keys, sides), F.pad(self.values, sides)

    def forget(self, lengths: Tensor, window: int) -> "Keys":
        """Drop what later queries cannot see, once that is most of it."""
        if self.slots < 2 * window + 16:
            return self
        first = (lengths - window + 1).clamp(min=0)
        return Keys(*self[:4], window)._cut(first, lengths, window - 1)

    def select(self, rows: Tensor) -> "Keys":
        return select_rows(self, rows)

    def truncate(self, before: Tensor, after: Tensor) -> "Keys | None":
        if self.forgotten is None:
            return self._cut(None, after, max(after.tolist(), default=0))
        first = self.forgotten.to(after.device) * (after > 0)
        if ((first > 0) & (after - first < self.window - 1)).any():
            return None
        return self._cut(first, after, max((after - first).tolist(), default=0))

    def _cut(self, first: Tensor | None, end: Tensor, slots: int) -> "Keys":
        """A copy that holds each row's positions from `first` to `end`, in `slots`."""
        device, held = self.keys.device, end if first is None else end - first
        places = torch.arange(slots, device=device).expand(len(held), slots)
        real = places < held.to(device)[:, None]
        if first is not None:
            gone = 0 if self.forgotten is None else self.forgotten.to(first.device)
            places = (places + (first - gone).to(device)[:, None]) * real
        rows = torch.arange(len(held), device=device)[:, None]
        keys, values = (keep(store[rows, places], real) for store in (self.keys, self.values))
        return Keys(keys, values, slots, first, self.window)


class Context(NamedTuple):
    """What was computed from a context, and a copy of that context to recognise it by."""

    result: Any
    """Batch-first tensors."""
    rows: Tensor
    """The context's real tokens, padded on the right with zeros."""
    mask: Tensor
    given: Stamp = None

    def select(self, rows: Tensor) -> "Context":
        return Context(*select_rows((self.result, self.rows, self.mask), rows))

    def is_from(self, given: Stamp) -> bool:
        if given is None or self.given is None:
            return False
        return (
            given[0] is self.given[0] and given[1] is self.given[1] and given[2:] == self.given[2:]
        )

    def after(self, old: "Context", fresh: Tensor | None) -> "Context":
        """This context, with the `old` result if that still holds. Only `fresh` rows may differ."""
        width = min(self.rows.shape[1], old.rows.shape[1])
        was, now = old.rows[:, :width].flatten(1), self.rows[:, :width].flatten(1)
        same = was == now
        if now.is_floating_point():  # Encoding it again, in another batch, rounds differently.
            size = was.abs() + was.abs().mean(1, keepdim=True)
            same = ~((was - now).abs() > torch.finfo(now.dtype).eps ** 0.5 * size)
        lengths = self.mask.sum(1)
        same = same.all(1) & (lengths == old.mask.sum(1))
        message = (
            "this context is not the one that the cache's past attended to. Use a new KVCache, or "
            "truncate the rows that change to 0. After cache.select(rows), pass context[rows]."
        )
        same_shape = self.rows.shape == old.rows.shape and self.mask.shape == old.mask.shape
        reusable = same_shape and old.result is not None and not torch.is_grad_enabled()
        if reusable and has_values(now):
            reusable = torch.equal(self.mask, old.mask) and torch.equal(self.rows, old.rows)
        elif reusable:  # A graph cannot branch on values, so it allows no change at all.
            same, fresh = same & (self.mask == old.mask).all(1), None
        valid = same if fresh is None else same | fresh.to(same.device)
        mask = self.mask & (check_values(lengths, valid, message) >= 0)[:, None]  # Keeps the check.
        return Context(old.result if reusable else None, self.rows, mask, self.given)


def stamp(context: Tensor, mask: Any) -> Stamp:
    """Enough to tell later that nothing has changed, or None where torch keeps no version."""
    tensors = [each for each in (context, mask) if isinstance(each, Tensor)]
    if is_traced() or any(each.is_inference() for each in tensors):
        return None
    return context, mask, sum(each._version for each in tensors), torch.is_grad_enabled()
