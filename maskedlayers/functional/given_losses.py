"""What `masked_loss` knows of the loss that it is given: its reduction, weights and classes."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.core.batch.sequences import widen
from maskedlayers.core.checks import check_ids, check_values
from maskedlayers.core.runtime.hooks import home_of, is_altered, kind_of
from maskedlayers.core.runtime.internals import compiled_as_constant
from maskedlayers.core.runtime.modes import is_traced
from maskedlayers.core.runtime.signatures import signature_of

_OTHER_REDUCTIONS = {
    "sum": "pass reduction='sum' to masked_loss",
    "batchmean": "pass reduction='sum' to masked_loss, and divide by the number of real tokens",
}


def has_own_head(loss: Any) -> bool:
    """Whether it takes features and makes the logits itself. torch 2.13 brought that module."""
    return _is_torchs_module(loss) and kind_of(loss).__name__ == "LinearCrossEntropyLoss"


def unreduced(loss: Any, reduction: str) -> Callable[..., Tensor]:
    """`loss`, giving a value for each token, which will then get this `reduction`."""
    own = _options(loss).get("reduction", "mean")
    if own not in ("mean", "none", reduction):
        fix = _OTHER_REDUCTIONS.get(own, "reduce what masked_loss gives with reduction='none'")
        raise ValueError(
            f"loss must give a value for each token, but it has reduction={own!r}. Leave that "
            f"out. To get the same value, {fix}."
        )
    if not _is_torchs_module(loss):
        function = loss.func if isinstance(loss, partial) else loss
        return partial(loss, reduction="none") if _takes_reduction(function) else loss
    if own == "none":
        return loss
    if is_traced() and not is_altered(loss):  # The compiler cannot trace a copy.
        stand_in: Any = _Unreduced(loss)
        return partial(kind_of(loss).forward, stand_in)
    loss = copy.copy(loss)  # It keeps the hooks, and the caller's module stays as it is.
    loss.reduction = "none"
    return loss


def refuse_unknown_mean(loss: Any) -> None:
    """A subclass's own `forward` may or may not weigh the class ids as torch's does."""
    if not isinstance(loss, (nn.CrossEntropyLoss, nn.NLLLoss)) or _is_cross_entropy(loss):
        return
    if loss.weight is not None or loss.ignore_index != -100:
        raise ValueError(
            f"{type(loss).__name__} has a forward of its own, and a weight or an ignore_index, so "
            "we cannot know what its mean divides by. Pass reduction='sum', and divide that "
            "yourself. torch divides by the sum of the weights of the ids that it scores."
        )


def checked_classes(loss: Any, ids: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor | None]:
    """The class `ids`, and how much each counts in the mean, if that is not 1 for all."""
    if not _is_cross_entropy(loss):
        # It may make its own logits, and it might ignore an id of -100, which we would count.
        message = "real class ids must be 0 or more (got {}). To leave one unscored, use the mask."
        return check_values(ids, ids >= 0, message, wait=False), None
    options = _options(loss)
    ignored, weight = options.get("ignore_index"), options.get("weight")
    scored = ids != (-100 if ignored is None else ignored)
    classes = loss.num_classes if has_own_head(loss) else prediction.shape[-1]
    checked = check_ids(ids * scored, classes, "Leave one unscored by the mask, or ignore_index.")
    shares = scored if weight is None else widen(weight)[checked] * scored
    return checked.where(scored, ids), shares


def _is_torchs_module(loss: Any) -> bool:
    return isinstance(loss, nn.Module) and home_of(kind_of(loss)) == "torch.nn.modules.loss"


def _is_cross_entropy(loss: Any) -> bool:
    if isinstance(loss, nn.Module):
        return kind_of(loss) in (nn.CrossEntropyLoss, nn.NLLLoss) or has_own_head(loss)
    function = loss.func if isinstance(loss, partial) else loss
    return function is F.cross_entropy or function is F.nll_loss


def _options(loss: Any) -> dict[str, Any]:
    """Those that a module was built with, or that a `partial` has set."""
    if _is_torchs_module(loss):
        return {name: getattr(loss, name, None) for name in ("reduction", "weight", "ignore_index")}
    return loss.keywords if isinstance(loss, partial) else {}


class _Unreduced:
    """Stands in for `self` in the `forward` of one of torch's loss modules."""

    reduction = "none"

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)


@compiled_as_constant
def _takes_reduction(loss: Callable[..., Tensor]) -> bool:
    try:
        return "reduction" in signature_of(loss).parameters
    except ValueError:  # torch's built-in functions have no signature.
        return False
