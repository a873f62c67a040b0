"""Where the real tokens are. Left padding, holes, empty rows and NaN are solved here, once.

Padding is always cleared by selection, since multiplying by the mask would keep NaN.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.checks import has_values
from maskedlayers.masks import as_mask

# Skipping padding costs operator calls. With fewer multiply-adds than this behind each of them,
# computing the padding is cheaper than avoiding it.
MIN_WORK = 500_000


def is_readable(mask: Tensor) -> bool:
    """Whether to branch on the values of `mask`. On an accelerator that would stall the queue."""
    return has_values(mask) and mask.is_cpu


class Layout:
    """Turns a padded batch into a flat list of tokens, and back.

    The list holds only the real tokens where the mask can be read and skipping pays: the *packed*
    path. Otherwise it holds every slot, with the padding zeroed: the *static* path.

    Args:
        grouped: order the list by row length, for a layer that works on whole rows.
        width: that of the result, where it dwarfs the width of `x`.

    Attributes:
        mask: checked and bool, (batch, time).
        static: whether the list may hold padding.
        index: each token's slot in the flattened batch; None if every slot is in the list.
        groups: if `grouped` and not `static`, the list as runs of equal rows, `(rows, length)`.
    """

    def __init__(
        self, x: Tensor, mask: Tensor | None, *, grouped: bool = False, width: int = 0
    ) -> None:
        self.mask = as_mask(mask, x)
        self.index: Tensor | None = None
        batch, time = self.mask.shape
        self.groups, self.static = [(batch, time)], False
        readable = is_readable(self.mask)
        if mask is None or (readable and self.mask.all()):
            return
        if not readable or not _pays(x, width, grouped):
            self.static = True
        elif not grouped:
            self.index = self.mask.flatten().nonzero()[:, 0]
        else:
            lengths, rows = self.mask.sum(1).sort(stable=True)
            row, slot = self.mask.index_select(0, rows).nonzero(as_tuple=True)
            self.index = rows.index_select(0, row) * time + slot
            lengths, counts = lengths.unique_consecutive(return_counts=True)
            self.groups = list(zip(counts.tolist(), lengths.tolist(), strict=True))

    @property
    def real(self) -> Tensor | None:
        """Which tokens of the list are real, (tokens,); None if all are."""
        return self.mask.flatten() if self.static else None

    def pack(self, x: Tensor) -> Tensor:
        """(batch, time, ...) to (tokens, ...), which may be a view of `x`."""
        if self.index is not None:
            return x.flatten(0, 1).index_select(0, self.index)
        return self._clear(x).flatten(0, 1)

    def unpack(self, tokens: Tensor) -> Tensor:
        """(tokens, ...) to (batch, time, ...), with zeros at the padding."""
        return self._clear(self.spread(tokens))

    def spread(self, tokens: Tensor) -> Tensor:
        """Like `unpack`, but the static path keeps what it computed from its zeroed padding."""
        if self.index is not None:
            slots = tokens.new_zeros(self.mask.numel(), *tokens.shape[1:])
            tokens = slots.index_add_(0, self.index, tokens)  # Twice as fast as index_copy_.
        return tokens.reshape(*self.mask.shape, *tokens.shape[1:])

    def split(self, tokens: Tensor) -> list[Tensor]:
        """(tokens, ...) to one (rows, length, ...) view, free of padding, for each group."""
        parts = tokens.split([rows * length for rows, length in self.groups])
        return [part.unflatten(0, group) for part, group in zip(parts, self.groups, strict=True)]

    def repeat(self, values: Tensor) -> Tensor:
        """(batch, dim) to (tokens, dim): each token gets the values of its row."""
        batch, time = self.mask.shape
        if self.index is not None:
            return values.index_select(0, self.index // time)
        return values[:, None].expand(batch, time, values.shape[1]).flatten(0, 1)

    def _clear(self, x: Tensor) -> Tensor:
        if not self.static:
            return x
        return torch.where(self.mask[(...,) + (None,) * (x.ndim - 2)], x, x.new_zeros(()))


def _pays(x: Tensor, width: int, grouped: bool) -> bool:
    batch, time = x.shape[:2]
    work = x.numel() * (x.shape[-1] + width + time * grouped)
    calls = min(batch, time) if grouped else 4  # One for each distinct length, or a few in all.
    return work >= MIN_WORK * calls


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """A copy of `x`, (batch, time, ...), with zeros at the padding, whatever was stored there.

    >>> zero_padding(torch.tensor([[1.0, float("nan")]]), torch.tensor([[1, 0]]))
    tensor([[1., 0.]])
    """
    layout = Layout(x, mask)
    if layout.index is not None:
        return layout.unpack(layout.pack(x))  # Several times as fast as torch.where.
    return layout._clear(x) if layout.static else x.clone()


def ordinary_token(x: Tensor) -> Tensor:
    """A (dim,) filler for where zeros would be singular: positive, and not constant."""
    return torch.linspace(0.25, 0.75, x.shape[-1], device=x.device).to(x.dtype)


def real_rows(x: Tensor, mask: Tensor) -> tuple[Tensor, ...] | None:
    """Each row's real tokens, as views if right-padded. None if a call a row would not pay."""
    # Reading an element costs about as much as 32 multiply-adds in a matrix product.
    if not is_readable(mask) or not x.numel() or 32 * x[0].numel() < MIN_WORK:
        return None
    lengths = mask.sum(1).tolist()
    if not _is_closed(mask):
        return x.flatten(0, 1).index_select(0, mask.flatten().nonzero()[:, 0]).split(lengths)
    time = mask.shape[1]
    return x.flatten(0, 1).split([size for n in lengths for size in (n, time - n)])[::2]


def slide(
    window: Callable[[Tensor], Tensor], x: Tensor, lengths: Tensor, size: int, stride: int
) -> Tensor:
    """`window(x)` for a sliding window, defined only where it lies within a row's `lengths`.

    Where skipping pays, the rows are laid end to end and pass through as one.
    """
    if not is_readable(lengths):
        return window(x)
    rows = F.pad(x, (0, 0, 0, -x.shape[1] % stride)) if x.shape[1] % stride else x
    spans = lengths + -lengths % stride  # Whole strides, so that each row starts a window.
    layout = Layout(rows, torch.arange(rows.shape[1], device=x.device) < spans[:, None])
    if layout.index is None:
        return window(x)
    line = window(F.pad(layout.pack(rows), (0, 0, 0, size))[None])[0]
    return layout.spread(line.repeat_interleave(stride, 0)[: len(layout.index)])[:, ::stride]


def close_up(x: Tensor, mask: Tensor) -> Tensor:
    """Move each row's real tokens to the left, in order, with zeros after them."""
    x = zero_padding(x, mask)
    if _is_closed(mask):
        return x
    slots = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    return _take(x, torch.zeros_like(slots).scatter(1, _closed_slots(mask), slots))


def reopen(x: Tensor, mask: Tensor) -> Tensor:
    """Undo `close_up`: tokens return to their slots, with zeros at the padding."""
    return zero_padding(x if _is_closed(mask) else _take(x, _closed_slots(mask)), mask)


def _is_closed(mask: Tensor) -> bool:
    return is_readable(mask) and not (mask[:, 1:] > mask[:, :-1]).any()


def _closed_slots(mask: Tensor) -> Tensor:
    """Where closing up sends each slot: a permutation of each row, with the padding last."""
    real = mask.long()
    return torch.where(mask, real.cumsum(1), real.sum(1, keepdim=True) + (1 - real).cumsum(1)) - 1


def _take(x: Tensor, slots: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device)[:, None], slots]
