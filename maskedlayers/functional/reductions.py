"""Reductions over each sequence's real tokens, and softmax. Documents give one row each.

The shapes below are the usual ones. In general the mask's shape is the start of that of `x`, and
its last axis is reduced: (batch, time) scores give (batch,), and (batch, sentences, words, dim)
with a mask of three axes gives (batch, sentences, dim). Without a mask, `x` has three axes.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from maskedlayers.core.attention.weights import safe_softmax
from maskedlayers.core.batch import handouts, reductions
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import as_layout, layout_in_place
from maskedlayers.core.batch.sequences import widen
from maskedlayers.core.checks import as_bool, check_features


def masked_sum(x: Tensor, mask: Mask = None) -> Tensor:
    """The sum of each sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_sum(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[6.]])
    """
    return _reduce(x, mask, reductions.total)


def masked_mean(x: Tensor, mask: Mask = None) -> Tensor:
    """The mean of each sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_mean(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[3.]])
    """
    return _reduce(x, mask, reductions.mean)


def masked_max(x: Tensor, mask: Mask = None) -> Tensor:
    """Each feature's maximum over a sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_max(torch.tensor([[[-3.0], [-1.0], [0.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[-1.]])
    """
    return _reduce(x, mask, reductions.maximum)


def masked_first(x: Tensor, mask: Mask = None) -> Tensor:
    """Each sequence's first real token: (batch, time, dim) to (batch, dim).

    >>> masked_first(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[0, 1, 1]]))
    tensor([[8.]])
    """
    return _reduce(x, mask, partial(reductions.end, last=False))


def masked_last(x: Tensor, mask: Mask = None) -> Tensor:
    """Each sequence's last real token: (batch, time, dim) to (batch, dim).

    >>> masked_last(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[8.]])
    """
    return _reduce(x, mask, partial(reductions.end, last=True))


def masked_moments(x: Tensor, mask: Mask = None) -> tuple[Tensor, Tensor]:
    """Each sequence's mean and population variance, both (batch, dim), in at least float32.

    >>> masked_moments(torch.tensor([[[1.0], [5.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    (tensor([[3.]]), tensor([[4.]]))
    """
    x, mask, rows = in_two_axes(x, mask)
    layout = layout_in_place(mask, x)
    rough, _, rest, variance = layout.sequences.moments(widen(layout.gather(_one_feature_axis(x))))
    shape = layout.sequences.count, *x.shape[2:]
    return rows((rough + rest).reshape(shape)), rows(variance.reshape(shape))


def masked_stats(x: Tensor, mask: Mask = None) -> Tensor:
    """The mean and the population deviation, joined: (batch, time, dim) to (batch, 2 * dim).

    Scores, which have no feature axis, give (batch, 2).

    >>> masked_stats(torch.tensor([[[1.0], [5.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[3., 2.]])
    """
    mean, variance = masked_moments(x, mask)
    constant = variance == 0  # The square root has no finite slope there.
    deviation = variance.masked_fill(constant, 1).sqrt().masked_fill(constant, 0)
    join = torch.stack if x.ndim == 2 else torch.cat
    return join([mean, deviation], dim=-1).to(x.dtype)


def masked_softmax(scores: Tensor, mask: Mask, dim: int = -1) -> Tensor:
    """Softmax over the entries where `mask` is True; zero elsewhere, and where none is.

    A score of -inf counts as masked. `mask` has the rank of `scores`, and may broadcast along axes
    of size 1. With a `Layout`, `scores` is (batch, time, ...) and `dim` is time, over which each
    sequence sums to 1.

    >>> masked_softmax(torch.tensor([[1.0, 1.0, 9.0]]), torch.tensor([[1, 1, 0]]))
    tensor([[0.5000, 0.5000, 0.0000]])
    """
    if mask is None:
        return safe_softmax(scores, None, dim)
    if isinstance(mask, Layout):
        return _softmax_over_time(scores, mask, dim)
    mask = as_bool(mask)
    sizes = zip(mask.shape, scores.shape, strict=False)
    if mask.ndim != scores.ndim or not all(m == s or m == 1 for m, s in sizes):
        raise ValueError(
            f"a mask of shape {tuple(mask.shape)} does not fit scores of shape "
            f"{tuple(scores.shape)}. Give it the same axes, of size 1 where it should broadcast, "
            "as in mask[:, None, None, :]."
        )
    if mask.device != scores.device:
        raise ValueError(f"mask is on {mask.device}; move it to {scores.device}, with the scores")
    return safe_softmax(scores, mask, dim)


def _softmax_over_time(scores: Tensor, layout: Layout, dim: int) -> Tensor:
    sequences, tokens = layout.sequences, as_layout(layout, scores).pack(scores)
    if dim % scores.ndim != 1:
        raise ValueError(
            f"with a Layout the softmax runs over time, dim=1; got dim={dim}. "
            "For attention's scores, pass pairwise_mask(layout)."
        )
    flat = widen(tokens[:, None] if tokens.ndim == 1 else tokens.flatten(1))
    best = sequences.max(flat.detach()).nan_to_num(torch.nan, torch.inf, 0)
    weights = sequences.clear(flat - sequences.repeat(best), -torch.inf).exp()
    weights = weights / sequences.repeat(sequences.sum(weights).clamp(min=0.5))
    return layout.unpack(weights.reshape(tokens.shape).to(scores.dtype))


def _reduce(x: Tensor, mask: Mask, reduce: Callable[[Tensor, Layout], Tensor]) -> Tensor:
    """Extend to any rank a function from (batch, time, dim) to (sequences, dim)."""
    x, mask, rows = in_two_axes(x, mask)
    out = reduce(_one_feature_axis(x), layout_in_place(mask, x)).to(x.dtype)
    return rows(out if x.ndim == 3 else out.reshape(len(out), *x.shape[2:]))


def _one_feature_axis(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def in_two_axes(x: Tensor, mask: Mask) -> tuple[Tensor, Mask, Callable[[Tensor], Tensor]]:
    """`x` and its mask with one batch axis, and the function that gives a result its own back."""
    if mask is None or not isinstance(x, Tensor) or not x.is_floating_point():
        check_features(x)
    if not isinstance(mask, Tensor) or not 2 < mask.ndim < x.ndim:
        return x, mask, lambda out: out
    if x.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"the shape of x, {tuple(x.shape)}, must start with that of its mask; got shape "
            f"{tuple(mask.shape)}. The mask's last axis is the one to reduce."
        )
    rows = mask.shape[:-1]
    flat = x.flatten(0, len(rows) - 1), handouts.note(as_bool(mask).flatten(0, -2).clone())
    return *flat, lambda out: out.unflatten(0, rows)
