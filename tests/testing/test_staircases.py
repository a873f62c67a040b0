"""Our layers refuse a large square lower triangle, so the checks make none out of a valid batch."""

import pytest
import torch

import maskedlayers as ml
from maskedlayers.testing import (
    LeakError,
    check_cache,
    check_causal,
    check_documents,
    check_padding,
)
from tests.testing.parts import Part

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STAIRS = [*range(1, 17)]


def no_staircase(mask):
    if isinstance(mask, torch.Tensor) and len(mask) >= 16:
        assert not torch.equal(mask, ml.causal_mask(len(mask)))
    return mask


def guarded(function):
    model = Part(lambda x, mask, _: function(x, no_staircase(mask)))
    model.output_mask = no_staircase
    return model


@pytest.mark.parametrize(
    "mask",
    [
        ml.lengths_to_mask(STAIRS, 20),
        ml.lengths_to_mask(STAIRS, side="left"),
        ml.lengths_to_mask([*STAIRS[:-1], 32]),
        ml.lengths_to_mask([0, *STAIRS]),
        ml.Layout(ml.lengths_to_mask(STAIRS)),
    ],
    ids=["wider", "on the left", "one long row", "an empty row", "a Layout"],
)
def test_cutting_and_moving_rows_makes_no_staircase(mask):
    x = torch.randn(*mask.shape, 2)
    check_padding(guarded(ml.zero_padding), x, mask, strict=True)
    check_causal(guarded(ml.zero_padding), x, mask)


def test_uneven_chunks_are_no_staircase():
    def call(model, x, mask, cache):
        return model(x, no_staircase(mask), cache=cache)

    check_cache(ml.MaskedConv1d(2, 2, 2, padding="causal"), torch.randn(16, 32, 2), call=call)


def test_documents_of_rising_length_are_no_staircase():
    ids = torch.tensor([[1] * n + [2] * (16 - n) for n in STAIRS]) * ml.lengths_to_mask(STAIRS)
    ids[-1, 8:] = 2
    check_documents(guarded(ml.zero_padding), torch.randn(16, 16, 2), ids)


def test_the_report_names_the_users_row_although_the_rows_were_reversed():
    def call(model, x, mask):
        return ml.zero_padding(model(x, mask.mask), mask)

    mask = ml.Layout(ml.lengths_to_mask(STAIRS))
    model = Part(lambda x, m, _: x + (m.sum(1) == 3)[:, None, None] * x.sum(1, True))
    with pytest.raises(LeakError, match="at row 2,"):
        check_padding(model, torch.randn(16, 16, 2), mask, call=call)
