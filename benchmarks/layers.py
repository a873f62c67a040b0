"""The small layers and functions, each on a large and a small batch, against what users write."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import maskedlayers as ml
from benchmarks.harness import MODES, OURS, Work, agree, even_mask, race, skewed_mask, step
from maskedlayers import functional

SHAPES = [(48, 400, 256), (16, 40, 96)]
SIGNAL_SHAPES = [(32, 256, 128), (12, 50, 48)]
SECONDS = 0.4
Shape = tuple[int, int, int]
Peer = Callable[[Tensor, Tensor], Tensor]


def compare(
    title: str,
    ours: nn.Module,
    shape: Shape,
    peers: dict[str, Peer],
    *,
    skewed: bool = False,
    same: bool = False,
) -> None:
    """The peers share the parameters of `ours`, or are modules with their own."""
    runs = {OURS: ours, **peers}
    modules = nn.ModuleList(run for run in runs.values() if isinstance(run, nn.Module))

    def draw(train: bool) -> dict[str, Work]:
        x, mask = torch.randn(shape), (skewed_mask if skewed else even_mask)(*shape[:2])
        return {
            name: step(modules, partial(run, x.detach().requires_grad_(train), mask), train=train)
            for name, run in runs.items()
        }

    batch = f"{' x '.join(map(str, shape))}, {'skewed' if skewed else 'half padding'}"
    for train, mode in MODES.items():
        race(f"{title}, {batch}, {mode}", partial(draw, train), SECONDS, same=same)


class ChannelsFirst(nn.Module):
    """One of torch's layers, which ignores the mask."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.layer(x.mT).mT


def usual_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def bmm_mean(x: Tensor, mask: Tensor) -> Tensor:
    weights = mask / mask.sum(1, keepdim=True)
    return torch.bmm(weights[:, None], x)[:, 0]


def usual_max(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(~mask[..., None], -torch.inf).amax(1)


def usual_last(x: Tensor, mask: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device), mask.sum(1) - 1]


def usual_stats(x: Tensor, mask: Tensor) -> Tensor:
    mean = usual_mean(x, mask)
    return torch.cat([mean, usual_mean((x - mean[:, None]).square(), mask).sqrt()], dim=1)


def usual_attention(pool: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    scores = pool.score(pool.proj(x).tanh()).masked_fill(~mask[..., None], -torch.inf)
    return (scores.softmax(1) * x).sum(1)


def pools() -> None:
    compare("MaskedMeanPool", ml.MaskedMeanPool(), (4, 12, 32), {"usual": usual_mean}, same=True)
    for shape in SHAPES:
        attention = ml.MaskedAttentionPool(shape[2])
        for pool, peers in [
            (ml.MaskedMeanPool(), {"one bmm": bmm_mean, "usual": usual_mean}),
            (ml.MaskedMaxPool(), {"usual": usual_max}),
            (ml.MaskedLastPool(), {"usual": usual_last}),
            (ml.MaskedStatsPool(), {"usual": usual_stats}),
            (attention, {"usual": partial(usual_attention, attention)}),
        ]:
            compare(type(pool).__name__, pool, shape, peers, same=True)


class PlainBlock(nn.Module):
    """A decoder block as nanoGPT writes it. It takes no mask."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList([nn.LayerNorm(dim), nn.LayerNorm(dim)])
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norms[0](x)).chunk(3, dim=2)
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in qkv)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Unmasked(nn.Sequential):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return super().forward(x)


def small_decoder() -> None:
    ours = ml.MaskedSequential(ml.DecoderBlock(64, 4), ml.DecoderBlock(64, 4))
    plain = Unmasked(PlainBlock(64, 4), PlainBlock(64, 4))
    compare("2 x DecoderBlock(64, 4)", ours, (8, 32, 64), {"nanoGPT's, unmasked": plain})


def per_token() -> None:
    for shape in SHAPES:
        _, time, dim = shape
        plain = nn.Sequential(
            nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, dim), nn.LayerNorm(dim)
        )
        peers = {"unmasked": lambda x, _, plain=plain: plain(x)}
        compare("Linear, GELU, Linear, LayerNorm", ml.MaskedSequential(*plain), shape, peers)
        positions = ml.SinusoidalPositions(dim)
        table = positions(torch.zeros(1, time, dim))
        compare("SinusoidalPositions", positions, shape, {"table": lambda x, _, t=table: x + t})


class SquaredError(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.target = torch.randn(shape)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return functional.masked_loss(F.mse_loss, x, self.target, mask)

    def by_indexing(self, x: Tensor, mask: Tensor) -> Tensor:
        return F.mse_loss(x[mask], self.target[mask])


def padding(shape: Shape) -> dict[str, Work]:
    rows = [torch.randn(length, shape[2]) for length in even_mask(*shape[:2]).sum(1).tolist()]
    return {
        OURS: lambda: ml.pad_batch(rows)[0],
        "pad_sequence, with no mask": lambda: pad_sequence(rows, batch_first=True),
    }


def functions() -> None:
    for shape in SHAPES:
        title = f"pad_batch, {' x '.join(map(str, shape))}"
        race(title, partial(padding, shape), SECONDS, same=True)
        loss = SquaredError(shape)
        compare("masked_loss", loss, shape, {"indexing": loss.by_indexing}, same=True)


def compare_with_twin(ours: nn.Module, twin: nn.Module, shape: Shape) -> None:
    if not isinstance(ours, ml.Sequencewise):
        ours.load_state_dict(twin.state_dict())
    x, unmasked = torch.randn(shape), ChannelsFirst(twin)
    agree(ours(x), unmasked(x))
    compare(type(ours).__name__, ours, shape, {"unmasked": unmasked}, skewed=True)


def convolution() -> None:
    for shape in SIGNAL_SHAPES:
        dim = shape[2]
        ours, twin = ml.MaskedConv1d(dim, dim, 5, padding=2), nn.Conv1d(dim, dim, 5, padding=2)
        compare_with_twin(ours, twin, shape)


def signals() -> None:
    for shape in SIGNAL_SHAPES:
        dim = shape[2]
        upsample = nn.ConvTranspose1d(dim, dim, 4, stride=2, padding=1)
        wrapped = ml.Sequencewise(upsample, channels_first=True, output_length=lambda n: 2 * n)
        for ours, twin in [
            (ml.MaskedBatchNorm(dim), nn.BatchNorm1d(dim)),
            (ml.MaskedGroupNorm(8, dim), nn.GroupNorm(8, dim)),
            (ml.MaskedMaxPool1d(2), nn.MaxPool1d(2)),
            (ml.MaskedAvgPool1d(2), nn.AvgPool1d(2)),
            (wrapped, upsample),
        ]:
            compare_with_twin(ours, twin, shape)


def packed(rnn: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    rows = pack_padded_sequence(x, mask.sum(1).cpu(), True, enforce_sorted=False)
    return pad_packed_sequence(rnn(rows)[0], batch_first=True)[0]


def rnns(kind: type[nn.RNNBase]) -> None:
    for shape in SIGNAL_SHAPES:
        for name, options in [
            ("one way", {}),
            ("2 layers, both ways", {"num_layers": 2, "bidirectional": True}),
        ]:
            rnn = kind(shape[2], shape[2], batch_first=True, **options)
            ours, x, mask = ml.MaskedRNN(rnn), torch.randn(shape), skewed_mask(*shape[:2])
            agree(ours(x, mask), packed(rnn, x, mask))
            peers = {"unmasked": lambda x, _, rnn=rnn: rnn(x)[0], "packed": partial(packed, rnn)}
            compare(f"{kind.__name__}, {name}", ours, shape, peers, skewed=True)
