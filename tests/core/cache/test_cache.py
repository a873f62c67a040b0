import copy

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.models import GPT
from tests.cases import CASES, MASKS, close, each_case, poison, results

HOLES = MASKS["holes"]


def in_chunks(layer, x, mask, sizes, cache):
    chunks = zip(x.split(sizes, dim=1), mask.split(sizes, dim=1), strict=True)
    return torch.cat([layer(*chunk, cache=cache) for chunk in chunks], dim=1)


def chunks_well(case):
    return case.causal and case.make().takes_cache


def gpt(**options):
    return GPT(11, 8, num_heads=2, num_layers=2, **options)


@each_case(chunks_well, users=True)
@pytest.mark.parametrize(
    ("padding", "sizes"),
    [
        *[("left", [1] * 7), ("right", [1] * 7), ("right", [3, 4])],
        *[("full", [0, 2, 0, 1, 4]), ("holes", [0, 2, 0, 1, 4]), ("holes", [3, 4])],
    ],
    ids=str,
)
def test_chunks_equal_the_full_pass(case, sizes, padding, path, device):
    layer, mask = case.build().to(device), MASKS[padding].to(device)
    x = poison(case.input(mask).to(device), mask)
    expected = results(lambda x: layer(x, mask), layer, x)
    close(results(lambda x: in_chunks(layer, x, mask, sizes, ml.KVCache()), layer, x), expected)
    with torch.no_grad():
        close(in_chunks(layer, x, mask, sizes, ml.KVCache()), expected["out"])


@each_case(lambda case: not chunks_well(case))
def test_a_layer_that_cannot_run_in_chunks_refuses_a_cache(case):
    layer, x, cache = case.build(), case.input(HOLES), ml.KVCache()
    with pytest.raises(TypeError, match="cache"):
        layer(x, HOLES, cache=cache)
    with pytest.raises(TypeError, match="takes no cache"):
        ml.MaskedSequential(*[ml.DecoderBlock(8, 2)] * (not case.ids), layer)(x, cache=cache)
    assert cache.lengths.tolist() == []


def test_gradient_modes_can_be_mixed():
    layer, x, cache = ml.DecoderBlock(8, 2), torch.randn(2, 8, 8), ml.KVCache()
    modes = [torch.inference_mode] * 2 + [torch.no_grad, torch.enable_grad] * 3
    outs = []
    for mode, chunk in zip(modes, x.split(1, dim=1), strict=True):
        with mode():
            outs.append(layer(chunk, cache=cache))
    close(torch.cat(outs, dim=1), layer(x))
    outs[3].sum().backward()


@pytest.mark.parametrize("name", ["gpt", "llama_block", "causal_modern"])
@torch.no_grad()
def test_rows_can_be_reordered_and_rewound(name, path):
    case, cache = CASES[name], ml.KVCache()
    layer, x, more = case.build(), case.input(HOLES), case.input(torch.ones(3, 2))
    in_chunks(layer, x, HOLES, [4, 3], cache)
    assert cache.lengths.tolist() == [5, 3, 0, 3, 7]
    cache.select([4, 0, 0])
    cache.truncate([6, 0, 3])
    assert cache.lengths.tolist() == [6, 0, 3]
    out = layer(more, cache=cache)
    for row, (source, length) in enumerate([(4, 6), (0, 0), (0, 3)]):
        whole = torch.cat([x[source, HOLES[source]][:length], more[row]])
        close(out[row], layer(whole[None])[0, -2:])


def test_truncating_forgets_even_nan():
    layer, x, cache = ml.DecoderBlock(8, 2), torch.randn(2, 3, 8), ml.KVCache()
    layer(torch.cat([x[:, :2], x * torch.nan], dim=1), cache=cache)
    cache.truncate(2)
    close(layer(x[:, 2:], cache=cache), layer(x)[:, 2:])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@torch.no_grad()
def test_a_copy_is_a_separate_cache_for_the_same_model(duplicate):
    model, tokens, cache = gpt(), torch.randint(11, (2, 6)), ml.KVCache()
    in_chunks(model, tokens[:, :4], torch.ones(2, 4), [3, 1], cache)
    twin = duplicate(cache)
    model(tokens[:, 4:5], cache=cache)
    model(tokens[:, 4:5] * 0, cache=twin)
    close(model(tokens[:, 5:], cache=cache), model(tokens)[:, 5:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda model, t, cache: model(t[:1, :1], cache=cache),
            "holds 2 rows but this batch has 1",
        ),
        (lambda model, t, cache: model(t[:, :4], cache=cache), r"got 7\) than max_length=6"),
        (lambda model, t, cache: model(t + 11, cache=cache), "token ids"),
        (lambda model, t, cache: gpt()(t[:, :3], cache=cache), "its own KVCache"),
        (lambda model, t, cache: gpt().layers[2](torch.ones(2, 1, 8), cache=cache), "same chunks"),
        (lambda model, t, cache: cache.truncate(4), r"lengths \[3, 3\] to 4"),
        (lambda model, t, cache: cache.truncate([1, -1]), r"to \[1, -1\]"),
        (lambda model, t, cache: cache.select([2]), "2 rows"),
    ],
)
@torch.no_grad()
def test_a_refused_call_leaves_the_cache_as_it_was(call, message):
    model, tokens, cache = gpt(max_length=6), torch.randint(11, (2, 6)), ml.KVCache()
    in_chunks(model, tokens[:, :3], torch.ones(2, 3), [2, 1], cache)
    with pytest.raises(ValueError, match=message):
        call(model, tokens, cache)
    assert cache.lengths.tolist() == [3, 3]
    close(model(tokens[:, 3:], cache=cache), model(tokens)[:, 3:])


