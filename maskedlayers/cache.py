"""What causal layers remember between the chunks of a sequence."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskedlayers.checks import describe, is_traced
from maskedlayers.layout import close_up
from maskedlayers.masks import check_mask, lengths_to_mask, token_positions


class _Entry(NamedTuple):
    """One layer's past: its chunks side by side, padding included."""

    mask: Tensor
    """(batch, slots)"""
    stores: tuple[Tensor, ...]
    """Each (batch, capacity, ...). Only the spare room after `slots` is ever written in place."""


class KVCache:
    """The past of a batch of sequences. It belongs to the caller, and serves one model.

    Pass it as `cache=` with each new chunk, whose mask covers the new tokens only.

    >>> from maskedlayers import CausalSelfAttention
    >>> attention, cache, x = CausalSelfAttention(8, 2), KVCache(), torch.randn(1, 5, 8)
    >>> chunks = [attention(chunk, cache=cache) for chunk in x.split(3, dim=1)]
    >>> torch.allclose(torch.cat(chunks, dim=1), attention(x), atol=1e-6), cache.lengths
    (True, tensor([5]))
    """

    def __init__(self) -> None:
        self._entries: dict[nn.Module, _Entry] = {}
        self._step: _Step | None = None
        self._has_model = False

    @property
    def lengths(self) -> Tensor:
        """The real tokens so far in each row, (batch,). Empty before the first chunk."""
        first = self._first()
        return torch.zeros(0, dtype=torch.long) if first is None else first.mask.sum(1)

    def positions(self, mask: Tensor, layer: nn.Module | None = None) -> Tensor:
        """`token_positions` for a new chunk, counting on from each row's past.

        Without `layer`, call it before any layer has seen the chunk.
        """
        mask = check_mask(mask)
        past = self._first() if layer is None else self._entries.get(layer)
        if past is None:
            return token_positions(mask)
        self._check_rows(mask)
        return token_positions(mask) + past.mask.sum(1, keepdim=True) * mask

    def select(self, rows: Tensor | Sequence[int]) -> None:
        """Keep these rows, in this order: indices, which may repeat, or one bool for each row."""
        batch = len(self.lengths)
        try:
            index = torch.arange(batch, device=self.lengths.device)[rows,]
        except IndexError as error:
            raise ValueError(f"cannot select {rows} from the cache's {batch} rows") from error
        if index.ndim != 1:
            raise ValueError(f"rows must be a list or a 1-D tensor, got {describe(rows)}")
        self._entries = {
            layer: _Entry(mask[index], tuple(store[index] for store in stores))
            for layer, (mask, stores) in self._entries.items()
        }

    def truncate(self, lengths: Tensor | Sequence[int] | int) -> None:
        """Go back to earlier lengths: one for each row, or one for all."""
        now = self.lengths
        lengths = torch.as_tensor(lengths, device=now.device)
        if lengths.shape == (0,):  # What `lengths` was before the first chunk.
            lengths = torch.zeros_like(now)
        if lengths.shape not in ((), now.shape) or (lengths > now).any():
            raise ValueError(
                f"cannot truncate rows of lengths {now.tolist()} to {lengths.tolist()}. "
                "Give one length, or one for each row, no greater than the present ones."
            )
        kept = lengths_to_mask(lengths.expand_as(now))

        def cut(mask: Tensor, store: Tensor) -> Tensor:
            mask = mask & (token_positions(mask) < lengths[..., None])
            return close_up(store[:, : mask.shape[1]], mask)[:, : kept.shape[1]].clone()

        self._entries = {
            layer: _Entry(kept, tuple(cut(mask, store) for store in stores))
            for layer, (mask, stores) in self._entries.items()
        }

    def step(self) -> AbstractContextManager[None]:
        """Mark one call of a whole model. If the `with` block raises, the cache stays as it was.

        Stacks and `generate` do this themselves. Your own model needs it to hold several stacks.
        """
        return _Step(self, whole=True)

    def extend(self, layer: nn.Module, mask: Tensor, *chunks: Tensor) -> tuple[Tensor, ...]:
        """Add a chunk to `layer`'s past. Returns the mask, then each tensor, for all slots so far.

        `mask` is bool, and each of `chunks` is (batch, time, ...) with finite padding.
        """
        self._check_rows(mask)
        past = self._entries.get(layer)
        used = 0 if past is None else past.mask.shape[1]
        self._check_turn(layer, used + mask.shape[1])
        if past is None:
            entry = _Entry(mask.clone(), tuple(chunk.clone() for chunk in chunks))
        else:
            stores = [_append(s, used, c) for s, c in zip(past.stores, chunks, strict=True)]
            entry = _Entry(torch.cat([past.mask, mask], dim=1), tuple(stores))
        self._entries[layer] = entry
        return entry.mask, *(store[:, : entry.mask.shape[1]] for store in entry.stores)

    def _first(self) -> _Entry | None:
        return next(iter(self._entries.values())) if self._entries else None

    def _check_rows(self, mask: Tensor) -> None:
        first = self._first()
        if first is not None and first.mask.shape[0] != mask.shape[0]:
            raise ValueError(
                f"the cache holds {first.mask.shape[0]} rows but this batch has {mask.shape[0]}. "
                "Use a new KVCache, or cache.select(rows)."
            )

    def _check_turn(self, layer: nn.Module, slots: int) -> None:
        """Every layer must see every chunk once, so each ends level with the first."""
        name, step = type(layer).__name__, self._step
        if step is not None:
            if layer in step.seen:
                raise ValueError(
                    f"one {name} is used twice in this model, but a cache keeps one past for each "
                    "layer. Use two layers (they may share parameters), or no cache."
                )
            step.seen[layer] = True
        stranger = step is not None and step.whole and self._has_model and layer not in step.before
        leader = next(iter(self._entries)) if self._entries else layer
        if stranger or (leader is not layer and self._entries[leader].mask.shape[1] != slots):
            raise ValueError(
                f"this {name} has not seen the same chunks as the cache. Give each model its own "
                "KVCache, and call each layer once per chunk. If one model holds several stacks, "
                "call them inside `with cache.step():`."
            )

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._entries

    def __copy__(self) -> "KVCache":
        """A separate cache for the same model."""
        twin = KVCache()
        twin._entries, twin._has_model = self._entries, self._has_model
        twin.select(range(len(self.lengths)))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        return self.__copy__()  # The layers are keys, and must not be copied.

    def __repr__(self) -> str:
        return f"KVCache(lengths={self.lengths.tolist()})"


