import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import masked_max, masked_mean
from maskedlayers.testing import check_padding


class AddMean(ml.MaskedLayer):
    def forward(self, x, mask=None):
        return ml.zero_padding(x + masked_mean(x, mask)[:, None], mask)


class MeanAndMax(ml.MaskedPool):  # A pool tells a stack that the time axis ends here.
    def forward(self, x, mask=None):
        return torch.cat([masked_mean(x, mask), masked_max(x, mask)], dim=-1)


model = ml.MaskedSequential(AddMean(), ml.EncoderBlock(8, 2), MeanAndMax(), nn.Linear(16, 3))
check_padding(model, torch.randn(3, 6, 8), ml.lengths_to_mask([6, 2, 4]), strict=True)
