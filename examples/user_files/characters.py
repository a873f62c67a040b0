"""A text as characters, and saved weights, for train_gpt.py."""

import random
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from maskedlayers import generate, pad_batch
from maskedlayers.functional import next_token_loss
from maskedlayers.models import GPT
from user_files import read_text

CONTEXT = 128


class Text:
    """Windows of the first nine tenths of a text. The rest is held out."""

    def __init__(self, path: Path, device: str) -> None:
        text = read_text(path)
        if len(text) < 2 * CONTEXT:
            sys.exit(f"{path} has {len(text)} characters; training needs {2 * CONTEXT} or more")
        split = len(text) * 9 // 10
        self.alphabet, self.train, self.device = sorted(set(text)), text[:split], device
        self.held_out = [text[i : i + CONTEXT] for i in range(split, len(text), CONTEXT)]
        self.best = torch.inf

    @cached_property
    def ids(self) -> dict[str, int]:
        return {character: index for index, character in enumerate(self.alphabet)}

    def encode(self, rows: list[str]) -> list[torch.Tensor]:
        return [t.to(self.device) for t in pad_batch([[self.ids[c] for c in row] for row in rows])]

    def batch(self) -> list[torch.Tensor]:
        starts = random.choices(range(len(self.train) - CONTEXT), k=16)
        tokens, mask = self.encode([self.train[start : start + CONTEXT] for start in starts])
        return [tokens, mask, mask]

    @torch.no_grad()
    def loss(self, model: GPT, rows: list[str]) -> float:
        batches = (self.encode(rows[start : start + 64]) for start in range(0, len(rows), 64))
        total = sum(next_token_loss(model(*each), *each, reduction="sum") for each in batches)
        return float(total) / sum(len(row) - 1 for row in rows)

    def overfits(self, model: GPT, step: int) -> bool:
        """A short text is soon learnt by heart."""
        if step % 50:
            return False
        loss = self.loss(model, self.held_out[:64])
        self.best = min(self.best, loss)
        if rising := loss > self.best + 0.1:
            tqdm.write(f"stopped at step {step}: the held-out loss is rising")
        return rising

    def report(self, model: GPT) -> None:
        sys.stdout.reconfigure(encoding="utf-8")  # The sample may be in any script.
        print(f"held-out loss: {self.loss(model, self.held_out):.3f} nats a character")
        prompt = self.held_out[0][:16]
        torch.manual_seed(0)
        new, _ = generate(
            model, *self.encode([prompt]), max_new_tokens=CONTEXT - 16, temperature=0.8
        )
        print(f"sample:\n{prompt}{''.join(self.alphabet[i] for i in new[0])}")


def check_save(path: Path | None, text: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        sys.exit(f"--save {path} must name a file in a folder that exists")
    if path and text and path.resolve() == text.resolve():
        sys.exit("--save would overwrite the --text file")


def load(path: Path, task: Any, make_model: Callable[[int], GPT]) -> GPT:
    """The saved model. The task takes over its alphabet."""
    try:
        saved = torch.load(path, map_location="cpu")
        known = saved["alphabet"]
    except Exception as error:
        sys.exit(f"cannot load {path}; it should be a file written by --save: {error!r}")
    if missing := set(task.alphabet) - set(known):
        sys.exit(f"{path} never saw {''.join(sorted(missing))!r}. Give its own --text.")
    task.alphabet, model = known, make_model(len(known))
    model.load_state_dict(saved["weights"])
    return model
