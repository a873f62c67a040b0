"""Train a GPT on padded batches to reverse digits, or on a text file to imitate it."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import trange

from maskedlayers import generate, pad_batch
from maskedlayers.models import GPT


def make_model(vocab_size: int) -> GPT:
    return GPT(vocab_size, 64, num_heads=4, num_layers=2, max_length=128)


def train(
    model: GPT,
    next_batch: Callable[[], list[torch.Tensor]],
    steps: int,
    should_stop: Callable[[GPT, int], bool] | None = None,
) -> None:
    """`next_batch` gives token ids, their mask, and the mask of the tokens to be predicted."""
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, max(steps, 1))
    for step in trange(steps, desc="training"):
        if should_stop and should_stop(model, step):
            break
        tokens, mask, targets = next_batch()
        optimizer.zero_grad()
        model(tokens, mask, target_mask=targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


class Reversal:
    """Lines such as "123>321.", in which only the answer is scored."""

    def __init__(self, device: str = "cpu") -> None:
        self.alphabet, self.device = sorted("0123456789>."), device
        numbers = ("".join(random.choices("0123456789", k=n % 6 + 3)) for n in range(50_000))
        lines = [f"{number}>{number[::-1]}." for number in dict.fromkeys(numbers)]
        self.held_out, self.train = lines[:1000], lines[1000:]

    def encode(self, lines: list[str]) -> list[torch.Tensor]:
        rows = [[self.alphabet.index(character) for character in line] for line in lines]
        return [tensor.to(self.device) for tensor in pad_batch(rows)]

    def batch(self) -> list[torch.Tensor]:
        tokens, mask = self.encode(random.choices(self.train, k=64))
        arrow = tokens == self.alphabet.index(">")
        return [tokens, mask, arrow.cumsum(1) > arrow]

    def report(self, model: GPT) -> None:
        prompts = [line[: line.index(">") + 1] for line in self.held_out]
        stop = self.alphabet.index(".")
        new = generate(model, *self.encode(prompts), max_new_tokens=9, eos_token_id=stop)
        answers = [
            "".join(self.alphabet[i] for i in row[real]) for row, real in zip(*new, strict=True)
        ]
        lines = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        right = sum(ours == true for ours, true in zip(lines, self.held_out, strict=True))
        print(*lines[:5], f"held-out exact match: {right / len(lines):.1%}", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train a character model on")
    parser.add_argument("--steps", type=int, help="default: 1200 or until it overfits; 0 if loaded")
    parser.add_argument("--save", type=Path, help="write the weights to this file")
    parser.add_argument("--load", type=Path, help="start from saved weights; give the same --text")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    if args.text or args.save or args.load:
        from user_files import characters

        characters.check_save(args.save, args.text)
    task = characters.Text(args.text, args.device) if args.text else Reversal(args.device)
    if args.load:
        model = characters.load(args.load, task, make_model).to(args.device)
    else:
        model = make_model(len(task.alphabet)).to(args.device)

    if args.steps is not None:
        train(model, task.batch, args.steps)
    elif not args.load:
        train(model, task.batch, 1200, should_stop=task.overfits if args.text else None)
    if args.save:
        torch.save({"alphabet": task.alphabet, "weights": model.state_dict()}, args.save)
    task.report(model.eval())


if __name__ == "__main__":
    main()
