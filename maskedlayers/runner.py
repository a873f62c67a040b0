"""Feeding a language model chunk by chunk, for generation."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from maskedlayers.cache import KVCache
from maskedlayers.checks import describe
from maskedlayers.functional import masked_last
from maskedlayers.layers.attention import CausalSelfAttention, CrossAttention, SelfAttention
from maskedlayers.layers.conv import MaskedConv1d
from maskedlayers.layers.norms import MaskedGroupNorm
from maskedlayers.layers.positions import LearnedPositions, SinusoidalPositions
from maskedlayers.layers.rnn import MaskedRNN
from maskedlayers.layers.routing import unwrap

# Given a single token and no cache, these run without complaint and are wrong.
_NEED_THE_PAST = (
    *(SelfAttention, LearnedPositions, SinusoidalPositions),
    *(MaskedConv1d, MaskedRNN, MaskedGroupNorm),
)


class Runner:
    """Takes a chunk for the whole batch, and returns each row's next logits, (batch, vocab_size).

    Finished rows are dropped from the batch. Where the rows must stay, because the cache is the
    caller's or the model holds a context for each, they go on as padding, which the layers skip.
    """

    def __init__(self, model: nn.Module, cache: KVCache | None) -> None:
        if type(model).__module__.startswith("transformers."):
            raise TypeError(f"convert the {type(model).__name__} with convert.from_transformers")
        self.model, self.shared = model, cache is not None
        self.cache = KVCache() if cache is None else cache
        self._rows: Tensor | None = None
        self._last_only = "last_only" in inspect.signature(unwrap(model).forward).parameters
        self._has_context = any(isinstance(part, CrossAttention) for part in model.modules())
        # With a context, the other kinds may belong to its encoder, which reads whole sequences.
        kinds = CausalSelfAttention if self._has_context else _NEED_THE_PAST
        self._stateful = {name: m for name, m in model.named_modules() if isinstance(m, kinds)}

    @torch.no_grad()
    def __call__(self, tokens: Tensor, mask: Tensor) -> Tensor:
        busy = mask.any(1)
        if self.shared or self._has_context or busy.all():
            return self._logits(tokens, mask)
        keep = busy if self._rows is None else busy[self._rows]
        if not keep.all():
            self.cache.select(keep)
        self._rows = busy
        logits = self._logits(tokens[busy], mask[busy])
        return logits.new_zeros(len(busy), logits.shape[1]).index_put_((busy,), logits)

    def _logits(self, tokens: Tensor, mask: Tensor) -> Tensor:
        options = {"last_only": True} if self._last_only else {}
        with _evaluating(self.model), self.cache.step():
            logits = self.model(tokens, mask, cache=self.cache, **options)
            if not isinstance(logits, Tensor):
                raise TypeError(f"the model must return its logits alone, got {describe(logits)}")
            left_out = [name for name, layer in self._stateful.items() if layer not in self.cache]
            if left_out or not len(self.cache.lengths):
                raise ValueError(
                    f"{left_out or 'the model'} did not use the cache, and would forget the past. "
                    "Pass `cache=cache` to every attention and position layer, and keep layers "
                    "that take none out of the module that generates."
                )
            return logits if self._last_only else masked_last(logits, mask)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
