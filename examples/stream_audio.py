"""Train a causal detector of beeps in noise, then run it on live streams in uneven chunks."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import maskedlayers as ml
from maskedlayers.functional import masked_loss

STRIDE = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150)
args = parser.parse_args()
torch.manual_seed(0)

model = ml.MaskedSequential(
    ml.MaskedConv1d(1, 16, 12, stride=STRIDE, padding="causal"),
    ml.MaskedBatchNorm(16),
    nn.ReLU(),
    ml.Residual(ml.MaskedConv1d(16, 16, 3, padding="causal", dilation=2), nn.ReLU()),
    ml.MaskedRNN(nn.LSTM(16, 16)),
    nn.Linear(16, 1),
)


def recording() -> tuple[Tensor, Tensor]:
    """100 to 400 samples of noise with a beep in it, and for each frame whether that sounds."""
    time = torch.arange(int(torch.randint(100, 401, ())))[:, None]
    start = int(torch.randint(len(time) - 50, ()))
    beep = (time >= start) & (time < start + 80)
    return beep * time.sin() + 0.3 * torch.randn(len(time), 1), beep[::STRIDE].float()


optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in trange(args.steps, desc="training"):
    signals, labels = zip(*(recording() for _ in range(16)), strict=True)
    logits, (labels, frames) = model(*ml.pad_batch(signals)), ml.pad_batch(labels)
    optimizer.zero_grad()
    masked_loss(F.binary_cross_entropy_with_logits, logits, labels, frames).backward()
    optimizer.step()

model.eval().requires_grad_(False)
signals, labels = zip(*(recording() for _ in range(4)), strict=True)

# At each tick, every stream delivers whatever it has: from 0 to 29 samples.
cache, waiting, heard = ml.KVCache(), list(signals), [[] for _ in signals]
while any(len(rest) for rest in waiting):
    sizes = torch.randint(30, (len(waiting),)).tolist()
    chunks = [rest[:size] for rest, size in zip(waiting, sizes, strict=True)]
    waiting = [rest[size:] for rest, size in zip(waiting, sizes, strict=True)]
    logits = model(*ml.pad_batch(chunks), cache=cache)
    for own, row, real in zip(heard, logits, cache.output_mask, strict=True):
        own.append(row[real])

for signal, label, own in zip(signals, labels, heard, strict=True):
    live, offline = torch.cat(own), model(signal[None])[0]
    print(
        f"{len(signal)} samples: {((live > 0) == label).float().mean():.1%} of the frames right; "
        f"live and offline differ by {(live - offline).abs().max():.1e}"
    )
