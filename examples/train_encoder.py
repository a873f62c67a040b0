"""Train a classifier on sequences of varied length, then see what the mask buys."""

import argparse
import random
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

from maskedlayers import MaskedSequential, pad_batch
from maskedlayers.models import SequenceEncoder


def make_model(vocab_size: int, classes: int) -> nn.Module:
    encoder = SequenceEncoder(vocab_size, 64, num_heads=4, num_layers=2, max_length=640)
    return MaskedSequential(encoder, nn.Linear(64, classes))


def toy_example() -> tuple[list[int], int]:
    """5 to 40 ids from 1 to 4. The class tells which of them occurs most often."""
    ids = random.choices(range(1, 5), k=random.randint(5, 40))
    (top, count), *others = Counter(ids).most_common()
    return (ids, top - 1) if all(n < count for _, n in others) else toy_example()


def collate(batch: list[tuple[list[int], int]]) -> list[torch.Tensor]:
    rows, labels = zip(*batch, strict=True)
    return [tensor.to(args.device) for tensor in (*pad_batch(rows), torch.tensor(labels))]


@torch.no_grad()
def accuracy(extra_padding: int, masked: bool) -> float:
    right = 0
    for start in range(0, len(held_out), 64):
        tokens, mask, labels = collate(held_out[start : start + 64])
        tokens, mask = F.pad(tokens, (0, extra_padding)), F.pad(mask, (0, extra_padding))
        right += (model(tokens, mask if masked else None).argmax(1) == labels).sum().item()
    return right / len(held_out)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", nargs="+", type=Path, help="UTF-8: a file a class, an example a line")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
random.seed(0)
torch.manual_seed(0)

if args.text:
    from user_files.lines import read_classes

    train, held_out, vocab_size = read_classes(args.text)
else:
    train, held_out = ([toy_example() for _ in range(count)] for count in (4000, 1000))
    vocab_size = 5

model = make_model(vocab_size, len(args.text) if args.text else 4).to(args.device)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, max(args.steps, 1))
for _ in trange(args.steps, desc="training"):
    tokens, mask, labels = collate(random.choices(train, k=32))
    optimizer.zero_grad()
    F.cross_entropy(model(tokens, mask), labels).backward()
    optimizer.step()
    schedule.step()

model.eval()
commonest = max(Counter(label for _, label in held_out).values()) / len(held_out)
print(f"held-out accuracy on {len(held_out)} examples (the commonest class is {commonest:.1%})")
print("extra padding   with the mask   without")
for extra in (0, 32, 128):
    print(f"{extra:13}{accuracy(extra, True):16.1%}{accuracy(extra, False):10.1%}")
