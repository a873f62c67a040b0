import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.testing import check_causal
from tests.cases import CASES, MASKS, close, poison

HOLES = MASKS["holes"]


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x, dim=1).abs()


FRONT_END = nn.Sequential(
    nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 2, 3, stride=2, padding=1), nn.Flatten(1, 2)
)


@pytest.mark.parametrize(
    ("module", "channels_first", "output_length"),
    [
        (nn.Upsample(scale_factor=3, mode="linear"), True, lambda n: 3 * n),
        (nn.Conv1d(8, 4, 3, padding=1, padding_mode="reflect"), True, None),
        (nn.Conv1d(8, 4, 4), True, lambda n: n - 3),
        (FRONT_END, True, lambda n: (n + 1) // 2),
        (nn.BatchNorm1d(8).eval(), True, None),
        (Spectrum(), False, lambda n: n // 2 + 1),
        (nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), False, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_row_is_the_module_on_that_row(module, channels_first, output_length, path):
    layer = ml.Sequencewise(module, channels_first=channels_first, output_length=output_length)
    x = poison(torch.randn(5, 7, 8), HOLES)
    out, out_mask = ml.MaskedSequential(layer)(x, HOLES), layer.output_mask(HOLES)
    for row in (0, 4):
        own = x[row, HOLES[row]][None]
        close(out[row, out_mask[row]], (module(own.mT).mT if channels_first else module(own))[0])
    assert not out[~out_mask].any()


def test_channel_dropout_drops_a_channel_for_the_whole_sequence():
    out = ml.Sequencewise(nn.Dropout1d(), channels_first=True)(torch.ones(5, 7, 8), HOLES)
    assert set(out[4].sum(0).tolist()) == {0, 14}


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Upsample(scale_factor=2), {"channels_first": True}, "output_length"),
        (nn.Identity(), {"output_length": lambda n: n + 1}, "turned 5 tokens into 5, not 6"),
        (nn.Sequential(nn.BatchNorm1d(8)), {"channels_first": True}, "MaskedBatchNorm"),
        (nn.TransformerEncoderLayer(8, 2), {}, "batch_first=True"),
        (nn.GRU(8, 8, batch_first=True), {}, "one tensor"),
    ],
)
def test_what_would_go_wrong_is_refused(module, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ml.Sequencewise(module, **options)(torch.randn(5, 7, 8), HOLES)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("width", [4, 5, 7])
def test_a_residual_takes_a_branch_that_halves_and_then_doubles_each_length(side, width, path):
    upsample = nn.Upsample(scale_factor=2)
    up = ml.Sequencewise(upsample, channels_first=True, output_length=lambda length: 2 * length)
    layer = ml.Residual(ml.MaskedAvgPool1d(2), up)
    mask = ml.lengths_to_mask([4, 2], width, side=side)
    x = torch.full((2, width, 1), torch.nan)
    x[mask] = torch.tensor([1.0, 3, 5, 7, 10, 20])[:, None]
    out = layer(x, mask)
    assert out[mask].flatten().tolist() == [3, 5, 11, 13, 25, 35]
    assert not out[~mask].any()
    with pytest.raises(ValueError, match="changes a sequence's length"):
        layer(x, ml.lengths_to_mask([4, 3], width, side=side))


def test_the_causal_form_halves_its_buckets_and_fills_them_with_real_tokens():
    seen, lengths = [], [9, 40, 0, 20, 21, 1, 11, 10]
    layer = ml.Sequencewise(nn.Identity(), causal=True)
    layer.module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    x, mask = ml.pad_batch([torch.rand(length, 3) + 1 for length in lengths], side="left")
    close(layer(x, mask), x, 0)
    assert [rows.shape[:2] for rows in seen] == [(2, 40), (2, 20), (2, 10), (1, 1)]
    assert all(rows.min() >= 1 for rows in seen)
    assert repr(layer).startswith("Sequencewise(\n  causal=True")


def test_the_causal_form_stands_in_a_decoder_but_takes_no_cache_and_keeps_the_length():
    layer, x, cache = CASES["causal_module"].build(), torch.randn(5, 7, 8), ml.KVCache()
    block = ml.DecoderBlock(8, attention=layer)
    check_causal(block, x, HOLES)
    for run in (layer, block):
        with pytest.raises(TypeError, match="Sequencewise takes no cache"):
            run(x, cache=cache)
    with pytest.raises(TypeError, match=r"sees the future.*causal=True"):
        ml.DecoderBlock(8, attention=ml.Sequencewise(layer.module))
    with pytest.raises(ValueError, match="causal=True cannot go with output_length"):
        ml.Sequencewise(layer.module, causal=True, output_length=lambda n: n)
