"""Train Conv + BatchNorm + BiLSTM + attention pool on signals of varied length, masked and not."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import maskedlayers as ml


def masked_model() -> nn.Module:
    return ml.MaskedSequential(
        ml.MaskedConv1d(1, 16, 5, stride=2, padding=2),
        ml.MaskedBatchNorm(16),
        nn.ReLU(),
        ml.MaskedRNN(nn.LSTM(16, 16, bidirectional=True)),
        ml.MaskedAttentionPool(32),
        nn.Linear(32, 3),
    )


class PlainModel(nn.Module):
    """The same from torch's layers, which have nowhere to put the mask."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Sequential(nn.Conv1d(1, 16, 5, 2, 2), nn.BatchNorm1d(16), nn.ReLU())
        self.rnn = nn.LSTM(16, 16, batch_first=True, bidirectional=True)
        self.score = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1, bias=False))
        self.head = nn.Linear(32, 3)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x, _ = self.rnn(self.conv(x.mT).mT)
        return self.head((self.score(x).softmax(1) * x).sum(1))


def signals(count: int) -> list[Tensor]:
    """Noisy sine, square and sawtooth waves of 20 to 80 samples."""
    labels, rows = torch.randint(3, (count,)), []
    for label in labels:
        cycles = torch.arange(int(torch.randint(20, 81, ()))) / (8 + 8 * torch.rand(()))
        phase = (cycles + torch.rand(())) % 1
        wave = [(2 * torch.pi * phase).sin(), (0.5 - phase).sign(), 2 * phase - 1][label]
        rows.append((wave + 0.1 * torch.randn_like(wave))[:, None])
    return [tensor.to(args.device) for tensor in (*ml.pad_batch(rows), labels)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

for name, make in (("maskedlayers", masked_model), ("plain torch", PlainModel)):
    torch.manual_seed(0)
    model = make().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in trange(args.steps, desc=name):
        x, mask, labels = signals(32)
        optimizer.zero_grad()
        F.cross_entropy(model(x, mask), labels).backward()
        optimizer.step()

    model.eval().requires_grad_(False)
    torch.manual_seed(1)
    x, mask, labels = signals(500)
    logits, row = model(x, mask), mask.sum(1).argmin()
    alone = model(x[row, mask[row]][None])[0]
    print(f"{name}: held-out accuracy {(logits.argmax(1) == labels).float().mean():.1%}")
    for title, values in (("the shortest signal alone", alone), ("in the batch", logits[row])):
        print(f"  {title:26}", *(f"{value:8.4f}" for value in values))
    print("  they", "agree" if torch.allclose(alone, logits[row], atol=1e-4) else "differ")
