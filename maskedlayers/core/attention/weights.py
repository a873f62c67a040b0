"""Attention's weights, written out. SDPA never shows them."""

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

from maskedlayers.core.attention.pairs import Pairs
from maskedlayers.core.attention.scoring import Grid, Scoring
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.sequences import widen
from maskedlayers.core.runtime.views import unviewed


def _weights_of_rows(q: Tensor, k: Tensor, grid: Grid, scoring: Scoring) -> Tensor:
    """From (rows, time, heads, head_dim) to (rows, heads, queries, keys), in at least float32."""
    q, k = widen(q), widen(k).repeat_interleave(q.shape[2] // k.shape[2], dim=2)
    scores = einsum(q, k, "rows queries heads dim, rows keys heads dim -> rows heads queries keys")
    scores = scores * (scoring.scale or q.shape[-1] ** -0.5)
    if not scoring.has_bias() or not scores.numel():
        return safe_softmax(scores, scoring.allowed(grid, q, k), -1)
    return safe_softmax(scores + scoring.biased(grid, q, k), None, -1)


def attention_weights(
    q: Tensor,
    k: Tensor,
    queries: Layout,
    keys: Layout,
    scoring: Scoring,
    pairs: Pairs | None = None,
) -> Tensor:
    """(batch, heads, queries, keys), before dropout. Blocked pairs and padding are zero."""
    own, other = queries.sequences, keys.sequences
    scoring = scoring if pairs is None else pairs.in_rows(scoring)
    grid = Grid(other.device_lengths)
    weights = _weights_of_rows(own.to_rows(q), other.to_rows(k), grid, scoring)
    weights = own.from_rows(rearrange(weights, "rows heads query key -> rows query heads key"))

    # Each query's weights go to the slots of its own keys, in the row where those lie.
    places = keys.unpack(other.positions + 1)
    owners = keys.unpack(other.owners)
    row = own.owners
    if keys.has_documents:
        rows = torch.arange(keys.shape[0], device=q.device)[:, None].expand(keys.shape)
        row = own.repeat(other.to_rows(keys.pack(rows))[:, :1].sum(1))
    places = places[row] * (owners[row] == own.owners[:, None])
    weights = F.pad(weights, (1, 0)).gather(2, places[:, None].expand(-1, q.shape[1], -1))
    return unviewed(queries.unpack(weights).transpose(1, 2).to(q.dtype))


def safe_softmax(scores: Tensor, allowed: Tensor | None, dim: int, log: bool = False) -> Tensor:
    """Softmax over the `allowed` entries that are not -inf; zero elsewhere, and if none is."""
    allowed = scores != -torch.inf if allowed is None else allowed & (scores != -torch.inf)
    blocked = scores.new_zeros(()).masked_fill(allowed.any(dim, keepdim=True), -torch.inf)
    scores = torch.where(allowed, scores, blocked)
    if log:
        return torch.where(allowed, scores.log_softmax(dim), -torch.inf)
    return torch.where(allowed, scores.softmax(dim), 0)
