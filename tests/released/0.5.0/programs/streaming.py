import torch
from torch import nn

import maskedlayers as ml

model = ml.MaskedSequential(
    ml.MaskedConv1d(1, 16, 6, stride=2, padding="causal"),
    ml.MaskedBatchNorm(16),
    ml.MaskedRNN(nn.LSTM(16, 16)),
    ml.DecoderBlock(16, attention=ml.CausalSelfAttention(16, 2, window=50)),
).eval()

signal, cache, frames = torch.randn(1, 100, 1), ml.KVCache(forget=True), []
with torch.no_grad():
    for chunk in signal.split(7, dim=1):
        frames.append(model(chunk, cache=cache)[cache.output_mask])
assert torch.allclose(torch.cat(frames), model(signal)[0], atol=1e-5)

cache.select([0, 0])
cache.truncate([100, 0])


class RunningSum(ml.MaskedLayer):
    def forward(self, x, mask=None, *, cache=None):
        mask = ml.as_mask(mask, x)
        x, total = ml.zero_padding(x, mask), x.new_zeros(len(x), 1, x.shape[2])
        if cache is not None:
            total = cache.recall(self, total)
            cache.remember(self, mask, total + x.sum(1, keepdim=True))
        return ml.zero_padding(total + x.cumsum(1), mask)


from maskedlayers.testing import check_cache

check_cache(RunningSum(), torch.randn(3, 9, 4))

rnn, state = ml.MaskedRNN(nn.GRU(1, 8)), None
for chunk in signal.split(25, dim=1):
    out, state = rnn.forward_with_state(chunk, None, state)
