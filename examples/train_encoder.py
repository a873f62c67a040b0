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

Example = tuple[list[int], int]  # Token ids, and their class.


def make_model(vocab_size: int, classes: int) -> nn.Module:
    encoder = SequenceEncoder(vocab_size, 64, num_heads=4, num_layers=2, max_length=640)
    return MaskedSequential(encoder, nn.Linear(64, classes))


def collate(batch: list[Example], device: str) -> list[torch.Tensor]:
    rows, labels = zip(*batch, strict=True)
    return [tensor.to(device) for tensor in (*pad_batch(rows), torch.tensor(labels))]


def train(model: nn.Module, examples: list[Example], steps: int, device: str = "cpu") -> None:
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, max(steps, 1))
    for _ in trange(steps, desc="training"):
        tokens, mask, labels = collate(random.choices(examples, k=32), device)
        optimizer.zero_grad()
        F.cross_entropy(model(tokens, mask), labels).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(
    model: nn.Module,
    examples: list[Example],
    device: str = "cpu",
    *,
    extra_padding: int = 0,
    masked: bool = True,
) -> float:
    model.eval()
    right = 0
    for start in range(0, len(examples), 64):
        tokens, mask, labels = collate(examples[start : start + 64], device)
        tokens, mask = F.pad(tokens, (0, extra_padding)), F.pad(mask, (0, extra_padding))
        right += (model(tokens, mask if masked else None).argmax(1) == labels).sum().item()
    return right / len(examples)


def report(model: nn.Module, examples: list[Example], device: str) -> None:
    share = max(Counter(label for _, label in examples).values()) / len(examples)
    print(f"held-out accuracy on {len(examples)} examples (the commonest class is {share:.1%})")
    print("extra padding   with the mask   without")
    for extra in (0, 32, 128):
        with_mask = accuracy(model, examples, device, extra_padding=extra)
        without = accuracy(model, examples, device, extra_padding=extra, masked=False)
        print(f"{extra:13}{with_mask:16.1%}{without:10.1%}")


def toy_example() -> Example:
    """5 to 40 ids from 1 to 4. The class tells which of them occurs most often."""
    ids = random.choices(range(1, 5), k=random.randint(5, 40))
    (top, count), *others = Counter(ids).most_common()
    return (ids, top - 1) if all(n < count for _, n in others) else toy_example()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        nargs="+",
        type=Path,
        help="a UTF-8 file for each class, with one example of up to 512 words on each line",
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    if args.text:
        from user_files.lines import read_classes

        examples, held_out, vocab_size = read_classes(args.text)
        classes = len(args.text)
    else:
        examples, held_out = ([toy_example() for _ in range(count)] for count in (4000, 1000))
        vocab_size, classes = 5, 4

    model = make_model(vocab_size, classes).to(args.device)
    train(model, examples, args.steps, args.device)
    report(model, held_out, args.device)


if __name__ == "__main__":
    main()
