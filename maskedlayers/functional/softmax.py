"""Softmax over the real entries alone, and its logarithm."""

import torch
from torch import Tensor

from maskedlayers.core.attention.weights import safe_softmax
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.batch.sequences import keep, widen
from maskedlayers.core.checks import as_bool


def masked_softmax(scores: Tensor, mask: Mask, dim: int = -1) -> Tensor:
    """Softmax over the entries where `mask` is True; zero elsewhere, and where none is.

    A score of -inf counts as masked. `mask` has the rank of `scores`, and may broadcast along axes
    of size 1. With a `Layout`, `scores` is (batch, time, ...) and `dim` is time, over which each
    sequence sums to 1.

    >>> masked_softmax(torch.tensor([[1.0, 1.0, 9.0]]), torch.tensor([[1, 1, 0]]))
    tensor([[0.5000, 0.5000, 0.0000]])
    """
    return _softmax(scores, mask, dim, log=False)


def masked_log_softmax(scores: Tensor, mask: Mask, dim: int = -1) -> Tensor:
    """The logarithm of `masked_softmax`, which does not underflow. It is -inf where that is masked.

    So the padding never wins an `argmax`, and a row with nothing real is -inf throughout.

    >>> masked_log_softmax(torch.tensor([[-300.0, -1.0, 0.0]]), torch.tensor([[1, 1, 0]]))
    tensor([[-299.,    0.,  -inf]])
    """
    return _softmax(scores, mask, dim, log=True)


def _softmax(scores: Tensor, mask: Mask, dim: int, log: bool) -> Tensor:
    if mask is None:
        return safe_softmax(scores, None, dim, log)
    if isinstance(mask, Layout):
        return _softmax_over_time(scores, mask, dim, log)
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
    return safe_softmax(scores, mask, dim, log)


def _softmax_over_time(scores: Tensor, layout: Layout, dim: int, log: bool) -> Tensor:
    sequences, tokens = layout.sequences, as_layout(layout, scores).pack(scores)
    if dim % scores.ndim != 1:
        raise ValueError(
            f"with a Layout the softmax runs over time, dim=1; got dim={dim}. "
            "For attention's scores, pass pairwise_mask(layout)."
        )
    flat = widen(tokens[:, None] if tokens.ndim == 1 else tokens.flatten(1))
    best = sequences.max(flat.detach()).nan_to_num(torch.nan, torch.inf, 0)
    shifted = sequences.clear(flat - sequences.repeat(best), -torch.inf)
    weights = shifted.exp()
    # The best token adds 1, so only a sequence with nothing to weigh is clamped.
    total = sequences.repeat(sequences.sum(weights).clamp(min=0.5))
    out = keep(shifted - total.log(), shifted != -torch.inf, -torch.inf) if log else weights / total
    out = layout.unpack(out.reshape(tokens.shape).to(scores.dtype))
    return keep(out, layout.real, -torch.inf) if log else out
