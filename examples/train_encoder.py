"""Train a classifier on sequences of varied length, then see what the mask buys."""

import argparse
import random
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

from maskedlayers import MaskedSequential, pad_batch
from maskedlayers.models import SequenceEncoder

MAX_WORDS, EXTRA_PADDING = 512, (0, 32, 128)
PAD, UNKNOWN = 0, 1
Example = tuple[tuple[str, ...], int]


def toy_examples() -> list[Example]:
    """Strings of 5 to 40 letters. The class is the letter that occurs most often."""
    examples = []
    while len(examples) < 5000:
        letters = random.choices("abcd", k=random.randint(5, 40))
        (top, count), *others = Counter(letters).most_common()
        if all(n < count for _, n in others):
            examples.append((tuple(letters), "abcd".index(top)))
    return examples


def file_examples(path: Path, label: int) -> list[Example]:
    """One example a line, split into words, punctuation and single Chinese or Japanese signs."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).lower()
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
    lines = [tuple(re.findall(r"[^\W\u3040-\u9fff]+|\S", line)) for line in text.split("\n")]
    for number, words in enumerate(lines, 1):
        if len(words) > MAX_WORDS:
            sys.exit(f"{path}, line {number}: {len(words)} words is over {MAX_WORDS}. Split it.")
    if len(set(lines) - {()}) < 5:
        sys.exit(f"{path} needs at least 5 different lines, one example each")
    return [(words, label) for words in lines if words]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", nargs="+", type=Path, help="UTF-8: a file a class, an example a line")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
if args.text and len(args.text) < 2:
    parser.error("--text needs two files or more, one for each class")
random.seed(0)
torch.manual_seed(0)

if args.text:
    examples = [each for label, path in enumerate(args.text) for each in file_examples(path, label)]
else:
    examples = toy_examples()
examples = list(dict.fromkeys(examples))  # A repeated line must not be on both sides of the split.
random.shuffle(examples)
held_out, train = examples[: len(examples) // 5], examples[len(examples) // 5 :]

# Words seen only once stay unknown, so that the model learns what to make of new ones.
counts = Counter(word for words, _ in train for word in words)
ids = {word: i for i, word in enumerate((w for w, n in counts.items() if n > 1), UNKNOWN + 1)}


def collate(batch: list[Example]) -> list[torch.Tensor]:
    rows = [[ids.get(word, UNKNOWN) for word in words] for words, _ in batch]
    labels = torch.tensor([label for _, label in batch])
    return [tensor.to(args.device) for tensor in (*pad_batch(rows, value=PAD), labels)]


limit = MAX_WORDS + max(EXTRA_PADDING)  # Without its mask, the model counts padding as words.
encoder = SequenceEncoder(len(ids) + 2, 64, num_heads=4, num_layers=2, max_length=limit)
model = MaskedSequential(encoder, nn.Linear(64, len(args.text or "abcd"))).to(args.device)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, max(args.steps, 1))

for _ in (progress := trange(args.steps, desc="training")):
    tokens, mask, labels = collate(random.choices(train, k=32))
    loss = F.cross_entropy(model(tokens, mask), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def accuracy(extra: int, masked: bool) -> float:
    right = 0
    for start in range(0, len(held_out), 64):
        tokens, mask, labels = collate(held_out[start : start + 64])
        tokens, mask = F.pad(tokens, (0, extra), value=PAD), F.pad(mask, (0, extra), value=False)
        right += (model(tokens, mask if masked else None).argmax(1) == labels).sum().item()
    return right / len(held_out)


model.eval()
commonest = max(Counter(label for _, label in held_out).values()) / len(held_out)
print(f"held-out accuracy on {len(held_out)} examples (the commonest class is {commonest:.1%})")
print("extra padding   with the mask   without")
for extra in EXTRA_PADDING:
    print(f"{extra:13}{accuracy(extra, True):16.1%}{accuracy(extra, False):10.1%}")
