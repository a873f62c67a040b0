"""Pools of any rank: the mask's shape starts that of `x`, and its last axis is reduced."""

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers import functional
from tests.cases import DOCUMENTS, MASKS, close, results

HOLES = MASKS["holes"]


def stats(tokens):
    mean, deviation = tokens.mean(0), tokens.std(0, correction=0)
    return torch.cat([torch.atleast_1d(mean), torch.atleast_1d(deviation)], -1)


def attention(pool, tokens):
    return (pool.score(pool.proj(tokens).tanh()).softmax(0) * tokens).sum(0)


POOLS = {
    "mean": (ml.MaskedMeanPool(), lambda tokens: tokens.mean(0)),
    "sum": (ml.MaskedSumPool(), lambda tokens: tokens.sum(0)),
    "max": (ml.MaskedMaxPool(), lambda tokens: tokens.amax(0)),
    "first": (ml.MaskedFirstPool(), lambda tokens: tokens[0]),
    "last": (ml.MaskedLastPool(), lambda tokens: tokens[-1]),
    "stats": (ml.MaskedStatsPool(), stats),
}
SHAPES = {
    "scores": ((4, 7), ()),
    "heads": ((4, 7), (2, 3)),
    "sentences": ((2, 2, 7), (3,)),
    "sentences and heads": ((1, 4, 7), (2, 3)),
    "paragraphs": ((2, 1, 2, 7), (3,)),
}
EVERY_POOL = [*(pool for pool, _ in POOLS.values()), ml.MaskedAttentionPool(3)]
each_pool = pytest.mark.parametrize("pool", EVERY_POOL, ids=[*POOLS, "attention"])


def assert_each_row_is_reduced(pool, reduce, shape, features, device):
    rows, x = HOLES[:4], torch.randn(4, 7, *features)
    x[~rows] = torch.nan

    def by_hand(x):
        empty = torch.zeros_like(reduce(x[0, rows[0]]))
        found = [reduce(x[i, real]) if real.any() else empty for i, real in enumerate(rows)]
        return torch.stack(found).unflatten(0, shape[:-1])

    expected, mask = results(by_hand, pool, x), rows.reshape(shape).to(device)
    pool.to(device)
    for given in [mask, mask.long(), *([ml.Layout(mask)] if mask.ndim == 2 else [])]:
        found = results(lambda x, m=given: pool(x.unflatten(0, shape[:-1]), m), pool, x.to(device))
        close(found, expected)


@pytest.mark.parametrize(("pool", "reduce"), POOLS.values(), ids=POOLS)
@pytest.mark.parametrize(("shape", "features"), SHAPES.values(), ids=SHAPES)
def test_a_pool_reduces_the_masks_last_axis(pool, reduce, shape, features, path, device):
    assert_each_row_is_reduced(pool, reduce, shape, features, device)


@pytest.mark.parametrize("name", list(SHAPES)[1:])
def test_so_does_the_attention_pool(name, path, device):
    pool = ml.MaskedAttentionPool(3)
    assert_each_row_is_reduced(pool, lambda x: attention(pool, x), *SHAPES[name], device)


@pytest.mark.parametrize(("shape", "features"), SHAPES.values(), ids=SHAPES)
def test_so_do_the_moments(shape, features, path):
    mask, x = HOLES[[0, 1, 3, 4]], torch.randn(4, 7, *features)
    rows = [torch.var_mean(row[real], 0, correction=0) for row, real in zip(x, mask, strict=True)]
    variance, mean = (
        torch.stack(each).unflatten(0, shape[:-1]) for each in zip(*rows, strict=True)
    )
    found = functional.masked_moments(x.reshape(*shape, *features), mask.reshape(shape))
    close(found, (mean, variance))


@pytest.mark.parametrize(("pool", "reduce"), POOLS.values(), ids=POOLS)
@pytest.mark.parametrize("features", [(), (2, 3)], ids=["scores", "heads"])
@pytest.mark.parametrize("inside", [False, True], ids=["bare", "in a stack"])
def test_documents_of_any_rank_give_a_row_each(pool, reduce, features, inside):
    ids, x = DOCUMENTS["full"], torch.randn(2, 7, *features)
    expected = torch.stack([reduce(each) for each in x.flatten(0, 1).split([3, 4, 1, 1, 4, 1])])
    run = ml.MaskedSequential(pool) if inside else pool
    close(run(x, ml.Layout(None, documents=ids)), expected)


@each_pool
@pytest.mark.parametrize("shape", [(0, 2, 5), (2, 0, 5), (2, 3, 0)], ids=str)
def test_an_empty_axis_gives_zeros(pool, shape):
    out = pool(torch.randn(*shape, 3), torch.ones(shape, dtype=torch.bool))
    close(out, torch.zeros(*shape[:2], 6 if isinstance(pool, ml.MaskedStatsPool) else 3), 0)


def test_sentences_that_happen_to_form_a_staircase_are_accepted():
    mask = torch.ones(16, 16).tril().reshape(4, 4, 16)
    found = functional.masked_sum(torch.ones(*mask.shape, 1), mask)
    assert found.flatten().tolist() == list(range(1, 17))


@each_pool
@pytest.mark.parametrize(
    ("x", "mask"),
    [
        pytest.param((2, 5, 3), (2, 5, 3), id="a mask expanded to x"),
        pytest.param((2, 4, 5, 3), (2, 4, 5, 3), id="the same with sentences"),
        pytest.param((2, 5, 3), (2, 5, 1), id="a mask made to broadcast"),
        pytest.param((5, 3), (5,), id="no batch axis"),
        pytest.param((5, 3), None, id="no batch axis and no mask"),
        pytest.param((2, 3), (2, 5), id="a pool after a pool"),
        pytest.param((2, 4, 5, 3), None, id="four axes and no mask"),
        pytest.param((2, 4, 5, 3), (4, 2, 5), id="swapped axes"),
        pytest.param((2, 4, 5, 3), (2, 5), id="a mask that skips an axis"),
    ],
)
def test_mistaken_shapes_are_still_refused(pool, x, mask):
    with pytest.raises(ValueError, match="shape"):
        pool(torch.ones(x), mask and torch.ones(mask, dtype=torch.bool))


def test_a_stack_refuses_a_pool_after_a_pool():
    stack = ml.MaskedSequential(nn.Linear(3, 7), ml.MaskedMeanPool(), ml.MaskedMaxPool())
    with pytest.raises(ValueError, match=r"must be \(batch, time, dim\)"):
        stack(torch.randn(5, 7, 3), HOLES)
