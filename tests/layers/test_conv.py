import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close, poison, results

HOLES = MASKS["holes"]


def test_same_padding_on_paper():
    conv = ml.MaskedConv1d(1, 1, 3, padding="same", bias=False)
    nn.init.ones_(conv.weight)
    x = torch.tensor([[[1.0], [2.0], [9.0]]])
    assert conv(x, torch.tensor([[1, 1, 0]])).flatten().tolist() == [3, 3, 0]


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("padding", [0, 1, 5, "same", "valid", "causal"])
@pytest.mark.parametrize("kernel", [1, 2, 3, 9])
def test_each_row_equals_torchs_convolution(padding, kernel, path):
    x = poison(torch.randn(5, 7, 4), HOLES)
    for stride, dilation in [(1, 1), (1, 2), *[(2, 1), (3, 2)] * (padding != "same")]:
        causal, reach = padding == "causal", dilation * (kernel - 1)
        twin = nn.Conv1d(4, 6, kernel, stride, 0 if causal else padding, dilation, groups=2)
        conv = ml.MaskedConv1d(4, 6, kernel, stride, padding, dilation, groups=2)
        conv.load_state_dict(twin.state_dict())
        out, out_mask = conv(x, HOLES), conv.output_mask(HOLES)
        added = 2 * padding if isinstance(padding, int) else reach * (padding != "valid")
        for row, real in enumerate(HOLES):
            expected = torch.zeros(0, 6)
            if real.any() and real.sum() + added > reach:
                expected = twin(F.pad(x[row, real].T, (reach * causal, 0))).T
            close(out[row, out_mask[row]], expected, 1e-5)
        assert not out[~out_mask].any()
        kept = stride == 1 and added == reach
        right_padded = ml.lengths_to_mask(out_mask.sum(1), out.shape[1])
        assert torch.equal(out_mask, HOLES if kept else right_padded)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding_mode": "reflect"}, "'reflect' is not supported"),
        ({"padding": "full"}, "'causal'"),
        ({"padding": -1}, "at least 0"),
        ({"stride": 0}, "at least 1"),
        ({"padding": "same", "stride": 2}, "strided"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ml.MaskedConv1d(4, 4, 3, **options)


@pytest.mark.parametrize(("stride", "padding"), [(1, 2), (2, 0), (3, 1)])
@pytest.mark.parametrize("longest", [101, 128, 300])
def test_long_rows_have_torchs_outputs_and_gradients(stride, padding, longest):
    lengths, conv = [longest, 5, 0, 77, 16], ml.MaskedConv1d(16, 3, 5, stride, padding).double()
    mask = ml.lengths_to_mask(lengths)
    x, real = poison(torch.randn(5, longest, 16).double(), mask), conv.output_mask(mask)

    def each_row(x):
        rows = (x[i, :n].T for i, n in enumerate(lengths) if n)
        return torch.cat([F.conv1d(row, conv.weight, conv.bias, stride, padding).T for row in rows])

    close(results(lambda x: conv(x, mask)[real], conv, x), results(each_row, conv, x), 1e-10)


@torch.no_grad()
def test_new_masks_give_the_kernel_shapes_that_recur(monkeypatch):
    conv, kernel, shapes = ml.MaskedConv1d(8, 2, 5, padding="same"), F.conv2d, set()
    monkeypatch.setattr(F, "conv2d", lambda x, *rest: shapes.add(x.shape) or kernel(x, *rest))
    for _ in range(100):
        conv(torch.zeros(32, 256, 8), ml.lengths_to_mask(torch.randint(1, 150, (32,)), 256))
    assert 1 <= len(shapes) <= 12
