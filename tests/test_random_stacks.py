"""Random stacks on random shapes, masks, dtypes and strides keep the contract."""

import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import maskedlayers as ml
from tests.cases import CASES, DIM, USERS, alone, close, each_document, poison, results
from tests.conftest import PATHS, force

EVERY = CASES | USERS
FLOATS = {name: case.make() for name, case in EVERY.items() if not case.ids}
POOLS = [name for name, layer in FLOATS.items() if layer.ends_time]
LAYERS = [name for name in FLOATS if name not in POOLS]
CHUNKED = [name for name in LAYERS if EVERY[name].causal and FLOATS[name].takes_cache]
# Users' layers come up as often as ours here. The stack must keep each token in its slot.
PACKED = [name for name in USERS if name in LAYERS and USERS[name].documents] + [
    *("encoder_block", "llama_block", "learned", "conv_same", "residual")
]
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def _fits_its_positions(stack):
    """Whether 10 tokens stay within each limit on the length, although a layer may double them."""
    mask = torch.ones(1, 10, dtype=torch.bool)
    for layer in stack:
        if mask.shape[1] > getattr(layer, "max_length", mask.shape[1]):
            return False
        mask = layer.output_mask(mask) if isinstance(layer, ml.MaskedLayer) else mask
    return True


@st.composite
def problems(draw, names, pools=()):
    torch.manual_seed(draw(st.integers(0, 999)))
    stack = ml.MaskedSequential()
    for name in draw(st.lists(st.sampled_from(names), min_size=1, max_size=4)):
        stack.append(EVERY[name].build())
        stack.append(torch.nn.Linear(stack[-1](torch.randn(1, 5, DIM)).shape[-1], DIM))
    if pool := draw(st.sampled_from([None, *pools])):
        stack.append(EVERY[pool].build())
    assume(_fits_its_positions(stack))
    batch, time = draw(st.integers(1, 4)), draw(st.integers(0, 10))
    mask = (torch.rand(time, batch) < draw(st.sampled_from([0.2, 0.6, 0.9, 1.0]))).T
    x = poison(torch.randn(batch, time, DIM), mask, draw(st.sampled_from([torch.nan, -torch.inf])))
    order = draw(st.permutations(range(3)))
    x = x.permute(order).contiguous().permute([order.index(axis) for axis in range(3)])
    return stack.eval(), x, mask, draw(st.sampled_from(PATHS))


@quick
@given(problems(LAYERS, POOLS), st.sampled_from([torch.bool, torch.long, torch.float16]))
def test_in_float64_a_batch_equals_its_rows_alone(problem, mask_dtype):
    stack, x, mask, path = problem
    stack, x = stack.double(), x.double()
    expected = results(lambda x: alone(stack, x, mask), stack, x)
    with pytest.MonkeyPatch.context() as patch:
        force(path, patch)
        close(results(lambda x: stack(x, mask.to(mask_dtype)), stack, x), expected, 1e-8)


@quick
@given(problems(LAYERS, POOLS), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_in_any_dtype_the_padding_changes_no_bit(problem, dtype):
    stack, x, mask, path = problem
    stack, x = stack.to(dtype), x.to(dtype)
    with pytest.MonkeyPatch.context() as patch:
        force(path, patch)
        found = results(lambda x: stack(x, mask), stack, x)
        close(found, results(lambda x: stack(x, mask), stack, x.nan_to_num(1, 2, 3)), 0)
    assert found["out"].dtype == dtype
    assert not found["x"][~mask].any()
    assert stack.ends_time or not found["out"][~stack.output_mask(mask)].any()


@quick
@given(problems(CHUNKED), st.lists(st.integers(0, 10), max_size=5))
def test_any_chunks_equal_the_full_pass(problem, cuts):
    stack, x, mask, path = problem
    chunks = zip(x.tensor_split(sorted(cuts), 1), mask.tensor_split(sorted(cuts), 1), strict=True)
    cache, expected = ml.KVCache(), copy.deepcopy(stack).double()(x.double(), mask)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        force(path, patch)
        close(torch.cat([stack(*chunk, cache=cache) for chunk in chunks], 1), expected)


@settings(quick, max_examples=60)
@given(problems(PACKED, POOLS))
def test_packed_documents_equal_each_alone(problem):
    stack, x, mask, path = problem
    assume(mask.any())
    stack, x = stack.double(), x.double()
    documents = torch.randint(1, 3, mask.shape) * mask
    layout = ml.Layout(mask, documents=documents)
    expected = results(lambda x: each_document(stack, x, documents), stack, x)
    with pytest.MonkeyPatch.context() as patch:
        force(path, patch)
        close(results(lambda x: stack(x, layout), stack, x), expected, 1e-8)
