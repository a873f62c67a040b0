"""A classifier that looks properly masked, the report on it, and the fix."""

import argparse

import torch
from torch import Tensor, nn

from maskedlayers import MaskedBatchNorm, lengths_to_mask
from maskedlayers.testing import LeakError, check_padding


class Classifier(nn.Module):
    """Its attention and its mean both use the mask, and in evaluation it is right."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(100, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.norm = nn.BatchNorm1d(16)
        self.head = nn.Linear(16, 3)

    def normalize(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.norm(x.mT).mT

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        x = self.encoder(self.embedding(tokens), src_key_padding_mask=~mask)
        x = self.normalize(x, mask) * mask[..., None]
        return self.head(x.sum(1) / mask.sum(1, keepdim=True))


class FixedClassifier(Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.norm = MaskedBatchNorm(16)

    def normalize(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.norm(x, mask)


argparse.ArgumentParser(description=__doc__).parse_args()
torch.manual_seed(0)
tokens, mask = torch.randint(100, (3, 10)), lengths_to_mask([10, 4, 7])

for model in (Classifier(), FixedClassifier()):
    try:
        check_padding(model, tokens, mask)
    except LeakError as error:
        print(f"{type(model).__name__} fails:\n{error}\n")
    else:
        print(f"{type(model).__name__} passes.")
