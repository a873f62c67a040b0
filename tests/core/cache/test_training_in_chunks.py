"""A cache that outlives a backward pass, or a change of precision."""

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.models import Seq2Seq
from tests.cases import CASES, MASKS, close, each_case, poison, results

HOLES = MASKS["holes"]
FIRST, SECOND = HOLES[:, :3], HOLES[:, 3:]
each_streaming_case = each_case(lambda case: case.causal and case.make().takes_cache)


@each_streaming_case
def test_after_detach_the_gradients_are_as_after_a_chunk_without_any(case, path, device):
    layer, mask = case.build().to(device), HOLES.to(device)
    x = poison(case.input(HOLES).to(device), mask)
    detached, plain = ml.KVCache(), ml.KVCache()
    results(lambda x: layer(x, mask[:, :3], cache=detached), layer, x[:, :3])  # Frees its graph.
    assert detached.detach_() is detached
    with torch.no_grad():
        layer(x[:, :3], mask[:, :3], cache=plain)
    found, expected = (
        results(lambda x, cache=cache: layer(x, mask[:, 3:], cache=cache), layer, x[:, 3:])
        for cache in (detached, plain)
    )
    close(found, expected)
    close(found["out"], layer(x, mask)[:, 3:])


@pytest.mark.parametrize("forget", [False, True])
def test_a_stream_trains_chunk_by_chunk(forget):
    block = ml.DecoderBlock(8, attention=ml.CausalSelfAttention(8, 2, window=3))
    conv, rnn = ml.MaskedConv1d(8, 8, 3, 2, "causal"), ml.MaskedRNN(nn.LSTM(8, 8))
    model, cache, plain = ml.MaskedSequential(conv, rnn, block), ml.KVCache(forget), ml.KVCache()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(10):
        x = torch.randn(5, 7, 8)
        with torch.no_grad():
            expected = model(x, HOLES, cache=plain)
        out = model(x, HOLES, cache=cache.detach_())
        close(out, expected)
        optimizer.zero_grad()
        out.square().mean().backward()
        optimizer.step()


def test_after_detach_a_context_has_the_gradients_that_it_has_after_no_grad():
    model, tokens = Seq2Seq(11, 8, num_heads=2, num_layers=1), torch.randint(11, (5, 7))
    context, detached, plain = (
        {"context": tokens, "context_mask": HOLES},
        ml.KVCache(),
        ml.KVCache(),
    )
    model(tokens[:, :3], FIRST, cache=detached, **context).sum().backward()
    with torch.no_grad():
        model(tokens[:, :3], FIRST, cache=plain, **context)
    found, expected = (
        results(lambda x, c=cache: model(x, SECOND, cache=c, **context), model, tokens[:, 3:])
        for cache in (detached.detach_(), plain)
    )
    close(found, expected)


def test_detaching_an_empty_cache_leaves_it_empty():
    assert ml.KVCache().detach_().lengths.tolist() == []


@each_streaming_case
@pytest.mark.parametrize("lowered", [0, 1], ids=["autocast first", "autocast second"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_autocast_may_start_or_end_between_chunks(case, lowered, mode, device):
    layer, mask, cache, outs = case.build().to(device), HOLES.to(device), ml.KVCache(), []
    x = case.input(HOLES).to(device)
    for i, chunk in enumerate(zip(x.split([3, 4], 1), mask.split([3, 4], 1), strict=True)):
        with mode(), torch.autocast(device, torch.bfloat16, enabled=i == lowered):
            outs.append(layer(*chunk, cache=cache))
    assert outs[1 - lowered].dtype == torch.float32
    close(torch.cat(outs, 1), layer(x, mask), 0.06)


@pytest.mark.parametrize("lowered", [0, 1], ids=["autocast first", "autocast second"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_autocast_may_start_or_end_between_chunks_that_read_a_context(lowered, mode):
    model, tokens, outs = CASES["seq2seq"].build().model, torch.randint(11, (5, 7)), []
    context, cache = {"context": tokens, "context_mask": HOLES}, ml.KVCache()
    for i, chunk in enumerate([(tokens[:, :3], FIRST), (tokens[:, 3:], SECOND)]):
        with mode(), torch.autocast("cpu", torch.bfloat16, enabled=i == lowered):
            outs.append(model(*chunk, cache=cache, **context))
    close(torch.cat(outs, 1), model(tokens, HOLES, **context), 0.06)
