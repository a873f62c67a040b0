import shutil
import torch
import maskedlayers as ml
from maskedlayers.models import encoder

shutil.copy(encoder.__file__, "my_encoder.py")
from my_encoder import SequenceEncoder

model = SequenceEncoder(100, 32, num_heads=4, num_layers=1, pool=ml.MaskedMaxPool())
model.layers[2].feed_forward = ml.GatedFeedForward(32)


class Decay(ml.MaskedLayer):
    per_token, per_sequence = ("times",), ("scale",)

    def forward(self, x, mask=None, *, times, scale):
        ages = ml.zero_padding(times, mask) * scale[:, None]
        return ml.zero_padding(x, mask) * torch.exp(-ages)[..., None]


class TimedEncoder(SequenceEncoder):
    def encode(self, tokens, mask=None, **inputs):
        return self.layers(self.embedding(tokens, mask), mask, **inputs)

    def forward(self, tokens, mask=None, **inputs):
        return self.pool(self.encode(tokens, mask, **inputs), mask)


model = TimedEncoder(100, 32, num_heads=4, num_layers=1)
model.layers.insert(2, Decay())

from torchinfo import summary
from maskedlayers.testing import check_padding

texts, times, scale = [[5, 6, 7], [8, 9]], [[0.0, 0.5, 2.0], [1.0, 3.0]], torch.tensor([1.0, 0.1])
(tokens, mask), (padded_times, _) = ml.pad_batch(texts), ml.pad_batch(times)
check_padding(model, tokens, mask, per_token={"times": padded_times}, per_sequence={"scale": scale})

packed = model(*ml.pack_batch(texts), times=ml.pack_batch(times)[0], scale=scale)
assert torch.allclose(packed, model(tokens, mask, times=padded_times, scale=scale), atol=1e-5)
summary(model, input_data=(tokens, mask), times=padded_times, scale=scale, depth=2)
