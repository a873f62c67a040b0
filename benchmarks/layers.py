"""The small layers and functions, each on a large and a small batch, against what users write."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import maskedlayers as ml
from benchmarks.harness import agree, even_mask, race, skewed_mask, step
from maskedlayers import functional

MODES = {False: "inference", True: "forward and backward"}
SHAPES = [(48, 400, 256), (16, 40, 96)]
Peer = Callable[[Tensor, Tensor], Tensor]


def compare(title: str, ours: nn.Module, x: Tensor, mask: Tensor, **peers: Peer) -> None:
    """The peers share the parameters of `ours`, or are modules with their own."""
    for train, mode in MODES.items():
        x.requires_grad_(train)

        def fresh() -> Tensor:
            x.grad = None
            return x

        contenders = {
            name: step(ours, lambda run=run: run(fresh(), mask), train=train)
            for name, run in {"maskedlayers": ours, **peers}.items()
        }
        race(f"{title}, {' x '.join(map(str, x.shape))}, {mode}", contenders, 1.5)


def usual_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def usual_max(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(~mask[..., None], -torch.inf).amax(1)


def usual_last(x: Tensor, mask: Tensor) -> Tensor:
    return x[torch.arange(len(x)), mask.sum(1) - 1]


def usual_stats(x: Tensor, mask: Tensor) -> Tensor:
    mean = usual_mean(x, mask)
    return torch.cat([mean, usual_mean((x - mean[:, None]).square(), mask).sqrt()], dim=1)


def pools() -> None:
    for shape in SHAPES:
        x, mask = torch.randn(shape), even_mask(*shape[:2])
        attention = ml.MaskedAttentionPool(shape[2])

        def usual_attention(x: Tensor, mask: Tensor, pool: nn.Module = attention) -> Tensor:
            scores = pool.score(pool.proj(x).tanh()).masked_fill(~mask[..., None], -torch.inf)
            return (scores.softmax(1) * x).sum(1)

        for pool, usual in [
            (ml.MaskedMeanPool(), usual_mean),
            (ml.MaskedMaxPool(), usual_max),
            (ml.MaskedLastPool(), usual_last),
            (ml.MaskedStatsPool(), usual_stats),
            (attention, usual_attention),
        ]:
            agree(pool(x, mask), usual(x, mask))
            compare(f"{type(pool).__name__}, half padding", pool, x, mask, usual=usual)


def per_token() -> None:
    for batch, time, dim in SHAPES:
        x, mask = torch.randn(batch, time, dim), even_mask(batch, time)
        plain = nn.Sequential(
            nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, dim), nn.LayerNorm(dim)
        )
        stack = ml.MaskedSequential(*plain)
        compare(
            "Linear, GELU, Linear, LayerNorm", stack, x, mask, unmasked=lambda x, _, f=plain: f(x)
        )
        positions = ml.SinusoidalPositions(dim)
        table = positions(torch.zeros(1, time, dim))
        compare("SinusoidalPositions", positions, x, mask, table=lambda x, _, t=table: x + t)


def functions() -> None:
    for batch, time, dim in SHAPES:
        x, y, mask = (
            torch.randn(batch, time, dim),
            torch.randn(batch, time, dim),
            even_mask(batch, time),
        )
        rows = [row[real] for row, real in zip(x, mask, strict=True)]
        contenders = {
            "maskedlayers": lambda rows=rows: ml.pad_batch(rows),
            "pad_sequence, with no mask": lambda rows=rows: pad_sequence(rows, batch_first=True),
        }
        race(f"pad_batch, {batch} x {time} x {dim}", contenders, 1.5)

        class Loss(nn.Module):
            def forward(self, x: Tensor, mask: Tensor, y: Tensor = y) -> Tensor:
                return functional.masked_loss(F.mse_loss, x, y, mask)

        compare("masked_loss", Loss(), x, mask, indexing=lambda x, m, y=y: F.mse_loss(x[m], y[m]))


def signals() -> None:
    for batch, time, dim in [(32, 256, 128), (12, 50, 48)]:
        x, mask = torch.randn(batch, time, dim), skewed_mask(batch, time)
        upsample = nn.ConvTranspose1d(dim, dim, 4, stride=2, padding=1)
        for ours, twin in [
            (ml.MaskedConv1d(dim, dim, 5, padding=2), nn.Conv1d(dim, dim, 5, padding=2)),
            (ml.MaskedBatchNorm(dim), nn.BatchNorm1d(dim)),
            (ml.MaskedGroupNorm(8, dim), nn.GroupNorm(8, dim)),
            (ml.MaskedMaxPool1d(2), nn.MaxPool1d(2)),
            (ml.MaskedAvgPool1d(2), nn.AvgPool1d(2)),
            (
                ml.Sequencewise(upsample, channels_first=True, output_length=lambda n: 2 * n),
                upsample,
            ),
        ]:
            if twin is not upsample:
                ours.load_state_dict(twin.state_dict())
            agree(ours(x), twin(x.mT).mT)

            def unmasked(
                x: Tensor, _: Tensor, twin: nn.Module = twin, ours: nn.Module = ours
            ) -> Tensor:
                twin.training = ours.training
                twin.zero_grad()
                return twin(x.mT).mT

            compare(f"{type(ours).__name__}, skewed", ours, x, mask, unmasked=unmasked)


def rnns() -> None:
    for batch, time, dim in [(32, 256, 128), (12, 50, 48)]:
        x, mask = torch.randn(batch, time, dim), skewed_mask(batch, time)
        for kind in (nn.LSTM, nn.GRU):
            for name, options in [
                ("one way", {}),
                ("2 layers, both ways", {"num_layers": 2, "bidirectional": True}),
            ]:
                rnn = kind(dim, dim, batch_first=True, **options)

                def packed(x: Tensor, mask: Tensor, rnn: nn.Module = rnn) -> Tensor:
                    rows = pack_padded_sequence(x, mask.sum(1).cpu(), True, enforce_sorted=False)
                    return pad_packed_sequence(rnn(rows)[0], batch_first=True)[0]

                agree(ml.MaskedRNN(rnn)(x, mask), packed(x, mask))
                peers = {"unmasked": lambda x, _, rnn=rnn: rnn(x)[0], "packed": packed}
                compare(f"{kind.__name__}, {name}, skewed", ml.MaskedRNN(rnn), x, mask, **peers)
