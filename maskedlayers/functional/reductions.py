"""Reductions over each sequence's real tokens, and softmax. Documents give one row each."""

import torch
from torch import Tensor

from maskedlayers.core.attention.scoring import safe_softmax
from maskedlayers.core.batch.layout import Layout, Mask, as_layout
from maskedlayers.core.batch.reductions import (
    amax,
    bag_sum,
    counts,
    is_long,
    segment_max,
    segment_moments,
    segment_sum,
    widen,
)
from maskedlayers.core.batch.sequences import keep
from maskedlayers.core.checks import as_bool, check_features, check_mask
from maskedlayers.core.modes import is_eager, is_readable


def masked_sum(x: Tensor, mask: Mask = None) -> Tensor:
    """The sum of each sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_sum(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[6.]])
    """
    return _sum(x, _checked(x, mask)).to(x.dtype)


def masked_mean(x: Tensor, mask: Mask = None) -> Tensor:
    """The mean of each sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_mean(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[3.]])
    """
    layout = _checked(x, mask)
    return (_sum(x, layout) / counts(layout.sequences)).to(x.dtype)


def masked_max(x: Tensor, mask: Mask = None) -> Tensor:
    """Each feature's maximum over a sequence's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_max(torch.tensor([[[-3.0], [-1.0], [0.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[-1.]])
    """
    layout = _checked(x, mask)
    if _reduces_in_place(layout):
        return keep(amax(keep(x, layout.mask, -torch.inf)), layout.mask.any(1))
    if is_long(x, layout.sequences):
        return torch.stack([amax(piece) for piece in layout.split(x)])
    return segment_max(layout.pack(x), layout.sequences)


def masked_first(x: Tensor, mask: Mask = None) -> Tensor:
    """Each sequence's first real token: (batch, time, dim) to (batch, dim).

    >>> masked_first(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[0, 1, 1]]))
    tensor([[8.]])
    """
    return _end(x, mask, last=False)


def masked_last(x: Tensor, mask: Mask = None) -> Tensor:
    """Each sequence's last real token: (batch, time, dim) to (batch, dim).

    >>> masked_last(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[8.]])
    """
    return _end(x, mask, last=True)


def masked_moments(x: Tensor, mask: Mask = None) -> tuple[Tensor, Tensor]:
    """Each sequence's mean and population variance, both (batch, dim), in at least float32.

    >>> masked_moments(torch.tensor([[[1.0], [5.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    (tensor([[3.]]), tensor([[4.]]))
    """
    layout = _checked(x, mask)
    tokens = widen(layout.pack(x))
    rough, _, rest, variance = segment_moments(tokens, layout.sequences, spend=True)
    return rough + rest, variance


def masked_stats(x: Tensor, mask: Mask = None) -> Tensor:
    """The mean and the population deviation, joined: (batch, time, dim) to (batch, 2 * dim).

    >>> masked_stats(torch.tensor([[[1.0], [5.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[3., 2.]])
    """
    mean, variance = masked_moments(x, mask)
    if torch.is_grad_enabled():
        constant = variance == 0  # The square root has no finite slope there.
        deviation = variance.masked_fill(constant, 1).sqrt().masked_fill(constant, 0)
    else:
        deviation = variance.sqrt()
    return torch.cat([mean, deviation], dim=-1).to(x.dtype)


def masked_softmax(scores: Tensor, mask: Mask, dim: int = -1) -> Tensor:
    """Softmax over the entries where `mask` is True; zero elsewhere, and where none is.

    `mask` has the rank of `scores`, and may broadcast along axes of size 1. With a `Layout`,
    `scores` is (batch, time, ...) and `dim` is time, over which each sequence sums to 1.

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
    best = segment_max(flat.detach(), sequences).nan_to_num(torch.nan, torch.inf, 0)
    weights = sequences.clear(flat - sequences.repeat(best), -torch.inf).exp()
    weights = weights / sequences.repeat(segment_sum(weights, sequences).clamp(min=0.5))
    return layout.unpack(weights.reshape(tokens.shape).to(scores.dtype))


def _checked(x: Tensor, mask: Mask) -> Layout:
    check_features(x)
    return as_layout(mask, x)


def _reduces_in_place(layout: Layout) -> bool:
    """Whether to clear the padding where it is, which a compiler fuses with the reduction."""
    padded_rows = layout.index is not None and not layout.has_documents
    return padded_rows and (layout.sequences.static or not is_eager())


def _sum(x: Tensor, layout: Layout) -> Tensor:
    if _reduces_in_place(layout):
        return keep(x, layout.mask).sum(1, dtype=torch.promote_types(x.dtype, torch.float32))
    if layout.sequences.ragged and is_eager() and x.numel() and x.element_size() >= 4:
        return bag_sum(x.flatten(0, 1), layout.sequences, layout)
    return segment_sum(layout.pack(x), layout.sequences)


def _end(x: Tensor, mask: Mask, last: bool) -> Tensor:
    """Each sequence's first or last token, without reading the others."""
    check_features(x)
    if isinstance(mask, Layout) and as_layout(mask, x).sequences.full:
        mask = None
    if isinstance(mask, Layout) and not mask.sequences.static:
        lengths, size = mask.lengths, mask.sequences.size
        # One slot more, for an empty sequence to point at.
        slots = torch.arange(size, device=x.device) if mask.index is None else mask.index
        slots = torch.nn.functional.pad(slots, (0, 1))[lengths.cumsum(0) - (1 if last else lengths)]
        if is_eager() and x.numel():
            return keep(x.flatten(0, 1).index_select(0, slots), lengths > 0)
        tokens = torch.nn.functional.pad(x.flatten(0, 1), (0, 0, 0, 1))
        return keep(tokens.index_select(0, slots), lengths > 0)
    if x.shape[1] == 0:
        return x.sum(1)
    if mask is None:
        return x[:, -1 if last else 0].clone()
    mask = mask.mask if isinstance(mask, Layout) else check_mask(mask, x)
    real, slots = (mask.flip(1) if last else mask).int().max(1)
    tokens = x[torch.arange(x.shape[0], device=x.device), -1 - slots if last else slots]
    return tokens if is_readable(real) and real.all() else keep(tokens, real == 1)
