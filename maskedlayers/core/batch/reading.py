"""From whatever mask the caller has to a `Layout`: when it is read, and when it is not."""

import torch
from torch import Tensor

from maskedlayers.core.batch import handouts
from maskedlayers.core.batch.layout import Layout, Mask, from_mask, in_rows
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.checks import (
    check_batch,
    check_features,
    check_fit,
    check_mask,
    check_tensor,
    refuse_old_exporter,
)
from maskedlayers.core.runtime.internals import assume_equal
from maskedlayers.core.runtime.modes import can_skip, is_readable

# From this many elements on, a CPU gathers the real tokens faster than it clears the padding.
_LARGE = 200_000
# From this many rows on, lengths of 1, 2, 3 and so on are less likely than a causal mask.
_STAIRCASE = 16


def as_layout(mask: Mask, x: Tensor, *, name: str = "mask") -> Layout:
    """Check `mask` against `x`, (batch, time, ...), and read it once. A `Layout` passes through.

    On an accelerator that waits for the device. Where a mask cannot be read, as during export, the
    layout keeps every slot: `pack` then gives copies of a real token in place of the padding.
    `name` is what an error calls the mask.

    >>> as_layout(torch.tensor([[1, 1, 0]]), torch.zeros(1, 3, 8)).lengths
    tensor([2])
    """
    if isinstance(mask, Layout) and mask.outer is not None:  # A stack has checked it and packed it.
        assume_equal(x.shape[1], mask.shape[1])
        return mask
    check_batch(x)
    if isinstance(mask, Layout):
        check_fit(mask.shape, mask.sequences.device, x, name)
        return mask
    refuse_old_exporter()
    if mask is None:
        return in_rows(Sequences(x.shape[0], x.shape[1], x.device))
    check_fit(check_tensor(mask, name).shape, mask.device, x, name)
    return _read(mask, name, wait=True, refuse_causal=True)


def checked_layout(x: Tensor, mask: Mask, dim: int | None = None) -> Layout:
    """`as_layout`, for a layer that takes floats of shape (batch, time, dim)."""
    check_features(x, dim)
    return as_layout(mask, x)


def as_layout_now(mask: Mask, x: Tensor, name: str = "mask") -> Layout:
    """`as_layout` with no wait: for a loss, which has too little work to be worth one."""
    if not isinstance(mask, Tensor) or mask.is_cpu:
        return as_layout(mask, x, name=name)
    return _read(check_mask(mask, x, name), name, wait=False)


def layout_of(mask: Tensor | Layout, name: str = "mask", wait: bool = True) -> Layout:
    """`as_layout`, where there is no input to hold the mask against."""
    return mask if isinstance(mask, Layout) else _read(check_tensor(mask, name), name, wait)


def mask_in_place(mask: Mask, x: Tensor, *, may_skip: bool = True) -> Tensor | None:
    """The bool mask, checked against `x`, for code that leaves the padding where it lies.

    None if a `Layout` must do the work instead: there is no padding, there are documents, or the
    code `may_skip` and the batch is large enough for that to pay.
    """
    readable = is_readable(mask if isinstance(mask, Tensor) else x)
    if mask is None or (may_skip and readable and x.numel() >= _LARGE):
        return None
    if isinstance(mask, Layout):
        return None if mask.index is None or mask.has_documents else as_layout(mask, x).real
    real = check_mask(mask, x)
    if readable:
        _refuse_causal(real, mask, "mask")
    return real.clone() if x.requires_grad else real  # The caller may edit it before backward.


def _read(mask: Tensor, name: str, wait: bool, refuse_causal: bool = False) -> Layout:
    known = handouts.layout_behind(mask)
    if known is not None and not (wait and known.sequences.lists_all_padding):
        return known
    if (bound := handouts.bound_of(mask)) is not None:
        return Layout(mask, max_tokens=bound)
    if not ((wait or mask.is_cpu) and can_skip(mask)):
        return from_mask(check_mask(mask, name=name).clone(), skip=False)
    host = check_mask(mask.to("cpu", copy=True), name=name)  # The caller may fill it again.
    if refuse_causal and is_readable(host):
        _refuse_causal(host, mask, name)
    layout = from_mask(host, skip=True)
    return layout if mask.is_cpu else layout.to(mask.device)


def _refuse_causal(values: Tensor, given: Tensor, name: str) -> None:
    if values.shape[0] == values.shape[1] >= _STAIRCASE:
        triangle = torch.ones_like(values).tril()  # In torch's layers, True is the other triangle.
        is_causal = values.equal(triangle) or values.equal(~triangle)
        if is_causal and not handouts.was_handed_out(given):
            raise ValueError(
                f"{name} looks like a causal mask, but a mask only marks padding. Leave it out: "
                "causality is built in to CausalSelfAttention, DecoderBlock and GPT. If the rows "
                f"really have these lengths, pass Layout({name})."
            )
