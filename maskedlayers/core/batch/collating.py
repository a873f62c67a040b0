"""Putting sequences into a padded or a packed batch, joining batches, and taking them apart."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.masks import Side, as_mask, lengths_to_mask, padding_mask
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.batch.sequences import flatten, take_slots
from maskedlayers.core.batch.static import closed_up, inverse
from maskedlayers.core.checks import check_fill, check_sizes, describe
from maskedlayers.core.runtime.modes import can_wait_for


def pad_batch(
    sequences: Iterable[Tensor | Sequence],
    max_length: int | None = None,
    *,
    value: float = 0,
    side: Side = "right",
) -> tuple[Tensor, Tensor]:
    """Pad tensors, each (time, ...), or lists of ids into one batch. Returns it and its mask.

    The batch is as wide as its longest sequence, or else exactly `max_length`. A longer sequence is
    then an error, and is never cut.

    >>> tokens, mask = pad_batch([[5], [6, 7]])
    >>> tokens.tolist(), mask.tolist()
    ([[5, 0], [6, 7]], [[True, False], [True, True]])
    """
    rows = _alike(sequences)
    check_fill(value, rows[0] if rows else None)
    lengths = [row.shape[0] for row in rows]
    width = longest = max(lengths, default=0)
    if max_length is not None:
        check_sizes(0, max_length=max_length)
        width = max_length
        if longest > width:
            raise ValueError(
                f"sequence {lengths.index(longest)} has {longest} tokens, more than "
                f"max_length={width}. Cut it, or raise max_length."
            )
    mask = padding_mask(torch.tensor(lengths), width, side)
    if not rows:
        return mask.long(), mask
    # pad_sequence takes no width, and its backward pass is quadratic.
    if width > longest or any(row.requires_grad for row in rows):
        batch = rows[0].new_full((*mask.shape, *rows[0].shape[1:]), value)
        batch[mask] = torch.cat(rows)
    else:
        batch = pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)
    return batch, mask.to(batch.device)


def pack_batch(
    sequences: Iterable[Tensor | Sequence], max_length: int | None = None, *, value: float = 0
) -> tuple[Tensor, Layout]:
    """Lay sequences end to end, in order and uncut, in rows of `max_length`, or else in one row.

    Returns the batch, padded with `value`, and its `Layout`.

    >>> tokens, layout = pack_batch([[1, 2], [3], [4, 5]], 4)
    >>> tokens.tolist(), layout.lengths.tolist()
    ([[1, 2, 3, 0], [4, 5, 0, 0]], [2, 1, 2])
    """
    rows = _alike(sequences)
    check_fill(value, rows[0] if rows else None)
    lengths = [len(row) for row in rows]
    if max_length is not None:
        check_sizes(max_length=max_length)
    width = sum(lengths) if max_length is None else max_length
    filled: list[int] = []
    for i, length in enumerate(lengths):
        if not 0 < length <= width:
            fix = "Cut it, or raise max_length." if length else "Drop it, and its label with it."
            raise ValueError(f"sequence {i} has {length} tokens; it needs 1 to {width}. {fix}")
        if not filled or filled[-1] + length > width:
            filled.append(0)
        filled[-1] += length

    mask = lengths_to_mask(filled, width)
    documents = torch.zeros_like(mask, dtype=torch.long)
    documents[mask] = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long))
    tokens = torch.cat(rows) if rows else documents.flatten()
    batch = tokens.new_full((*mask.shape, *tokens.shape[1:]), value)
    batch[mask] = tokens
    return batch, Layout(mask, documents=documents).to(batch.device)


def unpad_batch(x: Tensor, mask: Mask) -> list[Tensor]:
    """Each sequence's real tokens, copied out of `x`, (batch, time, ...), in reading order.

    >>> unpad_batch(torch.tensor([[5, 0], [6, 7]]), torch.tensor([[1, 0], [1, 1]]))
    [tensor([5]), tensor([6, 7])]
    """
    layout = as_layout(mask, x)
    read = layout.sequences.read()
    tokens = layout.sequences.convert(layout.gather(x), read)
    return list((tokens.clone() if read.is_even else tokens).split(read.tolist()))


def join_batches(
    *batches: tuple[Tensor, Mask], side: Side = "right", value: float = 0
) -> tuple[Tensor, Tensor]:
    """Join batches, each a pair `(x, mask)`, along time. Returns such a pair.

    Each row holds the real tokens of its parts in turn, with no holes, and is padded on `side` with
    `value`. With one batch, this closes its holes or changes its side. The result is as wide as its
    longest row. In traced code, where that is unknown, it is as wide as all the parts together.

    >>> tokens, mask = join_batches(pad_batch([[1, 2, 3], [4]]), pad_batch([[5], [6, 7]]))
    >>> tokens.tolist()
    [[1, 2, 3, 5], [4, 6, 7, 0]]
    """
    masks = [_mask_of(batch, batches[0], number) for number, batch in enumerate(batches)]
    if not masks:
        raise TypeError("join_batches needs at least one batch: a pair (x, mask)")
    x, real = torch.cat([x for x, _ in batches], dim=1), torch.cat(masks, dim=1)
    check_fill(value, x)
    lengths = real.sum(1)
    width = max(lengths.tolist(), default=0) if can_wait_for(real) else real.shape[1]
    mask = padding_mask(lengths, width, side)
    # The n-th real slot of the result takes the n-th real slot of the parts.
    ranks = (flatten(mask).long().cumsum(0) - 1).clamp(min=0)
    slots = inverse(closed_up(flatten(real))).index_select(0, ranks)
    return take_slots(x, (torch.unflatten(slots, 0, mask.shape) + 1) * mask, value), mask


def _mask_of(batch: Any, first: Any, number: int) -> Tensor:
    """That of one of `join_batches`' batches, once it is known to go with the `first`."""
    if not isinstance(batch, (tuple, list)) or len(batch) != 2:
        raise TypeError(f"batch {number} must be a pair (x, mask), got {describe(batch)}")
    (x, mask), other = batch, first[0]
    if isinstance(mask, Layout) and mask.has_documents:
        raise ValueError(
            f"batch {number} has documents, but join_batches joins whole rows. Give each document "
            "a row first: pad_batch(unpad_batch(x, layout))."
        )
    real = as_mask(mask, x)

    def both() -> str:
        return f"batch 0 is {describe(other)}, and batch {number} is {describe(x)}"

    if x.is_floating_point() != other.is_floating_point():
        raise TypeError(f"ids cannot be joined to floats: {both()}. Embed the ids first.")
    if (x.shape[0], x.shape[2:], x.device) != (other.shape[0], other.shape[2:], other.device):
        raise ValueError(f"batches must be on one device, and differ only in time: {both()}")
    return real


