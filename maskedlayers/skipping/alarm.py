"""A gradient at a slot that was skipped, beyond rounding, proves that the loss has read it."""

import warnings

import torch
from torch import Tensor

from maskedlayers.core.runtime.internals import after_backward, is_batched
from maskedlayers.core.runtime.modes import is_eager

# The largest gradient at a skipped slot, as a share of the largest at a kept one. In float32, a
# right loss that cancels at the padding leaves up to 2e-7, and a faint z-loss gives 1.3e-5.
_ROUNDING = 2e-6

_READ = (
    "the loss reads the padding, which this model no longer computes after skip_padding, so these "
    "gradients are wrong. The usual causes are a mean or a maximum without the mask, a loss "
    "outside the model whose labels are not -100 at the padding (as with Trainer's label "
    "smoothing), and a head that runs along time, such as a BiLSTM. Give that code the mask, or "
    "undo the change with skip_padding(model, enabled=False)."
)
_UNSURE = (
    "after skip_padding, a small gradient has reached the padding of this model's hidden states. "
    "In half precision it cannot be told from rounding. To make sure that your loss does not read "
    "the padding, run maskedlayers.testing.check_skipping in float32, on a call that includes the "
    "backward pass."
)


class PaddingWasRead(RuntimeError):
    pass


class Alarm:
    """Raises at the end of a backward pass that reaches a slot which is not `kept`.

    `warned` holds the kinds of warning that the model has given.
    """

    def __init__(self, kept: Tensor, warned: set[str]) -> None:
        self._kept, self._warned = kept, warned
        self._shares: list[tuple[Tensor, float]] = []

    def watch_logits(self, slots: Tensor) -> Tensor:
        """`slots` is (batch, time, dim). On a view, an edit in place would drop the hook."""
        return self._watch(slots, _ROUNDING)

    def watch_hidden(self, slots: Tensor) -> Tensor:
        """As for logits. But a pool that renormalises its weights leaves its rounding there."""
        kind = slots.device.type
        lowered = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else slots.dtype
        epsilon = max(torch.finfo(dtype).eps for dtype in (slots.dtype, lowered))
        return self._watch(slots, max(_ROUNDING, 2 * epsilon))

    def _watch(self, slots: Tensor, limit: float) -> Tensor:
        if slots.requires_grad:
            slots.register_hook(lambda gradient: self._note(gradient, limit))
        return slots

    def _note(self, gradient: Tensor | None, limit: float) -> None:
        if gradient is None or not is_eager() or is_batched(gradient):
            return
        # One pass over all slots is faster than gathering some. NaN and inf prove nothing.
        sizes = torch.linalg.vector_norm(gradient.detach(), dim=2).float()
        skipped = sizes.masked_fill(self._kept, 0).nan_to_num(0, 0).max()
        self._shares.append((skipped / sizes.where(self._kept, 0).max(), limit))
        after_backward(self._raise_if_read)

    def _raise_if_read(self) -> None:
        """The first call takes all shares, so that a backward pass waits for the device once."""
        noted, self._shares = self._shares, []
        if not noted:
            return
        shares = torch.stack([share for share, _ in noted]).tolist()
        if any(share > limit for share, (_, limit) in zip(shares, noted, strict=True)):
            raise PaddingWasRead(_READ)
        if any(share > _ROUNDING for share in shares) and "unsure" not in self._warned:
            self._warned.add("unsure")
            warnings.warn(_UNSURE, stacklevel=2)
