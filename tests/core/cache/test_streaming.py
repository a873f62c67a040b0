"""States other than keys, bounded memory, and contexts."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import maskedlayers as ml
from tests.cases import CASES, MASKS, RunningSum, close, poison

HOLES = MASKS["holes"]


def speech():
    attention = ml.CausalSelfAttention(8, 2, window=3, score_bias=ml.ALiBi(2))
    return ml.MaskedSequential(
        ml.MaskedConv1d(8, 8, 3, stride=2, padding="causal", dilation=2),
        ml.MaskedBatchNorm(8),
        ml.Residual(ml.MaskedRNN(nn.LSTM(8, 8, 2)), ml.MaskedConv1d(8, 8, 2, padding="causal")),
        ml.MaskedSequential(ml.MaskedConv1d(8, 8, 2, stride=3, padding="causal"), RunningSum()),
        ml.SinusoidalPositions(8),
        ml.DecoderBlock(8, attention=attention),
    ).eval()


def streamed(model, x, mask, size, cache):
    """Each row's real outputs."""
    outs = [[] for _ in x]
    for chunk in zip(x.split(size, 1), mask.split(size, 1), strict=True):
        for own, row, real in zip(outs, model(*chunk, cache=cache), cache.output_mask, strict=True):
            own.append(row[real])
    return [torch.cat(own) for own in outs]


def offline(model, x, mask):
    return [model(row[real][None])[0] for row, real in zip(x, mask, strict=True)]


def held(cache):
    states = [past.state for past in cache.ledger.pasts.values()]
    return sum(leaf.numel() for leaf in tree_leaves(states) if isinstance(leaf, torch.Tensor))


@pytest.mark.parametrize("size", [1, 4, 7, 50, [0, 3, 0, 147]], ids=str)
@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_uneven_chunks_equal_the_full_pass_through_strides(size, hooked, path):
    model, mask = speech(), torch.rand(4, 150) < torch.tensor([[1.1], [0.8], [0.2], [0.0]])
    x = poison(torch.randn(4, 150, 8), mask)
    for part in model.modules() if hooked else []:
        part.register_forward_hook(lambda *_: None)
    close(streamed(model, x, mask, size, ml.KVCache(forget=True)), offline(model, x, mask))


def test_a_causal_kernel_on_paper():
    conv, cache = ml.MaskedConv1d(1, 1, 2, padding="causal", bias=False), ml.KVCache()
    nn.init.ones_(conv.weight)
    buffer, outs = torch.empty(1, 2, 1), []
    for chunk in ([1.0, 2], [3.0, 4]):  # The caller fills one buffer again and again.
        outs += conv(buffer.copy_(torch.tensor(chunk)[:, None]), cache=cache).flatten().tolist()
    assert outs == [1, 3, 5, 7]


@torch.no_grad()
def test_one_row_starts_afresh_while_the_others_go_on(path):
    model, x, cache = speech(), torch.randn(3, 260, 8), ml.KVCache(forget=True)
    full = torch.ones(3, 260, dtype=bool)
    first = streamed(model, x[:, :200], full[:, :200], 9, cache)
    with pytest.raises(ValueError, match="no longer knows its state"):
        cache.truncate([200, 199, 0])
    cache.truncate([200, 0, 200])
    cache.select([1, 2])
    fresh, rest = streamed(model, x[1:, 200:], full[1:, 200:], 7, cache)
    close((fresh, torch.cat([first[2], rest])), (model(x[1:2, 200:])[0], model(x[2:])[0]))


@pytest.mark.parametrize("gradients", [False, True])
def test_a_window_forgets_what_it_cannot_see_and_says_so(gradients, path):
    layer, cache = CASES["causal_modern"].build(), ml.KVCache(forget=True)
    x, mask = torch.randn(2, 600, 8), torch.rand(2, 600) < torch.tensor([[1.1], [0.3]])
    with torch.set_grad_enabled(gradients):
        close(streamed(layer, x, mask, [300] + [3] * 100, cache), offline(layer, x, mask))
    assert held(cache) < 2 * 2 * 4 * 64
    with pytest.raises(ValueError, match="no longer knows"):
        cache.truncate(100)


@torch.no_grad()
def test_uneven_turns_pile_up_no_padding():
    layer, cache = ml.CausalSelfAttention(8, 2), ml.KVCache()
    for turn in range(64):
        lengths = [100 if row == turn % 16 else 1 for row in range(16)]
        layer(torch.randn(16, 100, 8), ml.lengths_to_mask(lengths), cache=cache)
    assert cache.lengths.tolist() == [460] * 16
    assert held(cache) < 2 * 16 * 8 * (2 * 460)


