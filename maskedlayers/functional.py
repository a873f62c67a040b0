"""Masked reductions, softmax and the next-token loss, as plain functions."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.checks import check_features, check_ids, check_tokens
from maskedlayers.layout import Layout, close_up, is_readable, real_rows, reopen, zero_padding
from maskedlayers.masks import as_bool, as_mask, token_positions

__all__ = [
    "masked_first",
    "masked_last",
    "masked_max",
    "masked_mean",
    "masked_moments",
    "masked_softmax",
    "masked_stats",
    "masked_sum",
    "next_token_loss",
]

# embedding_bag adds one token after another, so its rounding error grows with the length.
_MAX_BAG = 4096


def masked_sum(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The sum of each row's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_sum(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[6.]])
    """
    return _sum(x, _checked(x, mask)).to(x.dtype)


def masked_mean(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean of each row's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_mean(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[3.]])
    """
    return _mean(x, _checked(x, mask)).to(x.dtype)


def masked_max(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each feature's maximum over a row's real tokens: (batch, time, dim) to (batch, dim).

    >>> masked_max(torch.tensor([[[-3.0], [-1.0], [0.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[-1.]])
    """
    mask = _checked(x, mask)
    if (rows := real_rows(x, mask)) is not None:
        return torch.stack([_amax(row) for row in rows])
    real = mask[..., None]
    return torch.where(real.any(1), _amax(torch.where(real, x, -torch.inf)), 0)


def masked_first(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each row's first real token: (batch, time, dim) to (batch, dim).

    >>> masked_first(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[0, 1, 1]]))
    tensor([[8.]])
    """
    mask = _checked(x, mask)
    return masked_sum(x, mask & (token_positions(mask) == 0))


def masked_last(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each row's last real token: (batch, time, dim) to (batch, dim).

    >>> masked_last(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[8.]])
    """
    mask = _checked(x, mask)
    return masked_sum(x, mask & (token_positions(mask) == mask.sum(1, keepdim=True) - 1))


def masked_moments(x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's mean and population variance, both (batch, dim), in at least float32.

    >>> masked_moments(torch.tensor([[[1.0], [5.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    (tensor([[3.]]), tensor([[4.]]))
    """
    mask = _checked(x, mask)
    mean = _mean(x, mask)
    return mean, zero_padding(x - mean[:, None], mask).square().sum(1) / _count(mask)


def masked_stats(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each row's mean and population deviation, joined: (batch, time, dim) to (batch, 2 * dim).

    >>> masked_stats(torch.tensor([[[1.0], [5.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[3., 2.]])
    """
    mean, variance = masked_moments(x, mask)
    constant = variance == 0  # The square root has no finite slope there.
    deviation = variance.masked_fill(constant, 1).sqrt().masked_fill(constant, 0)
    return torch.cat([mean, deviation], dim=-1).to(x.dtype)


def masked_softmax(scores: Tensor, mask: Tensor | None, dim: int = -1) -> Tensor:
    """Softmax over the entries where `mask` is True; zero elsewhere, and where none is.

    `mask` has the rank of `scores`, and may broadcast along axes of size 1.

    >>> masked_softmax(torch.tensor([[1.0, 1.0, 9.0]]), torch.tensor([[1, 1, 0]]))
    tensor([[0.5000, 0.5000, 0.0000]])
    """
    if mask is None:
        return scores.softmax(dim)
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
    blocked = scores.new_zeros(()).masked_fill(mask.any(dim, keepdim=True), -torch.inf)
    return torch.where(mask, torch.where(mask, scores, blocked).softmax(dim), 0)


def next_token_loss(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    target_mask: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """Cross-entropy of each real token's logits against the next real token of its row.

    Pass `logits`, (batch, time, vocab_size), and `tokens`, (batch, time), unshifted. The targets
    are all real tokens but each row's first, or those of them that `target_mask` marks. "mean"
    averages over the batch's targets, and is 0 if there are none; "none" gives (batch, time), with
    each loss in its target's slot. The result is at least float32, so that a sum cannot overflow.

    >>> tokens, mask = torch.tensor([[0, 3, 1]]), torch.tensor([[0, 1, 1]])
    >>> next_token_loss(torch.zeros(1, 3, 4), tokens, mask, reduction="none")
    tensor([[0.0000, 0.0000, 1.3863]])
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    check_features(logits, name="logits")
    check_tokens(tokens)
    if logits.shape[:2] != tokens.shape or logits.device != tokens.device:
        raise ValueError(
            f"logits {tuple(logits.shape)} on {logits.device} do not match tokens "
            f"{tuple(tokens.shape)} on {tokens.device}. Pass both unshifted, on one device."
        )
    mask = as_mask(mask, tokens)
    scored = token_positions(mask) > 0
    if target_mask is not None:
        scored = scored & as_mask(target_mask, tokens, name="target_mask")
    fix = "To leave a token unscored, use target_mask."
    targets = check_ids(zero_padding(tokens, scored), logits.shape[-1], fix)

    # The targets move back to the tokens that predict them, so that the logits can stay put.
    layout = Layout(logits, _shift(scored.long(), mask, -1) == 1)
    logits, targets = layout.pack(logits), layout.pack(_shift(targets, mask, -1))
    losses = layout.unpack(F.cross_entropy(logits.to(_wide(logits)), targets, reduction="none"))
    if reduction == "none":
        return _shift(losses, mask, 1)
    return losses.sum() / scored.sum().clamp(min=1) if reduction == "mean" else losses.sum()


def _shift(values: Tensor, mask: Tensor, by: int) -> Tensor:
    """Move values to the next (1) or previous (-1) real token. What wraps around must be zero."""
    return reopen(close_up(values, mask).roll(by, dims=1), mask)


def _checked(x: Tensor, mask: Tensor | None) -> Tensor:
    check_features(x)
    return as_mask(mask, x)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _count(mask: Tensor) -> Tensor:
    return mask.sum(1, keepdim=True).clamp(min=1)


def _mean(x: Tensor, mask: Tensor) -> Tensor:
    return _sum(x, mask) / _count(mask)


def _sum(x: Tensor, mask: Tensor) -> Tensor:
    if x.dtype == _wide(x) and is_readable(mask) and x.numel() and x.shape[1] <= _MAX_BAG:
        return _BagSum.apply(x, mask)
    return zero_padding(x, mask).sum(1, dtype=_wide(x))


class _BagSum(torch.autograd.Function):
    """A sum that reads only the real tokens and copies nothing. Not for half precision.

    The backward is our own, because that of `embedding_bag` has no derivative in turn.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor) -> Tensor:
        lengths, index = mask.sum(1), mask.flatten().nonzero()[:, 0]
        ctx.mask = mask.clone()
        tokens = x.detach().flatten(0, 1)
        return F.embedding_bag(index, tokens, lengths.cumsum(0) - lengths, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows = torch.arange(1, len(gradient) + 1, device=gradient.device)[:, None] * ctx.mask
        return F.embedding(rows, F.pad(gradient, (0, 0, 1, 0))), None  # Row 0 is the padding's.

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _sum(tangent, ctx.mask)


def _amax(x: Tensor) -> Tensor:
    # amax refuses an empty axis, whose sum is the zeros that we want.
    return x.sum(-2) if x.shape[-2] == 0 else x.amax(-2)
