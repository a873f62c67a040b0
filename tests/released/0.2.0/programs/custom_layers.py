import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import masked_max, masked_mean
from maskedlayers.testing import check_padding


class AddContext(ml.MaskedLayer):
    def __init__(self, dim):
        super().__init__()
        self.proj = nn.Linear(dim, dim)

    def forward(self, x, mask=None):
        x = ml.zero_padding(x, mask)
        return ml.zero_padding(x + self.proj(masked_mean(x, mask))[:, None], mask)


class MeanAndMax(ml.MaskedPool):
    def forward(self, x, mask=None):
        return torch.cat([masked_mean(x, mask), masked_max(x, mask)], dim=-1)


model = ml.MaskedSequential(AddContext(8), ml.EncoderBlock(8, 2), MeanAndMax(), nn.Linear(16, 3))
check_padding(model, torch.randn(3, 6, 8), ml.lengths_to_mask([6, 2, 4]), strict=True)

upsample = ml.Sequencewise(
    nn.ConvTranspose1d(8, 4, 2, stride=2), channels_first=True, output_length=lambda n: 2 * n
)
mask = ml.lengths_to_mask([6, 2])
assert upsample(torch.randn(2, 6, 8), mask).shape[:2] == upsample.output_mask(mask).shape


class Gate(ml.MaskedLayer):
    takes_layout = True

    def __init__(self, dim):
        super().__init__()
        self.proj = nn.Linear(dim, dim)

    def forward(self, x, mask=None):
        layout = ml.as_layout(mask, x)
        tokens = layout.pack(x)
        return layout.unpack(tokens * self.proj(tokens).sigmoid())
