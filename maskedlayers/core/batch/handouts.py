"""The bool masks that we hand to users. Each is theirs to edit, and remembers where it came from.

The note is on the mask's storage, which survives checkpointing's `detach`, and is not saved or
copied with the tensor. It only spares a second read: the result is the same if it is lost.
A compiler cannot see that note, so a layout's `max_tokens` also travels as a plain attribute.
"""

from typing import Any

import torch
from torch import Tensor

from maskedlayers.core.runtime.modes import is_eager


def copy_of(mask: Tensor, layout: Any, bound: int | None) -> Tensor:
    """A copy of `mask` that remembers its `layout`, and that layout's `bound` on its tokens."""
    if _takes_notes(mask):
        with torch.inference_mode(False):  # An inference tensor cannot tell if it has been edited.
            copy = mask.clone(memory_format=torch.contiguous_format)
        note(copy, (layout, mask, copy._version))
    else:
        copy = mask.clone()
    if bound is not None:
        copy.max_tokens = bound  # type: ignore[attr-defined]
    return copy


def bound_of(mask: Tensor) -> int | None:
    """The `bound` that came with `mask`, in traced code, where `layout_behind` finds nothing."""
    return None if is_eager() else getattr(mask, "max_tokens", None)


def note(mask: Tensor, origin: tuple = (None, None, None)) -> Tensor:
    """Mark `mask` as one that we made."""
    if _takes_notes(mask):
        vars(mask.untyped_storage())["origin"] = origin
    return mask


def was_handed_out(mask: Tensor) -> bool:
    return _takes_notes(mask) and hasattr(mask.untyped_storage(), "origin")


def layout_behind(mask: Tensor) -> Any:
    """The layout that `mask` is a copy of, or None if there is none or it has been edited."""
    if not was_handed_out(mask):
        return None
    layout, original, version = vars(mask.untyped_storage())["origin"]
    whole = layout is not None and mask.shape == original.shape and mask.is_contiguous()
    if not whole or mask.dtype != torch.bool or mask.is_inference() or mask._version != version:
        return None
    # NumPy and `.data` write without a new version. On a CPU, looking costs no wait.
    return None if mask.is_cpu and not torch.equal(mask, original) else layout


def _takes_notes(mask: Tensor) -> bool:
    return type(mask) is Tensor and is_eager()
