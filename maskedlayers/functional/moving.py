"""Moving tokens within their own sequences, past any holes and never into another document."""

import torch
from torch import Tensor

from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import as_layout_now
from maskedlayers.core.batch.sequences import take_slots
from maskedlayers.core.cache.steps import refuse_in_a_step
from maskedlayers.core.checks import check_batch, check_fill, check_sizes


def masked_shift(x: Tensor, mask: Mask, steps: int = 1, value: float = 0) -> Tensor:
    """Give each real token of `x`, (batch, time, ...), the one `steps` real tokens before it.

    With negative `steps`, it gets one that comes after it. Where its sequence has no such token,
    it gets `value`. So does the padding, so labels that are shifted with -100 are safe to score.

    >>> masked_shift(torch.tensor([[1, 9, 2, 3]]), torch.tensor([[1, 0, 1, 1]]), -1, -100)
    tensor([[   2, -100,    3, -100]])
    """
    check_sizes(-(2**62), steps=steps)
    layout = _layout_for("masked_shift", x, mask)
    check_fill(value, x)
    sequences = layout.sequences
    wanted = sequences.positions - steps
    exists = (wanted >= 0) & (wanted < sequences.repeat(sequences.device_lengths))
    sources = torch.arange(sequences.size, device=x.device) - steps
    return _taken(x, layout, sources, exists, value)


def masked_flip(x: Tensor, mask: Mask) -> Tensor:
    """Reverse each sequence of `x`, (batch, time, ...), within its own slots. Padding gets zeros.

    >>> masked_flip(torch.tensor([[1, 9, 2, 3]]), torch.tensor([[1, 0, 1, 1]]))
    tensor([[3, 0, 2, 1]])
    """
    layout = _layout_for("masked_flip", x, mask)
    sequences = layout.sequences
    sources = sequences.repeat(sequences.end(last=True)) - sequences.positions
    return _taken(x, layout, sources, torch.ones_like(sources, dtype=torch.bool), 0)


def _layout_for(name: str, x: Tensor, mask: Mask) -> Layout:
    refuse_in_a_step(name)
    check_batch(x)
    return as_layout_now(mask, x)


def _taken(x: Tensor, layout: Layout, sources: Tensor, exists: Tensor, value: float) -> Tensor:
    """Each token gets the one at its place `sources` in the list, if that `exists`."""
    exists = layout.sequences.clear(exists.long())
    # The slots' numbers are moved first, so that `x` itself is gathered only once.
    numbers = torch.arange(1, x.shape[0] * x.shape[1] + 1, device=x.device)
    own = layout.gather(torch.unflatten(numbers, 0, layout.shape))
    return take_slots(x, layout.unpack(own.index_select(0, sources * exists) * exists), value)
