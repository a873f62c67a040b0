"""A model's inputs beside `x`, which the checks lay out as they do `x`."""

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import masked_mean
from maskedlayers.testing import (
    LeakError,
    check_cache,
    check_causal,
    check_documents,
    check_padding,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MASK = ml.lengths_to_mask([12, 7, 9])
DOCUMENTS = torch.tensor([[1] * 5 + [2] * 7, [0] * 12, [0, 3, 3, 4, 4, 4, 5, 5, 0, 5, 0, 0]])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture
def x():
    return torch.randn(3, 12, 8)


@pytest.mark.parametrize("mask", [MASK, MASK.flip(1)], ids=["right", "left"])
def test_a_plain_mean_of_a_per_token_input_fails(mask, x):
    table, kinds = nn.Embedding(5, 8), {"kinds": torch.randint(5, (3, 12))}
    right = Function(lambda x, m, kinds: masked_mean(x + table(ml.zero_padding(kinds, m)), m))
    check_padding(right, x, mask, per_token=kinds, strict=True)
    plain = Function(lambda x, m, kinds: masked_mean(x, m) + table(kinds).mean(1))
    with pytest.raises(LeakError, match="stored in the padding"):
        check_padding(plain, x, mask, per_token=kinds)
    with pytest.raises(LeakError, match="stored in the padding"):
        check_padding(plain, x, mask, per_token=kinds, call=lambda f, x, m, kinds: f(x, m, kinds))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, m, times: x + ml.zero_padding(times, m).mean(1, True), "amount of padding"),
        (lambda x, m, times: x + (times - times.detach()).sum(1, True), r"gradient.* of times"),
        (lambda x, m, times: ml.zero_padding(x + (times * m[..., None]).sum(1, True), m), "nan in"),
    ],
    ids=["zeros count", "gradient", "cleared by multiplying"],
)
def test_a_per_token_input_gets_every_probe(function, message, x):
    with pytest.raises(LeakError, match=message):
        times = {"times": torch.rand(3, 12, 1)}
        check_padding(Function(function), x, MASK, per_token=times, strict=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32], ids=str)
def test_the_inputs_stay_with_their_tokens_and_keep_their_dtype(dtype, x):
    def forward(x, mask, flag, row):
        seen.add(flag.dtype)
        return ml.zero_padding(x * flag[..., None] + row[:, None, None], mask)

    seen, flags, rows = set(), {"flag": torch.randint(2, (3, 12)).to(dtype)}, {"row": x[:, 0, 0]}
    check_padding(Function(forward), x, MASK, per_token=flags, per_sequence=rows, strict=True)
    assert seen == {dtype}


def test_an_input_with_one_value_is_given_no_other(x):
    table = nn.Embedding(1, 8)
    types = {"types": torch.zeros(3, 12, dtype=torch.long)}
    check_padding(Function(lambda x, m, types: x + table(types)), x, MASK, per_token=types)


def test_a_per_sequence_input_that_reaches_other_rows_fails(x):
    scale = {"scale": torch.rand(3, 8)}
    own = Function(lambda x, m, scale: masked_mean(x, m) * scale)
    check_padding(own, x, MASK, per_sequence=scale, strict=True)
    shared = Function(lambda x, m, scale: masked_mean(x, m) * scale.mean(0))
    with pytest.warns(match="the rows affect each other"):
        check_padding(shared, x, MASK, per_sequence=scale)
    with pytest.raises(LeakError, match=r"an empty row|the other rows"):
        check_padding(shared, x, MASK, per_sequence=scale, strict=True)


def test_a_later_entry_of_a_per_token_input_is_the_future(x):
    inputs = {"per_token": {"times": torch.rand(3, 12, 1)}, "per_sequence": {"by": torch.rand(3)}}
    past = Function(lambda x, times, by: x * times.cumsum(1) * by[:, None, None])
    check_causal(past, x, **inputs)
    with pytest.raises(LeakError, match="later tokens"):
        check_causal(Function(lambda x, times, by: x * times.roll(-1, 1)), x, **inputs)


@pytest.mark.parametrize("rows", [1, 3])
def test_each_chunk_gets_its_part_of_the_inputs(rows, x):
    block = ml.DecoderBlock(8, 2)
    inputs = {
        "per_token": {"times": torch.rand(rows, 12, 1)},
        "per_sequence": {"shift": torch.rand(rows, 1, 8)},
    }
    right = Function(lambda x, m, cache, times, shift: block(x * times + shift, m, cache=cache))
    check_cache(right, x[:rows], **inputs)

    def restarts(block, x, mask, cache, times, shift):
        return block(x * times.cumsum(1) + shift, mask, cache=cache)

    with pytest.raises(LeakError, match="the cache"):
        check_cache(block, x[:rows], call=restarts, **inputs)


def test_each_document_has_its_own_entry_in_reading_order(x):
    inputs = {
        "per_token": {"times": torch.rand(3, 12, 1)},
        "per_sequence": {"scale": torch.rand(5, 8)},
    }
    right = Function(lambda x, layout, times, scale: masked_mean(x * times, layout) * scale)
    check_documents(right, x, DOCUMENTS, **inputs)
    for wrong in (
        lambda x, layout, times, scale: masked_mean(x * times.cumsum(1), layout),
        lambda x, layout, times, scale: masked_mean(x, layout) * scale.flip(0),
    ):
        with pytest.raises(LeakError, match="the other documents"):
            check_documents(Function(wrong), x, DOCUMENTS, **inputs)
    with pytest.raises(ValueError, match=r"starts with \(5,\)"):
        check_documents(right, x, DOCUMENTS, per_sequence={"scale": torch.rand(3, 8)})


def test_an_input_that_call_brings_by_itself_does_not_pass_in_silence(x):
    pool, hidden = ml.MaskedMeanPool(), torch.randn(3, 12, 8)
    with pytest.raises(ValueError, match=r"one row alone gives several.*\(3, 8\).*per_token="):
        check_padding(pool, x, MASK, call=lambda pool, x, m: pool(x, m) + hidden.mean(1))
    with pytest.warns(match="a single row was not checked.*per_token="):
        check_padding(pool, x, MASK, call=lambda f, x, m: torch.cat([f(x, m), hidden.mean(1)], 1))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"per_token": ("times",)}, TypeError, "per_token must be a dict"),
        ({"per_sequence": torch.ones(3)}, TypeError, "per_sequence must be a dict"),
        ({"per_token": {"times": torch.ones(3, 8)}}, ValueError, r"'times'.*\(3, 12\)"),
        ({"per_sequence": {"scale": 2.0}}, ValueError, r"'scale'.*\(3,\), got a float"),
        ({"per_token": {"times": torch.ones(3, 12) / 0}}, ValueError, "finite real tokens"),
    ],
)
def test_bad_inputs_are_refused(inputs, error, message, x):
    with pytest.raises(error, match=message):
        check_padding(ml.MaskedMeanPool(), x, MASK, **inputs)
