"""Timing contenders in turn, so that a busy moment on the machine hits them all alike."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from maskedlayers import lengths_to_mask

Work = Callable[[], object]


def skewed_mask(batch: int, time: int) -> Tensor:
    """Log-normal lengths, the longest of which fills the batch: about 28% real tokens."""
    quantiles = torch.special.ndtri((torch.arange(batch) + 0.5) / batch)

    def lengths(sigma: float) -> Tensor:
        return (time * (sigma * (quantiles - quantiles[-1])).exp()).ceil().long()

    sigma = min(range(300), key=lambda s: abs(lengths(s / 100).sum() / (batch * time) - 0.28))
    return lengths_to_mask(_shuffled(lengths(sigma / 100)), time)


def even_mask(batch: int, time: int, padding: float = 0.5) -> Tensor:
    """Lengths spread evenly, as widely as this share of padding allows."""
    mean = time * (1 - padding)
    spread = min(mean - 1, time - mean)
    lengths = torch.linspace(mean - spread, mean + spread, batch).round().long()
    return lengths_to_mask(_shuffled(lengths), time)


def _shuffled(values: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return values[torch.randperm(len(values), generator=generator, device="cpu")]


def step(module: nn.Module, forward: Callable[[], Tensor], *, train: bool) -> Work:
    """One forward and backward pass, or one pass of inference."""
    module.train(train)

    def training() -> None:
        module.zero_grad()
        out = forward()
        out.backward(torch.ones_like(out))

    return training if train else torch.inference_mode()(forward)


def medians(contenders: dict[str, Work], seconds: float = 10) -> dict[str, float]:
    """Each contender's median time, after a warm-up, over at least five rounds."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    wait = torch.get_device_module(torch.get_default_device()).synchronize
    for work in contenders.values():
        work()
    wait()
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        rounds += 1
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def race(title: str, contenders: dict[str, Work], seconds: float = 10) -> dict[str, float]:
    """Print the medians, and how many times as fast as each peer the first contender is."""
    found = medians(contenders, seconds)
    ours, *peers = found
    print(f"\n{title}\n  {ours:<40}{found[ours] * 1e3:10.3f} ms", flush=True)
    for name in peers:
        print(f"  {name:<40}{found[name] * 1e3:10.3f} ms {found[name] / found[ours]:6.2f}x")
    return found


def agree(ours: Tensor, theirs: Tensor) -> None:
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
