"""Cutting ragged sequences into a few rectangles, for code that needs (rows, time, ...)."""

from collections import defaultdict
from itertools import groupby

import torch
from torch import Tensor

from maskedlayers.core.batch.sequences import Sequences

# The multiply-adds that fit in the time of one more call. Up to that much padding is worth it.
CALL_COST = {"cpu": 1_000_000}
ACCELERATOR_CALL_COST = 30_000_000

# Moving one element costs about as much as this many multiply-adds in a matrix product.
_MOVE_COST = 32


class Buckets:
    """Groups of sequences, each as wide as its longest. Shorter ones repeat their last token.

    Attributes:
        lengths: for each bucket, its rows' lengths on the device; None if all fill it.
    """

    def __init__(self, sequences: Sequences, groups: list[list[int]]) -> None:
        lengths = sequences.tolist()
        own = [[lengths[i] for i in group] for group in groups]
        self._shapes = [(len(each), _width(each)) for each in own]
        self.lengths = [
            None if min(each) == max(each) else sequences.put(torch.tensor(each, device="cpu"))
            for each in own
        ]
        order = [i for group in groups for i in group]
        self._into = self._back = None
        if order != sorted(order) or any(each is not None for each in self.lengths):
            widths = [width for count, width in self._shapes for _ in range(count)]
            self._into, self._back = map(sequences.put, _indices(lengths, order, widths))

    def split(self, tokens: Tensor) -> list[Tensor]:
        """(tokens, ...) to (rows, width, ...) for each bucket."""
        if self._into is not None:
            tokens = tokens.index_select(0, self._into)
        parts = tokens.split([count * width for count, width in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def join(self, parts: list[Tensor]) -> Tensor:
        """Undo `split`."""
        parts = [part.flatten(0, 1) for part in parts]
        tokens = torch.cat(parts) if len(parts) > 1 else parts[0]
        return tokens if self._back is None else tokens.index_select(0, self._back)


def _width(lengths: list[int]) -> int:
    """Just short of a multiple of 16, attention takes twice as long. Padded rows may grow to it."""
    longest = max(lengths)
    return longest + -longest % 16 if min(lengths) < longest and longest % 16 > 8 else longest


def _indices(lengths: list[int], order: list[int], widths: list[int]) -> tuple[Tensor, Tensor]:
    """The token for each slot of the buckets, and the slot for each token."""
    length, row, width = (torch.tensor(each, device="cpu") for each in (lengths, order, widths))
    first_token, first_slot = length.cumsum(0) - length, width.cumsum(0) - width

    def count_from(first: Tensor, own_first: Tensor, counts: Tensor, total: int) -> Tensor:
        shift = (first - own_first).repeat_interleave(counts, output_size=total)
        return torch.arange(total, device="cpu") + shift

    last = (first_token + length - 1)[row].repeat_interleave(width, output_size=sum(widths))
    into = count_from(first_token[row], first_slot, width, sum(widths)).minimum(last)
    return into, count_from(first_slot[row.argsort()], first_token, length, sum(lengths))


def equal_groups(keys: list) -> list[list[int]]:
    """The indices of each distinct key."""
    groups = defaultdict(list)
    for i, key in enumerate(keys):
        groups[key].append(i)
    return list(groups.values())


def attention_groups(queries: Sequences, keys: Sequences, dim: int, reach: int) -> list[list[int]]:
    """The groups that make attention cheapest, when a query sees at most `reach` keys."""
    call = CALL_COST.get(queries.device.type, ACCELERATOR_CALL_COST)
    sizes = list(zip(queries.tolist(), keys.tolist(), strict=True))

    def work(queries: int, keys: int) -> int:
        return dim * (queries * min(keys, reach) + _MOVE_COST * (queries + keys))

    # From the longest down, equal sequences join the last group while that adds little padding.
    groups: list[list[int]] = []
    widest, cost = (0, 0), 2 * _MOVE_COST * dim * (queries.size + keys.size)
    for equal in sorted(equal_groups(sizes), key=lambda group: sizes[group[0]], reverse=True):
        size, rows = sizes[equal[0]], len(groups[-1]) if groups else 0
        wider = max(widest[0], size[0]), max(widest[1], size[1])
        padding = len(equal) * (work(*wider) - work(*size))
        if wider != widest:
            padding += rows * (work(*wider) - work(*widest))
        if all(size) and all(widest) and padding <= call:  # An empty one has no token to repeat.
            groups[-1] += equal
            widest, cost = wider, cost + padding
        else:
            groups.append(equal)
            widest, cost = size, cost + call

    # Neighbours of equal length need no gathering, which may be worth a few more calls.
    runs = [list(run) for _, run in groupby(range(len(sizes)), sizes.__getitem__)]
    return runs if call * len(runs) <= cost else groups
