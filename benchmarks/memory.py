"""Peak memory and growth with size, each in a fresh process with the default allocator. Linux."""

import multiprocessing
import os
import re
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch

import maskedlayers as ml
from benchmarks.harness import Work, even_mask, medians, skewed_mask, step


def encoder_step(name: str) -> Work:
    from benchmarks.encoder import contenders

    return contenders(skewed_mask(32, 256), True, [name])[name]


def language_step(name: str) -> Work:
    from benchmarks.language import training_steps

    return training_steps(skewed_mask(16, 256), check=False)[name]


def audio_step(masked: bool) -> Work:
    layer, x = ml.MaskedConv1d(1, 64, 400, stride=160), torch.randn(16, 160_000, 1)
    mask = even_mask(16, 160_000) if masked else None
    return step(layer, lambda: layer(x, mask), train=True)


def attention_step(time: int, padded: bool, window: int | None) -> Work:
    layer, x = ml.CausalSelfAttention(64, 4, window=window), torch.randn(1, time, 64)
    mask = torch.rand(1, time) < 0.9 if padded else None
    return step(layer, lambda: layer(x, mask), train=True)


def short_rows_step(batch: int) -> Work:
    layer, x = ml.EncoderBlock(64, 4), torch.randn(batch, 16, 64)
    mask = ml.lengths_to_mask(torch.randint(1, 17, (batch,)), 16)
    return step(layer, lambda: layer(x, mask), train=True)


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(make: Callable[..., Work], arguments: tuple) -> tuple[float, float]:
    """How far the first step raises resident memory, and the median time of later ones."""
    torch.manual_seed(0)
    short_rows_step(4)()  # So that loading torch's kernels does not count.
    work = make(*arguments)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before, medians({"": work}, 1)[""]


def report(title: str, make: Callable[..., Work], *arguments: object) -> None:
    default = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    with patch.dict(os.environ, default, clear=True):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        peak, seconds = pool.apply(measure, (make, arguments))
    print(f"  {title:<40}{peak:8.0f} MB {seconds * 1e3:10.1f} ms", flush=True)


def main() -> None:
    from benchmarks.encoder import NAMES

    print("\nthe skewed training step")
    for name in NAMES:
        report(name, encoder_step, name)
    print("\nGPT-2's skewed training step")
    for name in ("maskedlayers", "transformers, flattened"):
        report(name, language_step, name)
    print("\nMaskedConv1d(1, 64, 400, stride=160), 16 x 160,000, forward and backward")
    report("half padding", audio_step, True)
    report("no mask", audio_step, False)
    print("\nCausalSelfAttention(64, 4), forward and backward")
    report("16,384 tokens", attention_step, 16384, False, None)
    report("16,384 slots, 10% holes", attention_step, 16384, True, None)
    for time in (16384, 163840):
        report(f"{time:,} slots, 10% holes, window 128", attention_step, time, True, 128)
    print("\nEncoderBlock(64, 4), rows of 1 to 16 tokens, forward and backward")
    for batch in (1000, 10000):
        report(f"{batch:,} rows", short_rows_step, batch)