def test_a_layer_used_twice_is_refused():
    cache = ml.KVCache()
    with pytest.raises(ValueError, match="used twice"):
        (ml.MaskedSequential(ml.DecoderBlock(8, 2)) * 2)(torch.randn(1, 2, 8), cache=cache)
    assert cache.lengths.tolist() == []


def test_a_users_model_may_mix_layers_stacks_and_positions_of_its_own():
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(7, 8)
            self.first = ml.DecoderBlock(8, 2)
            self.branch = ml.Residual(ml.CausalSelfAttention(8, 2))
            self.stack = ml.MaskedSequential(ml.DecoderBlock(8, 2))

        def forward(self, x, mask, cache=None):
            x = x + self.table(ml.token_positions(mask) if cache is None else cache.positions(mask))
            for part in (self.first, self.branch, self.stack):
                x = part(x, mask, cache=cache)
            return x

    model, x = Mine(), torch.randn(5, 7, 8)
    close(in_chunks(model, x, HOLES, 2, ml.KVCache()), model(x, HOLES))


def test_two_stacks_share_a_cache_inside_one_step():
    first, second = (ml.MaskedSequential(ml.DecoderBlock(8, 2)) for _ in range(2))

    def model(x, mask, cache):
        with cache.step():
            return second(first(x, mask, cache=cache), mask, cache=cache)

    x = torch.randn(5, 7, 8)
    close(in_chunks(model, x, HOLES, 2, ml.KVCache()), (first + second)(x, HOLES))


def test_the_first_turn_can_be_taken_back():
    model, tokens, cache = gpt(), torch.randint(11, (2, 3)), ml.KVCache()
    before = cache.lengths
    first = model(tokens, cache=cache)
    cache.truncate(before)
    close(model(tokens, cache=cache), first)


def test_remember_keeps_a_copy_of_the_callers_tensors():
    layer, cache, buffer = nn.Identity(), ml.KVCache(), torch.ones(2, 3)
    cache.remember(layer, torch.ones(2, 1), (buffer, buffer[:, 0]))
    buffer.fill_(7)
    recalled = cache.recall(layer, (torch.zeros(2, 3), torch.zeros(2)))
    close(recalled, (torch.ones(2, 3), torch.ones(2)), 0)


@pytest.mark.parametrize("gradients", [False, True])
def test_nan_in_one_row_is_not_cached_in_anothers_padding(gradients, path):
    layer, x, cache = ml.CausalSelfAttention(8, 2), torch.randn(2, 4, 8), ml.KVCache()
    x[0, 0] = torch.nan  # Where padding needs a stand-in, this token is the one.
    with torch.set_grad_enabled(gradients):
        layer(x[:, :3], ml.lengths_to_mask([3, 1]), cache=cache)
        close(layer(x[:, 3:], cache=cache)[1], layer(x[1:, [0, 3]])[0, 1:])


@torch.no_grad()
def test_a_forgetting_cache_goes_back_as_far_as_it_still_sees_and_no_further(path):
    layer, cache = ml.CausalSelfAttention(8, 2, window=3), ml.KVCache(forget=True)
    x = torch.randn(1, 44, 8)
    layer(x[:, :40], cache=cache)  # It keeps tokens 38 and 39, which token 40 sees.
    layer(x[:, 40:], cache=cache)
    with pytest.raises(ValueError, match="no longer knows"):
        cache.truncate(39)
    cache.truncate(40)
    close(layer(x[:, 40:], cache=cache), layer(x)[:, 40:])


@pytest.mark.parametrize("name", ["decoder_block", "gru", "conv_causal", "users"])
def test_detaching_keeps_the_past_and_stops_its_gradient(name):
    layer, x, cache = CASES[name].build(), torch.randn(2, 6, 8, requires_grad=True), ml.KVCache()
    layer(x[:, :3], cache=cache)
    out = layer(x[:, 3:], cache=cache.detach_())
    close(out, layer(x)[:, 3:])
    out.sum().backward()
    assert x.grad.any(2).tolist() == [[False] * 3 + [True] * 3] * 2
