"""Reducing each sequence of a batch, or cutting it out, without first gathering its tokens."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.ragged import Ragged
from maskedlayers.core.batch.sequences import amax, flatten, keep
from maskedlayers.core.runtime.modes import is_exported, is_readable, is_traced

# From this many elements in a sequence on, a CPU finds maxima faster one sequence at a time.
_LONG = 4096


def split(x: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """Each sequence's tokens: views of `x`, unless there are holes. The lengths are read."""
    lengths = layout.sequences.tolist()
    if layout.index is not None and layout.index.is_cpu and all(lengths):
        first, last = (layout.index[layout.sequences.end(last)] for last in (False, True))
        if torch.equal(last + 1 - first, layout.sequences.lengths):
            edges = torch.stack([first, last + 1], 1).flatten().tolist()
            cuts = pairwise([0, *edges, math.prod(layout.shape)])
            return flatten(x).split([end - start for start, end in cuts])[1::2]
    return layout.pack(x).split(lengths)


def total(x: Tensor, layout: Layout) -> Tensor:
    """(batch, time, dim) to (sequences, dim), in at least float32."""
    if isinstance(layout.sequences, Ragged):
        return layout.sequences.sum(flatten(x), layout.index)
    return layout.sequences.sum(layout.gather(x))


def maximum(x: Tensor, layout: Layout) -> Tensor:
    """(batch, time, dim) to (sequences, dim)."""
    sequences = layout.sequences
    ragged = isinstance(sequences, Ragged) and is_readable(x)
    if ragged and sequences.size * x.shape[2] > _LONG * sequences.count:
        return torch.stack([amax(piece) for piece in split(x, layout)])
    return sequences.max(layout.gather(x))


def end(x: Tensor, layout: Layout, last: bool) -> Tensor:
    """Each sequence's first or last token, without reading the others."""
    if layout.sequences.is_even and not is_exported() and x.shape[1] > 0:  # As when decoding.
        return x[:, -1 if last else 0].clone()
    slots = layout.sequences.end(last)
    if layout.index is not None:  # An empty sequence needs something to point at.
        slots = F.pad(layout.index, (0, 1)).index_select(0, slots)
    return layout.sequences.unless_empty(_tokens_at(x, slots))


def token_at(x: Tensor, times: Tensor, has_one: Tensor) -> Tensor:
    """Each row's token at its own time, (batch, dim), or zeros unless the row `has_one`."""
    firsts = x.shape[1] * torch.arange(x.shape[0], device=x.device)
    return keep(_tokens_at(x, (firsts + times) * has_one), has_one)


def _tokens_at(x: Tensor, slots: Tensor) -> Tensor:
    tokens = flatten(x)
    if is_traced() or len(tokens) == 0:  # Slot 0 must exist, even in an empty batch.
        tokens = F.pad(tokens, (0, 0, 0, 1))
    return tokens.index_select(0, slots)
