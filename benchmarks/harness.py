"""Timing contenders in turn, on a new batch in each round.

In turn, so that a busy moment on the machine hits them all alike. On a new batch, because oneDNN
builds a kernel for each new shape, and one mask for all rounds would hide that cost.
"""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from maskedlayers import lengths_to_mask

Work = Callable[[], object]
Draw = Callable[[], dict[str, Work]]  # Draws a batch, and gives each contender's work on it.

OURS = "maskedlayers"
PLAIN_PRODUCT = "maskedlayers, faster product off"
MODES = {True: "forward and backward", False: "inference"}
MIN_ROUNDS = int(os.environ.get("ROUNDS") or 5)
AUTOCAST = bool(os.environ.get("AUTOCAST"))


def skewed_mask(batch: int, time: int) -> Tensor:
    """Log-normal lengths, the longest of which fills the batch: 26% to 30% real tokens."""
    normal, sigmas = torch.randn(batch), torch.linspace(0, 4, 1000)[:, None]
    choices = (time * (sigmas * (normal - normal.max())).exp()).ceil()
    misses = (choices.mean(1) / time - random.uniform(0.26, 0.30)).abs()
    return lengths_to_mask(choices[misses.argmin()].long(), time)


def even_mask(batch: int, time: int, padding: float = 0.5) -> Tensor:
    """Lengths spread evenly, as widely as this share of padding allows."""
    mean = time * (1 - padding)
    spread = min(mean - 1, time - mean)
    quantiles = (torch.randperm(batch) + torch.rand(batch)) / batch
    return lengths_to_mask((mean + spread * (2 * quantiles - 1)).round().long(), time)


def full_mask(batch: int, time: int) -> Tensor:
    return torch.ones(batch, time, dtype=torch.bool)


def step(module: nn.Module, *forwards: Callable[[], Tensor], train: bool) -> Work:
    """One step of training or of inference, on a batch that may come in several parts."""
    module.train(train)
    module.zero_grad()
    device = torch.get_default_device().type

    def work() -> list[Tensor]:
        outputs = []
        for forward in forwards:
            with torch.autocast(device, torch.bfloat16) if AUTOCAST else nullcontext():
                outputs.append(out := forward())
            if train:
                out.backward(torch.ones_like(out))
        module.zero_grad()
        return outputs

    return work if train else torch.inference_mode()(work)


def with_plain_product(work: Work) -> Work:
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)(work)


def without_cudnn(work: Work) -> Work:
    """For a peer whose shapes are ever new, as cuDNN would build a plan for each."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others)(work) if torch.get_default_device().type == "cuda" else work


def agree(ours: object, theirs: object) -> None:
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@contextmanager
def as_users_run() -> Iterator[None]:
    """Without a default device, which would add some Python to each call of torch."""
    device = torch.get_default_device()
    torch.set_default_device(None)
    yield
    torch.set_default_device(None if device.type == "cpu" else device)


def measure(draw: Draw, seconds: float = 0, *, same: bool = False) -> dict[str, list[float]]:
    """Each contender's time in each round. With `same`, their warm-up results must agree."""
    results = {name: as_users_run()(work)() for name, work in draw().items()}
    if same:
        for result in results.values():
            agree(results[OURS], result)

    times: dict[str, list[float]] = {name: [] for name in results}
    wait = torch.get_device_module(torch.get_default_device()).synchronize
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        contenders = list(draw().items())
        random.shuffle(contenders)  # The first finds the new batch in the processor's cache.
        with as_users_run():
            for name, work in contenders:
                wait()
                start = time.perf_counter()
                work()
                wait()
                times[name].append(time.perf_counter() - start)
    return times


def race(title: str, draw: Draw, seconds: float = 0, *, same: bool = False) -> None:
    """Print median times, the fastest peer first, and each peer's ratio to each form of ours."""
    times = measure(draw, seconds, same=same)
    ours = [name for name in times if name.startswith(OURS)]
    peers = sorted(times.keys() - ours, key=lambda name: median(times[name]))
    print(f"\n{title} ({len(times[ours[0]])} rounds)")
    for name in ours + peers:
        line = f"  {name:<46}{median(times[name]) * 1e3:10.3f} ms"
        if name in peers:
            for own in ours:
                ratios = (a / b for a, b in zip(times[name], times[own], strict=True))
                line += f"{median(ratios):7.2f}x"
        print(line, flush=True)
