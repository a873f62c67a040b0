"""Attention on rectangles, (rows, time, heads, head_dim)."""

from collections.abc import Callable

import torch
from torch import Tensor

from maskedlayers.core.attention.scoring import Grid, Scoring
from maskedlayers.core.attention.sdpa import Options, sdpa
from maskedlayers.core.runtime.modes import is_exported, is_traced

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
        return _attend(q, k, v, scoring, grid)

    # A block of queries sees only its own block of keys and the next on each side, so the cost
    # is linear in time. So is that of split's backward, where slicing would be quadratic.
    keys, values, out = k.split(size, dim=1), v.split(size, dim=1), []
    ahead = 0 if scoring.causal and grid.starts() == (0, 0) else 1
    masks, biases = _in_blocks(scoring.pair_mask, size), _in_blocks(scoring.pair_bias, size)
    for i, block in enumerate(q.split(size, dim=1)):
        near = slice(max(i - 1, 0), i + ahead + 1)
        k, v = torch.cat(keys[near], dim=1), torch.cat(values[near], dim=1)
        # If only distances matter, the blocks are all alike and share one mask.
        first_key = 0 if scoring.causal and scoring.bias is None else near.start * size
        place = grid.block(first_key + (i - near.start) * size, first_key)
        own = scoring.with_pairs(masks(i, near), biases(i, near))
        out.append(_attend(block, k, v, own, place))
    return torch.cat(out, dim=1)


def _in_blocks(pairs: Tensor | None, size: int) -> Callable[[int, slice], Tensor | None]:
    """A function that gives those of one block of queries, and of some blocks of keys."""
    if pairs is None:
        return lambda *_: None
    blocks = pairs.split(size, dim=2)
    return lambda i, near: blocks[i][..., near.start * size : near.stop * size]


def _attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, grid: Grid) -> Tensor:
    if q.dtype != v.dtype or k.dtype != v.dtype:  # Under autocast, a norm gives float32.
        q, k = q.to(v.dtype), k.to(v.dtype)
    if q.numel() == 0 or k.numel() == 0:
        return _zeros_in_the_graph(q, k, v, scoring)

    mask, is_causal, sees = scoring.sight(grid, q, k)
    if mask is not None and is_exported():
        mask = _exported(mask, q)
    options = Options(scoring.dropout, is_causal, scoring.scale, scoring.generator)
    out = sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, options)
    return (out if sees is None else torch.where(sees, out, 0)).transpose(1, 2)


def _exported(mask: Tensor, q: Tensor) -> Tensor:
    """The form of `mask` that suits ONNX."""
    if mask.dtype == torch.bool:  # For a bool mask, ONNX would search all the weights for NaN.
        mask = torch.where(mask, q.new_zeros(()), -torch.inf)
    # ONNX Runtime does not broadcast over the queries, and export would fix a batch of one.
    return mask.expand(q.shape[0], -1, q.shape[1], -1)


def _zeros_in_the_graph(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """The result where there is no query or no key. DDP waits for every parameter's gradient."""
    zero = k[:0].sum() + v[:0].sum()
    if scoring.bias is not None:
        first = torch.zeros(1, dtype=torch.long, device=q.device)
        zero = zero + scoring.biases(first, first.clone())[:0].sum()
    if scoring.pair_bias is not None:
        zero = zero + scoring.pair_bias[:0].sum()
    return q * 0 + zero.to(q.dtype)
