"""On an accelerator, layers read a mask once and skip its padding."""

import copy
import random

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers import functional
from maskedlayers.models import GPT, Seq2Seq, SequenceEncoder
from tests.accelerator.device import capturing, counting, without_float64
from tests.cases import CASES, MASKS, RunningSum, alone, close, each_case, poison

DIM, HOLES = 8, MASKS["holes"]


def skewed(rows, width, seed=0):
    """About 28% real, and the first row is full."""
    draw = random.Random(seed).lognormvariate
    return [width, *(min(1 + int(0.2 * width * draw(0, 0.7)), width) for _ in range(rows - 1))]


MIXES = {
    "skewed": ml.lengths_to_mask(skewed(32, 64)),
    "uniform": ml.lengths_to_mask(range(2, 50, 2)),
    "nearly full": ml.lengths_to_mask([40, 39, 40, 38]),
    "left": ml.lengths_to_mask(skewed(12, 40), side="left"),
    "one long row": ml.lengths_to_mask([200] + [3] * 30),
    "an empty row": HOLES,
}
each_mix = pytest.mark.parametrize("mask", MIXES.values(), ids=MIXES)
FORMS = {
    "bool": lambda mask, device: mask.to(device),
    "integers": lambda mask, device: mask.long().to(device),
    "layout": lambda mask, device: ml.Layout(mask).to(device),
    "documents": lambda mask, device: ml.Layout(mask, documents=mask.cumsum(1) // 20).to(device),
}


def blocks(kind=ml.EncoderBlock, count=6):
    return ml.MaskedSequential(*(kind(DIM, 2) for _ in range(count)))


def features(mask, device):
    return torch.randn(*mask.shape, DIM).to(device).requires_grad_()


def training_step(run):
    with counting() as counts:
        run().sum().backward()
    return counts


def tokens_seen(model):
    """A list that grows by the number of tokens that each linear layer is given."""
    seen = []
    for part in model.modules():
        if isinstance(part, nn.Linear):
            part.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    return seen


@each_mix
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [ml.EncoderBlock, ml.DecoderBlock])
def test_a_training_step_computes_real_tokens_and_waits_only_for_a_tensor_mask(
    mask, form, kind, accelerator
):
    model, x = blocks(kind, 2).to(accelerator), features(mask, accelerator)
    given, seen = FORMS[form](mask, accelerator), tokens_seen(model)
    counts = training_step(lambda: model(x, given))
    assert counts.waits == isinstance(given, torch.Tensor), counts
    assert seen == [mask.sum()] * 12


@each_mix
@pytest.mark.parametrize("form", ["bool", "layout"])
def test_a_training_step_launches_at_most_a_quarter_more_than_torchs(mask, form, accelerator):
    layer = nn.TransformerEncoderLayer(
        DIM, 2, 4 * DIM, 0.0, "gelu", batch_first=True, norm_first=True
    )
    peer = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).to(accelerator)
    model, given = blocks().to(accelerator), FORMS[form](mask, accelerator)
    x, padding = features(mask, accelerator), (~mask).to(accelerator)
    theirs = training_step(lambda: peer(x, src_key_padding_mask=padding)).launches
    assert training_step(lambda: model(x, given)).launches <= 1.25 * theirs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [ml.EncoderBlock, ml.DecoderBlock])
def test_more_blocks_upload_no_more(form, kind, accelerator):
    def uploads(count):
        model, x = blocks(kind, count).to(accelerator), features(MIXES["skewed"], accelerator)
        given = FORMS[form](MIXES["skewed"], accelerator)
        return training_step(lambda: model(x, given)).uploads

    assert uploads(3) == uploads(1)


class Doubled(ml.EncoderBlock):
    def forward(self, x, mask=None):
        return 2 * super().forward(x, mask)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_subclasses_and_hooks_add_no_wait_and_the_blocks_still_skip(form, mode, accelerator):
    mask = MIXES["skewed"]
    model = blocks(count=3).insert(1, Doubled(DIM, 2)).append(RunningSum()).append(Doubled(DIM, 2))
    for watched in (model[0], model[2].attention, model[3].feed_forward_norm):
        watched.register_forward_hook(lambda *_: None)
    x = features(mask, accelerator)
    with torch.no_grad():
        expected = model(x.cpu(), FORMS[form](mask, "cpu"))
    given, seen = FORMS[form](mask, accelerator), tokens_seen(model.to(accelerator))
    with counting() as counts, mode():
        out = model(x, given)
    assert counts.waits == isinstance(given, torch.Tensor), counts
    assert seen == [mask.sum()] * 30
    close(out, expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["gpt", "loss inside", "loss outside", "encoder", "seq2seq"])
