"""The `causal_mask` buffer, which is built again whenever a loader or an average has spoiled it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.masks import causal_mask
from maskedlayers.core.checks import check_sizes

MAX_CACHED_LENGTH = 32_768  # That is a gigabyte for each layer.


class CausalBuffer(MaskedLayer):
    """A base for a layer with that buffer. Read it through `_intact_mask`."""

    causal_mask: Tensor

    def _register_mask(self, cached_length: int) -> None:
        check_sizes(0, cached_length=cached_length)
        if cached_length > MAX_CACHED_LENGTH:
            raise ValueError(
                f"cached_length must be at most {MAX_CACHED_LENGTH}, got {cached_length}. It does "
                "not limit the length of a sequence, so leave it out."
            )
        self.cached_length = cached_length
        self._build_mask(None)
        self.register_load_state_dict_post_hook(follow_loaded_weights)

    def _intact_mask(self, device: torch.device) -> Tensor:
        """The buffer, if it is still as we built it, and otherwise a new one."""
        mask, (built, version) = self.causal_mask, self._built
        same = mask.untyped_storage() is built.untyped_storage() and mask._version == version
        return built if same and built.device == device else self._build_mask(device)

    def _build_mask(self, device: torch.device | None) -> Tensor:
        with torch.inference_mode(False):  # An inference tensor has no version.
            mask = causal_mask(self.cached_length, device=device)
            self._built = mask.detach(), mask._version  # `mask.data = ...` leaves this alias alone.
        self.register_buffer("causal_mask", mask, persistent=False)
        return mask

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        # `to_empty` leaves garbage in the buffer, and loading a `state_dict` does not mend it.
        self._intact_mask(self.causal_mask.device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._build_mask(self.causal_mask.device)  # A copy has lost its version.


def follow_loaded_weights(layer: CausalBuffer, _keys: Any) -> None:
    """`load_state_dict(assign=True)` moves the weights, and would leave the buffer behind."""
    layer._intact_mask(next(layer.parameters(), layer.causal_mask).device)
