"""Train an encoder-decoder on a toy translation: every word changes, and the order is reversed."""

import argparse
import random

import torch
from tqdm import trange

from maskedlayers import generate, pad_batch
from maskedlayers.functional import next_token_loss
from maskedlayers.models import Seq2Seq

START, END, WORDS = 0, 1, 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=700)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
random.seed(0)
torch.manual_seed(0)

model = Seq2Seq(2 + 2 * WORDS, 48, num_heads=4, num_layers=2, max_length=16).to(args.device)


def translate(sentence: tuple[int, ...]) -> list[int]:
    return [START, *(word + WORDS for word in reversed(sentence)), END]


def padded(rows: list) -> list[torch.Tensor]:
    return [tensor.to(args.device) for tensor in pad_batch(rows)]


drawn = (tuple(random.choices(range(2, 2 + WORDS), k=n % 5 + 3)) for n in range(30_000))
sentences = list(dict.fromkeys(drawn))
held_out, train = sentences[:1000], sentences[1000:]

optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, max(args.steps, 1))
for _ in trange(args.steps, desc="training"):
    batch = random.choices(train, k=64)
    source, source_mask = padded(batch)
    tokens, mask = padded([translate(sentence) for sentence in batch])
    logits = model(tokens, mask, context=source, context_mask=source_mask)
    optimizer.zero_grad()
    next_token_loss(logits, tokens, mask).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()

source, source_mask = padded(held_out)
new_tokens, new_mask = generate(
    model,
    *padded([[START]] * len(held_out)),
    context=source,
    context_mask=source_mask,
    max_new_tokens=8,
    eos_token_id=END,
    num_beams=2,
)
written = [[START, *row[real].tolist()] for row, real in zip(new_tokens, new_mask, strict=True)]
right = sum(ours == translate(s) for ours, s in zip(written, held_out, strict=True))
print(f"{list(held_out[0])} -> {written[0][1:-1]}")
print(f"held-out exact match: {right / len(held_out):.1%}")
