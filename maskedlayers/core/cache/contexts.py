"""What was computed from a context, and how to tell whether a later context is the same one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.checks import check_values
from maskedlayers.core.runtime.devices import upload
from maskedlayers.core.runtime.modes import can_wait_for, is_traced

Stamp = tuple[Tensor, Mask, int, bool] | None

_ANOTHER = (
    "this context is not the one that the cache's past attended to. Use a new KVCache, or "
    "truncate the rows that change to 0. After cache.select(rows), pass context[rows]."
)


def stamp(context: Tensor, mask: Mask) -> Stamp:
    """Enough to tell later that nothing has changed, or None where torch keeps no version."""
    tensors = [each for each in (context, mask) if isinstance(each, Tensor)]
    if is_traced() or any(each.is_inference() for each in tensors):
        return None
    return context, mask, sum(each._version for each in tensors), torch.is_grad_enabled()


class Context(NamedTuple):
    """A result, and a copy of the context that it came from. Layers share that copy."""

    result: Any
    """Batch-first tensors, or None if they must be computed again."""
    rows: Tensor
    """The context's real tokens, padded on the right with zeros."""
    mask: Tensor
    given: Stamp = None

    def is_from(self, given: Stamp) -> bool:
        if given is None or self.given is None:
            return False
        same_objects = given[0] is self.given[0] and given[1] is self.given[1]
        return same_objects and given[2:] == self.given[2:]

    def followed_by(self, new: "Context", fresh: Tensor) -> tuple["Context", bool]:
        """`new`, checked to differ only in `fresh` rows, and whether the result still holds."""
        alike = new.rows.shape == self.rows.shape and new.mask.shape == self.mask.shape
        alike = alike and self.result is not None and not torch.is_grad_enabled()
        if alike and not can_wait_for(new.mask):  # A graph cannot branch, so nothing may change.
            return new._checked(self._same_rows(new) & (new.mask == self.mask).all(1)), True
        if alike and bool((new.mask == self.mask).all() & (new.rows == self.rows).all()):
            return new, True
        return new._checked(self._same_rows(new) | upload(fresh, new.mask.device)), False

    def _same_rows(self, new: "Context") -> Tensor:
        width = min(new.rows.shape[1], self.rows.shape[1])
        was, now = self.rows[:, :width].flatten(1), new.rows[:, :width].flatten(1)
        same = was == now
        if now.is_floating_point():  # Encoding it again, in another batch, rounds differently.
            rounding = max(torch.finfo(each.dtype).eps for each in (was, now)) ** 0.5
            same = ~((was - now).abs() > rounding * (was.abs() + was.abs().mean(1, keepdim=True)))
        return same.all(1) & (new.mask.sum(1) == self.mask.sum(1))

    def _checked(self, valid: Tensor) -> "Context":
        # A compiler drops a check whose result is not used, so the mask depends on this one.
        passed = check_values(valid.long(), valid, _ANOTHER) > 0
        return Context(None, self.rows, self.mask & passed[:, None])


def copy_of(context: Tensor, layout: Layout) -> Context:
    """A `Context` with no result yet."""
    rows = layout.sequences.to_rows(layout.gather(context.detach())).clone()
    return Context(None, rows, layout.by_row().real.clone())