def test_a_model_waits_once_for_each_tensor_mask(form, kind, accelerator):
    mask = MIXES["left"]
    build = {"encoder": SequenceEncoder, "seq2seq": Seq2Seq}.get(kind, GPT)
    model = build(11, DIM, num_heads=2, num_layers=2).to(accelerator)
    tokens, given = torch.randint(11, mask.shape).to(accelerator), FORMS[form](mask, accelerator)
    keywords = {
        "loss inside": {"target_mask": given},
        "seq2seq": {"context": tokens, "context_mask": FORMS[form](mask.flip(1), accelerator)},
    }.get(kind, {})

    def run():
        out = model(tokens, given, **keywords)
        return functional.next_token_loss(out, tokens, given) if kind == "loss outside" else out

    seen, counts = tokens_seen(model), training_step(run)
    masks = [given, keywords.get("context_mask")]
    checks = form == "integers" and kind.startswith("loss")  # The loss checks for 0 and 1.
    assert counts.waits <= sum(isinstance(each, torch.Tensor) for each in masks) + checks, counts
    assert set(seen) == {int(mask.sum())}


def test_a_gpt_that_scores_answers_waits_once_for_each_of_its_two_masks(accelerator):
    model, tokens = CASES["gpt"].build(), CASES["gpt"].input(HOLES)
    expected = model(tokens, HOLES, target_mask=tokens > 3).item()
    model, tokens, mask = (each.to(accelerator) for each in (model, tokens, HOLES))
    with counting() as counts:
        loss = model(tokens, mask, target_mask=tokens > 3)
    assert counts.waits <= 2, counts
    close(loss.item(), expected)


@each_case()
@pytest.mark.parametrize("form", FORMS)
def test_no_layer_waits_twice(case, form, accelerator):
    layer, x = case.build().to(accelerator), case.input(HOLES).to(accelerator)
    if case is CASES["cross"]:  # On its own, a user's layer passes on a mask that nobody has read.
        layer = ml.MaskedSequential(layer)
    x.requires_grad_(not case.ids)
    given = FORMS[form](HOLES, accelerator)
    counts = training_step(lambda: layer(x, given))
    assert counts.waits <= isinstance(given, torch.Tensor), counts


@pytest.mark.parametrize("kind", [ml.EncoderBlock, ml.DecoderBlock])
@pytest.mark.parametrize("form", ["bool", "integers", "layout"])
def test_a_mask_without_padding_gives_sdpa_none(kind, form, accelerator):
    mask = torch.ones(3, 21, dtype=torch.bool)
    model, x = blocks(kind, 2).to(accelerator), features(mask, accelerator)
    counts = training_step(lambda: model(x, FORMS[form](mask, accelerator)))
    assert [call.mask for call in counts.sdpa] == [None, None]


@each_mix
@pytest.mark.parametrize("pool", [ml.MaskedMeanPool, ml.MaskedMaxPool])
@pytest.mark.parametrize(("form", "most"), [("bool", 18), ("layout", 30), ("documents", 30)])
def test_a_pool_takes_few_launches_and_no_wait(mask, pool, form, most, accelerator):
    x, given = features(mask, accelerator), FORMS[form](mask, accelerator)
    counts = training_step(lambda: pool()(x, given))
    assert counts.launches <= most and counts.waits == 0, counts


LIGHT = {
    **{name: CASES[name].make() for name in ("mean", "max", "sum", "first", "last", "stats")},
    "zero_padding": ml.zero_padding,
    "masked_loss": lambda x, mask: functional.masked_loss(nn.functional.mse_loss, x, 2 * x, mask),
    "cross_entropy": lambda x, mask: functional.masked_loss(
        nn.CrossEntropyLoss(torch.arange(DIM, device=x.device) / DIM), x, x.argmax(2), mask
    ),
    "next_token_loss": lambda x, mask: functional.next_token_loss(x, (x[..., 0] > 0).long(), mask),
}


