import torch
from torch import nn
import maskedlayers as ml

x, mask = ml.pad_batch([torch.tensor([[1.0], [2.0], [6.0]]), torch.tensor([[-4.0]])])
print(x.shape, mask.tolist())  # x is (batch, time, dim), and the mask (batch, time).
print(x.amax(1).tolist(), "should be", ml.MaskedMaxPool()(x, mask).tolist())

from maskedlayers.models import SequenceEncoder

torch.manual_seed(0)
encoder = SequenceEncoder(vocab_size=10, dim=32, num_heads=4, num_layers=2)
model = ml.MaskedSequential(encoder, nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(100):
    rows = [torch.randint(10, (length,)) for length in torch.randint(2, 13, (32,))]
    labels = torch.tensor([int(0 in row) for row in rows])
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(*ml.pad_batch(rows)), labels).backward()
    optimizer.step()

tokens, mask = ml.pad_batch([[3, 1, 0, 4, 1, 5], [2, 7], [9, 8, 6]])
print("with the mask:", model.eval()(tokens, mask).argmax(1).tolist())
print("without it:   ", model(tokens).argmax(1).tolist())

from torchinfo import summary

print(summary(model, input_data=(tokens, mask), depth=1, verbose=0))

from maskedlayers.testing import LeakError, check_padding


class Center(ml.MaskedLayer):
    def forward(self, x, mask=None):
        return ml.zero_padding(x - x.mean(1, keepdim=True), mask)


encoder.layers.insert(1, Center())
try:
    check_padding(model, tokens, mask)
except LeakError as error:
    print("The leak is in", error.culprit)  # `print(error)` also gives its size and the usual fix.


class Center(ml.MaskedLayer):
    def forward(self, x, mask=None):
        return ml.zero_padding(x - ml.functional.masked_mean(x, mask)[:, None], mask)


encoder.layers[1] = Center()
check_padding(model, tokens, mask, strict=True)
