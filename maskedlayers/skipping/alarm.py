"""A gradient at a slot that was skipped proves that the loss has read it."""

import torch
from torch import Tensor

from maskedlayers.core.runtime.internals import after_backward, is_batched
from maskedlayers.core.runtime.modes import is_eager

_MESSAGE = (
    "the loss reads the padding, which this model no longer computes after skip_padding, so these "
    "gradients are wrong. The usual causes are a mean or a maximum without the mask, a loss "
    "outside the model whose labels are not -100 at the padding (as with Trainer's label "
    "smoothing), and a head that runs along time, such as a BiLSTM. Give that code the mask, or "
    "undo the change with skip_padding(model, enabled=False)."
)


class PaddingWasRead(RuntimeError):
    pass


class Alarm:
    """Raises at the end of a backward pass that reaches a slot which is not `kept`."""

    def __init__(self, kept: Tensor) -> None:
        self._kept = kept
        self._flags: list[Tensor] = []

    def watch(self, slots: Tensor) -> Tensor:
        """`slots` is (batch, time, dim). On a view, an edit in place would drop the hook."""
        if slots.requires_grad:
            slots.register_hook(self._note)
        return slots

    def _note(self, gradient: Tensor | None) -> None:
        if gradient is None or not is_eager() or is_batched(gradient):
            return
        # One pass over all slots is faster than gathering some. NaN and inf prove nothing.
        sizes = torch.linalg.vector_norm(gradient.detach(), dim=2)
        was_read = (sizes > 0) & (sizes < torch.inf)
        self._flags.append(was_read & ~self._kept)
        after_backward(self._raise_if_read)

    def _raise_if_read(self) -> None:
        """The first call takes all the flags, so that a backward pass waits for the device once."""
        flags, self._flags = self._flags, []
        if flags and torch.stack(flags).any():
            raise PaddingWasRead(_MESSAGE)
