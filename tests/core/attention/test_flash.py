"""Ragged batches go through FlashAttention: on CUDA, or on a stand-in for its kernel."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import maskedlayers as ml
from maskedlayers.core.runtime.modes import TORCH_VERSION
from tests.accelerator.flash import standing_in
from tests.cases import DOCUMENTS, MASKS, Case, alone, close, each_document, poison, results

pytestmark = pytest.mark.skipif(TORCH_VERSION < (2, 11), reason="it is not used there")
HOLES = MASKS["holes"]


class Cross(ml.MaskedLayer):
    takes_layout = True

    def __init__(self):
        super().__init__()
        self.shorten = ml.MaskedMaxPool1d(2, ceil_mode=True)
        self.attention = ml.CrossAttention(8, 4, num_kv_heads=2, head_dim=8)

    def forward(self, x, mask=None):
        layout = ml.as_layout(mask, x)
        context, keys = self.shorten(x, layout), self.shorten.output_mask(layout)
        return self.attention(x, layout, context=context, context_mask=keys)


def attention(kind, **options):
    return Case(lambda: kind(8, 4, head_dim=8, **options))


LAYERS = {
    "self": attention(ml.SelfAttention, scale=0.5),
    "causal": attention(ml.CausalSelfAttention, rotary=ml.RotaryEmbedding(8)),
    "window": attention(ml.SelfAttention, window=2),
    "causal window": attention(ml.CausalSelfAttention, window=3, num_kv_heads=1),
    "window of one": attention(ml.CausalSelfAttention, window=1),
    "huge window": attention(ml.SelfAttention, window=10**30),
    "grouped": attention(ml.SelfAttention, num_kv_heads=2),
    "cross": Case(Cross),
}
BATCHES = {name: MASKS[name] for name in ("right", "left", "holes")} | {
    "single tokens": torch.tensor([[1, 0], [0, 0], [0, 1]]) == 1,
    **{f"documents, {name}": ids for name, ids in DOCUMENTS.items()},
}
each_layer = pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)


@each_layer
@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "autocast"])
def test_a_batch_equals_its_sequences_alone(case, batch, precision, flash_calls, device):
    dtype, mask = torch.bfloat16 if precision == "bfloat16" else torch.float16, batch != 0
    layer, x = case.build().to(dtype), case.input(mask).to(dtype)
    twin, padded = copy.deepcopy(layer).double(), batch.dtype == torch.bool
    reference = alone if padded else each_document
    expected = results(lambda x: reference(twin, x, batch), twin, x.double())
    given = (mask if padded else ml.Layout(mask, documents=batch)).to(device)
    stored = torch.float32 if precision == "autocast" else dtype
    layer, x = layer.to(device, stored), poison(x, mask).to(device, stored)
    run = torch.autocast(device, dtype, enabled=precision == "autocast")(lambda x: layer(x, given))
    found = results(run, layer, x)
    close(found, expected, 16 * torch.finfo(dtype).eps)
    assert len(flash_calls) == 1 and not found["out"][~mask].any() and not found["x"][~mask].any()


@each_layer
def test_nan_stays_in_its_sequence_and_nothing_real_gives_zeros(case, flash_calls, device):
    layer, x = case.build().to(device, torch.half), case.input(HOLES).to(device, torch.half)
    mask = HOLES.to(device)
    clean = layer(x, mask)
    x[1] = torch.nan
    found = results(lambda x: layer(x, mask), layer, x)
    others = [0, 2, 3, 4]
    close(found["out"][others], clean[others], 0)
    assert found["out"][1].isnan().any() and found["x"][others].isfinite().all()
    assert not any(
        each.any() for each in results(lambda x: layer(x, mask & False), layer, x).values()
    )
    assert len(flash_calls) == 2


def test_the_layers_of_a_stack_share_their_offsets(flash_calls, device):
    model = ml.MaskedSequential(*(ml.DecoderBlock(16, 2) for _ in range(3))).to(device, torch.half)
    model(torch.randn(5, 7, 16).to(device, torch.half), HOLES.to(device))
    assert (
        len(flash_calls) == 3
        and len({id(offsets) for call in flash_calls for offsets in call}) == 1
    )


def test_a_prompt_goes_through_it_and_the_next_chunk_follows(flash_calls, device):
    layer, cache = LAYERS["causal window"].build().to(device, torch.half), ml.KVCache()
    x, mask = torch.randn(5, 7, 8).to(device, torch.half), HOLES.to(device)
    chunks = [
        layer(*chunk, cache=cache) for chunk in zip(x.split(4, 1), mask.split(4, 1), strict=True)
    ]
    assert len(flash_calls) == 1
    close(torch.cat(chunks, 1), layer(x, mask), 1e-2)


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 1.0},
        {"dropout": 0.1, "head_dim": 256},
        {"score_bias": ml.ALiBi(2)},
        *({"head_dim": size} for size in (12, 200, 264)),
        {},
    ],
    ids=lambda options: str(options or "float32"),
)
def test_what_the_kernel_cannot_do_takes_the_other_way(options, flash_calls, device):
    dtype = torch.half if options else torch.float32
    layer = ml.SelfAttention(16, 2, **options).to(device, dtype)
    out = layer(torch.randn(5, 7, 16).to(device, dtype), HOLES.to(device))
    assert out.isfinite().all() and flash_calls == []


def test_dropout_takes_the_other_way_once_flash_3_is_active(flash_calls, device, monkeypatch):
    monkeypatch.setattr(torch.nn.attention, "current_flash_attention_impl", lambda: "FA3")
    layer = ml.SelfAttention(16, 2, dropout=0.3).to(device, torch.half)
    x, mask = torch.randn(5, 7, 16).to(device, torch.half), HOLES.to(device)
    assert layer(x, mask).isfinite().all() and flash_calls == []
    assert layer.eval()(x, mask).isfinite().all() and len(flash_calls) == 1


def test_a_sequence_without_a_context_takes_the_other_way(flash_calls, device):
    layer, x = (
        ml.CrossAttention(16, 2).to(device, torch.half),
        torch.randn(5, 7, 16).to(device).half(),
    )
    out = layer(x, context=x, context_mask=HOLES.to(device))
    assert not out[2].any() and out.isfinite().all() and flash_calls == []


def test_a_user_who_turns_flash_off_gets_second_order_gradients(flash_calls, device):
    layer = ml.SelfAttention(16, 2).to(device, torch.half)
    x = torch.randn(5, 7, 16).to(device, torch.half).requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        (first,) = torch.autograd.grad(layer(x, HOLES.to(device)).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), x)
    assert second.any() and flash_calls == []


@pytest.mark.parametrize("kind", [ml.SelfAttention, ml.CausalSelfAttention])
def test_its_dropout_averages_to_attention(kind, flash_calls, device):
    layer = kind(16, 2, dropout=0.3).to(device, torch.half)
    x, mask = torch.randn(5, 7, 16).to(device, torch.half), HOLES.to(device)
    many = layer(x.repeat(1000, 1, 1), mask.repeat(1000, 1)).view(1000, 5, 7, 16).float()
    assert len(flash_calls) == 1 and many.std(0)[mask].min() > 0.01
    close(many.mean(0), layer.eval()(x, mask), 0.05)


@pytest.mark.parametrize("again", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
@pytest.mark.parametrize("bound", [None, 24])
def test_its_dropout_is_the_same_in_the_backward_pass(again, bound, flash_calls, device):
    layer = ml.SelfAttention(16, 2, dropout=0.5, bias=False).to(device, torch.half)
    x = torch.randn(5, 7, 16).to(device, torch.half).requires_grad_()
    layout = ml.Layout(HOLES, max_tokens=bound).to(device)
    out = layer(x, layout) if again is None else checkpoint(layer, x, layout, use_reentrant=again)
    out.float().sum().backward()
    weight = layer.v_proj.weight  # The output is linear in it.
    close((weight.grad.float() * weight).sum(), out.float().sum(), 1e-2)
    assert flash_calls


@each_layer
@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("spare", [0, 9, 99])
def test_with_max_tokens_a_batch_equals_its_sequences_alone(
    case, padding, spare, flash_calls, device
):
    mask, layer = MASKS[padding], case.build().half()
    x, twin = case.input(mask).half(), copy.deepcopy(layer).double()
    expected = results(lambda x: alone(twin, x, mask), twin, x.double())
    layout = ml.Layout(mask.to(device), max_tokens=int(mask.sum()) + spare)
    found = results(lambda x: layer(x, layout), layer.to(device), poison(x, mask).to(device))
    close(found, expected, 16 * torch.finfo(torch.half).eps)
    assert len(flash_calls) == 1


@pytest.mark.parametrize("keys", ["none", "tensor", "bounded"])
@pytest.mark.parametrize("queries", ["none", "tensor", "bounded"])
def test_a_context_and_its_queries_may_each_have_max_tokens_or_not(
    queries, keys, flash_calls, device
):
    def given(form, mask):
        bounded = ml.Layout(mask, max_tokens=20).to(device)
        return {"none": None, "tensor": mask.to(device), "bounded": bounded}[form]

    def run(x):
        context_mask = given(keys, HOLES.roll(1, 0)[:, :5])  # Other rows are empty.
        return layer(x, given(queries, HOLES), context=x[:, :5].cos(), context_mask=context_mask)

    layer, x = ml.CrossAttention(16, 2).to(device), torch.randn(5, 7, 16).to(device)
    expected = results(run, layer, x)
    close(results(run, layer.half(), x.half()), expected, 2e-2)
    is_ragged = (queries, keys) == ("tensor", "none")  # And no query is left without keys.
    assert len(flash_calls) == ("bounded" in (queries, keys) or is_ragged)


def test_with_max_tokens_single_slots_and_nothing_real_are_right(flash_calls, device):
    layer = LAYERS["grouped"].build().to(device, torch.half)
    for mask in (HOLES[:, :1].to(device), HOLES.to(device) & False):
        x, layout = torch.randn(*mask.shape, 8).to(device).half(), ml.Layout(mask, max_tokens=4)
        runs = [lambda x, given=given: layer(x, given) for given in (layout, mask)]
        close(*(results(run, layer, x) for run in runs), 1e-2)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.weekly)]
)
def test_with_max_tokens_one_compiled_graph_calls_it_for_every_mask(backend, device):
    def run(x, mask):
        with torch.autocast(device, torch.bfloat16):
            return block(x, ml.Layout(mask, max_tokens=20))

    def noting(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    if device not in ("cpu", "cuda"):
        pytest.skip("this device has no compiler")
    torch.compiler.reset()
    block, graphs = ml.DecoderBlock(8, attention=LAYERS["causal window"].build()).to(device), []
    compiled = torch.compile(run, fullgraph=True, backend=noting)
    for mask in (HOLES.to(device), ~HOLES.to(device), HOLES.to(device) & False):
        x = poison(torch.randn(5, 7, 8).to(device), mask)
        expected = results(lambda x, mask=mask: block(x, mask), block, x)
        with standing_in() if device == "cpu" else nullcontext():
            close(results(lambda x, mask=mask: compiled(x, mask), block, x), expected, 0.1)
    assert len(graphs) == 1 and "_flash_attention_forward" in graphs[0]


@pytest.mark.parametrize("masked", [False, True])
def test_dropout_of_one_drops_every_weight(masked, device):
    layer = ml.SelfAttention(16, 2, dropout=1.0, bias=False).to(device, torch.half)
    x, mask = torch.randn(5, 7, 16).to(device, torch.half), HOLES.to(device) if masked else None
    assert not any(each.any() for each in results(lambda x: layer(x, mask), layer, x).values())
