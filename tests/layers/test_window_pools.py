import itertools

import pytest
import torch
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close, poison, results

HOLES = MASKS["holes"]


@pytest.mark.parametrize(
    ("ours", "twin", "options"),
    [
        (ml.MaskedMaxPool1d, nn.MaxPool1d, {}),
        (ml.MaskedMaxPool1d, nn.MaxPool1d, {"dilation": 2}),
        (ml.MaskedAvgPool1d, nn.AvgPool1d, {}),
        (ml.MaskedAvgPool1d, nn.AvgPool1d, {"count_include_pad": False}),
    ],
)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_each_row_equals_torchs_pool(ours, twin, options, ceil_mode, path):
    x = poison(torch.randn(5, 7, 4) - 3, HOLES)
    for size, stride, padding in itertools.product((1, 2, 3, 4), (None, 1, 2, 5), (0, 1)):
        if 2 * padding > size:
            continue
        pool, plain = (
            k(size, stride, padding, ceil_mode=ceil_mode, **options) for k in (ours, twin)
        )
        out, out_mask = pool(x, HOLES), pool.output_mask(HOLES)
        for row, real in enumerate(HOLES):
            try:
                expected = plain(x[row, real].T).T
            except RuntimeError:  # The row is empty or too short.
                expected = torch.zeros(0, 4)
            close(out[row, out_mask[row]], expected, 1e-5)
        assert not out[~out_mask].any()


@pytest.mark.parametrize(
    ("ours", "twin"), [(ml.MaskedMaxPool1d, nn.MaxPool1d), (ml.MaskedAvgPool1d, nn.AvgPool1d)]
)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (2, 2), (3, 1), (3, 2), (2, 5), (9, 1)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("width", [9, 12])
def test_padding_on_the_right_reaches_no_output_or_gradient(ours, twin, size, stride, value, width):
    lengths, pool, plain = [9, 0, 1, 4, 7, 3], ours(size, stride), twin(size, stride)
    mask = ml.lengths_to_mask(lengths, width)
    x, real = poison(torch.randn(6, width, 4) - 3, mask, value), pool.output_mask(mask)

    def each_row(x):
        return torch.cat([plain(x[i, :n].T).T for i, n in enumerate(lengths) if n >= size])

    close(results(lambda x: pool(x, mask)[real], pool, x), results(each_row, pool, x), 1e-5)
    assert not pool(x, mask)[~real].any()
