"""Self-attention's `pair_mask` and `pair_bias`, cut to the rectangles that the kernel is given."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maskedlayers.core.attention.scoring import Scoring
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.pairs import (
    SharedPairs,
    pairs_in_groups,
    pairs_in_rows,
    places_of,
    plain,
)
from maskedlayers.core.checks import check_pairs, check_values, describe

Given = Tensor | SharedPairs | None

_NO_MASK = (
    "pair_mask must hold only 1 where a query may see a key, and 0 elsewhere (got {}). "
    "Pass an additive mask, or anything else to add to the scores, as pair_bias."
)


class Pairs:
    """Those of one call, checked. Each is (batch, time, time), or has the heads as a last axis."""

    def __init__(self, mask: Given, bias: Given, layout: Layout, heads: int) -> None:
        given = {"pair_mask": mask, "pair_bias": bias}
        self._given = {name: each for name, each in given.items() if each is not None}
        self._layout = layout
        for name, each in self._given.items():
            _check(name, plain(each), layout.outer or layout, heads)

    def tensors(self) -> list[Tensor]:
        return [plain(each) for each in self._given.values()]

    def in_rows(self, scoring: Scoring) -> Scoring:
        """`scoring` with the pairs of `to_rows`."""
        return self._cut(scoring, "rows", lambda x: [pairs_in_rows(x, self._layout)])[0]

    def in_buckets(
        self, scoring: Scoring, split: Callable[[Tensor], list[Tensor]]
    ) -> list[Scoring]:
        """A `scoring` for each of the buckets that `split` makes of a list of tokens."""
        return self._cut(
            scoring, split, lambda x: pairs_in_groups(x, split(places_of(self._layout)))
        )

    def _cut(self, scoring: Scoring, key: Hashable, gather: Callable) -> list[Scoring]:
        cuts = [self._gather_once(name, key, gather) for name in self._given]
        each = [dict(zip(self._given, own, strict=True)) for own in zip(*cuts, strict=True)]
        return [scoring.with_pairs(own.get("pair_mask"), own.get("pair_bias")) for own in each]

    def _gather_once(self, name: str, key: Hashable, gather: Callable) -> list[Tensor]:
        given, make = self._given[name], partial(self._gather, name, gather)
        if not isinstance(given, SharedPairs):
            return make()
        # Weights are recorded without gradients, and the layer must not be given that result.
        return given.memo((key, torch.is_grad_enabled()), make)

    def _gather(self, name: str, gather: Callable) -> list[Tensor]:
        """For each rectangle, (rows, heads or 1, queries, keys)."""
        parts = gather(plain(self._given[name]))
        if name == "pair_mask":  # Only now, as the padding may hold anything.
            parts = [self._as_bool(part) for part in parts]
        return [part[:, None] if part.ndim == 3 else part.movedim(3, 1) for part in parts]

    def _as_bool(self, mask: Tensor) -> Tensor:
        if mask.dtype == torch.bool:
            return mask
        wait = not self._layout.sequences.is_bounded
        return check_values(mask.detach(), (mask == 0) | (mask == 1), _NO_MASK, wait) == 1


def pairs_of(mask: Given, bias: Given, layout: Layout, heads: int) -> Pairs | None:
    return None if mask is None and bias is None else Pairs(mask, bias, layout, heads)


def _check(name: str, values: Any, batch: Layout, heads: int) -> None:
    check_pairs(name, values, batch.shape, batch.device)
    if name == "pair_bias" and not values.is_floating_point():
        raise TypeError(
            f"pair_bias must be floats to add to the scores, got {describe(values)}. "
            "Pass a mask of the pairs that may attend as pair_mask."
        )
    if values.shape[3:] not in ((), (1,), (heads,)):
        raise ValueError(
            f"{name} must be (batch, time, time) or (batch, time, time, {heads} or 1), with the "
            f"heads last; got {describe(values)}. A linear layer turns features into heads."
        )