@torch.no_grad()
def test_a_failed_call_leaves_no_nan_behind():
    stack, cache = ml.MaskedSequential(ml.DecoderBlock(8, 2), ml.LengthLimit(6)), ml.KVCache()
    x, mask = torch.randn(2, 5, 8), ml.lengths_to_mask([5, 2])
    stack(x, mask, cache=cache)
    with pytest.raises(ValueError, match="max_length"):
        stack(x[:, :3] * torch.nan, cache=cache)
    close(stack(x[:, 2:3], cache=cache)[1], stack(x[1:, :3])[0, 2:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_may_not_feed_a_chunk_twice(reentrant):
    block, cache, x = ml.DecoderBlock(8, 2), ml.KVCache(), torch.randn(1, 3, 8, requires_grad=True)
    out = checkpoint(lambda x: block(x, cache=cache), x, use_reentrant=reentrant)
    with pytest.raises(ValueError, match="either checkpointing or a cache"):
        out.sum().backward()
    assert cache.lengths.tolist() == [3]


def test_a_forward_that_only_passes_on_its_keywords_takes_a_cache():
    class Logged(ml.CausalSelfAttention):
        def forward(self, x, mask=None, **kwargs):
            return super().forward(x, mask, **kwargs)

    block, x = ml.DecoderBlock(8, attention=Logged(8, 2)), torch.randn(5, 7, 8)
    close(streamed(block, x, HOLES, 2, ml.KVCache()), offline(block, x, HOLES))


def test_a_forward_that_swallows_the_cache_is_refused():
    class Careless(ml.CausalSelfAttention):
        def forward(self, x, mask=None, **kwargs):
            return super().forward(x, mask)

    with pytest.raises(TypeError, match="without the cache"):
        ml.DecoderBlock(8, attention=Careless(8, 2))(torch.randn(5, 7, 8), cache=ml.KVCache())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_context_is_projected_once_follows_select_and_may_not_change(mode, path):
    model, cache, calls = CASES["seq2seq"].build().model, ml.KVCache(), []
    with mode():
        tokens, source = torch.randint(11, (5, 4)), torch.randint(10, (5, 7))
        expected = model(tokens, context=source, context_mask=HOLES)
        for part in (model.encoder, model.decoder[2].cross_attention.k_proj):
            part.register_forward_hook(lambda *_: calls.append(1))
        given = {"context": source, "context_mask": HOLES}
        outs = [model(tokens[:, i : i + 1], cache=cache, **given) for i in range(2)]
        close(torch.cat(outs, 1), expected[:, :2])
        assert len(calls) == 2

        cache.select(rows := [4, 0, 0])
        given = {"context": source[rows], "context_mask": HOLES[rows]}
        close(model(tokens[rows, 2:3], cache=cache, **given), expected[rows, 2:3])
        twin = copy.copy(cache)
        given["context"][0] += 1
        with pytest.raises(ValueError, match="not the one"):
            model(tokens[rows, 3:], cache=cache, **given)
        twin.truncate([0, 3, 3])
        out = model(tokens[rows, 3:], cache=twin, **given)
        close(
            (out[:1], out[1:]),
            (model(tokens[4:, 3:], context=source[4:] + 1), expected[[0, 0], 3:]),
        )


def test_a_missing_or_unused_context_is_refused():
    x = torch.randn(2, 3, 8)
    with pytest.raises(TypeError, match="needs a context"):
        ml.MaskedSequential(ml.DecoderBlock(8, 2, cross_attention=ml.CrossAttention(8, 2)))(x)
    for layer in (ml.DecoderBlock(8, 2), ml.MaskedSequential(ml.DecoderBlock(8, 2)), ml.Residual()):
        with pytest.raises(TypeError, match="reads a context"):
            layer(x, context=x)


@pytest.mark.parametrize("name", ["decoder_block", "gru", "conv_causal"])
@torch.no_grad()
def test_a_cache_that_was_pickled_without_its_model_is_refused(name):
    layer, x, cache = CASES[name].build(), torch.randn(1, 8, 8), ml.KVCache()
    layer(x[:, :4], cache=cache)
    with pytest.raises(ValueError, match="together with its model"):
        layer(x[:, 4:], cache=pickle.loads(pickle.dumps(cache)))
    for twin, own in (copy.deepcopy((layer, cache)), pickle.loads(pickle.dumps((layer, cache)))):
        close(twin(x[:, 4:], cache=own), layer(x)[:, 4:])


def test_a_block_that_swallows_the_cache_is_refused():
    class Careless(ml.DecoderBlock):
        def forward(self, x, mask=None, **kwargs):
            return super().forward(x, mask)

    with pytest.raises(TypeError, match="without the cache"):
        Careless(8, 2)(torch.randn(5, 7, 8), cache=ml.KVCache())


def test_the_offline_mask_of_a_strided_chunk_is_refused():
    conv, rnn = ml.MaskedConv1d(8, 8, 2, 2, "causal"), ml.MaskedRNN(nn.GRU(8, 8))
    x, mask, cache = torch.randn(1, 3, 8), torch.ones(1, 3), ml.KVCache()
    rnn(conv(x, mask, cache=cache), cache.output_mask, cache=cache)
    with pytest.raises(ValueError, match=r"use cache\.output_mask"):
        rnn(conv(x, mask, cache=cache), conv.output_mask(mask), cache=cache)


class Numbered(ml.MaskedLayer):
    def forward(self, x, mask, cache):
        return cache.positions(mask)[..., None].to(x)


class Doubled(ml.MaskedLayer):
    def forward(self, x, mask, cache):
        return x.repeat_interleave(2, 1)

    def output_mask(self, mask):
        return mask.repeat_interleave(2, 1)


def causal_conv(stride=1):
    return ml.MaskedConv1d(1, 1, 3, stride, "causal")


def test_inside_a_layer_positions_count_from_before_the_chunk():
    stack, cache = ml.MaskedSequential(ml.DecoderBlock(8, 2), Numbered()), ml.KVCache()
    found = [stack(torch.randn(1, 2, 8), cache=cache).flatten().tolist() for _ in range(2)]
    assert found == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [causal_conv(2), Numbered()],
        lambda: [Numbered(), Doubled(), causal_conv()],
        lambda: [causal_conv(), Doubled(), Numbered()],
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_positions_are_refused_across_a_change_of_length(layers, compiled):
    model, cache = ml.MaskedSequential(*layers()), ml.KVCache()
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with pytest.raises(ValueError, match="first layer with a past"):
        model(torch.randn(1, 4, 1), cache=cache)
    assert cache.lengths.tolist() == []


def test_a_step_of_a_plain_model_is_undone_if_it_miscounts():
    conv, cache = causal_conv(2), ml.KVCache()
    conv(torch.randn(1, 4, 1), cache=cache)
    with pytest.raises(ValueError, match="first layer with a past"), cache.step():
        conv(torch.randn(1, 4, 1), cache=cache)
        cache.positions(cache.output_mask)
    assert cache.lengths.tolist() == [4]


def test_a_step_may_go_back_after_it_has_counted():
    model = ml.MaskedSequential(Numbered(), ml.CausalSelfAttention(1, 1), Numbered())
    cache = ml.KVCache()
    with cache.step():
        model(torch.randn(1, 4, 1), cache=cache)
        cache.truncate(3)
        cache.select([0, 0])
    assert model(torch.randn(2, 1, 1), cache=cache).flatten().tolist() == [3, 3]


def test_positions_may_come_in_a_call_of_their_own_or_before_a_stride():
    first, rest = ml.MaskedSequential(Numbered()), ml.MaskedSequential(Numbered(), causal_conv(2))
    x, cache, found = torch.randn(1, 3, 1), ml.KVCache(), []
    for _ in range(2):
        found += first(x, cache=cache).flatten().tolist()
        rest(x, cache=cache)
    assert found == [0, 1, 2, 3, 4, 5]


def test_a_state_that_changes_its_shape_is_refused():
    layer, cache = nn.Identity(), ml.KVCache()
    cache.remember(layer, torch.ones(2, 1), torch.ones(2, 1, 3))
    with pytest.raises(ValueError, match="keeps its shape"):
        cache.recall(layer, torch.ones(2, 0, 3))


@torch.no_grad()
def test_one_large_feature_does_not_hide_another_context():
    layer, cache = ml.CrossAttention(8, 2).bfloat16(), ml.KVCache()
    x, *contexts = torch.randn(3, 1, 5, 8).bfloat16().index_fill(3, torch.tensor(0), 100)
    layer(x, context=contexts[0], cache=cache)
    with pytest.raises(ValueError, match="not the one"):
        layer(x, context=contexts[1], cache=cache)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_chunk_after_a_prefill_without_gradients_reaches_the_encoder(mode):
    model, tokens, cache = CASES["seq2seq"].build().model, torch.randint(11, (2, 4)), ml.KVCache()
    with mode():
        model(tokens[:, :3], context=tokens, cache=cache)
    model(tokens[:, 3:], context=tokens, cache=cache).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.encoder[2].feed_forward.parameters())


def test_a_compiled_layer_of_ones_own_counts_on():
    model, cache = ml.MaskedSequential(causal_conv(), Numbered()), ml.KVCache()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    found = [compiled(torch.randn(1, 2, 1), cache=cache).flatten().tolist() for _ in range(2)]
    assert found == [[0, 1], [2, 3]]
