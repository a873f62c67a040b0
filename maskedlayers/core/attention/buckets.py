"""Attention on ragged sequences: they are cut into a few rectangles, with one call for each."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from maskedlayers.core.attention import kernel
from maskedlayers.core.attention.pairs import Pairs
from maskedlayers.core.attention.scoring import Grid, Scoring
from maskedlayers.core.attention.sdpa import safe_width
from maskedlayers.core.batch.rectangles import Rectangles
from maskedlayers.core.batch.sequences import Sequences, equal_groups
from maskedlayers.core.runtime.devices import prefers_cudnn, recurring


class Costs(NamedTuple):
    """In the multiply-adds that a matrix product does in the same time."""

    call: int
    move: int
    """That of moving one element."""


CPU_COSTS = Costs(call=1_000_000, move=32)
ACCELERATOR_COSTS = Costs(call=100_000_000, move=64)  # The best of those timed on an H100.
# An estimate. In half precision, a T4's attention has about half the rate of that one in float32.
HALF_COSTS = Costs(call=50_000_000, move=64)
# Where SDPA runs in cuDNN, each new shape costs 40 to 700 ms.
CUDNN_COSTS = Costs(call=10_000_000_000, move=256)
_MOST_SLOTS = 8  # For each real token, so that memory follows the real tokens on any device.


def attend_in_buckets(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequences,
    keys: Sequences,
    scoring: Scoring,
    pairs: Pairs | None = None,
) -> Tensor:
    """On (tokens, heads, head_dim), in eager mode."""
    if not queries.size:
        scoring = scoring if pairs is None else pairs.in_buckets(scoring, _one_bucket)[0]
        return kernel.attend_rows(q[None], k[None], v[None], scoring, Grid(None))[0]
    reach = None if scoring.window is None else 3 * max(scoring.window, kernel.MIN_BLOCK)
    by_query, by_key = plan_buckets(v, q.shape[1] * q.shape[2], queries, keys, reach)
    grids = by_key.grids
    scorings = [scoring] * len(grids) if pairs is None else pairs.in_buckets(scoring, by_key.split)
    parts = zip(by_query.split(q), by_key.split(k), by_key.split(v), scorings, grids, strict=True)
    return by_query.join([kernel.attend_rows(*part) for part in parts])


def _one_bucket(tokens: Tensor) -> list[Tensor]:
    return [tokens[None]]


def plan_buckets(
    v: Tensor, dim: int, queries: Sequences, keys: Sequences, reach: int | None = None
) -> tuple["Buckets", "Buckets"]:
    """Those of the queries and of the keys, for values like `v` and heads `dim` wide together."""
    costs = _costs_for(v)

    def plan() -> tuple[Buckets, Buckets]:
        groups = _cheapest_groups(queries, keys, dim, reach or keys.width, costs)
        buckets = Buckets(queries, groups)
        return buckets, buckets if keys is queries else Buckets(keys, groups)

    return queries.memo(("buckets", dim, reach, costs, keys is queries), plan, keys.tolist())


def _costs_for(v: Tensor) -> Costs:
    if v.is_cpu:
        return CPU_COSTS
    if v.element_size() > 2:
        return ACCELERATOR_COSTS
    return CUDNN_COSTS if prefers_cudnn(v.device) else HALF_COSTS


class Buckets(Rectangles):
    """Those of attention, in sizes that suit the device, each with the `Grid` of its keys."""

    def __init__(self, sequences: Sequences, groups: list[list[int]]) -> None:
        lengths, on_cpu = sequences.tolist(), sequences.device.type == "cpu"
        if not on_cpu:  # Spare rows repeat a group's last sequence.
            groups = [each + each[-1:] * (recurring(len(each)) - len(each)) for each in groups]
        own = [[lengths[i] for i in group] for group in groups]
        widths = [_width(each, on_cpu) for each in own]
        super().__init__(sequences, groups, widths)
        self.grids = [
            Grid(None if min(each) == width else sequences.put(torch.tensor(each, device="cpu")))
            for each, width in zip(own, widths, strict=True)
        ]


def _width(lengths: list[int], on_cpu: bool) -> int:
    longest = max(lengths)
    if not on_cpu:
        return safe_width(recurring(longest, 16))
    # Just short of a multiple of 16, attention takes twice as long. Padded rows may grow to it.
    return longest + -longest % 16 if min(lengths) < longest and longest % 16 > 8 else longest


def _cheapest_groups(
    queries: Sequences, keys: Sequences, dim: int, reach: int, costs: Costs
) -> list[list[int]]:
    """The groups that make attention cheapest, when a query sees at most `reach` keys."""
    call, move = costs
    sizes = list(zip(queries.tolist(), keys.tolist(), strict=True))

    def work(queries: int, keys: int) -> int:
        return dim * (queries * min(keys, reach) + move * (queries + keys))

    # Planning takes the time of a few calls, so a batch that is done by then is left in one piece.
    whole = len(sizes) * work(max(queries.tolist()), max(keys.tolist()))
    if queries.device.type == "cpu" and whole <= 4 * call and all(map(all, sizes)):
        return [list(range(len(sizes)))]

    # From the longest down, equal sequences join the last group while that adds little padding.
    groups: list[list[int]] = []
    widest, real, cost = (0, 0), 0, 2 * move * dim * (queries.size + keys.size)
    asking = [equal for equal in equal_groups(sizes) if sizes[equal[0]][0]]
    for equal in sorted(asking, key=lambda group: sizes[group[0]], reverse=True):
        size, rows = sizes[equal[0]], len(groups[-1]) if groups else 0
        wider = max(widest[0], size[0]), max(widest[1], size[1])
        real += len(equal) * sum(size)
        padding = len(equal) * (work(*wider) - work(*size)) + rows * (work(*wider) - work(*widest))
        most = max(_MOST_SLOTS * real, call // (move * dim))
        little = padding <= call and (rows + len(equal)) * sum(wider) <= most
        if all(size) and all(widest) and little:  # An empty context has no token to repeat.
            groups[-1] += equal
            widest, cost = wider, cost + padding
        else:
            groups.append(equal)
            widest, real, cost = size, len(equal) * sum(size), cost + call

    # Neighbours of equal length need no gathering, which may be worth a few more calls.
    runs = [list(run) for _, run in groupby(range(len(sizes)), sizes.__getitem__)]
    return runs if queries.device.type == "cpu" and call * len(runs) <= cost else groups
