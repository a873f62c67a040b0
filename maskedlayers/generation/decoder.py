"""Feeding a language model chunk by chunk."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.calling.parts import takes_context, unwrap
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.masks import as_mask
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_batch, describe
from maskedlayers.core.runtime.devices import upload
from maskedlayers.core.runtime.hooks import additions_to
from maskedlayers.core.runtime.internals import inference_mode, inside_compile
from maskedlayers.core.runtime.signatures import signature_of
from maskedlayers.functional import masked_last
from maskedlayers.generation.probe import is_trusted, probe


class Decoder:
    """Gives each row's next logits, (batch, vocab_size): `start` for the prompts, then `step`.

    The model runs on the rows that `select` chose last, or at first on all. Masks stay on the host
    until a call needs them, so that no layer has to read one from the device. The cache is
    `shared` if it is the caller's. `count` is the most steps that will be asked for.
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
        self.model, self.tokens, self.mask, self.count = model, tokens, mask.cpu(), count
        self.device, self.shared = tokens.device, cache is not None
        self.cache = KVCache(forget=True) if cache is None else cache
        self._rows = list(range(len(tokens)))  # The caller's row for each of the model's.

        self._uncompiled = model if (inner := inside_compile(model)) is None else inner
        self._parts = list(self._uncompiled.modules())
        self._trusted = all(map(is_trusted, self._parts))
        # Whether no tensor of a step reaches other people's code, which may want to keep it.
        watched = self.shared or context is not None or any(map(additions_to, self._parts))
        self._private = self._trusted and not watched
        self._last_only = "last_only" in signature_of(unwrap(model).forward).parameters
        self._use(_context(context, context_mask, len(tokens)))
        reads_context = any(map(takes_context, self._parts))
        self.holds_context = reads_context and context is None
        self._longest = self._checked_length(count, reads_context)

    def start(self) -> Tensor:
        """The logits after the prompts, once the model is known to be fit for chunks."""
        if not self._trusted:
            run = partial(self._logits, self._uncompiled)  # The probe is not worth compiling.
            probe(self._uncompiled, run, self.tokens, self.mask, self._longest)
        logits = self.feed(self.tokens, self.mask)
        if any(getattr(part, "stride", (1,)) != (1,) for part in self.cache.ledger.pasts):
            raise TypeError("a strided layer gives some tokens no logits, so it cannot generate")
        return logits

    def select(self, parents: dict[int, int]) -> None:
        """Go on with these rows only. Each continues its parent, a row that ran before."""
        places = {row: place for place, row in enumerate(self._rows)}
        order, self._rows = [places[parent] for parent in parents.values()], list(parents)
        self._index = upload(torch.tensor(self._rows), self.device)
        if len(self.cache.ledger.lengths):  # A model may need no past at all.
            self.cache.select(order)
        index = torch.tensor(order)
        self._use({name: each[upload(index, each.device)] for name, each in self._context.items()})

    def step(self, token: Tensor, alive: list[bool]) -> Tensor:
        """The logits after one more token, (batch,), which is padding where not `alive`."""
        mask = torch.tensor([[alive[row]] for row in self._rows])
        if len(self._rows) == len(token):
            return self.feed(token[:, None], mask)
        logits = self.feed(token[self._index, None], mask)
        return logits.new_zeros(len(token), logits.shape[1]).index_put_((self._index,), logits)

    def feed(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Add a chunk to the cache, and return each row's last logits."""
        if not self._private:
            return self._logits(self.model, tokens, mask, self.cache)
        with inference_mode():  # It makes a small model a sixth faster.
            logits = self._logits(self.model, tokens, mask, self.cache)
        return logits.clone()

    def _logits(self, model: nn.Module, tokens: Tensor, mask: Tensor, cache: KVCache) -> Tensor:
        # Our own layers are faster without a mask, but a user's code may count on having one.
        layout = None if self._trusted and mask.all() else Layout(mask).to(self.device)
        given = layout if layout is None or isinstance(unwrap(model), MaskedLayer) else layout.mask
        with cache.step():
            logits = model(tokens, given, cache=cache, **self._keywords)
        if not isinstance(logits, Tensor):
            raise TypeError(f"the model must return its logits alone, got {describe(logits)}")
        if self._last_only and logits.ndim != 2:
            raise ValueError(
                f"with last_only, return (batch, vocab_size); got {describe(logits)}. "
                "functional.masked_last picks each row's last real token."
            )
        return logits if self._last_only else masked_last(logits, layout)

    def _use(self, context: dict[str, Any]) -> None:
        """Give the model this context from now on. The cache knows it by its very tensors."""
        self._context = context
        self._keywords = context | ({"last_only": True} if self._last_only else {})
        if (mask := context.get("context_mask")) is not None:
            self._keywords["context_mask"] = Layout(mask).to(context["context"].device).mask

    def _checked_length(self, count: int, reads_context: bool) -> int:
        """The most tokens that the model will see in a row, unless they are too many."""
        positions = self.cache.positions(Layout(self.mask).to(self.device))
        longest = int(positions.max()) + 1 if len(positions) else 0
        # An encoder's layers have limits of their own, which do not bind the decoder.
        layers = [] if reads_context else [p for p in self._parts if isinstance(p, MaskedLayer)]
        stated = [getattr(part, "max_length", None) for part in (self.model, *layers)]
        limit = min((each for each in stated if isinstance(each, int)), default=None)
        if limit is not None and longest + count > limit:
            raise ValueError(
                f"{longest} tokens so far and max_new_tokens={count} make {longest + count}, more "
                f"than the model's max_length={limit}. Shorten the prompt, or ask for fewer tokens."
            )
        return longest + count - (not self.shared)


def _context(context: Tensor | None, mask: Mask, rows: int) -> dict[str, Tensor]:
    """The context, and its mask on the host, under the names that the model takes them by."""
    if context is None:
        if mask is not None:
            raise TypeError("context_mask was given without a context. Pass context= too.")
        return {}
    if not isinstance(context, Tensor) or context.ndim != 1:  # It may be a label for each row.
        check_batch(context, "context")
    if len(context) != rows:
        raise ValueError(f"got {len(context)} contexts for {rows} prompts. Give each its own.")
    if mask is None:
        return {"context": context}
    return {"context": context, "context_mask": as_mask(mask, context, name="context_mask").cpu()}
