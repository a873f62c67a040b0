"""Causal modules in `Sequencewise`, and the small operations that such modules are made of."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import maskedlayers as ml
from benchmarks.harness import OURS, Work, even_mask, race
from benchmarks.layers import SECONDS, SHAPES, Shape, compare
from maskedlayers.functional import masked_flip, masked_shift


class Scan(nn.Module):
    """A moving average with a learned decay, which loops over time in Python."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.decay = nn.Parameter(torch.zeros(dim))

    def forward(self, x: Tensor) -> Tensor:
        decay, states = self.decay.sigmoid(), [torch.zeros_like(x[:, 0])]
        for token in x.unbind(1):
            states.append(decay * states[-1] + (1 - decay) * token)
        return torch.stack(states[1:], dim=1)


class GatedScan(nn.Module):
    """A loop over time too, but a projection for its gates takes most of its time."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.proj = nn.Linear(dim, 2 * dim)

    def forward(self, x: Tensor) -> Tensor:
        gates, inputs = self.proj(x).chunk(2, dim=2)
        states = [torch.zeros_like(x[:, 0])]
        for gate, new in zip(gates.sigmoid().unbind(1), inputs.unbind(1), strict=True):
            states.append(torch.lerp(new, states[-1], gate))
        return torch.stack(states[1:], dim=1)


class GatedConvolution(nn.Module):
    def __init__(self, dim: int, kernel_size: int = 4) -> None:
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.conv = nn.Conv1d(dim, dim, kernel_size, groups=dim, padding=kernel_size - 1)

    def forward(self, x: Tensor) -> Tensor:
        before, after, values = self.in_proj(x).chunk(3, dim=2)
        mixed = self.conv((before * values).mT)[..., : x.shape[1]].mT
        return self.out_proj(after * mixed)


def causal_modules() -> None:
    for module in (Scan(256), GatedScan(256), GatedConvolution(256)):
        peers = {
            "one call for each length": ml.Sequencewise(module),
            "the module on the padded batch": lambda x, _, module=module: module(x),
        }
        ours, title = ml.Sequencewise(module, causal=True), type(module).__name__
        compare(f"{title} in Sequencewise", ours, (32, 256, 256), peers, skewed=True)


# The plain lines, which are right only for padding on the right.


def plain_pad(rows: list[Tensor], width: int) -> Tensor:
    x = pad_sequence(rows, batch_first=True)
    return F.pad(x, (0, 0, 0, width - x.shape[1]))


def plain_unpad(x: Tensor, mask: Tensor) -> list[Tensor]:
    return list(x[mask].split(mask.sum(1).tolist()))


def plain_join(x: Tensor, mask: Tensor) -> Tensor:
    rows = [torch.cat([row[:n], row[:n]]) for row, n in zip(x, mask.sum(1).tolist(), strict=True)]
    return pad_sequence(rows, batch_first=True)


def plain_shift(x: Tensor, mask: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 1, -1)) * mask[..., None]


def plain_flip(x: Tensor, mask: Tensor) -> Tensor:
    times = (mask.sum(1, keepdim=True) - 1 - torch.arange(x.shape[1], device=x.device)).clamp(min=0)
    return x[torch.arange(len(x), device=x.device)[:, None], times] * mask[..., None]


PAIRS: dict[str, tuple[Callable, Callable]] = {
    "unpad_batch": (ml.unpad_batch, plain_unpad),
    "join_batches": (lambda *batch: ml.join_batches(batch, batch)[0], plain_join),
    "masked_shift": (masked_shift, plain_shift),
    "masked_flip": (masked_flip, plain_flip),
}


def small_operations() -> None:
    def draw(name: str, shape: Shape) -> dict[str, Work]:
        x, mask = torch.randn(shape), even_mask(*shape[:2])
        if name in PAIRS:
            ours, plain = (partial(each, x, mask) for each in PAIRS[name])
            return {OURS: ours, "plain": plain}
        rows, width = plain_unpad(x, mask), shape[1] + 8
        return {
            OURS: lambda: ml.pad_batch(rows, width)[0],
            "plain": partial(plain_pad, rows, width),
        }

    for shape in SHAPES:
        for name in ("pad_batch with max_length", *PAIRS):
            title = f"{name}, {' x '.join(map(str, shape))}, half padding"
            race(title, partial(draw, name, shape), SECONDS, same=True)