@pytest.mark.parametrize("work", LIGHT.values(), ids=LIGHT)
@pytest.mark.parametrize("form", ["bool", "integers"])
def test_pools_and_losses_use_a_tensor_mask_where_it_lies(work, form, accelerator):
    x, given = features(HOLES, accelerator), FORMS[form](HOLES, accelerator)
    with counting() as counts:
        out = work(x, given)
    assert counts.waits == (0 if form == "bool" else 1), counts  # Integers are checked for 0 and 1.
    close(out, work(x.cpu(), HOLES))


@pytest.mark.parametrize("stride", [1, 2])
@torch.no_grad()
def test_a_stream_that_forgets_never_waits(stride, accelerator):
    attention = ml.CausalSelfAttention(DIM, 2, window=4, score_bias=ml.ALiBi(2))
    model = ml.MaskedSequential(
        ml.MaskedConv1d(DIM, DIM, 3, stride, "causal"),
        ml.MaskedRNN(nn.GRU(DIM, DIM)),
        ml.DecoderBlock(DIM, attention=attention),
    )
    moved = copy.deepcopy(model).to(accelerator)
    cache, reference = ml.KVCache(forget=True), ml.KVCache()
    for lengths in [[12, 3, 7], [12, 12, 12], [0, 12, 5], [1, 1, 1]] * 3:
        mask = ml.lengths_to_mask(lengths)
        x = features(mask, accelerator)
        with counting() as counts:
            out = moved(x, ml.Layout(mask).to(accelerator), cache=cache)
        assert counts.waits == 0, counts
        close(out, model(x.cpu(), mask, cache=reference))


@pytest.mark.parametrize("kind", [ml.SelfAttention, ml.CausalSelfAttention])
@torch.no_grad()
def test_a_hundred_batches_give_sdpa_at_most_24_shapes(kind, accelerator):
    layer = kind(2, 1).to(accelerator)
    with counting() as counts:
        for seed in range(100):
            mask = ml.lengths_to_mask(skewed(33, 256, seed)[1:])
            layer(torch.zeros(*mask.shape, 2, device=accelerator), mask.to(accelerator))
    assert len({(call.query, call.key, call.mask) for call in counts.sdpa}) <= 24


@pytest.mark.parametrize("chunked", [False, True])
def test_per_token_code_sees_the_real_tokens_and_no_others(chunked, accelerator):
    seen = {}

    class Spy(nn.Module):
        def forward(self, tokens):
            seen["tokenwise"] = tokens
            return tokens

    class Rotary(nn.Module):
        def forward(self, q, k, positions):
            seen["rotary"] = positions
            return q, k

    class Projecting(ml.CausalSelfAttention):
        def project(self, tokens, positions):
            seen["project"] = tokens
            return super().project(tokens, positions)

    x, keywords = features(HOLES, accelerator), {"cache": ml.KVCache()} if chunked else {}
    ml.Tokenwise(Spy())(x, HOLES.to(accelerator))
    Projecting(DIM, 2, rotary=Rotary()).to(accelerator)(x, HOLES.to(accelerator), **keywords)
    tokens, positions = x.cpu()[HOLES], (HOLES.cumsum(1) - 1)[HOLES]
    close(seen, {"tokenwise": tokens, "project": tokens, "rotary": positions}, 0)


