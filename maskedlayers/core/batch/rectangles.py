"""A list of tokens, cut into a few dense rectangles."""

from array import array
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

from maskedlayers.core.batch.sequences import Sequences


class Rectangles:
    """One for each group of sequences, of so many slots. A row repeats its last token to fill them.

    Every sequence that has tokens must be in a group.
    """

    def __init__(self, sequences: Sequences, groups: list[list[int]], widths: list[int]) -> None:
        lengths, order = sequences.tolist(), [i for group in groups for i in group]
        self._shapes = [(len(group), width) for group, width in zip(groups, widths, strict=True)]
        self._into = self._back = None
        slots = [width for count, width in self._shapes for _ in range(count)]
        if order != list(range(len(lengths))) or slots != lengths:
            self._into, self._back = map(sequences.put, _indices(lengths, order, slots))

    def split(self, tokens: Tensor) -> list[Tensor]:
        """(tokens, ...) to (rows, width, ...) for each rectangle."""
        if self._into is not None:
            tokens = tokens.index_select(0, self._into)
        sizes = [count * width for count, width in self._shapes]
        parts = tokens.split(sizes) if len(sizes) > 1 else [tokens]
        return [torch.unflatten(x, 0, shape) for x, shape in zip(parts, self._shapes, strict=True)]

    def join(self, parts: list[Tensor]) -> Tensor:
        """Undo `split`."""
        parts = [part.flatten(0, 1) for part in parts]
        tokens = torch.cat(parts) if len(parts) > 1 else parts[0]
        return tokens if self._back is None else tokens.index_select(0, self._back)


def _indices(lengths: list[int], order: list[int], widths: list[int]) -> tuple[Tensor, Tensor]:
    """The token for each slot of the rectangles, and the slot for each token."""
    tokens = [0, *accumulate(lengths)]
    slots = dict(zip(order, [0, *accumulate(widths)], strict=False))
    into = _runs((tokens[i], lengths[i], width) for i, width in zip(order, widths, strict=True))
    return into, _runs((slots.get(i, 0), length, length) for i, length in enumerate(lengths))


def _runs(runs: Iterable[tuple[int, int, int]]) -> Tensor:
    """For each (first, length, width): consecutive numbers, then the last to fill the width."""
    numbers = array("q")  # torch would take several operators, or read a list ten times as slowly.
    for first, length, width in runs:
        numbers.extend(range(first, first + length))
        numbers.extend(numbers[-1:] * (width - length))
    if not numbers:
        return torch.zeros(0, dtype=torch.long, device="cpu")
    return torch.frombuffer(numbers, dtype=torch.long)
