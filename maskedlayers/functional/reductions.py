"""Reductions over each sequence's real tokens. Documents give one row each.

The shapes below are the usual ones. In general the mask's shape is the start of that of `x`, and
its last axis is reduced: (batch, time) scores give (batch,), and (batch, sentences, words, dim)
with a mask of three axes gives (batch, sentences, dim). Without a mask, `x` has three axes.

Each selects with `where`, as multiplying by the mask would keep a NaN. Where `mask_in_place` gives
None, as for a large batch or for documents, the padding is skipped instead.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.batch import handouts, reductions
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.batch.reading import as_layout, mask_in_place
from maskedlayers.core.batch.sequences import amax, widen
from maskedlayers.core.checks import check_batch, check_features, check_wide_mask
from maskedlayers.core.runtime.compiling import with_own_code
from maskedlayers.core.runtime.views import unviewed

Reduce = TypeVar("Reduce", bound=Callable[..., Tensor])


def _of_any_rank(reduce: Reduce) -> Reduce:
    """Extend a function of (batch, time, dim) to other ranks, and give it the dtype of `x`."""

    def extended(x: Tensor, mask: Mask = None) -> Tensor:
        if isinstance(x, Tensor) and x.ndim == 3 and x.is_floating_point():
            out = reduce(x, mask)
            return out if out.dtype == x.dtype else out.to(x.dtype)
        x, mask, rows = in_two_axes(x, mask)
        out = reduce(_one_feature_axis(x), mask).to(x.dtype)
        return unviewed(rows(out.reshape(out.shape[0], *x.shape[2:])))

    return cast(Reduce, functools.wraps(reduce)(with_own_code(extended, reduce.__name__)))


@_of_any_rank
def masked_sum(x: Tensor, mask: Mask = None) -> Tensor:
    """The sum of each sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_sum(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[6.]])
    """
    if (real := mask_in_place(mask, x)) is None:
        return reductions.total(x, as_layout(mask, x))
    return torch.where(real.unsqueeze(2), widen(x), 0).sum(1)


@_of_any_rank
def masked_mean(x: Tensor, mask: Mask = None) -> Tensor:
    """The mean of each sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_mean(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[3.]])
    """
    real = mask_in_place(mask, x)
    if real is None:
        layout = as_layout(mask, x)
        return reductions.total(x, layout) / layout.sequences.divisors
    real = real.unsqueeze(2)
    total = torch.where(real, widen(x), 0.0).sum(1)
    count = real.sum(1, dtype=total.dtype).clamp_min(1.0)
    return total / count


@_of_any_rank
def masked_max(x: Tensor, mask: Mask = None) -> Tensor:
    """Each feature's maximum over a sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_max(torch.tensor([[[-3.0], [-1.0], [0.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[-1.]])
    """
    if (real := mask_in_place(mask, x)) is None:
        return reductions.maximum(x, as_layout(mask, x))
    real = real.unsqueeze(2)
    has_one = real.sum(1) > 0  # In ONNX, `any` of no slots is True.
    return torch.where(has_one, amax(torch.where(real, x, -torch.inf)), 0)


@_of_any_rank
def masked_first(x: Tensor, mask: Mask = None) -> Tensor:
    """Each sequence's first real token: (batch, time, dim) to (batch, dim).

    >>> masked_first(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[0, 1, 1]]))
    tensor([[8.]])
    """
    if (real := mask_in_place(mask, x, may_skip=False)) is None:
        return reductions.end(x, as_layout(mask, x), last=False)
    has_one, first = F.pad(real.byte(), (0, 1)).max(1)  # A maximum needs at least one slot.
    return reductions.token_at(x, first, has_one.bool())


@_of_any_rank
def masked_last(x: Tensor, mask: Mask = None) -> Tensor:
    """Each sequence's last real token: (batch, time, dim) to (batch, dim).

    >>> masked_last(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[8.]])
    """
    if (real := mask_in_place(mask, x, may_skip=False)) is None:
        return reductions.end(x, as_layout(mask, x), last=True)
    has_one, from_the_end = F.pad(real.byte().flip(1), (0, 1)).max(1)
    return reductions.token_at(x, x.shape[1] - 1 - from_the_end, has_one.bool())


def masked_moments(x: Tensor, mask: Mask = None) -> tuple[Tensor, Tensor]:
    """Each sequence's mean and population variance, both (batch, dim), in at least float32.

    >>> masked_moments(torch.tensor([[[1.0], [5.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    (tensor([[3.]]), tensor([[4.]]))
    """
    x, mask, rows = in_two_axes(x, mask)
    flat = widen(_one_feature_axis(x))
    if (real := mask_in_place(mask, x)) is None:
        layout = as_layout(mask, x)
        rough, _, rest, variance = layout.sequences.moments(layout.gather(flat))
    else:  # As in `Sequences.moments`, the mean is taken twice.
        real = real.unsqueeze(2)
        count = real.sum(1).clamp(min=1)
        rough = torch.where(real, flat.detach(), 0).sum(1) / count
        centred = torch.where(real, flat - rough[:, None], 0)
        rest = centred.sum(1) / count
        variance = ((centred * centred).sum(1) / count - rest * rest).relu()
    shape = rough.shape[0], *x.shape[2:]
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


def _one_feature_axis(x: Tensor) -> Tensor:
    check_batch(x)
    return x if x.ndim == 3 else x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def in_two_axes(x: Tensor, mask: Mask) -> tuple[Tensor, Mask, Callable[[Tensor], Tensor]]:
    """`x` and its mask with one batch axis, and the function that gives a result its own back."""
    if mask is None or not isinstance(x, Tensor) or not x.is_floating_point():
        check_features(x)
    if (wide := check_wide_mask(mask, x)) is None:
        return x, mask, lambda out: out
    rows = wide.shape[:-1]
    flat = x.flatten(0, len(rows) - 1), handouts.note(wide.flatten(0, -2).clone())
    return *flat, lambda out: out.unflatten(0, rows)
