"""Loading what earlier releases pickled. A pickle names each class and function by its module."""

import sys
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from maskedlayers.calling import base
from maskedlayers.core.batch import collating, masks
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.ragged import Ragged
from maskedlayers.core.batch.reading import as_layout, layout_of
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.batch.static import Static
from maskedlayers.core.cache.contexts import Context
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.states import Keys, Past, Summary
from maskedlayers.functional.softmax import masked_softmax
from maskedlayers.layers.causal_buffer import follow_loaded_weights
from maskedlayers.layers.cross_attention import CrossAttention


class _Entry(NamedTuple):
    """A layer's past in 0.1.0: its chunks side by side, padding included."""

    mask: Tensor
    stores: tuple[Tensor, ...]


class _OldCache(KVCache):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = KVCache  # type: ignore[assignment]
        KVCache.__init__(self)
        self.ledger.has_model = state["_has_model"]
        for layer, (mask, stores) in state["_entries"].items():
            layout, slots = layout_of(mask), mask.shape[1]
            rows = [layout.sequences.to_rows(layout.pack(store[:, :slots])) for store in stores]
            keys = Keys(rows[0], rows[1], slots) if rows else None
            self.ledger.pasts[layer] = Past(mask.sum(1).cpu(), keys, 1)
            self.ledger.device = mask.device


class _OldSequences(Sequences):
    """In 0.2.0, one class with flags stood for all three kinds."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        new = Sequences(old["count"], old["width"], old["device"])
        if old["ragged"]:
            new = Ragged(old["_lengths"], old["size"], old["width"], old["device"])
        elif old["static"]:
            new = Static(masks.padding_mask(old["_lengths"], old["width"], "right"))
        self.__class__, self.__dict__ = type(new), vars(new)  # type: ignore[assignment]


# Each module that a release had, and the names that it held.
_MOVED: dict[str, dict[str, Any]] = {
    "cache": {"KVCache": _OldCache, "_Entry": _Entry},
    "core.batching": vars(collating),
    "core.cache": {"KVCache": KVCache, "Past": Past},
    "core.layout": {"Layout": Layout, "as_layout": as_layout},
    "core.masks": vars(masks),
    "core.sequences": {"Sequences": _OldSequences},
    "core.states": {"Context": Context, "Keys": Keys, "Summary": Summary},
    "functional.reductions": {"masked_softmax": masked_softmax},
    "layers.attention": {
        "CrossAttention": CrossAttention,
        "_follow_loaded_weights": follow_loaded_weights,
    },
    "layers.base": vars(base),
    "layout": vars(masks),
    "masks": vars(masks) | vars(collating),
}


def install() -> None:
    """Put each moved name where an old pickle looks for it."""
    for path, names in _MOVED.items():
        module = sys.modules.setdefault(f"maskedlayers.{path}", ModuleType(f"maskedlayers.{path}"))
        vars(module).update(names | vars(module))
