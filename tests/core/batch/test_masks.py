import subprocess
import sys

import pytest
import torch

import maskedlayers as ml


def test_pad_batch_pads_ids_on_either_side():
    tokens, mask = ml.pad_batch([[], [5], (6, 7)], value=-100, side="left")
    assert tokens.dtype == torch.long
    assert tokens.tolist() == [[-100, -100], [-100, 5], [6, 7]]
    assert mask.tolist() == [[False, False], [False, True], [True, True]]


def test_pad_batch_keeps_features_dtype_and_gradients():
    rows = [torch.ones(n, 3, dtype=torch.float16, requires_grad=True) for n in (2, 0, 1)]
    batch, mask = ml.pad_batch(iter(rows))
    assert (batch.shape, batch.dtype) == ((3, 2, 3), torch.float16)
    assert mask.sum(1).tolist() == [2, 0, 1]
    batch.sum().backward()
    assert rows[0].grad.eq(1).all()


@pytest.mark.parametrize(("rows", "shape"), [([], (0, 0)), ([[], []], (2, 0))])
def test_pad_batch_of_nothing_is_empty(rows, shape):
    batch, mask = ml.pad_batch(rows)
    assert batch.shape == mask.shape == shape
    assert batch.dtype == torch.long


def test_lengths_to_mask():
    assert ml.lengths_to_mask([0, 2], 3).tolist() == [[False] * 3, [True, True, False]]
    assert ml.lengths_to_mask(torch.tensor([1]), 2, side="left").tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ml.lengths_to_mask([2, -1]), ValueError, "got -1"),
        (lambda: ml.lengths_to_mask([2, 9], 4), ValueError, r"max_length=4 \(got 9\)"),
        (lambda: ml.lengths_to_mask([1.5]), TypeError, "integers"),
        (lambda: ml.lengths_to_mask([[1]]), ValueError, "one number a row"),
        (lambda: ml.lengths_to_mask([1], side="both"), ValueError, "'both'"),
        (lambda: ml.pad_batch([1, 2]), ValueError, r"pass \[sequence\]"),
        (lambda: ml.pad_batch([torch.ones(2, 3), torch.ones(2, 4)]), ValueError, r"\(2, 4\)"),
        (lambda: ml.causal_mask(-1), ValueError, "got -1"),
        (lambda: ml.token_positions(torch.ones(3)), ValueError, "single sequence"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_pairwise_mask_needs_both_tokens_real():
    pairs = ml.pairwise_mask(torch.tensor([[1, 0, 1]]))
    assert pairs.int().tolist() == [[[1, 0, 1], [0, 0, 0], [1, 0, 1]]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 3, 4)])
def test_zero_padding_takes_any_dtype_and_rank(dtype, shape, path):
    out = ml.zero_padding(torch.ones(shape, dtype=dtype), torch.tensor([[0, 1]]))
    assert out.dtype == dtype
    assert not out[0, 0].any()
    assert out[0, 1].all()


def test_importing_the_package_imports_no_extra():
    code = """
import sys, torch
before = set(sys.modules)
from maskedlayers import convert, models, plot, testing
print(*set(sys.modules) - before)"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "maskedlayers" in loaded
    assert not {"matplotlib", "transformers", "torchinfo", "tqdm", "pytest"} & set(loaded)


def test_pad_batch_takes_ids_stored_as_uint16_and_names_a_missing_pad_id():
    tokens, _ = ml.pad_batch([torch.tensor([50256], dtype=torch.uint16), []])
    assert tokens.tolist() == [[50256], [0]]
    with pytest.raises(TypeError, match="got None"):
        ml.pad_batch([[1]], value=None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_tensors_that_are_all_empty_keep_their_dtype(dtype):
    x, mask = ml.pad_batch(iter([torch.zeros(0, dtype=dtype), [], torch.zeros(0, dtype=dtype)]))
    assert (x.dtype, x.shape, mask.shape) == (dtype, (3, 0), (3, 0))
    assert ml.pad_batch([[], []])[0].dtype == torch.long
    if dtype.is_floating_point:
        torch.testing.assert_close(ml.functional.masked_mean(x, mask), x.new_zeros(3))