def _alike(sequences: Iterable[Tensor | Sequence]) -> list[Tensor]:
    """The sequences as tensors that differ only in length."""
    sequences = list(sequences)
    rows = [each if isinstance(each, Tensor) else torch.as_tensor(each) for each in sequences]
    kinds = {(row.shape[1:], row.ndim, row.dtype, row.device) for row in rows}
    if len(kinds) == 1 and rows[0].ndim > 1:
        return rows
    if any(row.ndim == 0 for row in rows):
        raise ValueError("sequences holds a single number. For one sequence pass [sequence].")
    # An empty list has no dtype or width of its own: torch would call it float32.
    known = [row for row in rows if row.shape != (0,)]
    known = known or [each for each in sequences if isinstance(each, Tensor)]
    known = known or [torch.zeros(0, dtype=torch.long)]
    first, dtype = known[0], known[0].dtype
    for row in known:
        if row.shape[1:] != first.shape[1:] or row.device != first.device:
            raise ValueError(
                f"sequences may differ only in length, their first axis; got {describe(first)} "
                f"on {first.device} and {describe(row)} on {row.device}"
            )
        if row.dtype != dtype:
            dtype = torch.promote_types(dtype, row.dtype)
    if dtype in (torch.uint16, torch.uint32):  # Common for stored ids; torch barely has them.
        dtype = torch.long
    return [(first[:0] if row.shape == (0,) else row).to(dtype) for row in rows]
