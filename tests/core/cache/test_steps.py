"""During a step, a layer that needs whole sequences is refused without the cache."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.testing import LeakError, check_cache
from tests.cases import CASES, MASKS, RunningSum, alone, close, poison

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


class WithHelper(ml.MaskedLayer):
    takes_layout = True

    def forward(self, x, mask=None, *, cache=None):
        return x + self._total(x, ml.as_layout(mask, x), cache)

    def _total(self, x, layout, cache):
        total = ml.functional.masked_sum(x, layout)[:, None]
        if cache is not None:
            cache.remember(self, layout, total)
        return total


class Backwards(ml.MaskedLayer):
    sees_future = True

    def forward(self, x, mask=None):
        return x.flip(1)


class Doubling(ml.FeedForward):
    def forward(self, x, mask=None, *, cache=None):
        return 2 * super().forward(x, mask)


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
    "users_with_a_helper": WithHelper,
    "users_per_token": lambda: Keeping(ml.FeedForward(8)),
    "users_that_sees_future": Backwards,
    "limit": lambda: ml.LengthLimit(9),
    "strided_conv": lambda: ml.MaskedConv1d(8, 8, 1, 2),
    "max_pool": lambda: ml.MaskedMaxPool1d(2),
    "avg_pool": lambda: ml.MaskedAvgPool1d(3, 1, 1),
    "batch_norm": lambda: ml.MaskedBatchNorm(8),
    "group_norm": lambda: ml.MaskedGroupNorm(2, 8),
    "sequencewise": lambda: ml.Sequencewise(nn.Tanh()),
    **{
        name: CASES[name].make
        for name in ("mean", "max", "sum", "first", "stats", "attention_pool")
    },
}
NEED_NO_PAST = {
    "feed_forward": lambda: ml.FeedForward(8),
    "subclass": lambda: Doubling(8),
    "pointwise_pool": lambda: ml.MaskedMaxPool1d(1),
    "pointwise_conv": lambda: ml.MaskedConv1d(8, 8, 1),
    "batch_norm": lambda: ml.MaskedBatchNorm(8),
    "stack": lambda: ml.Residual(nn.LayerNorm(8), ml.GatedFeedForward(8)),
}


@pytest.mark.parametrize("make", NEED_THE_PAST.values(), ids=NEED_THE_PAST)
@pytest.mark.parametrize("owner", [Keeping, BlockThen])
def test_a_part_that_would_forget_the_past_is_refused_by_its_name(owner, make):
    layer, cache = owner(make()), ml.KVCache()
    for model in (layer, ml.MaskedSequential(ml.DecoderBlock(8, 2), layer)):
        with pytest.raises(TypeError, match=r"'(1\.)?part[\w.]*' was called without the cache"):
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

    with pytest.raises(TypeError, match="without the cache"):
        Forgetful(*sizes)(torch.randn(5, 7, 8), HOLES, cache=ml.KVCache())


def test_a_part_that_runs_before_a_users_part_with_the_cache_is_still_refused():
    class Both(Keeping):
        def forward(self, x, mask=None, *, cache=None):
            return self.last(self.part(x, mask), mask, cache=cache)

    layer = Both(causal_conv())
    layer.last = RunningSum()
    with pytest.raises(TypeError, match="MaskedConv1d 'part' was called"):
        layer(torch.randn(5, 7, 8), HOLES, cache=ml.KVCache())


class Reading(ml.MaskedLayer):
    def __init__(self):
        super().__init__()
        self.encoder, self.cross = ml.EncoderBlock(8, 2), ml.CrossAttention(8, 2)
        self.block = ml.DecoderBlock(8, 2)

    def forward(self, x, mask=None, *, cache=None, context=None, context_mask=None):
        if cache is None:
            context = self.encoder(context, context_mask)
        else:
            context = cache.once(self, self.encoder, context, context_mask)
        x = self.block(x, mask, cache=cache)
        return x + self.cross(x, mask, context=context, context_mask=context_mask)


@pytest.mark.parametrize("mask", [HOLES, None], ids=["holes", "none"])
@pytest.mark.parametrize("context_mask", [HOLES[:, :3], None], ids=["holes", "none"])
def test_a_part_that_runs_only_on_the_context_may_do_so_once(mask, context_mask):
    layer, x = Reading(), torch.randn(5, 7, 8)
    inputs = {"context": torch.randn(5, 3, 8), "context_mask": context_mask}  # As long as a chunk.
    close(in_chunks(layer, x, mask, **inputs), layer(x, mask, **inputs))


@pytest.mark.parametrize("mask", [HOLES, None], ids=["holes", "none"])
def test_a_context_does_not_excuse_a_part_that_runs_on_the_chunk(mask, path):
    layer = BlockThen(causal_conv(), cross_attention=ml.CrossAttention(8, 2))
    with pytest.raises(TypeError, match="MaskedConv1d 'part' was called"):
        in_chunks(layer, torch.randn(5, 7, 8), mask, context=torch.randn(5, 3, 8))


def test_a_context_does_not_excuse_a_part_that_is_given_a_copy_of_the_chunks_mask():
    class Narrowing(BlockThen):
        def forward(self, x, mask=None, **kwargs):
            return self.part(ml.DecoderBlock.forward(self, x, mask, **kwargs), mask.clone())

    layer = Narrowing(causal_conv(), cross_attention=ml.CrossAttention(8, 2))
    with pytest.raises(TypeError, match="MaskedConv1d 'part' was called"):
        in_chunks(layer, torch.randn(5, 7, 8), HOLES, context=torch.randn(5, 4, 8))


def test_a_part_whose_past_its_owner_keeps_may_run_while_the_rule_is_paused():
    class WithTail(Keeping):
        def forward(self, x, mask=None, *, cache=None):
            tail = x.new_zeros(len(x), 2, 8)
            both = torch.cat([tail if cache is None else cache.recall(self, tail), x], 1)
            if cache is not None:
                cache.remember(self, ml.as_mask(mask, x), both[:, -2:])
            with ml.KVCache.paused():
                return self.part(both)[:, 2:]

    layer, x = WithTail(causal_conv()), torch.randn(2, 7, 8)
    close(in_chunks(layer, x, None), layer.part(x))


def test_the_state_that_a_parent_class_keeps_excuses_no_other_part():
    class RNNThenConv(ml.MaskedRNN):
        def forward(self, x, mask=None, *, cache=None):
            return self.conv(super().forward(x, mask, cache=cache), mask)

    layer = RNNThenConv(nn.GRU(8, 8))
    layer.conv = causal_conv()
    with pytest.raises(TypeError, match="MaskedConv1d 'conv' was called"):
        in_chunks(layer, torch.randn(5, 7, 8), HOLES)


class Calling(ml.MaskedLayer):
    """Runs a block with the cache, and then `call(self, x, mask, cache)`."""

    def __init__(self, call):
        super().__init__()
        self.block, self.call, self.sum = ml.DecoderBlock(8, 2), call, RunningSum()
        self.conv, self.narrow = causal_conv(), ml.MaskedConv1d(1, 1, 3, padding="causal")
        self.rnn, self.last = ml.MaskedRNN(nn.GRU(8, 8)), ml.MaskedLastPool()
        self.cross = ml.CrossAttention(8, 2, score_bias=ml.ALiBi(2))

    def forward(self, x, mask=None, *, cache=None):
        x = self.block(x, mask, cache=cache)
        return self.call(self, x, mask, cache)


def counting(self, x, mask, cache):
    if cache is not None:
        cache.remember(self, ml.as_mask(mask, x), cache.recall(self, torch.zeros(len(x))) + 1)
    return x


def resumed(self, x, mask, cache):
    with ml.KVCache.paused():
        return Keeping(self.conv)(x, mask, cache=cache)


MISTAKES = {
    "keywords": lambda self, x, mask, cache: self.conv(x=x, mask=mask),
    "forward": lambda self, x, mask, cache: self.conv.forward(x, mask),
    "a user's forward": lambda self, x, mask, cache: self.sum.forward(x, mask),
    "folded": lambda self, x, *_: self.narrow(x.mT.flatten(0, 1)[..., None]).view_as(x.mT).mT,
    "a count": lambda self, x, mask, cache: self.conv(counting(self, x, mask, cache), mask),
    "state": lambda self, x, mask, cache: self.rnn.forward_with_state(x, mask)[0],
    "weights": lambda self, x, *_: self.block.attention.attention_weights(x)[:, 0] @ x,
    "a bias": lambda self, x, mask, cache: (
        x + self.cross(x, mask, context=torch.ones(len(x), 2, 8))
    ),
    "a call with a cache ends the pause": resumed,
}


@pytest.mark.parametrize("call", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_refused_however_the_part_is_called_and_leaves_nothing_behind(call):
    layer, x, cache = Calling(counting), torch.randn(2, 3, 8), ml.KVCache()
    layer(x, cache=cache)
    layer.call = call
    for run in (layer, layer.forward):
        with pytest.raises(TypeError, match=r"cache=cache.*cache\.once.*KVCache\.paused\(\)"):
            run(x, cache=cache)
        assert cache.lengths.tolist() == [3, 3]
    assert layer(x).shape == x.shape
    with pytest.raises(LeakError, match="without the cache"):
        check_cache(layer, x)


def test_the_step_of_a_plain_module_counts_and_so_does_a_hook():
    conv, x, cache = causal_conv(), torch.randn(2, 3, 8), ml.KVCache()
    with pytest.raises(TypeError, match="without the cache"), cache.step():
        conv(x)
    conv.register_forward_hook(lambda _, args, out: ml.MaskedMeanPool()(out))
    with pytest.raises(TypeError, match="MaskedMeanPool was called"):
        conv(x, cache=cache)
    assert conv(x).shape == (2, 8)


def test_the_last_pool_another_thread_and_code_between_steps_are_free():
    x, conv = torch.randn(2, 3, 8), causal_conv()
    expected = conv(x)
    with ml.KVCache().step(), ThreadPoolExecutor(1) as other:
        close((ml.MaskedLastPool()(x), other.submit(conv, x).result()), (x[:, -1], expected))

    def edit(logits, tokens, mask):
        return logits + ml.MaskedMeanPool()(x).sum()

    model, prompt = CASES["gpt"].build(), torch.ones(1, 2).long()
    found = ml.generate(model, prompt, max_new_tokens=3, edit_logits=edit)
    close(found, ml.generate(model, prompt, max_new_tokens=3), 0)


def test_a_parent_class_that_takes_no_cache_may_be_called_without_one():
    class Half(ml.MaskedLayer):
        def forward(self, x, mask=None):
            return x / 2

    class HalfThenSum(Half):
        def __init__(self):
            super().__init__()
            self.sum = RunningSum()

        def forward(self, x, mask=None, *, cache=None):
            return self.sum(super().forward(x, mask), mask, cache=cache)

    check_cache(HalfThenSum(), torch.randn(2, 7, 8))


@pytest.mark.parametrize("whole", [False, True], ids=["the part", "the owner"])
def test_the_rule_holds_when_compiled(whole):
    torch.compiler.reset()
    layer, x = Keeping(causal_conv()), torch.randn(2, 3, 8)
    expected = layer(x)
    (layer if whole else layer.part).compile(backend="eager")
    close(layer(x), expected)
    with pytest.raises(TypeError, match="without the cache"):
        layer(x, cache=ml.KVCache())
    close(layer(x), expected)


@torch.no_grad()
def test_a_compiled_layer_may_pause_the_rule():
    class Prompted(Keeping):
        def forward(self, x, mask=None, *, cache=None):
            with ml.KVCache.paused():
                prompt = self.part(torch.ones(1, 4, 8))
            return x + prompt[:, -1:]

    layer, x = Prompted(causal_conv()), torch.randn(2, 7, 8)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    close(in_chunks(compiled, x, None), layer(x))


def is_in_a_step():
    try:
        ml.MaskedMeanPool()(torch.ones(1, 2, 1))
    except TypeError:
        return True
    return False


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("kinds", ["sss", "sps", "psp", "spp"])
@pytest.mark.parametrize("error", [None, ValueError])
def test_blocks_may_end_in_any_order(order, kinds, error):
    blocks = {
        i: ml.KVCache().step() if k == "s" else ml.KVCache.paused() for i, k in enumerate(kinds)
    }
    for block in blocks.values():
        block.__enter__()
    for i in order:
        blocks.pop(i).__exit__(error, None, None)
        assert is_in_a_step() == (len(blocks) > 0 and kinds[max(blocks)] == "s")


def test_each_asyncio_task_is_in_its_own_step_and_no_longer():
    async def stream(pauses):
        cache, chunks = ml.KVCache(), []
        for chunk in x.split(2, 1):
            with cache.step():
                await asyncio.sleep(0)
                with ml.KVCache.paused() if pauses else cache.step():
                    await asyncio.sleep(0)
                    assert is_in_a_step() != pauses
                chunks.append(layer(chunk, cache=cache))
        return torch.cat(chunks, 1)

    async def bystander():
        await asyncio.sleep(0)
        return layer(x)

    async def serve():
        return await asyncio.gather(stream(False), stream(True), bystander())

    layer, x = ml.DecoderBlock(8, 2), torch.randn(1, 6, 8)
    close(asyncio.run(serve()), [layer(x)] * 3)
    assert not is_in_a_step()


def test_a_step_may_end_in_another_thread():
    def chunks():
        with ml.KVCache().step():
            yield

    next(steps := chunks())
    assert is_in_a_step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, steps).result()
    assert not is_in_a_step()


@pytest.mark.parametrize("where", ["before the model", "in a stack", "between two stacks"])
@torch.no_grad()
def test_a_timeout_leaves_the_cache_as_it_was_once_its_thread_has_ended(where):
    def stall(here):
        if here == where and not resume.is_set() and is_armed:
            loop.call_soon_threadsafe(timeout.reschedule, 0)
            resume.wait(10)

    def model(chunk):
        stall("before the model")
        chunk = first(chunk, cache=cache)
        stall("between two stacks")
        return second(chunk, cache=cache)

    async def serve():
        nonlocal loop, timeout
        loop = asyncio.get_running_loop()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                with cache.step():
                    await asyncio.to_thread(model, x[:, 3:5].flip(1))
        if where == "in a stack":
            with pytest.raises(RuntimeError, match="its thread is running"):
                first(x, cache=cache)
        resume.set()

    first, second = (
        ml.MaskedSequential(ml.DecoderBlock(8, 2), ml.DecoderBlock(8, 2)) for _ in "12"
    )
    first[1].register_forward_pre_hook(lambda *_: stall("in a stack"))
    x, cache, resume, loop, timeout = (
        torch.randn(2, 7, 8),
        ml.KVCache(),
        threading.Event(),
        None,
        None,
    )
    is_armed = False
    with cache.step():
        model(x[:, :3])
    is_armed = True
    asyncio.run(serve())  # It waits for its threads.
    assert cache.lengths.tolist() == [3, 3]
    with cache.step():
        rest = model(x[:, 3:])
    close(rest, second(first(x))[:, 3:])


def test_a_step_that_waits_for_its_thread_counts():
    async def serve():
        for chunk in x.split(3, 1):
            with cache.step():
                outs.append(await asyncio.to_thread(layer, chunk, cache=cache))

    layer, x, cache, outs = ml.DecoderBlock(8, 2), torch.randn(2, 7, 8), ml.KVCache(), []
    asyncio.run(serve())
    close(torch.cat(outs, 1), layer(x))
