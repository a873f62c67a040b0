"""Feeding a language model chunk by chunk."""

import inspect
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.calling.parts import unwrap
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.masks import as_mask
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_batch, describe
from maskedlayers.core.modes import is_hooked
from maskedlayers.functional import masked_last
from maskedlayers.generation.probe import is_trusted, probe


class Decoder:
    """Gives each row's next logits, (batch, vocab_size): for the prompts, then for each token.

    Finished rows are dropped from the batch. Where the rows must stay, because the cache is the
    caller's or the model holds a context for each, they go on as padding, which the layers skip.
    """

    def __init__(
        self,
        model: nn.Module,
        tokens: Tensor,
        mask: Tensor,
        count: int,
        cache: KVCache | None,
        context: Tensor | None,
        context_mask: Mask,
    ) -> None:
        if type(model).__module__.startswith("transformers."):
            raise TypeError(f"convert the {type(model).__name__} with convert.from_transformers")
        if not isinstance(cache, KVCache | None):
            raise TypeError(f"cache must be a maskedlayers.KVCache, got {describe(cache)}")
        self.model, self.tokens, self.mask, self.shared = model, tokens, mask, cache is not None
        self.cache = KVCache(forget=True) if cache is None else cache
        self.context = _context(context, context_mask, len(tokens))
        self._parts, inner = list(model.modules()), unwrap(model)
        reads_context = any(isinstance(m, MaskedLayer) and m.takes_context for m in self._parts)
        self.holds_rows = reads_context and context is None
        self._rows = list(range(len(tokens)))  # The caller's row for each of the cache's.
        self._longest = self._checked_length(count, reads_context)

        self._inference = False
        self._takes_layout = isinstance(inner, MaskedLayer) and inner.takes_layout
        last_only = "last_only" in inspect.signature(inner.forward).parameters
        self._options = {"last_only": True} if last_only else {}

    def start(self) -> Tensor:
        model = getattr(self.model, "_orig_mod", self.model)  # The probe is not worth compiling.
        parts = list(model.modules())
        if all(map(is_trusted, parts)):
            # Inference mode is faster, but tensors made in it must not reach other people's code.
            self._inference = not (self.shared or self.context or any(map(is_hooked, parts)))
        else:
            probe(model, partial(self._logits, model), self.tokens, self.mask, self._longest)
        logits = self.feed(self.tokens, self.mask.cpu())
        if any(part in self.cache and getattr(part, "stride", (1,)) != (1,) for part in parts):
            raise TypeError("a strided layer gives some tokens no logits, so it cannot generate")
        return logits

    def step(self, token: Tensor, alive: list[bool], parents: list[int] | None = None) -> Tensor:
        """With `parents`, each row continues that row of the last step."""
        if self.shared or self.holds_rows:
            return self.feed(token[:, None], None if all(alive) else torch.tensor(alive)[:, None])
        rows = [row for row, busy in enumerate(alive) if busy]
        sources = rows if parents is None else [parents[row] for row in rows]
        if sources != self._rows:
            place = {row: i for i, row in enumerate(self._rows)}
            index = [place[source] for source in sources]
            if len(self.cache.lengths):  # A model may need no past at all.
                self.cache.select(index)
            self.context = {name: tensor[index] for name, tensor in self.context.items()}
        self._rows = rows
        if len(rows) == len(alive):
            return self.feed(token[:, None], None)
        logits = self.feed(token[rows, None], None)
        return logits.new_zeros(len(alive), logits.shape[1]).index_put_(
            (token.new_tensor(rows),), logits
        )

    def feed(self, tokens: Tensor, host_mask: Tensor | None) -> Tensor:
        if not self._inference:
            return self._logits(self.model, tokens, host_mask, self.cache)
        with torch.inference_mode():
            logits = self._logits(self.model, tokens, host_mask, self.cache)
        return logits.clone()

    def _logits(
        self, model: nn.Module, tokens: Tensor, host_mask: Tensor | None, cache: KVCache
    ) -> Tensor:
        mask: Any = None
        if not self._takes_layout:
            mask = as_mask(None, tokens) if host_mask is None else host_mask.to(tokens.device)
        elif host_mask is not None:
            mask = Layout(host_mask).to(tokens.device, non_blocking=True)
        with cache.step():
            logits = model(tokens, mask, cache=cache, **self.context, **self._options)
            if not isinstance(logits, Tensor):
                raise TypeError(f"the model must return its logits alone, got {describe(logits)}")
            if self._options and logits.ndim != 2:
                raise ValueError(
                    f"with last_only, return (batch, vocab_size); got {describe(logits)}. "
                    "functional.masked_last picks each row's last real token."
                )
            return logits if self._options else masked_last(logits, mask)

    def _checked_length(self, count: int, reads_context: bool) -> int:
        lengths = self.mask.sum(1).tolist()
        if empty := [row for row, length in enumerate(lengths) if length == 0]:
            raise ValueError(
                f"the prompts in rows {empty} are empty. Give each at least one token."
            )
        positions = self.cache.positions(self.mask)
        longest = int(positions.max()) + 1 if lengths else 0
        # An encoder's layers have limits of their own, which do not bind the decoder.
        layers = [] if reads_context else [m for m in self._parts if isinstance(m, MaskedLayer)]
        stated = [getattr(part, "max_length", None) for part in (self.model, *layers)]
        limit = min((each for each in stated if isinstance(each, int)), default=None)
        if limit is not None and longest + count > limit:
            raise ValueError(
                f"{longest} tokens so far and max_new_tokens={count} make {longest + count}, more "
                f"than the model's max_length={limit}. Shorten the prompt, or ask for fewer tokens."
            )
        return longest + count - (not self.shared)


def _context(context: Tensor | None, mask: Mask, rows: int) -> dict[str, Tensor]:
    if context is None:
        if mask is not None:
            raise TypeError("context_mask was given without a context. Pass context= too.")
        return {}
    check_batch(context, "context")
    if len(context) != rows:
        raise ValueError(
            f"there are {rows} prompts but {len(context)} contexts. Give each its own."
        )
    if mask is None:
        return {"context": context}
    return {"context": context, "context_mask": as_mask(mask, context, name="context_mask")}


# The calls that are holding each module out of training mode. The last to end puts it back.
_holds: Counter[nn.Module] = Counter()
_lock = threading.Lock()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with _lock:
        held = [part for part in model.modules() if part.training or part in _holds]
        _holds.update(held)
        for part in held:
            part.training = False
    try:
        yield
    finally:
        with _lock:
            _holds.subtract(held)
            for part in held:
                if not _holds[part]:
                    del _holds[part]
                    part.training = True
