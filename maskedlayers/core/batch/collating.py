"""Putting sequences into one batch: a row for each, or several to a row."""

from collections.abc import Iterable, Sequence
from numbers import Real

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.masks import Side, lengths_to_mask, padding_mask
from maskedlayers.core.checks import check_sizes, describe


def pad_batch(
    sequences: Iterable[Tensor | Sequence], *, value: float = 0, side: Side = "right"
) -> tuple[Tensor, Tensor]:
    """Pad tensors, each (time, ...), or lists of ids into one batch. Returns it and its mask.

    >>> tokens, mask = pad_batch([[5], [6, 7]])
    >>> tokens.tolist(), mask.tolist()
    ([[5, 0], [6, 7]], [[True, False], [True, True]])
    """
    rows = _alike(sequences, value)
    lengths = [row.shape[0] for row in rows]
    mask = padding_mask(torch.tensor(lengths), max(lengths, default=0), side)
    if not rows:
        return mask.long(), mask
    if any(row.requires_grad for row in rows):  # The backward pass of pad_sequence is quadratic.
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
    rows = _alike(sequences, value)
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


def _alike(sequences: Iterable[Tensor | Sequence], value: float) -> list[Tensor]:
    """The sequences as tensors that differ only in length."""
    if not isinstance(value, Real):
        raise TypeError(f"value must be a number, got {value!r}. Any will do: the mask hides it.")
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
