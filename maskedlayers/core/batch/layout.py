"""Where the real tokens are. Left padding, holes, documents and NaN are solved here, once."""

import copy
import operator
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.batch import handouts
from maskedlayers.core.batch.ragged import Ragged
from maskedlayers.core.batch.sequences import Sequences, flatten, keep, spread
from maskedlayers.core.batch.static import Static, closed_up, inverse, real_slots_first
from maskedlayers.core.checks import (
    check_fit,
    check_mask,
    check_sizes,
    check_tokens,
    check_values,
    refuse_old_exporter,
)
from maskedlayers.core.runtime.compiling import eager_operator, uncompiled
from maskedlayers.core.runtime.devices import upload
from maskedlayers.core.runtime.internals import reshaped, unknown_size
from maskedlayers.core.runtime.modes import (
    can_skip,
    has_values,
    is_eager,
    is_onnx_export,
    is_readable,
    is_traced,
)
from maskedlayers.core.runtime.sizes import is_computed, larger, smaller


class Layout:
    """The general form of a mask, which goes wherever a mask goes and always skips the padding.

    It reads `mask`, (batch, time), once. Build it on the host and move it with `to`, and no layer
    waits for the device. With `documents`, (batch, time) integers, a new sequence starts wherever
    the id differs from that of the row's previous real token.

    With `max_tokens`, the mask is never read, and the layers compute that many tokens however many
    are real. Every shape is then fixed, so one CUDA graph or compiled graph skips the padding of
    any mask. More real tokens than that are an error. An ONNX file skips the padding too, but it
    computes the larger of `max_tokens` and the real count, so its inner shapes follow the mask.

    `layout & keep` makes padding of the tokens where the mask `keep` is False. It keeps every
    document, even one that ends up empty.

    >>> layout = Layout(torch.tensor([[1, 1, 1, 0]]), documents=torch.tensor([[7, 7, 8, 8]]))
    >>> layout.lengths, layout.unpack(layout.pack(torch.tensor([[1, 2, 3, 4]])))
    (tensor([2, 1]), tensor([[1, 2, 3, 0]]))
    >>> (layout & torch.tensor([[0, 1, 0, 1]])).lengths
    tensor([1, 0])
    >>> Layout(torch.tensor([[1, 0, 0], [1, 1, 0]]), max_tokens=4).pack(torch.ones(2, 3, 8)).shape
    torch.Size([4, 8])
    """

    shape: tuple[int, int]
    """That of the mask, (batch, time)."""
    has_documents = False
    """Whether it was built with `documents`."""
    sequences: Sequences
    # Each token's slot in the flattened batch. None if the two are in the same order.
    index: Tensor | None = None
    # For the packed row inside a stack, the layout of the batch that the user gave.
    outer: "Layout | None" = None
    # Whether that is a single row. Unflattening to it would make an export rule out a size of one.
    _is_one_row = False
    # After `to`, the layout that stayed on the host.
    host: "Layout | None" = None
    _mask: Tensor | None = None
    _slots: Tensor | None = None

    def __init__(
        self, mask: Tensor | None, *, documents: Tensor | None = None, max_tokens: int | None = None
    ) -> None:
        if max_tokens is not None:
            self._close_up(*_within_bound(mask, documents, max_tokens))
            return
        if mask is None and documents is not None:
            mask = torch.ones_like(documents, dtype=torch.bool)
        mask = check_mask(mask).clone()
        if documents is not None:
            check_tokens(documents, "documents")
            check_fit(documents.shape, documents.device, mask, "documents")
        host = mask if mask.is_meta else mask.cpu()
        if has_values(host) or can_skip(host):
            self._read(host, None if documents is None else documents.cpu())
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
        if documents is not None:  # These are always ragged, so that a compiler meets fewer kinds.
            lengths = _document_lengths(documents.long().flatten()[index], index // max(time, 1))
            width = max(lengths.tolist(), default=0) if eager else time
            self.has_documents = True
            self.index, self.sequences = index, Ragged(lengths, size, width, mask.device)
        elif eager and size == batch * time:
            self.sequences = Sequences(batch, time, mask.device)
        else:
            self.index, self.sequences = index, Ragged(mask.sum(1), size, time, mask.device)

    def _close_up(self, mask: Tensor, max_tokens: int | None = None) -> None:
        """The static path, which reads no value. The real tokens come first, in each row or in all.

        The mask must be known to have at most `max_tokens` real tokens.
        """
        batch, time = self.shape = mask.shape[0], mask.shape[1]
        self._mask = mask
        right_padded = torch.arange(time, device=mask.device) < mask.sum(1, keepdim=True)
        if max_tokens is None:
            firsts = time * torch.arange(batch, device=mask.device)
            self._slots = (closed_up(mask) + firsts[:, None]).flatten()
            self.index, self.sequences = inverse(self._slots), Static(right_padded)
        else:
            size = smaller(larger(max_tokens, 1), batch * time)
            self.index, self.sequences = real_slots_first(mask, size), Static(right_padded, size)

    @property
    def device(self) -> torch.device:
        """Where the inputs that it describes must lie."""
        return self.sequences.device

    @property
    def lengths(self) -> Tensor:
        """The real tokens in each row, or with documents in each of those, in reading order."""
        return self.sequences.device_lengths.clone()

    @property
    def mask(self) -> Tensor:
        """A new bool mask, True at the real tokens. It does not tell documents apart."""
        return handouts.copy_of(self.real, None if self.has_documents else self, self.bound)

    def pack(self, x: Tensor) -> Tensor:
        """(batch, time, ...) to (tokens, ...), as `x[mask]` does. It may be a view of `x`.

        With `max_tokens`, copies of a real token fill the list up. `unpack` drops them.
        """
        return self.sequences.fill_in(self.gather(x))

    def unpack(self, tokens: Tensor) -> Tensor:
        """(tokens, ...) to (batch, time, ...), with zeros at the padding."""
        if self._is_one_row:
            return tokens.unsqueeze(0)
        if self.index is None:
            tokens = self.sequences.clear(tokens) if self.outer is None else tokens
            return torch.unflatten(tokens, 0, self.shape)
        if self._slots is not None:
            slots = keep(tokens.index_select(0, self._slots), self.real.flatten())
        else:
            slots = spread(self.sequences.clear(tokens), self.index, self.shape[0] * self.shape[1])
        if slots.requires_grad and is_eager():  # It may end a user's layer, and so must be no view.
            return reshaped(slots, (*self.shape, *slots.shape[1:]))
        return torch.unflatten(slots, 0, self.shape)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Layout":
        """This layout for inputs on `device`. From the host it never waits."""
        moved = copy.copy(self.host or self)
        moved._move(torch.device(device))
        return moved

    def _move(self, device: torch.device) -> None:
        if device == self.device:
            return
        old, mask = copy.copy(self), upload(self.real, device)
        if self.sequences.has_stand_ins:
            return self._close_up(mask, self.bound)
        self._mask, self.sequences = mask, self.sequences.to(mask.device)
        self.index = None if self.index is None else upload(self.index, device)
        self.host = old if old.device.type == "cpu" else None

    def pin_memory(self) -> "Layout":
        """A copy in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        pinned = copy.copy(self)
        pinned._mask = self.real.pin_memory()
        pinned.index = None if self.index is None else self.index.pin_memory()
        return pinned

    def __and__(self, keep: Tensor) -> "Layout":
        return uncompiled(self._narrowed)(keep)

    __rand__ = __and__

    def _narrowed(self, keep: Tensor) -> "Layout":
        mask = self.real & check_mask(keep, self.real, "keep")
        if self.sequences.is_bounded:
            return from_mask(mask, skip=False, max_tokens=self.bound)
        if not self.has_documents:
            return Layout(mask)
        # The ids number the documents, which loses only the empty ones.
        owners = self.unpack(self.sequences.owners).cpu()
        narrow = Layout(mask.cpu(), documents=owners)
        kept, old = narrow.pack(owners), self.sequences
        lengths = torch.zeros_like(old.lengths).index_add(0, kept, torch.ones_like(kept))
        narrow.sequences = Ragged(lengths, narrow.sequences.size, old.width, narrow.device)
        return narrow.to(self.device)

    # For the layers of this package.

    @property
    def real(self) -> Tensor:
        """`mask`, but no copy."""
        return self.sequences.mask if self._mask is None else self._mask

    @property
    def bound(self) -> int | None:
        """The length of the list of tokens, if `max_tokens` has fixed it."""
        return self.sequences.size if self.sequences.is_bounded else None

    def gather(self, x: Tensor) -> Tensor:
        """`pack`, for code that never looks at the stand-ins."""
        if x.shape[:2] != self.shape:
            check_fit(self.shape, self.device, x, "mask")
        return flatten(x) if self.index is None else flatten(x).index_select(0, self.index)

    def packed(self) -> "Layout":
        """The layout inside a stack: one row of real tokens, for which `pack` is a view."""
        if self.index is None:
            return self
        inner = object.__new__(Layout)
        inner._is_one_row = not self.sequences.lists_all_padding
        inner.shape = (1, self.sequences.size) if inner._is_one_row else self.shape
        inner.sequences, inner.has_documents, inner.outer = self.sequences, self.has_documents, self
        return inner

    def by_row(self) -> "Layout":
        """The same tokens with one sequence in each row: the batch as it was given, if it is so."""
        return in_rows(self.sequences) if self.has_documents else self.outer or self

    def like(self, other: "Layout") -> "Layout":
        """The same tokens, packed if `other` is, and otherwise with one sequence in each row."""
        return self.by_row() if other.outer is None else self.packed()

    def resized(self, lengths: Tensor | None, width: int, size: int | None = None) -> "Layout":
        """The layout after a layer that gives the sequences `lengths`, or else all `width`.

        A layout with a `bound` has one afterwards too, if the layer can tell that new `size`.
        """
        sequences = self.sequences
        if lengths is None:
            return in_rows(Sequences(sequences.count, width, self.device))
        if is_readable(lengths) and not sequences.has_stand_ins:
            return in_rows(Ragged(lengths, int(lengths.sum()), width, self.device)).like(self)
        mask = torch.arange(width, device=self.device) < sequences.put(lengths)[:, None]
        if sequences.is_bounded and size is not None:
            return from_mask(mask, skip=False, max_tokens=size).like(self)
        return from_mask(mask, skip=mask.is_cpu and can_skip(mask)).like(self)

    def __repr__(self) -> str:
        documents = f", documents={self.sequences.count}" if self.has_documents else ""
        bound = "" if self.bound is None else f", max_tokens={self.bound}"
        return f"Layout(shape={self.shape}{documents}{bound}, device='{self.device}')"


Mask: TypeAlias = Tensor | Layout | None


def from_mask(mask: Tensor, skip: bool, max_tokens: int | None = None) -> Layout:
    """The layout of a checked mask. To `skip` its padding, it must be on the host."""
    layout = object.__new__(Layout)
    if skip:
        layout._read(mask)
    else:
        layout._close_up(mask, max_tokens)
    return layout


def in_rows(sequences: Sequences) -> Layout:
    """The layout of `sequences.to_rows`."""
    layout = object.__new__(Layout)
    layout.shape, layout.sequences = (sequences.count, sequences.width), sequences
    layout.index = sequences.slots if isinstance(sequences, Ragged) else None
    return layout


def repack(x: Tensor, source: Layout, target: Layout) -> Tensor:
    """`x`, moved from one layout of its tokens to another."""
    return x if source is target else target.unpack(source.pack(x))


def _within_bound(mask: Any, documents: Tensor | None, max_tokens: int) -> tuple[Tensor, int]:
    """A checked copy of `mask`, and `max_tokens`. No check waits for an accelerator."""
    if documents is not None:
        raise ValueError(
            "max_tokens cannot be used with documents, as their number would still change from "
            "batch to batch. Leave one out, or give each document a row with pad_batch."
        )
    refuse_old_exporter()
    limit = "max_tokens"
    if not is_computed(max_tokens):
        check_sizes(max_tokens=max_tokens)
        max_tokens = operator.index(max_tokens)
        limit = f"max_tokens={max_tokens}"
    mask = check_mask(mask, wait=False)
    if is_onnx_export():  # Most runtimes would let the check below pass, and give a wrong result.
        return mask.clone(), larger(max_tokens, mask.sum().item())
    counts = flatten(mask).long().cumsum(0).view_as(mask) * mask
    message = (
        f"the mask has more real tokens (got {{}}) than {limit}. "
        "Raise max_tokens, or put fewer tokens in the batch."
    )
    # A compiler drops a check whose result is not used, so the new mask is made from this one's.
    return check_values(counts, counts <= max_tokens, message, wait=False) > 0, max_tokens


def _document_lengths(ids: Tensor, rows: Tensor) -> Tensor:
    """From each real token's id and row."""
    # The row after the last token is -1, so that every document ends.
    ends = (ids != F.pad(ids, (0, 1))[1:]) | (rows != F.pad(rows, (0, 1), value=-1)[1:])
    return F.pad(_true_slots(ends) + 1, (1, 0)).diff()


def _true_slots(flags: Tensor) -> Tensor:
    return _nonzero(flags) if is_traced() else flags.nonzero()[:, 0]


@eager_operator("nonzero")
def _nonzero(flags: Tensor) -> Tensor:
    """Unlike torch's own, this does not break the graph when compiled without `fullgraph`."""
    return flags.nonzero()[:, 0].clone(memory_format=torch.contiguous_format)


_nonzero.register_fake(lambda flags: flags.new_empty(unknown_size(), dtype=torch.long))
