"""Blocks with a learned bias for each head and pair, against torch's with the same bias."""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.encoder import SKEWED, torch_encoder
from benchmarks.harness import (
    OURS,
    PLAIN_PRODUCT,
    Work,
    agree,
    race,
    step,
    with_plain_product,
    without_cudnn,
)
from maskedlayers.convert import from_torch

DIM, HEADS, DEPTH = 256, 4, 4


def torchs(model: nn.Module, x: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    additive = bias.masked_fill(~mask[:, None, :, None], -torch.inf)
    return model(x, additive.permute(0, 3, 1, 2).flatten(0, 1), is_causal=False)


def in_groups(x: Tensor, mask: Tensor, bias: Tensor, groups: int) -> list[tuple[Tensor, ...]]:
    lengths = mask.sum(1)
    parts = [(rows, int(lengths[rows].max())) for rows in lengths.argsort().chunk(groups)]
    return [(x[rows, :n], mask[rows, :n], learned(bias[rows, :n, :n])) for rows, n in parts]


def learned(bias: Tensor) -> Tensor:
    return bias.detach().requires_grad_()


def training() -> None:
    """Sorting is not timed."""
    theirs = torch_encoder(DIM, HEADS, DEPTH)
    ours = from_torch(theirs, causal=False)

    def draw() -> dict[str, Work]:
        def run_ours(**pairs: Tensor) -> Work:
            return step(ours, partial(ours, x, mask, **pairs), train=True)

        def run_theirs(*parts: tuple[Tensor, ...]) -> Work:
            return step(theirs, *(partial(torchs, theirs, *part) for part in parts), train=True)

        mask = SKEWED()
        x, bias = torch.randn(32, 256, DIM), torch.randn(32, 256, 256, HEADS)
        works = {
            OURS: run_ours(pair_bias=learned(bias)),
            PLAIN_PRODUCT: with_plain_product(run_ours(pair_bias=learned(bias))),
            "our blocks without pairs": run_ours(),
            "nn.TransformerEncoder, padded": run_theirs((x, mask, learned(bias))),
        }
        for groups in (4, 8, 16):
            work = without_cudnn(run_theirs(*in_groups(x, mask, bias, groups)))
            works[f"nn.TransformerEncoder, sorted into {groups} groups"] = work
        return works

    x, mask, bias = torch.randn(32, 256, DIM), SKEWED(), torch.randn(32, 256, 256, HEADS)
    agree(ours(x, mask, pair_bias=bias)[mask], torchs(theirs, x, mask, bias)[mask])
    race(f"{DEPTH} x EncoderBlock({DIM}, {HEADS}) with a learned bias, 32 x 256 skewed", draw)
