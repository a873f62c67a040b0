"""Choosing the next token from its logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass
from itertools import compress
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

    def append(self, token: Tensor, real: Tensor) -> None:
        if self.penalty != 1 or self.edit is not None:
            self.tokens = torch.cat([self.tokens, token[:, None]], dim=1)
            self.mask = torch.cat([self.mask, real[:, None]], dim=1)

    def select(self, rows: Tensor) -> None:
        self.tokens, self.mask = self.tokens[rows], self.mask[rows]


@dataclass
class Sampler:
    """Greedy, unless given a temperature above 0, `top_k` or `top_p`, which apply in that order."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    generator: Generators
    tokens: InitVar[Tensor]

    def __post_init__(self, tokens: Tensor) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and 0 or more, got {self.temperature}")
        if self.top_k is not None:
            check_sizes(top_k=self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        self.greedy = self.temperature == 0 or not (self.temperature or self.top_k or self.top_p)
        _check_generators(self.generator, len(tokens), tokens.device.type, self.greedy)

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
            # Alone, a row that has ended would draw no more.
            for row in compress(range(len(alive)), alive):
                draws[row] = torch.multinomial(chances[row], 1, generator=self.generator[row])
            return draws
        return torch.multinomial(chances, 1, generator=self.generator)


def _check_generators(generator: Generators, rows: int, device: str, greedy: bool) -> None:
    given = generator if isinstance(generator, list | tuple) else [generator]
    if given is generator and len(given) != rows:
        raise ValueError(f"got {len(given)} generators for {rows} rows. Pass one, or one a row.")
    for each in [] if generator is None else given:
        if not isinstance(each, torch.Generator) or not (greedy or each.device.type == device):
            raise TypeError(
                f"pass generator=torch.Generator('{device}').manual_seed(n), not {each!r}"
            )


def refuse_row(row: int) -> NoReturn:
    raise ValueError(
        f"the logits of row {row} hold NaN or +inf, or are all -inf, so no token can be chosen. "
        "Check the model's weights, and that edit_logits leaves each row a token."
    )
