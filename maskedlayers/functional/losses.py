"""Losses that select the real tokens first, so that the padding reaches no gradient."""

import math
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.batch.layout import Layout, Mask, from_mask
from maskedlayers.core.batch.masks import as_mask
from maskedlayers.core.batch.reading import as_layout, as_layout_now, layout_of
from maskedlayers.core.batch.sequences import keep, widen
from maskedlayers.core.batch.static import with_stand_ins
from maskedlayers.core.checks import (
    check_batch,
    check_features,
    check_ids,
    check_pair,
    check_tokens,
    check_values,
    describe,
)
from maskedlayers.core.runtime.views import unviewed
from maskedlayers.functional.given_losses import (
    checked_classes,
    has_own_head,
    refuse_unknown_mean,
    unreduced,
)

Reduction = Literal["mean", "sum", "none"]


def next_token_loss(
    logits: Tensor,
    tokens: Tensor,
    mask: Mask = None,
    *,
    target_mask: Mask = None,
    reduction: Reduction = "mean",
    head: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Cross-entropy of each real token's logits against the next real token of its sequence.

    Pass `logits`, (batch, time, vocab_size), and `tokens`, (batch, time), unshifted. The targets
    are all real tokens but each sequence's first, or those of them that `target_mask` marks. "mean"
    averages over the batch's targets, and is 0 if there are none; "none" gives (batch, time), with
    each loss in its target's slot. The result is at least float32, so that a sum cannot overflow.

    With `head`, pass its input in place of the logits. It runs only on the tokens that predict a
    target, as (1, tokens, dim).

    >>> tokens, mask = torch.tensor([[0, 3, 1]]), torch.tensor([[0, 1, 1]])
    >>> next_token_loss(torch.zeros(1, 3, 4), tokens, mask, reduction="none")
    tensor([[0.0000, 0.0000, 1.3863]])
    """
    check_features(logits, name="logits")
    check_tokens(tokens)
    _check_reduction(reduction)
    check_pair("logits", logits, "tokens", tokens, "Pass both unshifted.")
    layout = as_layout_now(mask, tokens)
    scored = _scored(layout, target_mask, tokens)

    slots = layout.pack(torch.arange(tokens.numel(), device=tokens.device).reshape(tokens.shape))
    before = scored.pack(F.pad(slots, (1, 0))[None, :-1])
    logits = scored.sequences.clear(logits.flatten(0, 1).index_select(0, before))
    logits = logits if head is None else head(logits[None])[0]
    fix = "To leave a token unscored, use target_mask."
    targets = check_ids(scored.pack(layout.pack(tokens.long())[None]), logits.shape[-1], fix)
    losses = F.cross_entropy(widen(logits), targets, reduction="none")
    if reduction == "none":
        return unviewed(layout.unpack(layout.sequences.clear(scored.unpack(losses)[0])))
    return _reduced(losses, scored, reduction)


def _scored(layout: Layout, target_mask: Mask, tokens: Tensor) -> Layout:
    """Which of the layout's tokens are targets, (1, tokens). Read on the host if possible."""
    host = layout.host or layout
    if target_mask is None:
        flags = host.sequences.positions > 0
    else:
        if isinstance(target_mask, Layout):
            marked = (as_layout(target_mask, tokens, name="target_mask").host or target_mask).real
        else:
            marked = as_mask(target_mask, tokens, name="target_mask")
        if marked.device != host.device:
            host, marked = layout, layout.sequences.put(marked)
        flags = (host.sequences.positions > 0) & host.pack(marked)
    if layout.sequences.is_bounded:  # The shapes must not depend on the number of targets.
        return from_mask(flags[None], skip=False)
    scored = layout_of(flags[None], wait=False)
    return scored if host is layout else scored.to(layout.device)


def masked_loss(
    loss: Callable[..., Tensor],
    prediction: Tensor,
    target: Tensor,
    mask: Mask,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """`loss`, such as `F.mse_loss` or `nn.CrossEntropyLoss()`, on the real tokens alone.

    `prediction` and `target` are (batch, time, ...), with any classes last. `mask` is (batch,
    time), or has the whole shape of `target` to mark missing values. "none" leaves each loss in
    place, and "mean" is 0 if nothing is scored. For torch's cross-entropy and NLL loss on class
    ids, the mean heeds `weight` and `ignore_index` as torch's does. It is refused for a subclass
    that has one of those and its own `forward`. Any other is the plain mean.

    `loss` is called with `reduction="none"`, and must then treat each token alone. If it has been
    given another reduction than "mean" or the one that is asked for here, it is refused.

    >>> prediction, target = torch.ones(1, 2, 1), torch.tensor([[[0.0], [torch.nan]]])
    >>> masked_loss(F.mse_loss, prediction, target, torch.tensor([[1, 0]]))
    tensor(1.)
    """
    check_batch(prediction, "prediction")
    check_batch(target, "target")
    _check_reduction(reduction)
    check_pair("prediction", prediction, "target", target, "Put batch and time first.")
    loss_of_each = unreduced(loss, reduction)
    if has_own_head(loss):
        has_ids = not target.is_floating_point()
    elif has_ids := prediction.shape != target.shape:
        _check_class_axis(prediction, target)
    elif target.ndim == 2 or _has_whole_shape(mask, target):
        return _loss_of_known_values(loss_of_each, prediction, target, mask, reduction)

    shape = target.shape
    if has_ids and isinstance(mask, Tensor) and _has_whole_shape(mask, target):
        prediction, target, mask = [x.flatten(1, mask.ndim - 1) for x in (prediction, target, mask)]
    layout = as_layout_now(mask, target)
    predicted, wanted, shares = layout.pack(prediction), layout.pack(target), None
    if has_ids and reduction == "mean":
        refuse_unknown_mean(loss)
    if has_ids:
        wanted, shares = checked_classes(loss, wanted.long(), predicted)

    # torch's losses want the classes second, so any further axes join the tokens.
    axes = predicted.shape[:-1]
    predicted, wanted = predicted.flatten(0, len(axes) - 1), wanted.flatten(0, len(axes) - 1)
    losses = loss_of_each(predicted, wanted)
    if not isinstance(losses, Tensor) or losses.shape[:1] != wanted.shape[:1]:
        _refuse_result(losses, "each token")
    losses = losses.unflatten(0, axes)
    if reduction != "none":
        return _reduced(widen(losses), layout, reduction, shares)
    losses = layout.unpack(losses)
    return unviewed(losses.reshape(shape) if losses.shape == target.shape else losses)


def _has_whole_shape(mask: Mask, target: Tensor) -> bool:
    return isinstance(mask, Tensor) and mask.ndim > 2 and mask.shape == target.shape


def _check_class_axis(prediction: Tensor, target: Tensor) -> None:
    has_class_axis = prediction.shape[:-1] == target.shape and prediction.shape[-1] > 1
    if target.is_floating_point() or not has_class_axis:
        raise ValueError(
            f"a prediction of shape {tuple(prediction.shape)} would broadcast against "
            f"{describe(target)}. Give both one shape, or class ids with the classes last."
        )


def _loss_of_known_values(
    loss: Callable[..., Tensor], prediction: Tensor, target: Tensor, mask: Any, reduction: Reduction
) -> Tensor:
    """For a mask of single values. They stay in place, so that each meets its class's weight."""
    if target.ndim == 2:
        known = as_layout_now(mask, target).real
    else:
        known = as_mask(mask.flatten(1), target.flatten(1)).reshape(target.shape).clone()
    filled = [with_stand_ins(x.flatten(), known.flatten()).view_as(x) for x in (prediction, target)]
    losses = loss(*filled)
    if not isinstance(losses, Tensor) or losses.shape != target.shape:
        _refuse_result(losses, "each entry of the mask")
    losses = keep(losses, known)
    if reduction == "none":
        return losses
    total = widen(losses).sum()
    return total if reduction == "sum" else total / known.sum().clamp(min=1)


def _refuse_result(losses: Any, unit: str) -> NoReturn:
    raise ValueError(
        f"loss must give a value for {unit}, got {describe(losses)}. "
        "Pass one of torch's losses with its default reduction, or your own with none."
    )


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    mask: Mask = None,
    target_mask: Mask = None,
    *,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`F.ctc_loss` of `log_probs`, (batch, time, classes), and `targets`, (batch, labels).

    Both may be padded in any way. As in torch, "mean" divides each sequence's loss by its number of
    labels and then averages, and a sequence with too few frames gives inf unless `zero_infinity`.
    Unlike torch's, the gradient is right whether or not `log_probs` comes from a `log_softmax`.

    >>> log_probs = torch.full((1, 2, 2), 0.5).log()
    >>> ctc_loss(log_probs, torch.tensor([[1]]), torch.tensor([[0, 1]]))
    tensor(0.6931)
    """
    _check_reduction(reduction)
    check_features(log_probs, name="log_probs")
    check_tokens(targets, "targets")
    frames, labels = as_layout(mask, log_probs), as_layout(target_mask, targets, name="target_mask")
    if frames.sequences.count != labels.sequences.count:
        raise ValueError(
            f"log_probs has {frames.sequences.count} sequences but targets has "
            f"{labels.sequences.count}. Put the batch first in both."
        )
    ids = check_ids(labels.pack(targets.long()), log_probs.shape[2], "Mark padding in target_mask.")
    # CUDA's kernel does not check its labels, and would read out of bounds.
    valid = labels.sequences.clear((ids != blank) & (ids < log_probs.shape[2]), True)
    message = f"a real target is the blank, {blank}, or no class. Mark padding in target_mask."
    ids = check_values(ids, valid, message, wait=False)

    # torch refuses a batch without frames, labels or rows.
    rows = F.pad(frames.sequences.to_rows(widen(frames.pack(log_probs))), (0, 0, 0, 1))
    losses = rows.sum((1, 2))
    if len(rows):
        ids = F.pad(labels.sequences.to_rows(ids), (0, 1))
        given = ids, frames.sequences.lengths, labels.sequences.lengths, blank, "none"
        losses = F.ctc_loss(rows.transpose(0, 1), *given, zero_infinity)
        # torch adds the probabilities to the gradient, and counts on a log_softmax to cancel them.
        excess = keep(rows[:, :-1].exp(), frames.sequences.mask).sum((1, 2))
        if zero_infinity:
            excess = keep(excess, F.ctc_loss(rows.detach().transpose(0, 1), *given).isfinite())
        losses = losses - (excess - excess.detach())
    if reduction == "mean":
        return (losses / labels.lengths.clamp(min=1)).sum() / max(len(losses), 1)
    return losses.sum() if reduction == "sum" else losses


def _reduced(
    losses: Tensor, layout: Layout, reduction: Reduction, shares: Tensor | None = None
) -> Tensor:
    total = layout.sequences.clear(losses).sum()
    if reduction == "sum":
        return total
    if shares is None:
        return total / (layout.lengths.sum() * math.prod(losses.shape[1:])).clamp(min=1)
    count = layout.sequences.clear(shares).sum()
    return total / count.where(count != 0, 1)


def _check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
