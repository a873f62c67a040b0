import torch
import torch.nn.functional as F

import maskedlayers as ml


class QKNorm(ml.CausalSelfAttention):
    def project(self, tokens, positions):
        q, k, v = super().project(tokens, positions)
        return F.normalize(q, dim=-1), F.normalize(k, dim=-1), v


block = ml.DecoderBlock(32, attention=QKNorm(32, 4, scale=10.0, score_bias=ml.ALiBi(4)))


def same_block_of_four(query, key):
    return torch.where(query[:, None] // 4 == key // 4, 0.0, -torch.inf)[None]


local = ml.SelfAttention(32, 4, score_bias=same_block_of_four)
t5 = ml.SelfAttention(32, 4, scale=1.0, score_bias=ml.RelativePositionBias(4))

decoder = ml.MaskedSequential(
    ml.SinusoidalPositions(32), ml.DecoderBlock(32, 4, cross_attention=ml.CrossAttention(32, 4))
)
source, source_mask = ml.pad_batch([torch.randn(9, 32), torch.randn(4, 32)])
out = decoder(torch.randn(2, 5, 32), context=source, context_mask=source_mask)

old = torch.nn.ModuleDict({"c_attn": torch.nn.Linear(32, 96), "c_proj": torch.nn.Linear(32, 32)})
saved, state = old.state_dict(), {}
for kind in ("weight", "bias"):
    q, k, v = saved[f"c_attn.{kind}"].chunk(3)
    parts = {"q": q, "k": k, "v": v, "out": saved[f"c_proj.{kind}"]}
    state |= {f"{name}_proj.{kind}": part for name, part in parts.items()}
attention, wpe = ml.CausalSelfAttention(32, 4), torch.nn.Embedding(16, 32)
attention.load_state_dict(state)

x, mask = ml.pad_batch([torch.randn(5, 32), torch.randn(2, 32)], side="left")
out = attention(x + wpe(ml.token_positions(mask)), mask)

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

dim, vocab_size = 384, 1000
norm, attention = nn.LayerNorm(dim), ml.CausalSelfAttention(dim, 6)
mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
head = nn.Linear(dim, vocab_size)


def attention_only(x, mask):
    x = x + attention(norm(x), mask)
    x = x + mlp(norm(x))
    return head(norm(x))


def with_tokenwise(x, mask, mlp=ml.Tokenwise(mlp), head=ml.Tokenwise(head)):
    x = x + attention(norm(x), mask)
    x = x + mlp(norm(x), mask)
    return head(norm(x), mask)


def work(model, mask):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.randn(8, 64, dim), mask)
    return counter.get_total_flops()


mask = ml.lengths_to_mask([64, 25, 17, 12, 9, 7, 5, 4])
for model in (attention_only, with_tokenwise):
    print(f"{model.__name__}: {work(model, mask) / work(model, None):.0%} of the padded batch")
