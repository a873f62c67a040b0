"""Calling a layer with a cache: all or nothing, and with no part left to forget the past."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from maskedlayers.calling.rules import Arguments
from maskedlayers.core.batch import handouts
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.ledger import Step
from maskedlayers.core.cache.states import Summary


class _Watch(threading.local):
    """While a user's `forward` has a cache: the layers called without it, and their masks."""

    def __init__(self) -> None:
        self.uncached: list[tuple[Any, Any]] | None = None


_watch = _Watch()


def note_uncached(layer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if _watch.uncached is not None and layer._needs_past:
        _watch.uncached.append((layer, args[1] if len(args) > 1 else kwargs.get("mask")))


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
    if layer._is_ours():
        return call(layer, *args, **kwargs)

    arguments = Arguments(layer._names, args, kwargs)
    chunk = _layout_of_chunk(layer, cache, arguments.named)
    outer, _watch.uncached = _watch.uncached, []
    try:
        out, uncached = arguments.call(call, layer), _watch.uncached
    finally:
        _watch.uncached = outer
    _refuse_forgetting(layer, cache, uncached, chunk)
    return out


def _layout_of_chunk(layer: Any, cache: KVCache, given: dict[str, Any]) -> Layout | None:
    """Beside a context, the chunk always gets a layout, which then tells the two apart."""
    if given.get("context") is not None and "mask" in layer._names:
        given["mask"] = as_layout(given.get("mask"), given[layer._names[0]])
    for name, value in given.items():
        if isinstance(value, Layout) and name != "context_mask":
            cache.ledger.past(None, value)  # It refuses documents, which the layer will not see.
            return value
    return None


def _refuse_forgetting(layer: Any, cache: KVCache, uncached: list, chunk: Layout | None) -> None:
    name = type(layer).__name__
    if layer._remembers and layer._needs_past and layer not in cache:
        raise TypeError(
            f"{name}.forward did not pass the cache on, and would forget the past. "
            "Hand it to super().forward."
        )
    own = cache.ledger.pasts.get(layer)
    if own is not None and isinstance(own.state, Summary) and not layer._remembers:
        return  # It keeps its parts' past itself.
    for part, mask in uncached:
        has_context = cache.ledger.contexts or layer.takes_context
        if part not in cache and (not has_context or _is_mask_of(chunk, mask)):
            path = next((key for key, each in layer.named_modules() if each is part), "")
            raise TypeError(
                f"{name}.forward did not pass the cache on to its part '{path}', a "
                f"{type(part).__name__}, so chunks would differ from one pass. Give it "
                "cache=cache, or keep its state with cache.recall and cache.remember."
            )


def _is_mask_of(chunk: Layout | None, mask: Any) -> bool:
    layout = handouts.layout_behind(mask) if isinstance(mask, Tensor) else mask
    return chunk is not None and layout is not None and layout.sequences is chunk.sequences
