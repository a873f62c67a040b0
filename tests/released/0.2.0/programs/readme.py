import torch
from torch import nn
from torchinfo import summary
import maskedlayers as ml

model = ml.MaskedSequential(
    nn.Linear(8, 64),
    ml.CausalSelfAttention(64, num_heads=4),
    ml.MaskedMeanPool(),
    nn.Linear(64, 2),
)
rows = [torch.randn(5, 8), torch.randn(3, 8)]
x, mask = ml.pad_batch(rows)  # True = real
assert torch.allclose(model(x, mask)[1], model(rows[1][None])[0], atol=1e-5)
assert torch.allclose(model(*ml.pack_batch(rows)), model(x, mask), atol=1e-5)
summary(model, input_data=(x, mask), depth=1)
model[2] = ml.MaskedMaxPool()  # Edit a stack as you would an nn.Sequential.

from maskedlayers.testing import check_padding

check_padding(model, x, mask)  # any nn.Module; a failure names the submodule that leaks

from maskedlayers.models import GPT

gpt = GPT(1000, 64, num_heads=4, num_layers=2)
tokens, mask = ml.pad_batch([[5, 8, 2, 9], [7, 3]])
new_tokens, new_mask = ml.generate(gpt, tokens, mask, max_new_tokens=20, top_p=0.9)
