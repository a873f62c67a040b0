"""Write a layer and a pool of your own, and stack them with ours over a time series."""

import argparse
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchinfo import summary
from tqdm import trange

import maskedlayers as ml
from maskedlayers.functional import masked_max, masked_mean
from maskedlayers.testing import check_padding


class SqueezeExcite(ml.MaskedLayer):
    """Scales each feature by a gate computed from the whole row."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gate = nn.Linear(dim, dim)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = ml.zero_padding(x, mask)
        return ml.zero_padding(x * self.gate(masked_mean(x, mask)).sigmoid()[:, None], mask)


class RangePool(ml.MaskedPool):
    """Each feature's maximum minus its minimum."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return masked_max(x, mask) + masked_max(-x, mask)


def readings(count: int) -> list[Tensor]:
    """Two sensors that read about 3, for 10 to 50 steps. In class 1 they move together."""
    labels, rows = torch.randint(2, (count,)), []
    for label in labels:
        first, second = torch.randn(2, int(torch.randint(10, 51, ())))
        rows.append(3 + torch.stack([first, 0.9 * first + 0.44 * second if label else second], 1))
    return [tensor.to(args.device) for tensor in (*ml.pad_batch(rows), labels)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
sys.stdout.reconfigure(encoding="utf-8")  # torchinfo draws its tree with box characters.
torch.manual_seed(0)

model = ml.MaskedSequential(
    nn.Linear(2, 32), ml.EncoderBlock(32, 4), SqueezeExcite(32), RangePool(), nn.Linear(32, 2)
).to(args.device)

x, mask, _ = readings(8)
summary(model, input_data=(x, mask), depth=2)
check_padding(model, x, mask, strict=True)
print("no padding leaks")

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in trange(args.steps, desc="training"):
    x, mask, labels = readings(32)
    optimizer.zero_grad()
    F.cross_entropy(model(x, mask), labels).backward()
    optimizer.step()

x, mask, labels = readings(500)
print(f"held-out accuracy: {(model.eval()(x, mask).argmax(1) == labels).float().mean():.1%}")
