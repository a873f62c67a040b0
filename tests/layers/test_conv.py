import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close, poison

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
