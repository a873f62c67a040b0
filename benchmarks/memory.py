"""Peak memory and growth with size, each in a fresh process with the default allocator. Linux."""

import copy
import multiprocessing
import os
import random
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar
from unittest.mock import patch

import peft
import torch
from torch import Tensor, nn

import maskedlayers as ml
from benchmarks import encoder, language, skipping
from benchmarks.harness import MODES, OURS, Draw, Work, even_mask, measure, step
from benchmarks.layers import ChannelsFirst, Unmasked

T = TypeVar("T")
Server = tuple[nn.Module, nn.Module, int]  # Ours, torch's, and the width of their input.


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


def growth(make: Callable[[], Server], train: bool, ours: bool, calls: int) -> float:
    """How far resident memory rises after the first calls, when each call has a new mask."""
    random.seed(0)
    torch.manual_seed(0)
    model, twin, dim = make()
    before = 0.0
    for call in range(calls):
        mask = ml.lengths_to_mask(torch.randint(1, 101, (random.randint(8, 32),)), 100)
        x = torch.randn(*mask.shape, dim)
        run = partial(model, x, mask) if ours else partial(twin, x, mask)
        step(model if ours else twin, run, train=train)()
        before = megabytes("VmRSS") if call < 10 else before
    return megabytes("VmRSS") - before


class OnRealTokens(nn.Sequential):
    """torch's layers, on the shapes that ours meet."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return super().forward(x[mask])


class OnEmbeddings(nn.Sequential):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        hidden = self[0](inputs_embeds=x, attention_mask=mask).last_hidden_state
        return ml.functional.masked_mean(hidden, mask)


def feed_forward() -> Server:
    twin = OnRealTokens(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))
    return ml.FeedForward(384), twin, 384


def block(dim: int = 384) -> Server:
    twin = nn.TransformerEncoderLayer(dim, dim // 32, 4 * dim, 0.0, "gelu", batch_first=True)
    return ml.EncoderBlock(dim, dim // 32), Unmasked(twin), dim


def skipping_bert() -> Server:
    twin = skipping.bert().bert
    del twin.encoder.layer[1:]
    return OnEmbeddings(ml.skip_padding(copy.deepcopy(twin))), OnEmbeddings(twin), 384


def convolution() -> Server:
    twin = ChannelsFirst(nn.Conv1d(256, 256, 3, padding=1))
    return ml.MaskedConv1d(256, 256, 3, padding=1), twin, 256


def sequencewise() -> Server:
    module = nn.Conv1d(256, 256, 3, padding=1)
    return ml.Sequencewise(module, channels_first=True), ChannelsFirst(module), 256


class Recurrent(nn.Sequential):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return self[0](x)[0]


def recurrent(kind: type[nn.LSTM | nn.GRU]) -> Server:
    rnn = kind(128, 128, batch_first=True)
    return ml.MaskedRNN(rnn), Recurrent(rnn), 128


class Experts(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(dim, 4), nn.ModuleList(mlp(dim) for _ in range(4))

    def forward(self, tokens: Tensor) -> Tensor:
        chosen, out = self.router(tokens).argmax(1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            out[chosen == number] = expert(tokens[chosen == number]).to(out.dtype)
        return out


def mlp(dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))


def tokenwise(make: Callable[[int], nn.Module]) -> Server:
    return ml.Tokenwise(module := make(256)), OnRealTokens(module), 256


def lora() -> Server:
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"])
    return peft.get_peft_model(block()[0], config), *block()[1:]


def attention_pool() -> Server:
    pool = ml.MaskedAttentionPool(256)
    return pool, OnRealTokens(pool.proj, nn.Tanh(), pool.score), 256


SERVERS = {
    "FeedForward(384)": feed_forward,
    "EncoderBlock(384, 12)": block,
    "EncoderBlock(128, 4)": partial(block, 128),
    "EncoderBlock(384, 12) with LoRA": lora,
    "MaskedAttentionPool(256)": attention_pool,
    "Tokenwise of an MLP of dim 256": partial(tokenwise, mlp),
    "Tokenwise of four such experts": partial(tokenwise, Experts),
    "one BERT layer with skip_padding": skipping_bert,
    "MaskedConv1d(256, 256, 3)": convolution,
    "Sequencewise of that convolution": sequencewise,
    "MaskedRNN of LSTM(128, 128)": partial(recurrent, nn.LSTM),
    "MaskedRNN of GRU(128, 128)": partial(recurrent, nn.GRU),
}


def in_a_fresh_process(function: Callable[..., T], *args: object) -> T:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # Importing the peers takes longer than a step.
    default = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    with patch.dict(os.environ, default, clear=True):
        pool = context.Pool(1)
    with pool:
        return pool.apply(function, args)


def level() -> None:
    calls = int(os.environ.get("CALLS") or 2000)
    for train, mode in MODES.items():
        print(f"\nGrowth over {calls} calls of 8 to 32 rows, {mode}: ours, and torch's layers")
        for title, make in SERVERS.items():
            found = [in_a_fresh_process(growth, make, train, ours, calls) for ours in (True, False)]
            print(f"  {title:<46}{found[0]:8.0f} MB{found[1]:8.0f} MB", flush=True)


def report(title: str, make: Callable[[], Draw], name: str = OURS, *, timed: bool = True) -> None:
    print(f"  {title:<46}{in_a_fresh_process(figures, make, name, timed)}", flush=True)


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
