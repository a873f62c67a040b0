"""Calling a layer with a cache: all or nothing, and with no part left to forget the past."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from maskedlayers.calling.rules import MASK_NAMES, Arguments
from maskedlayers.core.batch import handouts
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.ledger import Step


class _Watch(threading.local):
    """While a user's `forward` has a cache: the layers called without it, with their inputs."""

    def __init__(self) -> None:
        self.uncached: list[tuple[Any, Any, Any]] | None = None


_watch = _Watch()


def note_uncached(layer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if _watch.uncached is not None and args and layer._needs_past:
        _watch.uncached.append((layer, args[0], args[1] if len(args) > 1 else kwargs.get("mask")))


def call_with_cache(layer: Any, call: Callable, cache: KVCache, args: tuple, kwargs: dict) -> Any:
    """`call(layer, *args, **kwargs)`, as a step of its own unless one is under way."""
    if cache.ledger.step is None:
        step = Step(cache.ledger, layer._whole_step)
        try:
            with step:
                return call_with_cache(layer, call, cache, args, kwargs)
        except BaseException:  # An interrupt may come while the step is ending.
            step.undo()
            raise
    cache.ledger.step.join(layer._whole_step)
    if layer._home and layer._knows_layouts():
        return call(layer, *args, **kwargs)

    arguments = Arguments(layer._names, args, kwargs)
    is_on_chunk = _test_for_chunk(layer, cache, arguments.named)
    outer, _watch.uncached = _watch.uncached, []
    try:
        out, uncached = arguments.call(call, layer), _watch.uncached
    finally:
        _watch.uncached = outer
    _refuse_forgetting(layer, cache, [part for part, *given in uncached if is_on_chunk(*given)])
    return out


def _test_for_chunk(layer: Any, cache: KVCache, given: dict[str, Any]) -> Callable[..., bool]:
    """A test of whether a part ran on this chunk, and not on a context or on constants."""
    x, context = next(iter(given.values())), given.get("context")
    masks = [name for name in layer._names if name in MASK_NAMES]
    if context is not None and masks and isinstance(x, Tensor):  # Its layout tells the two apart.
        given[masks[0]] = as_layout(given.get(masks[0]), x)
    layouts = [v for k, v in given.items() if isinstance(v, Layout) and k != "context_mask"]
    chunk = layouts[0] if layouts else None
    if chunk is not None:
        cache.ledger.past(None, chunk)  # It refuses documents, which the layer will not see.

    def is_on_chunk(tokens: Tensor, mask: Any) -> bool:
        layout = handouts.layout_behind(mask) if isinstance(mask, Tensor) else mask
        if layout is not None and chunk is not None and layout.sequences is chunk.sequences:
            return True
        # Tokens in another shape than the chunk's, or than a stride made of it, are not the chunk.
        shape, strided = (tokens if layout is None else layout.by_row()).shape, cache.ledger.resized
        fits = shape[:2] in (getattr(x, "shape", ())[:2], strided and strided.by_row().shape)
        return fits and not _may_be_context(layer, cache, context, shape)

    return is_on_chunk


def _may_be_context(layer: Any, cache: KVCache, context: Tensor | None, shape: tuple) -> bool:
    """A context that reaches cross-attention as it was given has kept its shape."""
    if layer in cache.ledger.contexts or context is None:
        return layer in cache.ledger.contexts
    unchanged = any(c.given and c.given[0] is context for c in cache.ledger.contexts.values())
    return not unchanged or shape[:2] == context.shape[:2]


def _refuse_forgetting(layer: Any, cache: KVCache, uncached: list) -> None:
    if layer._remembers and layer._needs_past:
        uncached.append(layer)
    # A layer may keep its parts' past itself, unless that grows without limit, as attention's does.
    keeps_state = layer in cache and not layer._remembers
    for part in uncached:
        unlimited = hasattr(part, "window") and part.window is None
        if part not in cache and (unlimited or not keeps_state):
            paths = (f"its part '{k}'" for k, each in layer.named_modules() if each is part and k)
            raise TypeError(
                f"{type(layer).__name__}.forward did not pass the cache on to "
                f"{next(paths, 'what it calls')}, a {type(part).__name__}, so chunks would differ "
                "from one pass. Give it cache=cache, or keep its state with recall and remember."
            )
