import torch
import maskedlayers as ml

x, mask = ml.pad_batch([torch.ones(4, 1), torch.ones(2, 1)])  # The mask is True at real tokens.
print("plain mean: ", x.mean(1).tolist())
print("masked mean:", ml.MaskedMeanPool()(x, mask).tolist())

model = ml.MaskedSequential(torch.nn.Linear(1, 64), ml.EncoderBlock(64, 4), ml.MaskedMeanPool())


class RootMeanSquare(ml.MaskedPool):
    def forward(self, x, mask=None):
        return ml.functional.masked_mean(ml.zero_padding(x, mask) ** 2, mask).sqrt()
