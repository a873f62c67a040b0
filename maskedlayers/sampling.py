"""Choosing the next token from its logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from maskedlayers.checks import check_sizes


@dataclass(frozen=True)
class Sampler:
    """Greedy, unless given a temperature above 0, `top_k` or `top_p`, which apply in that order."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    generator: torch.Generator | None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and 0 or more, got {self.temperature}")
        if self.top_k is not None:
            check_sizes(top_k=self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if not isinstance(self.generator, torch.Generator | None):
            raise TypeError(
                f"pass generator=torch.Generator().manual_seed(n), not {self.generator}"
            )

    def __call__(self, logits: Tensor) -> Tensor:
        """(rows, vocab_size) to (rows,)."""
        best, token = logits.max(-1, keepdim=True)
        if not best.isfinite().all():
            raise ValueError(
                "a row's logits hold NaN or +inf, or are all -inf, so no token can be chosen. "
                "Check the model's weights, and that edit_logits leaves each row a token."
            )
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3:
            return token[:, 0]

        # With the best at 0, not even a tiny temperature overflows.
        scaled = (logits.float() - best.float()) / (self.temperature or 1.0)
        logits = scaled.masked_fill(logits == best, 0)
        if self.top_k is None and self.top_p is None:
            return torch.multinomial(logits.softmax(-1), 1, generator=self.generator)[:, 0]
        logits, ids = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        chances = logits.softmax(-1)
        if self.top_p is not None:
            chances = chances.masked_fill(chances.cumsum(-1) - chances >= self.top_p, 0)
        return ids.gather(1, torch.multinomial(chances, 1, generator=self.generator))[:, 0]
