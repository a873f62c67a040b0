"""The attention kernel: the only caller of `scaled_dot_product_attention`.

Queries, keys and values are (tokens, heads, head_dim) lists of a `Layout`, or, where a function
takes masks instead, (batch, time, heads, head_dim) with finite padding.
"""

from dataclasses import dataclass
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.checks import is_traced
from maskedlayers.functional import masked_softmax
from maskedlayers.layout import Layout, close_up, is_readable, reopen

# Narrow windows are computed in blocks of this many queries, so that each call is worth making.
MIN_BLOCK = 128


@dataclass(frozen=True)
class Sight:
    """Which keys a query sees. With more keys than queries, the queries are the last of them."""

    causal: bool = False
    window: int | None = None
    triangle: Tensor | None = None
    """A ready causal mask, for the calls that it is large enough for."""

    def allowed(self, queries: int, key_mask: Tensor) -> Tensor:
        """(batch, queries or 1, keys), True where a query may attend to a real key."""
        keys = key_mask.shape[1]
        allowed = key_mask[:, None, :]
        if self.triangle is not None and self.fits(keys):
            allowed = allowed & self.triangle[keys - queries : keys, :keys]
        elif self.causal:
            slots = torch.arange(keys, device=key_mask.device)
            allowed = allowed & (slots[keys - queries :, None] >= slots)
        if self.window is not None:
            positions = key_mask.long().cumsum(1)
            query, key = positions[:, keys - queries :, None], positions[:, None, :]
            allowed = allowed & (key > query - self.window) & (key < query + self.window)
        return allowed

    def fits(self, keys: int) -> bool:
        return not is_traced() and self.triangle is not None and keys <= len(self.triangle)


def attend_within(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, sight: Sight, dropout: float
) -> Tensor:
    """Self-attention among the tokens of one grouped layout."""
    if not layout.static and not (sight.window and is_traced()):
        groups = zip(layout.split(q), layout.split(k), layout.split(v), strict=True)
        out = [_attend_unpadded(*group, sight, dropout).flatten(0, 1) for group in groups]
        return torch.cat(out) if len(out) > 1 else out[0]

    mask = layout.mask
    q, k, v = layout.spread(q), layout.spread(k), layout.spread(v)
    if sight.causal and sight.window is None and not sight.fits(mask.shape[1]):
        # Once rows are closed up, causality alone hides the padding: no time x time mask is built.
        q, k, v = close_up(q, mask), close_up(k, mask), close_up(v, mask)
        return reopen(_sdpa(q, k, v, dropout, causal=True), mask).flatten(0, 1)
    return _attend_masked(q, k, v, mask, sight, dropout).flatten(0, 1)


def attend_to(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, key_mask: Tensor, sight: Sight, dropout: float
) -> Tensor:
    """Attention from the tokens of a layout to padded keys: a context, or the cached past."""
    q = layout.spread(q)
    if layout.index is None:
        return _attend_masked(q, k, v, key_mask, sight, dropout).flatten(0, 1)

    # Rows with no query are skipped. The others go in runs, because slices do not copy a cache.
    runs = [(busy, len(list(rows))) for busy, rows in groupby(layout.mask.any(1).tolist())]
    parts = zip(*(t.split([size for _, size in runs]) for t in (q, k, v, key_mask)), strict=True)
    out = [
        _attend_masked(q, k, v, key_mask, sight, dropout) if busy else _nothing(q, k, v)
        for (busy, _), (q, k, v, key_mask) in zip(runs, parts, strict=True)
    ]
    return layout.pack(torch.cat(out))


def attention_weights(q: Tensor, k: Tensor, mask: Tensor, key_mask: Tensor, sight: Sight) -> Tensor:
    """(batch, heads, queries, keys), before dropout. Blocked pairs and padded queries are zero."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    dtype = torch.promote_types(q.dtype, torch.float32)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.to(dtype), k.to(dtype)) * q.shape[-1] ** -0.5
    allowed = sight.allowed(q.shape[1], key_mask) & mask[:, :, None]
    return masked_softmax(scores, allowed[:, None]).to(q.dtype)


def _attend_unpadded(q: Tensor, k: Tensor, v: Tensor, sight: Sight, dropout: float) -> Tensor:
    if sight.window is None or sight.window >= q.shape[1]:
        return _sdpa(q, k, v, dropout, causal=sight.causal)

    # A block of queries sees only its own block of keys and the next on each side, so the cost
    # is linear in time. So is that of split's backward, where slicing would be quadratic.
    size = max(sight.window, MIN_BLOCK)
    keys, values = k.split(size, dim=1), v.split(size, dim=1)
    out = []
    for i, block in enumerate(q.split(size, dim=1)):
        near = slice(max(i - 1, 0), i + 1 if sight.causal else i + 2)
        k, v = torch.cat(keys[near], dim=1), torch.cat(values[near], dim=1)
        query = torch.arange(block.shape[1], device=q.device) + (size if i else 0)
        distance = query[:, None] - torch.arange(k.shape[1], device=q.device)
        allowed = (distance < sight.window) & (distance > (-1 if sight.causal else -sight.window))
        out.append(_sdpa(block, k, v, dropout, allowed=allowed))
    return torch.cat(out, dim=1)


def _attend_masked(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor, sight: Sight, dropout: float
) -> Tensor:
    if is_readable(key_mask) and q.shape[1] == 1 and sight.window is None and key_mask.all():
        return _sdpa(q, k, v, dropout)  # An unpadded decoding step sees everything.
    allowed = sight.allowed(q.shape[1], key_mask)
    if sight.window is not None and is_readable(allowed) and allowed.any():
        start = int(allowed.any(1).any(0).nonzero()[0])  # The past beyond the window is not read.
        k, v, allowed = k[:, start:], v[:, start:], allowed[..., start:]
    # Kernels disagree on a query with no key. It is padding: let it see all, and be cleared later.
    allowed = allowed | ~allowed.any(-1, keepdim=True)
    if is_traced():  # ONNX Runtime does not broadcast a mask over the queries.
        allowed = allowed.expand(-1, q.shape[1], -1)
    return _sdpa(q, k, v, dropout, allowed=allowed[:, None])


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    *,
    allowed: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    if q.numel() == 0 or k.numel() == 0:
        return _nothing(q, k, v)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    grouped = bool(q.shape[1] != k.shape[1])
    out = F.scaled_dot_product_attention(q, k, v, allowed, dropout, causal, enable_gqa=grouped)
    return out.transpose(1, 2)


def _nothing(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Zeros that stay in the graph: DDP waits for a gradient for every parameter."""
    return q * 0 + (k[:0].sum() + v[:0].sum()).to(q.dtype)
