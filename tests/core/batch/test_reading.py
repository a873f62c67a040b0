"""A square mask that looks causal is refused, unless it is known to mark padding."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskedlayers as ml
from tests.cases import CASES, RunningSum, alone, close, each_case

TRIANGLE = torch.ones(16, 16, dtype=torch.bool).tril()


@each_case(lambda case: case is not CASES["cross"])  # That one is a user's, and reads no mask.
@pytest.mark.parametrize(
    "mask",
    [ml.causal_mask(32), TRIANGLE, TRIANGLE.long(), ~TRIANGLE],
    ids=["ours", "bool", "integers", "torch's"],
)
def test_a_causal_mask_of_sixteen_rows_or_more_is_refused(case, mask):
    with pytest.raises(ValueError, match=r"looks like a causal mask.*Layout\(mask\)"):
        case.build()(case.input(mask), mask)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TRIANGLE[:15, :15],
        lambda: TRIANGLE.flip(0),
        lambda: ml.Layout(TRIANGLE),
        lambda: ml.Layout(TRIANGLE).mask,
        lambda: ml.lengths_to_mask(range(1, 17)),
        lambda: ml.pad_batch([[1] * length for length in range(1, 17)])[1],
    ],
    ids=["smaller", "longest first", "layout", "handed out", "lengths_to_mask", "pad_batch"],
)
@pytest.mark.parametrize("name", ["decoder_block", "mean", "users", "stack"])
def test_a_true_staircase_is_accepted(make, name):
    layer, given = CASES[name].build(), make()
    mask = given.mask if isinstance(given, ml.Layout) else given
    x = CASES[name].input(mask)
    close(layer(x, given), alone(layer, x, mask))


class Passing(ml.MaskedLayer):
    def __init__(self, call):
        super().__init__()
        self.block, self.call = ml.DecoderBlock(8, 2), call

    def forward(self, x, mask=None):
        return self.call(self.block, x, mask)


@pytest.mark.parametrize(
    "call",
    [
        lambda block, x, mask: block(x, mask),
        lambda block, x, mask: block(x, ml.as_mask(mask, x)),
        lambda block, x, mask: checkpoint(block, x, mask, use_reentrant=True),
    ],
    ids=["as it is", "as_mask", "checkpoint"],
)
@pytest.mark.parametrize("documents", [False, True])
def test_a_staircase_that_we_hand_to_a_users_layer_comes_back_in(call, documents):
    model = ml.MaskedSequential(nn.Linear(8, 8), Passing(call), RunningSum(), ml.MaskedMeanPool())
    model[1].block.register_forward_hook(lambda *_: None)
    rows = [torch.randn(length, 8) for length in range(1, 17)]
    x, mask = ml.pack_batch(rows) if documents else ml.pad_batch(rows)
    out = model(x, mask if documents else ml.Layout(mask))
    out.sum().backward()
    close(out, torch.cat([model(row[None]) for row in rows]))
