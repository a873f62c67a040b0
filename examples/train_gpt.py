"""Train a GPT on padded batches to reverse digits, or on a text file to imitate it."""

import argparse
import random
import sys
import unicodedata
from pathlib import Path

import torch
from tqdm import trange

from maskedlayers import generate, pad_batch
from maskedlayers.functional import next_token_loss
from maskedlayers.models import GPT

CONTEXT = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file to train a character model on")
parser.add_argument("--steps", type=int, help="default: 1200, fewer if it overfits, 0 with --load")
parser.add_argument("--save", type=Path, help="write the weights to this file")
parser.add_argument("--load", type=Path, help="start from saved weights; give the same --text")
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
steps = (0 if args.load else 1200) if args.steps is None else args.steps
if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
    parser.error(f"--save {args.save} must name a file in a folder that exists")
if args.save and args.text and args.save.resolve() == args.text.resolve():
    parser.error("--save would overwrite the --text file")
sys.stdout.reconfigure(encoding="utf-8")  # The sample may be in any script.
random.seed(0)
torch.manual_seed(0)

if args.text:
    try:
        text = unicodedata.normalize("NFC", args.text.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {args.text} as UTF-8 text: {error}")
    if len(text) < 2 * CONTEXT:
        sys.exit(f"{args.text} has {len(text)} characters; training needs {2 * CONTEXT} or more")
    alphabet, split = sorted(set(text)), len(text) * 9 // 10
    held_out = [text[start : start + CONTEXT] for start in range(split, len(text), CONTEXT)]
else:
    alphabet = sorted("0123456789>.")
    numbers = ("".join(random.choices("0123456789", k=random.randint(3, 8))) for _ in range(50_000))
    examples = [f"{number}>{number[::-1]}." for number in dict.fromkeys(numbers)]
    held_out, train = examples[:1000], examples[1000:]


def training_rows() -> list[str]:
    if not args.text:
        return random.choices(train, k=64)
    return [text[start : start + CONTEXT] for start in random.choices(range(split - CONTEXT), k=16)]


saved = None
if args.load:
    try:
        saved = torch.load(args.load, map_location="cpu")
        known = saved["alphabet"]
    except Exception as error:
        sys.exit(f"cannot load {args.load}; it should be a file written by --save: {error!r}")
    if missing := set(alphabet) - set(known):
        sys.exit(f"{args.load} never saw {''.join(sorted(missing))!r}. Give its own --text.")
    alphabet = known
ids = {character: index for index, character in enumerate(alphabet)}


def encode(rows: list[str]) -> list[torch.Tensor]:
    return [t.to(args.device) for t in pad_batch([[ids[c] for c in row] for row in rows])]


def decode(tokens: torch.Tensor, mask: torch.Tensor) -> list[str]:
    return ["".join(alphabet[i] for i in row[real]) for row, real in zip(tokens, mask, strict=True)]


@torch.no_grad()
def text_loss(rows: list[str]) -> float:
    batches = (encode(rows[start : start + 64]) for start in range(0, len(rows), 64))
    total = sum(next_token_loss(model(*batch), *batch, reduction="sum").item() for batch in batches)
    return total / sum(len(row) - 1 for row in rows)


model = GPT(len(alphabet), 64, num_heads=4, num_layers=2, max_length=CONTEXT).to(args.device)
if saved:
    model.load_state_dict(saved["weights"])
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, max(steps, 1))

watched = []
for step in (progress := trange(steps, desc="training")):
    if args.text and args.steps is None and step % 50 == 0:  # A short text is soon learnt by heart.
        watched.append(text_loss(held_out[:64]))
        if watched[-1] > min(watched) + 0.1:
            progress.write(f"stopped at step {step}: the held-out loss is rising")
            break
    tokens, mask = encode(training_rows())
    # The digits before ">" are random, so only the answer is scored.
    answer = None if args.text else (tokens == ids[">"]).cumsum(1) > (tokens == ids[">"])
    loss = next_token_loss(model(tokens, mask), tokens, mask, target_mask=answer)
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

if args.save:
    torch.save({"alphabet": alphabet, "weights": model.state_dict()}, args.save)

model.eval().requires_grad_(False)
if args.text:
    print(f"held-out loss: {text_loss(held_out):.3f} nats a character")
    prompt = held_out[0][:16]
    torch.manual_seed(0)
    new = generate(model, *encode([prompt]), max_new_tokens=CONTEXT - 16, temperature=0.8)
    print(f"sample:\n{prompt}{decode(*new)[0]}")
else:
    prompts = [example[: example.index(">") + 1] for example in held_out]
    answers = decode(*generate(model, *encode(prompts), max_new_tokens=9, eos_token_id=ids["."]))
    completions = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    right = sum(ours == true for ours, true in zip(completions, held_out, strict=True))
    print(*completions[:5], f"held-out exact match: {right / len(held_out):.1%}", sep="\n")
