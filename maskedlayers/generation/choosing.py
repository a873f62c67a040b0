"""Choosing the next token from its logits."""

import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from maskedlayers.core.checks import check_sizes, describe

EditLogits = Callable[[Tensor, Tensor, Tensor], Tensor]
Generators = torch.Generator | Sequence[torch.Generator] | None


class Editor:
    """Applies the repetition penalty and `edit_logits`, and keeps the text that they read."""

    def __init__(
        self, tokens: Tensor, mask: Tensor, penalty: float, edit: EditLogits | None
    ) -> None:
        if not 0 < penalty < math.inf:
            raise ValueError(f"repetition_penalty must be finite and above 0, got {penalty}")
        self.tokens, self.mask, self.penalty, self.edit = tokens, mask, penalty, edit

    def __call__(self, logits: Tensor) -> Tensor:
        if self.penalty != 1:
            size = logits.shape[1]
            ids = self.tokens.where(self.mask, size).clamp(max=size)  # The padding's has no logit.
            seen = self.mask.new_zeros(len(ids), size + 1).scatter_(1, ids, True)[:, :size]
            lower = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = torch.where(seen, lower, logits)
        if self.edit is None:
            return logits
        edited = self.edit(logits, self.tokens, self.mask)
        if not isinstance(edited, Tensor) or edited.shape != logits.shape:
            raise TypeError(f"edit_logits must return {describe(logits)}, got {describe(edited)}")
        return edited

    def append(self, token: Tensor, real: list[bool]) -> None:
        if self.penalty != 1 or self.edit is not None:
            mask = self.mask.new_tensor(real)[:, None]
            self.tokens = torch.cat([self.tokens, token[:, None] * mask], dim=1)
            self.mask = torch.cat([self.mask, mask], dim=1)

    def select(self, rows: list[int]) -> None:
        self.tokens, self.mask = self.tokens[rows], self.mask[rows]


class Sampler:
    """Greedy, unless given a temperature above 0, `top_k` or `top_p`, which apply in that order."""

    def __init__(
        self,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        generator: Generators,
        tokens: Tensor,
    ) -> None:
        if temperature is not None and not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and 0 or more, got {temperature}")
        if top_k is not None:
            check_sizes(top_k=top_k)
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.greedy = temperature == 0 or (temperature, top_k, top_p) == (None, None, None)
        self.generator, device = generator, tokens.device.type

        several = isinstance(generator, list | tuple)
        for each in generator if isinstance(generator, list | tuple) else [generator]:
            fits = isinstance(each, torch.Generator) and (each.device.type == device or self.greedy)
            if not fits and (several or each is not None):
                raise TypeError(
                    f"pass generator=torch.Generator('{device}').manual_seed(n), not {each!r}"
                )
        if isinstance(generator, list | tuple) and len(generator) != len(tokens):
            raise ValueError(
                f"got {len(generator)} generators for {len(tokens)} rows. Pass one, or one a row."
            )

    def __call__(self, logits: Tensor, alive: list[bool]) -> Tensor:
        """(rows, vocab_size) to (rows,), with -1 where no token can be chosen."""
        best, token = logits.max(-1)
        if not self.greedy:
            token = self._sample(logits.float(), best.float()[:, None], alive)
        return token.where(best.isfinite(), -1)

    def _sample(self, logits: Tensor, best: Tensor, alive: list[bool]) -> Tensor:
        # With the best at 0, not even a tiny temperature overflows.
        scaled = (logits - best) / (self.temperature or 1.0)
        logits = scaled.masked_fill((logits == best) | ~best.isfinite(), 0)
        if self.top_k is None and self.top_p is None:
            return self._draw(logits.softmax(-1), alive)[:, 0]
        logits, ids = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        chances = logits.softmax(-1)
        if self.top_p is not None:
            chances = chances.masked_fill(chances.cumsum(-1) - chances >= self.top_p, 0)
        return ids.gather(1, self._draw(chances, alive))[:, 0]

    def _draw(self, chances: Tensor, alive: list[bool]) -> Tensor:
        if isinstance(self.generator, Sequence):
            draws = chances.new_zeros(len(chances), 1, dtype=torch.long)
            for row, own in enumerate(self.generator):
                if alive[row]:  # Alone, a row that has ended would draw no more.
                    draws[row] = torch.multinomial(chances[row], 1, generator=own)
            return draws
        return torch.multinomial(chances, 1, generator=self.generator)


def refuse_row(row: int) -> NoReturn:
    raise ValueError(
        f"the logits of row {row} hold NaN or +inf, or are all -inf, so no token can be chosen. "
        "Check the model's weights, and that edit_logits leaves each row a token."
    )