class _Step:
    """Undoes a failed call. Steps nest, and the outermost one counts."""

    def __init__(self, cache: KVCache, whole: bool) -> None:
        self.cache, self.whole = cache, whole
        self.before = dict(cache._entries)
        self.seen: dict[nn.Module, bool] = {}
        self.outermost = cache._step is None

    def __enter__(self) -> None:
        if self.outermost:
            self.cache._step = self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self.outermost:
            self.cache._step = None
            if error is not None:
                self.cache._entries = self.before
            elif self.whole and self.seen:
                self.cache._has_model = True


def cache_step(cache: KVCache | None, *, whole: bool) -> AbstractContextManager[None]:
    """`KVCache.step` for an optional cache. A block is not `whole`: more layers may follow it."""
    if cache is None:
        return nullcontext()
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a maskedlayers.KVCache, got {describe(cache)}")
    return _Step(cache, whole)


def _append(store: Tensor, used: int, chunk: Tensor) -> Tensor:
    """`store` with `chunk` after its first `used` slots: in place, where that is safe."""
    if torch.is_grad_enabled() or is_traced():
        return torch.cat([store[:, :used], chunk], dim=1)
    end = used + chunk.shape[1]
    # A store that autograd may have saved has no spare room, so it is never written to.
    if end >= store.shape[1] or (store.is_inference() and not torch.is_inference_mode_enabled()):
        past, store = store[:, :used], store.new_empty(len(store), 2 * end, *store.shape[2:])
        store[:, :used] = past
    store[:, used:end] = chunk
    return store
