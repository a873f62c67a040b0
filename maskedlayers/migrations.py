"""Loading what earlier releases pickled. A pickle names each class and function by its module."""

import sys
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from maskedlayers.calling import base
from maskedlayers.core.batch import collating, layout, masks, sequences
from maskedlayers.core.batch.layout import as_layout
from maskedlayers.core.cache import states
from maskedlayers.core.cache.kv_cache import KVCache, Past
from maskedlayers.core.cache.states import Keys
from maskedlayers.layers.cross_attention import CrossAttention


class _Entry(NamedTuple):
    """A layer's past in 0.1.0: its chunks side by side, padding included."""

    mask: Tensor
    stores: tuple[Tensor, ...]


class _OldCache(KVCache):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = KVCache  # type: ignore[assignment]
        KVCache.__init__(self)
        self._has_model = state["_has_model"]
        for layer, (mask, stores) in state["_entries"].items():
            layout, slots = as_layout(mask, mask), mask.shape[1]
            rows = [layout.sequences.to_rows(layout.pack(store[:, :slots])) for store in stores]
            keys = Keys(rows[0], rows[1], slots) if rows else None
            self._pasts[layer], self._device = Past(mask.sum(1).cpu(), keys, 1), mask.device


# Each module that a release had, and the names that it held.
_MOVED: dict[str, dict[str, Any]] = {
    "cache": {"KVCache": _OldCache, "_Entry": _Entry},
    "core.batching": vars(collating),
    "core.cache": {"KVCache": KVCache, "Past": Past},
    "core.layout": vars(layout),
    "core.masks": vars(masks),
    "core.sequences": vars(sequences),
    "core.states": vars(states),
    "layers.attention": {"CrossAttention": CrossAttention},
    "layers.base": vars(base),
    "layout": vars(masks),
    "masks": vars(masks) | vars(collating),
}


def install() -> None:
    """Put each moved name where an old pickle looks for it."""
    for path, names in _MOVED.items():
        module = sys.modules.setdefault(f"maskedlayers.{path}", ModuleType(f"maskedlayers.{path}"))
        vars(module).update(names | vars(module))
