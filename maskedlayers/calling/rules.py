"""Calling code that knows only (x, mask), and hooks, when the caller has a `Layout`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from maskedlayers.core.batch.layout import Layout, as_layout, mask_for_hooks, repack
from maskedlayers.core.batch.masks import layout_of
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_mask, describe
from maskedlayers.core.modes import is_hooked

if TYPE_CHECKING:
    from maskedlayers.calling.base import MaskedLayer


def output_layout(layer: MaskedLayer, layout: Layout, cache: KVCache | None) -> Layout:
    """The layout of what `layer` has just returned. Clear `cache.resized` before the call."""
    after = layer.output_mask(layout)
    if after is layout or cache is None:
        return after
    if cache.resized is not None:
        after = cache.resized.like(layout)
    cache.resize(after)
    return after


def call_layer(layer: MaskedLayer, args: tuple, kwargs: dict, cache: KVCache | None = None) -> Any:
    if len(args) > 2 and torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise TypeError("export these layers to ONNX with torch.onnx.export(..., dynamo=True)")
    if layer.takes_layout and not is_hooked(layer):
        out = nn.Module.__call__(layer, *args, **kwargs)
    else:
        knows_layouts = layer.takes_layout and "forward" not in layer.__dict__
        out = _call_padded(layer, None, args, kwargs, knows_layouts)
    if cache is not None and _has_dropped(layer, cache):
        raise TypeError(
            f"{type(layer).__name__}.forward did not pass the cache on, and would forget the past. "
            "Hand it to super().forward."
        )
    return out


def _has_dropped(layer: MaskedLayer, cache: KVCache) -> bool:
    if layer._remembers or not layer._must_pass_cache_on:
        return layer._remembers and layer not in cache
    parts = [part for part in layer.modules() if getattr(part, "_remembers", False)]
    return len(parts) > 0 and not any(part in cache for part in parts)


def _call_padded(
    layer: MaskedLayer, method: Callable | None, args: tuple, kwargs: dict, knows_layouts: bool
) -> Any:
    """Call a layer, or a method of it, on the batch as the user gave it, or a row a document."""
    call = nn.Module.__call__ if method is None else method
    names = [key for key, value in kwargs.items() if isinstance(value, Layout)]
    names = [key for key in names if key not in ("context_mask", "target_mask")]
    name = names[0] if names else "mask"
    layout = args[1] if len(args) > 1 else kwargs.get(name)
    documents = isinstance(layout, Layout) and layout.has_documents
    if not knows_layouts:
        kwargs = _without_layouts(layer, args, kwargs, layout if documents else None)
    if not isinstance(layout, Layout):
        return call(layer, *args, **kwargs)

    if not args:
        first = list(inspect.signature(method or type(layer).forward).parameters)[1]
        args = (kwargs.pop(first),)
    given = (layout.outer or layout) if knows_layouts else layout.by_row()
    x = repack(args[0], as_layout(layout, args[0]), given)
    mask: Layout | Tensor = given
    if not given.has_documents:
        mask = mask_for_hooks(given) if knows_layouts else given.mask
    cache = kwargs.get("cache") if isinstance(kwargs.get("cache"), KVCache) else None
    if cache is not None:
        cache.past(None, layout)  # It refuses documents, which the layer will not see.
        cache.resized = None
    if len(args) == 1:
        out = call(layer, x, **{**kwargs, name: mask})
    else:
        out = call(layer, x, mask, *args[2:], **kwargs)
    if given is layout or kwargs.get("last_only") or (method is None and layer.ends_time):
        return out

    after = given if method is not None else output_layout(layer, given, cache)
    wanted = layout if after is given else after.like(layout)

    if layout.outer is not None and method is None:
        check_output(layer, out, after)
        return repack(out, after, wanted)

    # Outside a stack, only its shape tells whether an output has an entry for each token.
    main = out if isinstance(out, Tensor) else [*tree_leaves(out), None][0]

    def put_back(y: Tensor) -> Tensor:
        if y.shape[:2] != after.shape or (method is not None and (y is not main or y.ndim > 3)):
            return y
        if y.ndim > 2 or not y.is_floating_point():
            return repack(y, after, wanted)
        if y is main:
            raise ValueError(
                f"{type(layer).__name__} returned {describe(y)}, which may be a vector for each "
                "document or a number for each token. For the first, subclass MaskedPool; for the "
                "second, return (batch, time, 1)."
            )
        return y

    return put_back(out) if isinstance(out, Tensor) else tree_map_only(Tensor, put_back, out)


def check_output(layer: nn.Module, out: Any, layout: Layout) -> None:
    if not isinstance(out, Tensor) or (layout.outer is None and out.shape[:2] != layout.shape):
        raise ValueError(
            f"{type(layer).__name__} returned {describe(out)}, where its mask is {layout.shape}. "
            "If it changes the length, override output_mask; if it ends the time axis, subclass "
            "MaskedPool."
        )


def _without_layouts(layer: nn.Module, args: tuple, kwargs: dict, documents: Layout | None) -> dict:
    """The further arguments, for a call that has one sequence in each row and bool masks."""
    kwargs, context_mask = dict(kwargs), kwargs.get("context_mask")
    if isinstance(context_mask, Layout):
        rows, context = context_mask.by_row(), kwargs["context"]
        kwargs.update(context=repack(context, context_mask, rows), context_mask=rows.mask)
    if isinstance(kwargs.get("target_mask"), Layout):
        kwargs["target_mask"] = kwargs["target_mask"].mask
    if documents is None:
        return kwargs
    if kwargs.get("target_mask") is not None:
        kwargs["target_mask"] = repack(kwargs["target_mask"], documents, documents.by_row())
    known = ("mask", "context", "context_mask", "target_mask")
    others = tree_leaves([args[2:], [value for name, value in kwargs.items() if name not in known]])
    if sum(isinstance(other, Tensor) and other.ndim > 0 for other in others) > int(len(args) == 0):
        raise TypeError(
            f"{type(layer).__name__} is given a row for each document, and its other tensors would "
            "not line up with those. Join them to x, or have the layer set takes_layout."
        )
    return kwargs


def method_for_layouts(method: Callable) -> Callable:
    """Wrap an override, such as of `encode`, so that it needs to know only bool masks."""

    @functools.wraps(method)
    def wrapped(self: MaskedLayer, *args: Any, **kwargs: Any) -> Any:
        return _call_padded(self, method, args, kwargs, knows_layouts=False)

    return wrapped


def output_mask_for_layouts(method: Callable) -> Callable:
    @functools.wraps(method)
    def output_mask(self: MaskedLayer, mask: Any) -> Any:
        if not isinstance(mask, Layout):
            return method(self, mask)
        before = mask.by_row().mask
        if (after := method(self, before)) is before:
            return mask
        layout = layout_of(check_mask(after, name=f"{type(self).__name__}.output_mask"))
        return layout.like(mask)

    return output_mask
