"""Pools against their usual one-liners; conv, norms and RNN against torch's, which ignore masks."""

import torch
from torch import Tensor, nn

import maskedlayers as ml
from benchmarks.harness import agree, even_mask, race, skewed_mask, step

MODES = {False: "inference", True: "forward and backward"}


def usual_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def usual_max(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(~mask[..., None], -torch.inf).amax(1)


def compare(title: str, ours: nn.Module, peer: nn.Module, x: Tensor, mask: Tensor) -> None:
    for train, mode in MODES.items():
        x.requires_grad_(train)

        def fresh() -> Tensor:
            x.grad = None
            return x

        contenders = {
            "maskedlayers": step(ours, lambda: ours(fresh(), mask), train=train),
            "plain torch": step(peer, lambda: peer(fresh(), mask), train=train),
        }
        race(f"{title}, {' x '.join(map(str, x.shape))}, {mode}", contenders, 4)


class Plain(nn.Module):
    """A function of `(x, mask)`, or one of torch's layers with the transposes that it needs."""

    def __init__(self, inner: object) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        if isinstance(self.inner, nn.RNNBase):
            return self.inner(x)[0]
        return self.inner(x.mT).mT if isinstance(self.inner, nn.Module) else self.inner(x, mask)


def pools() -> None:
    for shape in ((64, 256, 384), (32, 32, 64)):
        x, mask = torch.randn(shape), even_mask(*shape[:2])
        for pool, usual in ((ml.MaskedMeanPool(), usual_mean), (ml.MaskedMaxPool(), usual_max)):
            agree(pool(x, mask), usual(x, mask))
            compare(f"{type(pool).__name__}, half padding", pool, Plain(usual), x, mask)


def others() -> None:
    x, mask = torch.randn(32, 256, 128), skewed_mask(32, 256)
    forwards = nn.LSTM(128, 128, batch_first=True)
    both_ways = nn.LSTM(128, 128, batch_first=True, bidirectional=True)
    for name, ours, twin in [
        ("Conv1d", ml.MaskedConv1d(128, 128, 5, padding=2), nn.Conv1d(128, 128, 5, padding=2)),
        ("BatchNorm", ml.MaskedBatchNorm(128), nn.BatchNorm1d(128)),
        ("GroupNorm", ml.MaskedGroupNorm(8, 128), nn.GroupNorm(8, 128)),
        ("LSTM", ml.MaskedRNN(forwards), forwards),
        ("BiLSTM", ml.MaskedRNN(both_ways), both_ways),
    ]:
        if not isinstance(twin, nn.LSTM):
            ours.load_state_dict(twin.state_dict())
        agree(ours(x), Plain(twin)(x, mask))
        compare(f"{name}, skewed", ours, Plain(twin), x, mask)
