"""That padding is skipped, and that cost grows as it should: by counting, never by timing."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import maskedlayers as ml
from tests.cases import CASES, each_case


class Traffic(TorchDispatchMode):
    """The operators run, the elements that they write, and the largest tensor among those."""

    calls = written = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.calls += 1
        if not func.is_view and func is not torch.ops.aten.index_put_.default:
            sizes = [t.numel() for t in tree_leaves(out) if isinstance(t, torch.Tensor)]
            self.written += sum(sizes)
            self.largest = max([self.largest, *sizes])
        return out


def traffic(layer, mask, dim=8):
    x = torch.randn(*mask.shape, dim, requires_grad=True)
    with Traffic() as counted:
        layer(x, mask).sum().backward()
    return counted


def test_a_large_block_computes_only_real_tokens_and_shows_its_parts_the_padded_batch():
    block, mask, shapes = ml.EncoderBlock(128, 4), ml.lengths_to_mask([128, 5, 9, 5]), {}
    for name, part in block.named_modules():
        part.register_forward_pre_hook(
            lambda _, args, name=name: shapes.update({name: args[0].shape})
        )
    block(torch.randn(4, 128, 128), mask)
    assert shapes["attention"] == shapes["feed_forward"] == (4, 128, 128)
    assert shapes["attention.q_proj"] == shapes["feed_forward.up_proj"] == (147, 128)


@pytest.mark.parametrize("padded", [False, True])
def test_long_causal_attention_builds_no_square_tensor(padded, path):
    mask = torch.rand(1, 2048) < (0.9 if padded else 2)
    assert traffic(ml.CausalSelfAttention(8, 2), mask).largest <= 2048 * 8


@pytest.mark.parametrize("kind", [ml.SelfAttention, ml.CausalSelfAttention])
def test_a_window_costs_in_proportion_to_the_length(kind):
    short, long = (traffic(kind(8, 2, window=16), torch.rand(1, n) < 0.9) for n in (1000, 8000))
    assert long.written < 9 * short.written
    assert long.largest <= 9 * short.largest


@pytest.mark.parametrize("bidirectional", [False, True])
def test_training_an_rnn_costs_in_proportion_to_the_length(bidirectional):
    rnn = ml.MaskedRNN(torch.nn.GRU(8, 8, 2, bidirectional=bidirectional))
    short, long = (traffic(rnn, ml.lengths_to_mask([n, n // 2])) for n in (20, 160))
    assert long.written < 9 * short.written


def test_ten_times_as_many_short_rows_take_no_more_operators():
    few, many = (ml.lengths_to_mask(torch.arange(rows) % 8) for rows in (2000, 20000))
    few, many = (traffic(ml.EncoderBlock(64, 2), mask, 64) for mask in (few, many))
    assert many.calls == few.calls
    assert many.written < 10.5 * few.written


def test_a_decode_step_does_not_copy_the_cache():
    attention, cache, copies = ml.CausalSelfAttention(16, 2), ml.KVCache(), 0
    with torch.no_grad():
        attention(torch.randn(2, 100, 16), cache=cache)
        for _ in range(300):
            with Traffic() as counted:
                attention(torch.randn(2, 1, 16), torch.tensor([[1], [0]]), cache=cache)
            copies += counted.largest >= 100 * 16
    assert copies == 2  # The room for 166 tokens grows to 265, and then to 413.


def documents_of(lengths):
    return ml.pack_batch([[1] * length for length in lengths])[1]


@pytest.mark.parametrize("name", ["decoder_block", "encoder_block", "alibi"])
def test_a_row_of_documents_builds_no_square_tensor(name):
    assert traffic(CASES[name].build(), documents_of([128] * 63 + [100])).largest <= 8192 * 32


@each_case(lambda case: not case.ids and not hasattr(case.make(), "max_length"))
def test_one_long_document_does_not_make_the_short_ones_cost_more(case):
    layer = case.build()
    if any(
        type(part).__module__ == "tests.cases" and hasattr(part, "ends_time")
        for part in layer.modules()
    ):
        pytest.skip("a user's layer is given a row for each document")
    stack = ml.MaskedSequential(layer, *([] if layer.ends_time else [ml.MaskedMeanPool()]))
    short, long = [2, 3, 5] * 100, [400]
    apart = sum(traffic(stack, documents_of(part)).written for part in (short, [*long, 1]))
    assert traffic(stack, documents_of(short + long)).written < 2 * apart


def test_a_bias_under_a_window_keeps_memory_linear(path):
    layer = ml.SelfAttention(8, 2, window=16, score_bias=ml.RelativePositionBias(2))
    short, long = (traffic(layer, torch.rand(1, n) < 0.9) for n in (1000, 8000))
    assert long.written < 9 * short.written
    assert long.largest < 9 * short.largest


def test_a_strided_convolution_builds_nothing_larger_than_its_input():
    mask = ml.lengths_to_mask([16000, 9000, 300])
    assert traffic(ml.MaskedConv1d(1, 64, 400, stride=160), mask, 1).largest <= mask.numel()


@pytest.mark.parametrize("forget", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("bias", [None, ml.ALiBi(2)], ids=["plain", "alibi"])
@torch.no_grad()
def test_a_chunk_after_a_past_costs_in_proportion_under_a_window(forget, padded, bias):
    layer, costs = ml.CausalSelfAttention(8, 2, window=64, score_bias=bias), []
    for length in (1000, 4000):
        cache, x = ml.KVCache(forget), torch.randn(2, 200 + length, 8)
        mask = torch.rand(x.shape[:2]) < (0.9 if padded else 2)
        layer(x[:, :200], mask[:, :200], cache=cache)
        with Traffic() as counted:
            out = layer(x[:, 200:], mask[:, 200:], cache=cache)
        costs.append(counted)
        torch.testing.assert_close(out, layer(x, mask)[:, 200:], rtol=1e-4, atol=1e-4)
    short, long = costs
    assert long.written < 5 * short.written
    assert long.largest < 5 * short.largest


def tensors_held_by(root):
    found, waiting = {}, [root]
    while waiting:
        if id(each := waiting.pop()) not in found:
            found[id(each)] = each
            if isinstance(each, dict | list | tuple):
                waiting += each.values() if isinstance(each, dict) else each
            elif type(each).__module__.startswith("maskedlayers."):
                waiting += vars(each).values()
    return sum(isinstance(each, torch.Tensor) for each in found.values())


@pytest.mark.parametrize("role", ["queries", "context", "chunk"])
@torch.no_grad()
def test_a_layout_that_is_kept_does_not_grow(role):
    kept, x, held = ml.Layout(ml.lengths_to_mask([5, 2, 3])), torch.randn(3, 5, 8), []
    cross, causal, cache = ml.CrossAttention(8, 2), ml.DecoderBlock(8, 2), ml.KVCache()
    for width in range(4, 44):
        other, mask = torch.randn(3, width, 8), ml.lengths_to_mask([1, width, width // 2])
        if role == "queries":
            cross(x, kept, context=other, context_mask=mask)
        elif role == "context":
            cross(other, mask, context=x, context_mask=kept)
        else:
            causal(x, kept, cache=cache)
        held.append(tensors_held_by(kept))
    assert 0 < held[-1] <= max(held[:5])
