"""Loading what earlier releases pickled. A pickle names each class and function by its module."""

import sys
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from maskedlayers.core import batching, masks
from maskedlayers.core.cache import KVCache, Past
from maskedlayers.core.layout import as_layout
from maskedlayers.core.states import Keys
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


_MOVED: dict[str, dict[str, Any]] = {
    "maskedlayers.cache": {"KVCache": _OldCache, "_Entry": _Entry},
    "maskedlayers.layers.attention": {"CrossAttention": CrossAttention},
    "maskedlayers.layout": {"zero_padding": masks.zero_padding},
    "maskedlayers.masks": {
        "as_mask": masks.as_mask,
        "causal_mask": masks.causal_mask,
        "lengths_to_mask": masks.lengths_to_mask,
        "pad_batch": batching.pad_batch,
        "pairwise_mask": masks.pairwise_mask,
        "token_positions": masks.token_positions,
    },
}


def install() -> None:
    """Put each moved name where an old pickle looks for it."""
    for path, names in _MOVED.items():
        vars(sys.modules.setdefault(path, ModuleType(path))).update(names)
