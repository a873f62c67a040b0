"""Making a call with a cache all or nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from maskedlayers.core.cache.states import Keys

if TYPE_CHECKING:
    from maskedlayers.core.cache.kv_cache import KVCache


class Undo:
    """Puts the cache back as it was, if the `with` block raises."""

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.before = dict(cache._pasts), dict(cache._contexts), cache._has_model, cache._output

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            return
        cache, now = self.cache, self.cache._pasts
        cache._pasts, cache._contexts, cache._has_model, cache._output = self.before
        for layer, past in cache._pasts.items():
            if isinstance(past.state, Keys) and now[layer] is not past:
                # The failed call has written to the spare room, perhaps NaN.
                lengths = past.lengths.cpu()
                cache._pasts[layer] = past._replace(state=past.state.truncate(lengths, lengths))


class Step:
    """One call of a layer or a model. Steps nest, and the outermost one counts.

    A step is `whole` if no further layers follow it with the same chunk. None leaves that to the
    first step inside.
    """

    def __init__(self, cache: KVCache, whole: bool | None) -> None:
        self.cache, self.whole = cache, whole
        self.seen: dict[object, bool] = {}
        self.undo = Undo(cache) if cache._step is None else None
        self.pasts_before = {} if self.undo is None else self.undo.before[0]

    def __enter__(self) -> None:
        if not self.cache.in_step(self.whole):
            self.cache._step = self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self.undo is not None:
            self.cache._step = None
            self.cache._has_model = self.cache._has_model or (
                self.whole is True and len(self.seen) > 0
            )
            self.undo.__exit__(error)
