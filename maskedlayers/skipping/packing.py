"""The slots of a batch that a transformers layer computes, and the stand-ins for its cache."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.sequences import spread
from maskedlayers.core.faster import recurring_tokens
from maskedlayers.core.runtime.internals import reshaped
from maskedlayers.core.runtime.modes import is_distributed
from maskedlayers.skipping.alarm import Alarm

T = TypeVar("T")


class Packing:
    """The slots to compute for a `mask`, (batch, time). Working them out waits for the device once.

    Heads and losses read some of the padding, so that is computed too: both ends of each row, the
    `scored` and the `classified` slots, and the slot before each of those or before a real one,
    whose logits predict it.
    """

    def __init__(
        self, mask: Tensor, scored: list[Tensor], classified: list[Tensor], warned: set[str]
    ) -> None:
        def like_the_mask(every: list[Tensor]) -> list[Tensor]:
            # Other labels for whole sequences mark no slot. If they happen to fit, more are kept.
            fitting = (marks for marks in every if marks.numel() == mask.numel())
            return [marks.to(mask.device).reshape(mask.shape) for marks in fitting]

        scored, classified = like_the_mask(scored), like_the_mask(classified)
        marks = torch.stack([mask != 0, *scored, *classified]).cpu()
        real, is_scored = marks[0], marks[1 : 1 + len(scored)].any(0)
        self.scores_all_padding = not real.all() and bool((real | is_scored).all())
        kept = marks.any(0)
        kept = kept | kept.roll(-1, 1)
        kept[:, 0] = kept[:, -1] = True
        # A little more padding gives a number of tokens that recurs, and so few shapes to prepare.
        count = int(kept.sum())
        kept |= (~kept).flatten().cumsum(0).view_as(kept) <= recurring_tokens(count) - count

        self.real, self.kept = real, kept  # On the host.
        self.layout = Layout(kept).to(mask.device)
        self._alarm = Alarm(self.layout.real, warned)
        self._memo: dict[Hashable, tuple[Tensor, Any]] = {}

    def memo(self, mask: Tensor, name: Hashable, make: Callable[[], T]) -> T:
        """`make()`, worked out once for all the layers that are given this 4-D `mask`."""
        if (key := (id(mask), name)) not in self._memo:
            self._memo[key] = mask, make()  # While it is kept, no other mask has its id.
        return self._memo[key][1]

    def fits(self, x: Tensor) -> bool:
        is_laid_out = x.ndim == 3 and x.shape[:2] == self.layout.shape
        return is_laid_out and x.device == self.layout.device and not is_distributed(x)

    def gather(self, x: Tensor) -> Tensor:
        """(batch or 1, time, ...) to one row, (1, tokens, ...)."""
        batch, time = self.layout.shape
        if x.shape[:2] not in ((batch, time), (1, time)):
            raise ValueError(f"cannot gather the tokens of a tensor of shape {tuple(x.shape)}")
        index = self._index if len(x) == batch else self._index % time
        return x.flatten(0, 1).index_select(0, index)[None]

    def scatter(self, row: Tensor, x: Tensor) -> Tensor:
        """Undo `gather`. The other slots keep `x`, as zeros would make `h / h.norm()` NaN."""
        slots = x.detach().to(row.dtype).flatten(0, 1).index_copy(0, self._index, row.squeeze(0))
        return self._alarm.watch_hidden(reshaped(slots, x.shape))

    def padded_logits(self, tokens: Tensor) -> Tensor:
        """(tokens, dim) to (batch, time, dim), with zeros at the other slots.

        With gradients, those get a copy of the first token's instead. Some losses, such as an
        entropy, are flat at zero, and would read the padding without raising the alarm.
        """
        batch, time = self.layout.shape
        if torch.is_grad_enabled():
            slots = tokens[:1].detach().repeat(batch * time, 1).index_put_((self._index,), tokens)
        else:
            slots = spread(tokens, self._index, batch * time)
        return self._alarm.watch_logits(reshaped(slots, (batch, time, tokens.shape[1])))

    def padded_heads(self, row: Tensor) -> Tensor:
        """Keys or values, (1, heads, tokens, head_dim), to (batch, heads, time, head_dim)."""
        return self.layout.unpack(row.squeeze(0).transpose(0, 1)).transpose(1, 2)

    @property
    def _index(self) -> Tensor:
        assert self.layout.index is not None  # No layer packs if no slot is skipped.
        return self.layout.index


class PackedCache:
    """Stands in for an empty cache, and fills it as the padded batch would.

    It can do nothing else, so a layer that asks the cache where its tokens stand is refused.
    """

    def __init__(self, packing: Packing, cache: Any) -> None:
        self._packing, self._cache = packing, cache

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._cache.update(*map(self._packing.padded_heads, (k, v)), *args, **kwargs)
        return k, v


class PackedKeys:
    """Stands in for the keys and values that layers share. Those stay padded, for any reader."""

    def __init__(self, packing: Packing, shared: Any) -> None:
        self._packing, self._shared = packing, shared

    def __setitem__(self, name: str, rows: tuple[Tensor, ...]) -> None:
        self._shared[name] = tuple(map(self._packing.padded_heads, rows))

    def __getitem__(self, name: str) -> tuple[Tensor, ...]:
        gather = self._packing.gather
        return tuple(gather(x.transpose(1, 2)).transpose(1, 2) for x in self._shared[name])