def test_the_mask_after_a_stride_is_skipped_like_any_other(accelerator):
    conv, layer = ml.MaskedConv1d(DIM, DIM, 3, 2, 1), ml.FeedForward(DIM).to(accelerator)
    mask, seen = conv.output_mask(HOLES.to(accelerator)), tokens_seen(layer)
    layer(features(mask, accelerator), mask)
    assert seen == [((HOLES.sum(1) + 1) // 2).sum()] * 2


@torch.no_grad()
def test_a_cache_piles_up_no_padding(accelerator):
    layer, cache = ml.CausalSelfAttention(DIM, 2).to(accelerator), ml.KVCache()
    for turn in range(12):
        mask = ml.lengths_to_mask([1, 10] if turn % 2 else [10, 1], 30)
        with counting() as counts:
            layer(features(mask, accelerator), mask.to(accelerator), cache=cache)
    assert cache.lengths.tolist() == [66, 66]
    assert cache.ledger.pasts[layer].state.slots == 66
    assert [call.key[2] for call in counts.sdpa] == [128]  # The first size that recurs.


BIASES = {
    "none": lambda: None,
    "alibi": lambda: ml.ALiBi(4),
    "relative": lambda: ml.RelativePositionBias(4),
    "transposed": lambda: lambda query, key: (key[:, None] - query).float().T[None],
}


@pytest.mark.parametrize("bias", BIASES.values(), ids=BIASES)
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_sdpa_gets_only_what_cudas_fused_kernels_take(bias, window, dtype, path, accelerator):
    options = {"num_kv_heads": 2, "score_bias": bias()}
    both, causal = (
        kind(DIM, 4, window=window, **options).to(accelerator, dtype)
        for kind in (ml.SelfAttention, ml.CausalSelfAttention)
    )
    cross = ml.CrossAttention(DIM, 4, **options).to(accelerator, dtype)
    x = features(HOLES, accelerator).to(dtype)
    with counting() as counts:
        for mask in (HOLES.to(accelerator), None):
            both(x, mask)
            cross(x, mask, context=x, context_mask=mask)
            cache = ml.KVCache()
            causal(x, mask, cache=cache)
            causal(x, mask, cache=cache)
            causal(x[:, :1], cache=cache)
    masked = [call for call in counts.sdpa if call.mask is not None]
    assert {(call.enable_gqa, call.last_stride) for call in masked} == {(False, 1)}
    assert dtype != torch.float32 or not any(call.enable_gqa for call in counts.sdpa)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("form", ["bool", "layout", "documents"])
def test_an_rnns_kernel_is_given_all_its_weights(
    kind, bidirectional, form, accelerator, monkeypatch
):
    layer = ml.MaskedRNN(kind(DIM, 3, 2, bidirectional=bidirectional)).to(accelerator)
    name, given = kind.__name__.lower(), []
    kernel = getattr(torch, name)

    def spy(*args):
        given.append(max(len(each) for each in args if isinstance(each, list | tuple)))
        return kernel(*args)

    for home in (torch, torch._VF):
        monkeypatch.setattr(home, name, spy)
    x, mask = features(HOLES, accelerator), FORMS[form](HOLES, accelerator)
    layer(x, mask)
    layer.forward_with_state(x, mask)
    assert given == [len(list(layer.parameters()))] * 2


@each_case(lambda case: case.exports)
@pytest.mark.parametrize("form", ["bool", "integers", "none"])
def test_under_a_capture_a_layer_is_right_without_a_wait_or_an_upload(case, form, accelerator):
    real = MASKS["full"] if form == "none" else HOLES
    layer, x = case.build().eval(), case.input(real)
    mask = None if form == "none" else FORMS[form](real, accelerator)
    moved, given = copy.deepcopy(layer).to(accelerator), poison(x, real).to(accelerator)

    def step(run, layer, x):
        out = run(x.requires_grad_(not case.ids))
        leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
        return out, torch.autograd.grad(out.sin().sum(), leaves)

    with capturing():
        found = step(lambda x: moved(x, mask), moved, given)
    close(found, step(lambda x: alone(layer, x, real), layer, x))


@each_case()
def test_no_layer_needs_float64(case, accelerator):
    layer, x = case.build().eval(), case.input(HOLES)
    expected = alone(layer, x, HOLES).detach()
    with without_float64():
        found = layer.to(accelerator)(x.to(accelerator), HOLES.to(accelerator))
    close(found, expected)


def test_far_rotary_positions_need_no_float64(accelerator):
    q, rotary = torch.randn(2, 1, 64), ml.RotaryEmbedding(64)
    near = rotary(q.double(), q.double(), torch.tensor([0, 3]))[0]
    with without_float64():
        q, positions = q.to(accelerator), torch.tensor([10**8, 10**8 + 3]).to(accelerator)
        far = rotary(q, q, positions)[0]
    close(far.cpu().prod(0).sum(), near.prod(0).sum(), 1e-2)


def test_a_causal_mask_is_refused_here_too(accelerator):
    block, x = ml.DecoderBlock(DIM, 2).to(accelerator), torch.ones(32, 32, DIM, device=accelerator)
    with pytest.raises(ValueError, match="looks like a causal mask"):
        block(x, ml.causal_mask(32, device=accelerator))


def test_a_layout_that_data_parallel_did_not_split_is_refused_with_the_fix(accelerator):
    block, x = ml.EncoderBlock(DIM, 2).to(accelerator), features(HOLES, accelerator)
    with pytest.raises(ValueError, match=r"DataParallel and accelerate.*give them a tensor"):
        block(x.chunk(2)[0], ml.Layout(HOLES).to(accelerator))
