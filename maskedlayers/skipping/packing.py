"""The slots of a batch that a transformers layer computes, and its stand-ins for mask and cache."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.core.attention.buckets import Buckets, plan_buckets
from maskedlayers.core.attention.sdpa import Options, sdpa
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.faster import recurring_tokens

_SDPA = F.scaled_dot_product_attention


class Packing:
    """One call's `mask`, (batch, time). It is read when the first layer packs, if any does.

    Heads and losses read some of the padding, so that is computed too: both ends of each row, the
    `marked` slots, and the slot before each real or marked one, whose logits predict it.
    """

    def __init__(self, mask: Tensor, marked: list[Tensor]) -> None:
        self.mask, self.marked = mask, marked
        self.layers: list[nn.Module] = []  # Those that have packed.
        self._cuts: dict[tuple[int, Buckets], tuple[Tensor, list]] = {}

    @cached_property
    def layout(self) -> Layout:
        kept = self.mask != 0
        for marks in self.marked:
            kept = kept | marks.to(kept.device).reshape(kept.shape)
        kept = kept.cpu()
        kept = kept | kept.roll(-1, 1)
        kept[:, 0] = kept[:, -1] = True
        if self.mask.is_cpu:  # A little more padding gives a number of tokens that recurs.
            count = int(kept.sum())
            kept |= (~kept).flatten().cumsum(0).view_as(kept) <= recurring_tokens(count) - count
        return Layout(kept).to(self.mask.device)

    def fits(self, x: Tensor) -> bool:
        return x.ndim == 3 and x.shape[:2] == self.mask.shape and x.device == self.mask.device

    def gather(self, x: Tensor) -> Tensor:
        """(batch or 1, time, ...) to one row, (1, tokens, ...)."""
        batch, time = self.layout.shape
        if x.shape[:2] not in ((batch, time), (1, time)) or self.layout.index is None:
            raise ValueError(f"cannot gather the tokens of a tensor of shape {tuple(x.shape)}")
        index = self.layout.index if len(x) == batch else self.layout.index % time
        return x.flatten(0, 1).index_select(0, index)[None]

    def scatter(self, row: Tensor, x: Tensor) -> Tensor:
        """Undo `gather`. The other slots keep `x`, as zeros would make `h / h.norm()` NaN."""
        slots = x.detach().to(row.dtype).flatten(0, 1)
        return slots.index_copy(0, self.layout.index, row.squeeze(0)).view(x.shape)  # type: ignore[arg-type]

    def cut(self, mask: Tensor, buckets: Buckets) -> list[tuple[Tensor, Tensor | None]]:
        """The model's 4-D mask for each bucket, and which queries see a key, unless all do."""
        if (key := (id(mask), buckets)) not in self._cuts:
            batch, time = self.layout.shape
            pairs, cuts = mask.expand(batch, -1, time, time).movedim(1, 3), []
            slots = self.gather(torch.arange(batch * time, device=mask.device).view(batch, time))[0]
            for own, grid in zip(buckets.split(slots), buckets.grids, strict=True):
                rows, times = own[:, :1, None] // time, own % time
                allowed = pairs[rows, times[:, :, None], times[:, None]].movedim(3, 1)
                if grid.lengths is not None:
                    places = torch.arange(own.shape[1], device=mask.device)
                    allowed = allowed & (places < grid.lengths[:, None, None, None])
                # Kernels disagree on a query with no key. It sees them all, and is then cleared.
                sees = allowed.any(3, keepdim=True)
                cuts.append((allowed | ~sees, None if sees.is_cpu and sees.all() else sees))
            self._cuts[key] = mask, cuts  # While it is kept, no other mask has its id.
        return self._cuts[key][1]


class PackedMask:
    """Stands in for a layer's 4-D mask. Only SDPA accepts it, so no other use can go wrong."""

    def __init__(self, packing: Packing, mask: Tensor) -> None:
        self.packing, self.mask = packing, mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _attend(*args, **kwargs or {}) if func is _SDPA else NotImplemented


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: PackedMask, *more: Any, **named: Any
) -> Tensor:
    """SDPA on the packed row, (1, heads, tokens, head_dim), with one call for each bucket."""
    named.pop("enable_gqa", None)  # The shapes say so.
    packing, options = attn_mask.packing, Options(*more, **named)
    sequences, outs = packing.layout.sequences, []
    buckets, _ = plan_buckets(value, query.shape[1] * query.shape[3], sequences, sequences)
    parts = [buckets.split(x.squeeze(0).transpose(0, 1)) for x in (query, key, value)]
    for q, k, v, (allowed, sees) in zip(*parts, packing.cut(attn_mask.mask, buckets), strict=True):
        out = sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), allowed, options)
        outs.append((out if sees is None else torch.where(sees, out, 0)).transpose(1, 2))
    return buckets.join(outs).transpose(0, 1)[None]


class PackedCache:
    """Stands in for an empty cache, and fills it as the padded batch would.

    It can do nothing else, so a layer that asks the cache where its tokens stand is refused.
    """

    def __init__(self, packing: Packing, cache: Any) -> None:
        self._layout, self._cache = packing.layout, cache

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        padded = (self._layout.unpack(x.squeeze(0).transpose(0, 1)).transpose(1, 2) for x in (k, v))
        self._cache.update(*padded, *args, **kwargs)
        return k, v
