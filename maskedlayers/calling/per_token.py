"""Running one of torch's own modules in a stack or a block. It takes no mask."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskedlayers.calling.parts import check_layer, is_per_token, unwrap
from maskedlayers.core.batch.layout import Layout, repack
from maskedlayers.core.batch.static import with_stand_ins
from maskedlayers.core.checks import check_features
from maskedlayers.core.faster import run_faster
from maskedlayers.core.runtime.hooks import kind_of
from maskedlayers.core.runtime.modes import is_eager, is_exported
from maskedlayers.core.runtime.watchers import is_watched

# torch's per-token modules that draw random numbers, and the functions that they call.
_RANDOM = {nn.Dropout: F.dropout, nn.AlphaDropout: F.alpha_dropout, nn.RReLU: F.rrelu}


def run_per_token(module: nn.Module, x: Tensor, layout: Layout) -> Tensor:
    """`module(x)`, for an `x` in a stack's `layout`."""
    if not is_per_token(module):  # Tools swap layers without passing any other check.
        check_layer(module)
    if isinstance(module, nn.Linear):
        check_features(x, module.in_features or None)  # A lazy layer says 0.
    elif x.ndim != 3 and x.is_floating_point():
        check_features(x)
    if len(module._modules) > 0 or module.__dict__.get("inplace"):
        x = x.clone()

    if layout.outer is not None and is_watched(module):
        return _run_watched(module, x, layout, layout.outer)
    # In float16, the backward pass of a norm overflows on a token of zeros.
    if layout.sequences.has_stand_ins and x.dtype == torch.float16:
        x = layout.pack(x).reshape(x.shape)
    if layout.sequences.is_bounded and is_exported():
        # On a single row, a linear layer would make the export rule out a single token.
        return module(x.transpose(0, 1)).transpose(0, 1)
    return run_faster(module, x)


def _run_watched(module: nn.Module, x: Tensor, packed: Layout, batch: Layout) -> Tensor:
    """Run it on the `batch` as the user gave it, since a hook or a patch is looking."""
    x = repack(x, packed, batch)
    if x.dtype == torch.float16:  # As above.
        x = with_stand_ins(x.flatten(0, 1), batch.real.flatten()).reshape(x.shape)
    parts = list(module.modules())
    draws = any(part.training and kind_of(part) in _RANDOM for part in parts)
    # A wrapper may be a checkpoint, whose second pass would run outside the mode.
    has_wrapper = any(unwrap(part) is not part for part in parts)
    with _PackedDraws(packed, batch) if draws and not has_wrapper and is_eager() else nullcontext():
        out = run_faster(module, x)
    return repack(out, batch, packed)


class _PackedDraws(TorchFunctionMode):
    """Draws for the packed row, as the module would if nobody were looking.

    A hook may be gone by the second pass of a checkpoint, which must draw the same numbers.
    """

    def __init__(self, packed: Layout, batch: Layout) -> None:
        super().__init__()
        self._packed, self._batch = packed, batch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The hook itself may call these too, on a tensor of its own.
        if func not in _RANDOM.values() or args[0].shape[:-1] != self._batch.shape:
            return func(*args, **kwargs or {})
        x, packed, batch = args[0], self._packed, self._batch
        out = func(repack(x, batch, packed), *args[1:], **kwargs or {})
        return torch.where(batch.real[..., None], repack(out, packed, batch), x)
