"""A transformers layer's call of SDPA, carried out on the packed row with the model's own mask."""

from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.attention.buckets import Buckets, plan_buckets
from maskedlayers.core.attention.flash import attend_with_flash, suits_flash
from maskedlayers.core.attention.scoring import Scoring
from maskedlayers.core.attention.sdpa import Options, sdpa
from maskedlayers.core.batch.ragged import Ragged
from maskedlayers.core.batch.sequences import spread
from maskedlayers.skipping.packing import Packing

_SDPA = F.scaled_dot_product_attention


class PackedMask:
    """Stands in for a layer's 4-D mask. Only SDPA accepts it, so no other use can go wrong."""

    def __init__(self, packing: Packing, mask: Tensor) -> None:
        self.packing, self.mask = packing, mask

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a layer reads the {name} of its mask, which only SDPA may use")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _attend(*args, **kwargs or {}) if func is _SDPA else NotImplemented


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: PackedMask, *more: Any, **named: Any
) -> Tensor:
    """SDPA on the packed row, (1, heads, tokens, head_dim)."""
    named.pop("enable_gqa", None)  # The shapes say so.
    packing, mask, options = attn_mask.packing, attn_mask.mask, Options(*more, **named)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    sequences = packing.layout.sequences
    scoring = Scoring(q.shape[1], scale=options.scale, dropout=options.dropout_p)

    plain = None
    is_ordinary = q.shape[2] == v.shape[2] and not options.is_causal
    if is_ordinary and suits_flash(v, sequences, sequences, scoring):
        plain = packing.memo(mask, "plain", partial(_as_plain, packing, mask))
    if plain is None:
        out = _in_buckets(q, k, v, packing, mask, options)
    else:
        out = _with_flash(q, k, v, plain, scoring)
    return out.transpose(0, 1)[None]


def _in_buckets(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, mask: Tensor, options: Options
) -> Tensor:
    """On (tokens, heads, head_dim), for any mask, with one call for each bucket."""
    sequences, outs = packing.layout.sequences, []
    buckets, _ = plan_buckets(v, q.shape[1] * q.shape[2], sequences, sequences)
    cuts = packing.memo(mask, buckets, partial(_cut, packing, mask, buckets))
    for *qkv, (allowed, sees) in zip(*map(buckets.split, (q, k, v)), cuts, strict=True):
        q, k, v = (x.transpose(1, 2) for x in qkv)
        out = sdpa(q, k, v, allowed, options)
        outs.append((out if sees is None else torch.where(sees, out, 0)).transpose(1, 2))
    return buckets.join(outs)


def _cut(packing: Packing, mask: Tensor, buckets: Buckets) -> list[tuple[Tensor, Tensor | None]]:
    """The model's 4-D mask for each bucket, and which queries see a key, unless all do."""
    batch, time = packing.layout.shape
    pairs, cuts = mask.expand(batch, -1, time, time).movedim(1, 3), []
    slots = packing.gather(torch.arange(batch * time, device=mask.device).view(batch, time))[0]
    for own, grid in zip(buckets.split(slots), buckets.grids, strict=True):
        rows, times = own[:, :1, None] // time, own % time
        allowed = pairs[rows, times[:, :, None], times[:, None]].movedim(3, 1)
        if grid.lengths is not None:
            places = torch.arange(own.shape[1], device=mask.device)
            allowed = allowed & (places < grid.lengths[:, None, None, None])
        # Kernels disagree on a query with no key. It sees them all, and is then cleared.
        sees = allowed.any(3, keepdim=True)
        cuts.append((allowed | ~sees, None if sees.is_cpu and sees.all() else sees))
    return cuts


class _Some(NamedTuple):
    """Some tokens of the packed row."""

    places: Tensor
    sequences: Ragged

    @classmethod
    def of(cls, packing: Packing, marks: Tensor) -> "_Some":
        """Those that are marked in (batch, time), on the host."""
        whole, places = packing.layout.sequences, marks[packing.kept].nonzero()[:, 0]
        return cls(whole.put(places), Ragged(marks.sum(1), len(places), whole.width, whole.device))

    def take(self, tokens: Tensor) -> Tensor:
        return tokens if len(self.places) == len(tokens) else tokens.index_select(0, self.places)


class _Plain(NamedTuple):
    """What a mask allows, in a form that FlashAttention can take. Other queries see nothing."""

    keys: _Some
    queries: list[tuple[_Some, bool]]
    """Each with whether they are causal. If not, they see all the keys of their row."""


def _as_plain(packing: Packing, mask: Tensor) -> _Plain | None:
    """None unless `mask` hides just the padding, or that and the future. Finding out is a wait."""
    real, kept = packing.real, packing.kept
    is_key = packing.layout.sequences.put(real)[:, None, None]
    is_past = is_key.new_ones(real.shape[1], real.shape[1]).tril()
    proofs = [(mask == is_key).all(), (mask == is_key & is_past).all()]
    is_full, is_causal = torch.stack(proofs).tolist()
    if not (is_full or is_causal) or not real.any():
        return None

    # The padding that is computed has queries too, which must see what they saw before.
    total, so_far = real.sum(1, keepdim=True), real.cumsum(1)
    keys, asks = _Some.of(packing, real), kept & (total > 0)
    if is_full:
        return _Plain(keys, [(_Some.of(packing, asks), False)])
    padding = asks & ~real & (so_far > 0)  # That before the first real token sees nothing.
    if (padding & (so_far < total)).any():  # That in a hole sees only some of the keys.
        return None
    trailing = [(_Some.of(packing, padding), False)] if padding.any() else []
    return _Plain(keys, [(keys, True), *trailing])


def _with_flash(q: Tensor, k: Tensor, v: Tensor, plain: _Plain, scoring: Scoring) -> Tensor:
    """On (tokens, heads, head_dim)."""
    keys, outs = plain.keys, []
    k, v = keys.take(k), keys.take(v)
    for queries, is_causal in plain.queries:
        sides, own = (queries.sequences, keys.sequences), scoring._replace(causal=is_causal)
        outs.append(attend_with_flash(queries.take(q), k, v, *sides, own))
    if len(outs[0]) == len(q):
        return outs[0]
    return spread(torch.cat(outs), torch.cat([some.places for some, _ in plain.queries]), len(q))
