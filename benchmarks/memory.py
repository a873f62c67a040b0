"""Peak memory and growth with size, each in a fresh process with the default allocator. Linux."""

import multiprocessing
import os
import random
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from torch import Tensor, nn

import maskedlayers as ml
from benchmarks import encoder, language
from benchmarks.harness import OURS, Draw, Work, even_mask, measure, step


def layer_steps(
    layer: nn.Module, shape: tuple[int, int, int], draw_mask: Callable[..., Tensor] | None
) -> Draw:
    def draw() -> dict[str, Work]:
        x, mask = torch.randn(shape), draw_mask(*shape[:2]) if draw_mask else None
        return {OURS: step(layer, lambda: layer(x, mask), train=True)}

    return draw


def holes(batch: int, time: int) -> Tensor:
    return torch.rand(batch, time) < 0.9


def audio(masked: bool) -> Draw:
    layer = ml.MaskedConv1d(1, 64, 400, stride=160)
    return layer_steps(layer, (16, 160_000, 1), even_mask if masked else None)


def attention(time: int, masked: bool, window: int | None = None) -> Draw:
    layer = ml.CausalSelfAttention(64, 4, window=window)
    return layer_steps(layer, (1, time, 64), holes if masked else None)


def short_rows(batch: int) -> Draw:
    return layer_steps(ml.EncoderBlock(64, 4), (batch, 16, 64), even_mask)


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def figures(make: Callable[[], Draw], name: str, timed: bool) -> str:
    """How far the first step raises resident memory, and the median time of later ones."""
    short_rows(4)()[OURS]()  # So that loading torch's kernels does not count.
    draw = make()
    random.seed(0)  # Every contender's process draws the same batch.
    torch.manual_seed(0)
    work = draw()[name]
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    before = megabytes("VmRSS")
    work()
    peak = f"{megabytes('VmHWM') - before:8.0f} MB"
    return f"{peak}{median(measure(draw)[name]) * 1e3:10.1f} ms" if timed else peak


def report(title: str, make: Callable[[], Draw], name: str = OURS, *, timed: bool = True) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # Importing the peers takes longer than a step.
    default = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    with patch.dict(os.environ, default, clear=True):
        pool = context.Pool(1)
    with pool:
        print(f"  {title:<46}{pool.apply(figures, (make, name, timed))}", flush=True)


def main() -> None:
    print("\n6 x EncoderBlock(384, 12), 32 x 256 skewed, forward and backward")
    for name in (OURS, *encoder.SORTED, *encoder.PADDED):
        make = partial(encoder.contenders, [name], encoder.SKEWED, train=True)
        report(name, make, name, timed=False)
    print("\nGPT-2's skewed training step")
    for name in (OURS, language.FLATTENED, language.PADDED):
        report(name, language.training_steps, name, timed=False)
    print("\nMaskedConv1d(1, 64, 400, stride=160), 16 x 160,000, forward and backward")
    report("half padding", partial(audio, True))
    report("no mask", partial(audio, False))
    print("\nCausalSelfAttention(64, 4), forward and backward")
    report("16,384 tokens", partial(attention, 16384, False), timed=False)
    report("16,384 slots, 10% holes", partial(attention, 16384, True), timed=False)
    for time in (16384, 163840):
        report(f"{time:,} slots, 10% holes, window 128", partial(attention, time, True, 128))
    print("\nEncoderBlock(64, 4), rows of 1 to 15 tokens, forward and backward")
    for batch in (1000, 10000):
        report(f"{batch:,} rows", partial(short_rows, batch))
