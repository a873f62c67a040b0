"""Subclass attention, put it in a GPT, check it for leaks and generate from it."""

import argparse
import sys

import torch
from torch import Tensor, nn
from torchinfo import summary

import maskedlayers as ml
from maskedlayers.models import GPT
from maskedlayers.testing import check_cache, check_causal, check_padding


class QKNormAttention(ml.CausalSelfAttention):
    """Normalises queries and keys, and prefers near tokens through ALiBi.

    `super().project` has already applied any `rotary`. With one, pass `qk_norm=` instead.
    """

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__(dim, num_heads, score_bias=ml.ALiBi(num_heads))
        self.q_norm, self.k_norm = nn.RMSNorm(self.head_dim), nn.RMSNorm(self.head_dim)

    def project(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().project(tokens, positions)
        return self.q_norm(q), self.k_norm(k), v


argparse.ArgumentParser(description=__doc__).parse_args()
sys.stdout.reconfigure(encoding="utf-8")  # torchinfo draws its tree with box characters.
torch.manual_seed(0)

model = GPT(100, 32, num_heads=4, num_layers=2)
for block in model.layers:
    if isinstance(block, ml.DecoderBlock):
        block.attention = QKNormAttention(32, 4)

tokens, mask = ml.pad_batch([[5, 8, 2, 9, 4, 7], [7, 3], [1, 6, 6, 2]])
check_padding(model, tokens, mask, strict=True)
check_causal(model, tokens, mask)
check_cache(model, tokens)
print("no leak through the padding, the future or the cache")

new_tokens, _ = ml.generate(model, tokens, mask, max_new_tokens=8, temperature=1.0)
print("an untrained model writes", new_tokens[0].tolist())
summary(model, input_data=(tokens, mask), depth=3)
