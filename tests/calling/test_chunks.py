"""A user's layer that keeps the cache from a part is refused, unless the part can do without."""

import pytest
import torch
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, RunningSum, alone, close, poison

HOLES = MASKS["holes"]


def in_chunks(layer, x, mask, **inputs):
    cache = ml.KVCache()
    masks = [None] * 3 if mask is None else mask.split(3, 1)
    chunks = zip(x.split(3, 1), masks, strict=True)
    return torch.cat([layer(*chunk, cache=cache, **inputs) for chunk in chunks], 1)


def causal_conv():
    return ml.MaskedConv1d(8, 8, 3, padding="causal")


class Keeping(ml.MaskedLayer):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, x, mask=None, *, cache=None):
        return self.part(x, mask)


class BlockThen(ml.DecoderBlock):
    def __init__(self, part, **options):
        super().__init__(8, 2, **options)
        self.part = part

    def forward(self, x, mask=None, **kwargs):
        return self.part(super().forward(x, mask, **kwargs), mask)


NEED_THE_PAST = {
    "conv": causal_conv,
    "block": lambda: ml.DecoderBlock(8, 2),
    "attention": lambda: ml.CausalSelfAttention(8, 2),
    "two_way_attention": lambda: ml.SelfAttention(8, 2),
    "rnn": lambda: ml.MaskedRNN(nn.GRU(8, 8)),
    "learned": lambda: ml.LearnedPositions(9, 8),
    "sinusoidal": lambda: ml.SinusoidalPositions(8),
    "stack": lambda: ml.MaskedSequential(nn.ReLU(), causal_conv()),
    "users": RunningSum,
}
NEED_NO_PAST = {
    "feed_forward": lambda: ml.FeedForward(8),
    "pointwise_conv": lambda: ml.MaskedConv1d(8, 8, 1),
    "batch_norm": lambda: ml.MaskedBatchNorm(8),
    "stack": lambda: ml.Residual(nn.LayerNorm(8), ml.GatedFeedForward(8)),
}


@pytest.mark.parametrize("make", NEED_THE_PAST.values(), ids=NEED_THE_PAST)
@pytest.mark.parametrize("owner", [Keeping, BlockThen])
def test_a_part_that_would_forget_the_past_is_refused_by_its_name(owner, make):
    layer, cache = owner(make()), ml.KVCache()
    for model in (layer, ml.MaskedSequential(ml.DecoderBlock(8, 2), layer)):
        with pytest.raises(TypeError, match=rf"{owner.__name__}.forward did not pass.*'part"):
            model(torch.randn(5, 7, 8), HOLES, cache=cache)
        assert cache.lengths.tolist() == []


@pytest.mark.parametrize("make", NEED_NO_PAST.values(), ids=NEED_NO_PAST)
@pytest.mark.parametrize("owner", [Keeping, BlockThen])
def test_a_part_that_needs_no_past_may_go_without_the_cache(owner, make):
    layer, x = owner(make()).eval(), poison(torch.randn(5, 7, 8), HOLES)
    close(in_chunks(layer, x, HOLES), alone(layer, x, HOLES))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [(ml.CausalSelfAttention, (8, 2)), (ml.DecoderBlock, (8, 2)), (ml.LearnedPositions, (9, 8))],
)
def test_a_subclass_that_keeps_the_cache_from_its_parent_is_refused(kind, sizes):
    class Forgetful(kind):
        def forward(self, x, mask=None, *, cache=None):
            return super().forward(x, mask)

    with pytest.raises(TypeError, match=r"Forgetful\.forward did not pass the cache on"):
        Forgetful(*sizes)(torch.randn(5, 7, 8), HOLES, cache=ml.KVCache())


def test_a_part_that_runs_before_a_users_part_with_the_cache_is_still_refused():
    class Both(Keeping):
        def forward(self, x, mask=None, *, cache=None):
            return self.last(self.part(x, mask), mask, cache=cache)

    layer = Both(causal_conv())
    layer.last = RunningSum()
    with pytest.raises(TypeError, match="its part 'part', a MaskedConv1d"):
        layer(torch.randn(5, 7, 8), HOLES, cache=ml.KVCache())


class Reading(ml.MaskedLayer):
    def __init__(self):
        super().__init__()
        self.encoder, self.cross = ml.EncoderBlock(8, 2), ml.CrossAttention(8, 2)
        self.block = ml.DecoderBlock(8, 2)

    def forward(self, x, mask=None, *, cache=None, context=None, context_mask=None):
        context = self.encoder(context, context_mask)
        x = self.block(x, mask, cache=cache)
        return x + self.cross(x, mask, context=context, context_mask=context_mask)


@pytest.mark.parametrize("mask", [HOLES, None], ids=["holes", "none"])
@pytest.mark.parametrize("context_mask", [HOLES[:, :3], None], ids=["holes", "none"])
def test_a_part_that_runs_only_on_the_context_may_go_without_the_cache(mask, context_mask):
    layer, x = Reading(), torch.randn(5, 7, 8)
    inputs = {"context": torch.randn(5, 3, 8), "context_mask": context_mask}  # As long as a chunk.
    close(in_chunks(layer, x, mask, **inputs), layer(x, mask, **inputs))


@pytest.mark.parametrize("mask", [HOLES, None], ids=["holes", "none"])
def test_a_context_does_not_excuse_a_part_that_runs_on_the_chunk(mask, path):
    layer = BlockThen(causal_conv(), cross_attention=ml.CrossAttention(8, 2))
    with pytest.raises(TypeError, match="its part 'part', a MaskedConv1d"):
        in_chunks(layer, torch.randn(5, 7, 8), mask, context=torch.randn(5, 3, 8))


def test_a_context_does_not_excuse_a_part_that_is_given_a_copy_of_the_chunks_mask():
    class Narrowing(BlockThen):
        def forward(self, x, mask=None, **kwargs):
            return self.part(ml.DecoderBlock.forward(self, x, mask, **kwargs), mask.clone())

    layer = Narrowing(causal_conv(), cross_attention=ml.CrossAttention(8, 2))
    with pytest.raises(TypeError, match="its part 'part', a MaskedConv1d"):
        in_chunks(layer, torch.randn(5, 7, 8), HOLES, context=torch.randn(5, 4, 8))


def test_a_part_whose_past_its_owner_keeps_may_go_without_the_cache():
    class WithTail(Keeping):
        def forward(self, x, mask=None, *, cache=None):
            tail = x.new_zeros(len(x), 2, 8)
            both = torch.cat([tail if cache is None else cache.recall(self, tail), x], 1)
            if cache is not None:
                cache.remember(self, ml.as_mask(mask, x), both[:, -2:])
            return self.part(both)[:, 2:]

    layer, x = WithTail(causal_conv()), torch.randn(2, 7, 8)
    close(in_chunks(layer, x, None), layer.part(x))


def test_the_state_that_a_parent_class_keeps_excuses_no_other_part():
    class RNNThenConv(ml.MaskedRNN):
        def forward(self, x, mask=None, *, cache=None):
            return self.conv(super().forward(x, mask, cache=cache), mask)

    layer = RNNThenConv(nn.GRU(8, 8))
    layer.conv = causal_conv()
    with pytest.raises(TypeError, match="its part 'conv', a MaskedConv1d"):
        in_chunks(layer, torch.randn(5, 7, 8), HOLES)
