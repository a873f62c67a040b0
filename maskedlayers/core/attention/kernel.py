"""Attention on rectangles, (rows, time, heads, head_dim). This is the only caller of SDPA."""

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from maskedlayers.core.attention.scoring import Grid, Scoring
from maskedlayers.core.attention.weights import for_each_head, weights_of_rows
from maskedlayers.core.runtime.modes import is_traced

# Narrow windows are computed in blocks of this many queries, so that each call is worth making.
MIN_BLOCK = 128


def block_size(scoring: Scoring, queries: int) -> int | None:
    """How many queries go in one call, if a window makes it worth cutting them up."""
    if scoring.window is None or is_traced() or queries <= max(scoring.window, MIN_BLOCK):
        return None
    return max(scoring.window, MIN_BLOCK)


def attend_rows(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, grid: Grid) -> Tensor:
    """The padding must be finite. Under a window, the keys start at most one window earlier."""
    if (size := block_size(scoring, q.shape[1])) is None:
        return _sdpa(q, k, v, scoring, grid)

    # A block of queries sees only its own block of keys and the next on each side, so the cost
    # is linear in time. So is that of split's backward, where slicing would be quadratic.
    keys, values, out = k.split(size, dim=1), v.split(size, dim=1), []
    ahead = 0 if scoring.causal and grid.starts() == (0, 0) else 1
    for i, block in enumerate(q.split(size, dim=1)):
        near = slice(max(i - 1, 0), i + ahead + 1)
        k, v = torch.cat(keys[near], dim=1), torch.cat(values[near], dim=1)
        # If only distances matter, the blocks are all alike and share one mask.
        first_key = 0 if scoring.causal and scoring.bias is None else near.start * size
        place = grid.block(first_key + (i - near.start) * size, first_key)
        out.append(_sdpa(block, k, v, scoring, place))
    return torch.cat(out, dim=1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, grid: Grid) -> Tensor:
    if q.dtype != v.dtype or k.dtype != v.dtype:  # Under autocast, a norm gives float32.
        q, k = q.to(v.dtype), k.to(v.dtype)
    if q.numel() == 0 or k.numel() == 0:
        return _zeros_in_the_graph(q, k, v, scoring)
    if scoring.generator is not None:
        return _with_own_dropout(q, k, v, scoring, grid)

    mask, is_causal, sees = scoring.sight(grid, q, k)
    if mask is not None and is_traced():  # ONNX Runtime does not broadcast over the queries.
        mask = mask.expand(-1, -1, q.shape[1], -1)
    grouped = bool(q.shape[2] != k.shape[2])
    if grouped and not q.is_cpu and (mask is not None or q.dtype == torch.float32):
        # CUDA's fused kernels would refuse these, and leave them to the quadratic one.
        k, v, grouped = for_each_head(k, q.shape[2]), for_each_head(v, q.shape[2]), False

    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, scoring.dropout, is_causal, scale=scoring.scale, enable_gqa=grouped
    )
    return (out if sees is None else torch.where(sees, out, 0)).transpose(1, 2)


def _zeros_in_the_graph(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """The result where there is no query or no key. DDP waits for every parameter's gradient."""
    zero = k[:0].sum() + v[:0].sum()
    if scoring.bias is not None:
        first = torch.zeros(1, dtype=torch.long, device=q.device)
        zero = zero + scoring.biases(first, first.clone())[:0].sum()
    return q * 0 + zero.to(q.dtype)


def _with_own_dropout(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, grid: Grid) -> Tensor:
    """SDPA draws only from the global generator, which another thread may move on."""
    weights, rate = weights_of_rows(q, k, grid, scoring), scoring.dropout
    draws = torch.rand(weights.shape, generator=scoring.generator, device=q.device)
    weights = (weights * (draws >= rate) / ((1 - rate) or 1)).to(v.dtype)
    pattern = "rows heads queries keys, rows keys heads dim -> rows queries heads dim"
    return einsum(weights, for_each_head(v, q.shape[2]), pattern)
