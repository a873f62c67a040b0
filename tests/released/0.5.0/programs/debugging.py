import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.testing import check_cache, check_causal, check_documents, check_padding

x, mask, block = torch.randn(3, 8, 16), ml.lengths_to_mask([8, 3, 5]), ml.DecoderBlock(16, 2)
check_padding(block, x, mask)
check_causal(block, x)
check_cache(block, x)
check_documents(block, x[:1], torch.tensor([[1, 1, 1, 2, 2, 3, 0, 0]]))

layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
check_padding(layer, x, mask, call=lambda layer, x, mask: layer(x, src_key_padding_mask=~mask))

times = {"times": torch.rand(3, 8, 1)}
check_padding(block, x, mask, per_token=times, call=lambda m, x, mask, times: m(x * times, mask))

from maskedlayers.plot import plot_attention, plot_mask, record_attention

block, mask = ml.DecoderBlock(16, 2), torch.tensor([[0, 1, 1, 1, 1]])
with record_attention(block) as weights:
    block(torch.randn(1, 5, 16), mask)

words = ["<pad>", "the", "cat", "sat", "down"]
plot_attention(weights["attention"][0], labels=words).savefig("attention.png")
plot_mask(ml.pairwise_mask(mask, causal=True), labels=words).savefig("mask.png")
