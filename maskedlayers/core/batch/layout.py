"""Where the real tokens are. Left padding, holes, documents and NaN are solved here, once."""

import copy
import math
from itertools import pairwise
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._library.fake_impl import allocate_size

from maskedlayers.core.batch.sequences import Sequences, flatten, keep, with_stand_ins
from maskedlayers.core.checks import check_batch, check_fit, check_mask, check_tokens
from maskedlayers.core.modes import can_skip, eager_operator, has_values, is_eager, is_traced


class Layout:
    """The general form of a mask, which goes wherever a mask goes and always skips the padding.

    It reads `mask`, (batch, time), once. Build it on the host and move it with `to`, and no layer
    waits for the device. With `documents`, (batch, time) integers, a new sequence starts wherever
    the id differs from that of the row's previous real token.

    >>> layout = Layout(torch.tensor([[1, 1, 1, 0]]), documents=torch.tensor([[7, 7, 8, 8]]))
    >>> layout.lengths, layout.unpack(layout.pack(torch.tensor([[1, 2, 3, 4]])))
    (tensor([2, 1]), tensor([[1, 2, 3, 0]]))
    """

    shape: tuple[int, int]
    sequences: Sequences
    index: Tensor | None = None
    """Each token's slot in the flattened batch. None if the two are in the same order."""
    has_documents = False
    outer: "Layout | None" = None
    """For the inside of a stack, the layout of the batch that was packed."""
    host: "Layout | None" = None
    """After `to`, the layout that stayed on the host."""
    _mask: Tensor | None = None
    _slots: Tensor | None = None

    def __init__(self, mask: Tensor | None, *, documents: Tensor | None = None) -> None:
        if mask is None and documents is not None:
            mask = torch.ones_like(documents, dtype=torch.bool)
        mask = check_mask(mask).clone()
        if documents is not None:
            check_tokens(documents, "documents")
            check_fit(documents.shape, documents.device, mask, "documents")
        host = mask if mask.is_meta else mask.cpu()
        if has_values(host) or can_skip(host):
            self._read(host, None if documents is None else documents.cpu())
            if not mask.is_cpu:
                self._move(mask.device)
        elif documents is None:
            self._close_up(mask)
        else:
            raise ValueError(
                "documents cannot be read here: on the meta device, under torch.func or while "
                "exporting. Build the Layout outside, on the CPU, or give each document a row."
            )

    def _read(self, mask: Tensor, documents: Tensor | None = None) -> None:
        batch, time = self.shape = mask.shape[0], mask.shape[1]
        self._mask, index = mask, _true_slots(mask.flatten())
        size, eager = index.shape[0], not is_traced()
        # Documents are always ragged, so that a compiler meets fewer kinds of layout.
        full = eager and documents is None and size == batch * time
        self.index = None if full else index
        if documents is None:
            lengths, width = mask.sum(1), time
        else:
            lengths = _document_lengths(documents.long().flatten()[index], index // max(time, 1))
            self.has_documents, width = True, max(lengths.tolist(), default=0) if eager else time
        if full:
            self.sequences = Sequences(batch, time, mask.device)
        else:
            self.sequences = Sequences(lengths.shape[0], width, mask.device, lengths, size)

    def _close_up(self, mask: Tensor) -> None:
        """The static path: each row's slots are permuted, so that its real tokens come first."""
        batch, time = self.shape = mask.shape[0], mask.shape[1]
        real, slots = mask.long(), torch.arange(batch * time, device=mask.device)
        lengths = real.sum(1)
        closed = torch.where(mask, real.cumsum(1), lengths[:, None] + (1 - real).cumsum(1)) - 1
        self._slots = (closed + time * torch.arange(batch, device=mask.device)[:, None]).flatten()
        self._mask, self.index = mask, torch.zeros_like(self._slots).scatter(0, self._slots, slots)
        self.sequences = Sequences(batch, time, mask.device, lengths)

    @property
    def device(self) -> torch.device:
        return self.sequences.device

    @property
    def lengths(self) -> Tensor:
        """The real tokens in each row, or with documents in each of those, in reading order."""
        return self.sequences.put(self.sequences.lengths).clone()

    @property
    def mask(self) -> Tensor:
        """True at the real tokens, (batch, time). It does not tell documents apart."""
        if self._mask is not None:
            return self._mask
        if self.sequences.static or self.index is not None:
            return self.sequences.mask
        return torch.ones(self.shape, dtype=torch.bool, device=self.device)

    def pack(self, x: Tensor) -> Tensor:
        """(batch, time, ...) to (tokens, ...), as `x[mask]` does. It may be a view of `x`."""
        if x.shape[:2] != self.shape:
            as_layout(self, x)
        tokens = flatten(x)
        if self.index is not None:
            tokens = tokens.index_select(0, self.index)
        if self.sequences.static:
            return with_stand_ins(tokens, self.sequences.mask.flatten())
        return tokens

    def unpack(self, tokens: Tensor) -> Tensor:
        """(tokens, ...) to (batch, time, ...), with zeros at the padding."""
        if self._slots is not None:
            tokens = keep(tokens.index_select(0, self._slots), self.mask.flatten())
        elif self.index is not None:
            slots = tokens.new_zeros(self.shape[0] * self.shape[1], *tokens.shape[1:])
            tokens = slots.index_add_(0, self.index, tokens)  # Twice as fast as index_copy_.
        return torch.unflatten(tokens, 0, self.shape)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each sequence's tokens: views of `x`, unless there are holes. Not static or traced."""
        lengths = self.sequences.tolist()
        if self.index is not None and self.index.is_cpu and all(lengths):
            ends = self.sequences.lengths.cumsum(0)
            first, after = self.index[ends - self.sequences.lengths], self.index[ends - 1] + 1
            if torch.equal(after - first, self.sequences.lengths):
                cuts = [
                    0,
                    *torch.stack([first, after], 1).flatten().tolist(),
                    math.prod(self.shape),
                ]
                return flatten(x).split([end - start for start, end in pairwise(cuts)])[1::2]
        return self.pack(x).split(lengths)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Layout":
        """This layout for inputs on `device`. What the layers need to read stays on the host."""
        moved = copy.copy(self.host or self)
        moved._move(device, non_blocking)
        return moved

    def _move(self, device: torch.device | str | int, non_blocking: bool = False) -> None:
        old, host = self.sequences, copy.copy(self)
        self._mask = self.mask.to(device, non_blocking=non_blocking)
        device = self._mask.device
        if old.static:
            self._close_up(self._mask)
        elif device != old.device:
            lengths, size = (old.lengths, old.size) if old.ragged else (None, None)
            self.sequences = Sequences(old.count, old.width, device, lengths, size)
            self.host = host if old.device.type == "cpu" else None
            if self.index is not None:
                self.index = self.index.to(device, non_blocking=non_blocking)

    def pin_memory(self) -> "Layout":
        """A copy in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        pinned = copy.copy(self)
        pinned._mask = self.mask.pin_memory()
        pinned.index = None if self.index is None else self.index.pin_memory()
        return pinned

    def packed(self) -> "Layout":
        """The layout inside a stack: one row of real tokens, for which `pack` is a view."""
        if self.index is None:
            return self
        inner = _blank()
        inner.shape = self.shape if self.sequences.static else (1, self.sequences.size)
        inner.sequences, inner.has_documents, inner.outer = self.sequences, self.has_documents, self
        return inner

    def by_row(self) -> "Layout":
        """The same tokens with one sequence in each row: the batch as it was given, if it is so."""
        if not self.has_documents:
            return self.outer or self
        return padded_layout(self.sequences)

    def like(self, other: "Layout") -> "Layout":
        """The same tokens, packed if `other` is, and otherwise with one sequence in each row."""
        return self.by_row() if other.outer is None else self.packed()

    def resized(self, lengths: Tensor | None, width: int) -> "Layout":
        """The layout after a layer that gives the sequences `lengths`, or else all `width`."""
        count = self.sequences.count
        if lengths is None:
            return padded_layout(Sequences(count, width, self.device))
        if not self.sequences.static and has_values(lengths) and lengths.is_cpu:
            layout = padded_layout(
                Sequences(count, width, self.device, lengths, int(lengths.sum()))
            )
        else:
            mask = torch.arange(width, device=self.device) < self.sequences.put(lengths)[:, None]
            layout = as_layout(mask, mask)
        return layout.like(self)

    def __repr__(self) -> str:
        documents = f", documents={self.sequences.count}" if self.has_documents else ""
        return f"Layout(shape={self.shape}{documents}, device='{self.device}')"


Mask: TypeAlias = Tensor | Layout | None


def as_layout(mask: Mask, x: Tensor, *, name: str = "mask") -> Layout:
    """Check `mask` against `x`, (batch, time, ...), and read it once. A `Layout` passes through.

    Where reading is not free, as on a GPU, the layout keeps every slot: `pack` then gives copies of
    a real token in place of the padding. `name` is what an error calls the mask.

    >>> as_layout(torch.tensor([[1, 1, 0]]), torch.zeros(1, 3, 8)).lengths
    tensor([2])
    """
    check_batch(x)
    if isinstance(mask, Layout):
        if mask.outer is not None and torch.compiler.is_dynamo_compiling():
            torch._check(x.shape[1] == mask.shape[1])  # The compiler may have two names for it.
        check_fit(mask.shape, mask.sequences.device, x, name)
        return mask
    if mask is None:
        return padded_layout(Sequences(x.shape[0], x.shape[1], x.device))
    mask, layout = check_mask(mask, x, name), _blank()
    if can_skip(mask):
        layout._read(mask)
        return layout
    if is_eager() and hasattr(mask, "_stands_for"):
        known, version = mask._stands_for
        if version == mask._version:
            return known
    layout._close_up(mask)
    return layout


def mask_for_hooks(layout: Layout) -> Tensor:
    """The bool mask, from which `as_layout` gets back to `layout` without reading the device."""
    if layout.sequences.static or not is_eager() or layout.device.type == "cpu":
        return layout.mask
    with torch.inference_mode(False):  # An inference tensor cannot tell if a hook has changed it.
        mask: Any = layout.mask.clone()
    mask._stands_for = layout, mask._version
    return mask


def padded_layout(sequences: Sequences) -> Layout:
    """The layout of `sequences.to_rows`."""
    layout = _blank()
    layout.shape, layout.sequences = (sequences.count, sequences.width), sequences
    if sequences.ragged:
        layout.index = sequences.owners * sequences.width + sequences.positions
    return layout


def repack(x: Tensor, source: Layout, target: Layout) -> Tensor:
    """`x`, moved from one layout of its tokens to another."""
    return x if source is target else target.unpack(source.pack(x))


def _document_lengths(ids: Tensor, rows: Tensor) -> Tensor:
    """From each real token's id and row."""
    # The row after the last token is -1, so that every document ends.
    ends = (ids != F.pad(ids, (0, 1))[1:]) | (rows != F.pad(rows, (0, 1), value=-1)[1:])
    return F.pad(_true_slots(ends) + 1, (1, 0)).diff()


def _blank() -> Layout:
    return object.__new__(Layout)


def _true_slots(flags: Tensor) -> Tensor:
    return _nonzero(flags) if is_traced() else flags.nonzero()[:, 0]


@eager_operator("nonzero")
def _nonzero(flags: Tensor) -> Tensor:
    """Unlike torch's own, this does not break the graph when compiled without `fullgraph`."""
    return flags.nonzero()[:, 0].clone(memory_format=torch.contiguous_format)


@_nonzero.register_fake
def _(flags: Tensor) -> Tensor:
    return flags.new_empty(allocate_size(torch.library.get_ctx()._shape_env), dtype=torch.long)
