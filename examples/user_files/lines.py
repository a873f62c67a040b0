"""Labelled lines of text, for train_encoder.py."""

import random
import re
import sys
from collections import Counter
from pathlib import Path

from user_files import read_text

MAX_WORDS, UNKNOWN = 512, 1  # Id 0 is the padding's.
Example = tuple[list[int], int]


def read_classes(paths: list[Path]) -> tuple[list[Example], list[Example], int]:
    """Training examples, held-out examples and the size of their vocabulary."""
    if len(paths) < 2:
        sys.exit("--text needs two files or more, one for each class")
    lines = [(words, label) for label, path in enumerate(paths) for words in _lines(path)]
    lines = list(dict.fromkeys(lines))  # A repeated line must not be on both sides of the split.
    random.shuffle(lines)
    split = len(lines) // 5

    # Words seen only once stay unknown, so that the model learns what to make of new ones.
    counts = Counter(word for words, _ in lines[split:] for word in words)
    ids = {word: i for i, word in enumerate((w for w, n in counts.items() if n > 1), UNKNOWN + 1)}
    examples = [([ids.get(word, UNKNOWN) for word in words], label) for words, label in lines]
    return examples[split:], examples[:split], len(ids) + 2


def _lines(path: Path) -> list[tuple[str, ...]]:
    """Each split into words, punctuation and single Chinese or Japanese signs."""
    text = read_text(path).lower()
    lines = [tuple(re.findall(r"[^\W\u3040-\u9fff]+|\S", line)) for line in text.split("\n")]
    for number, words in enumerate(lines, 1):
        if len(words) > MAX_WORDS:
            sys.exit(f"{path}, line {number}: {len(words)} words is over {MAX_WORDS}. Split it.")
    if len(set(lines) - {()}) < 5:
        sys.exit(f"{path} needs at least 5 different lines, one example each")
    return [words for words in lines if words]
