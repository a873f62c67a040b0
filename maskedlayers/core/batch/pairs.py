"""Inputs with a value for each pair of slots in a row, (batch, time, time, ...)."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.sequences import keep


class SharedPairs:
    """Stands for such an input during one call of a stack, whose layers then gather it only once.

    Each gather has a gradient of the input's full size. Only our own layers may be given this.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._gathered: dict[Hashable, Any] = {}

    def memo(self, name: Hashable, gather: Callable[[], Any]) -> Any:
        """`gather()`, for the first layer that asks."""
        if name not in self._gathered:
            self._gathered[name] = gather()
        return self._gathered[name]


def plain(value: Any) -> Any:
    """The input as the caller gave it."""
    return value.values if isinstance(value, SharedPairs) else value


def places_of(layout: Layout) -> Tensor:
    """Each token's row and time in the batch that the user gave, (tokens, 2)."""
    batch = layout.outer or layout
    rows, times = (torch.arange(size, device=layout.device) for size in batch.shape)
    zeros = rows.new_zeros(batch.shape)  # With `expand`, an export could fix a batch of one row.
    return batch.gather(torch.stack([zeros + rows[:, None], zeros + times], dim=2))


def pairs_in_rows(values: Tensor, layout: Layout) -> Tensor:
    """Each sequence's own pairs, (sequences, width, width, ...), with zeros at the padding."""
    sequences = layout.sequences
    if sequences.is_even:
        return values
    own = values[_index(sequences.to_rows(places_of(layout)))]
    real = sequences.mask[:, :, None] & sequences.mask[:, None]
    if own.dtype == torch.bool:  # ONNX Runtime has no `where` for those.
        return keep(own.long(), real) == 1
    return keep(own, real)


def pairs_in_groups(values: Tensor, groups: list[Tensor]) -> list[Tensor]:
    """For each group's `places_of`, (rows, width, 2), its pairs, (rows, width, width, ...).

    One gather serves all groups, and reads an expanded or permuted input where it lies.
    """
    if len(groups) == 1:
        return [values[_index(groups[0])]]
    indices = [torch.broadcast_tensors(*_index(places)) for places in groups]
    shapes = [index[0].shape for index in indices]
    flat = tuple(
        torch.cat([each.flatten() for each in axis]) for axis in zip(*indices, strict=True)
    )
    parts = values[flat].split([math.prod(shape) for shape in shapes])
    return [torch.unflatten(part, 0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _index(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the query and the key of each pair."""
    rows, times = places.unbind(2)
    return rows[:, :, None], times[:, :, None], times[:, None]
