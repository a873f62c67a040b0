"""Ragged batches go through torch's `varlen_attn`: on CUDA, or on a stand-in for its kernel."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import maskedlayers as ml
from maskedlayers.core.runtime.modes import TORCH_VERSION
from tests.accelerator.flash import on_the_cpu
from tests.cases import DOCUMENTS, MASKS, Case, alone, close, each_document, poison, results

pytestmark = pytest.mark.skipif(TORCH_VERSION < (2, 11), reason="varlen_attn has no windows there")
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


@pytest.fixture
def calls(device, monkeypatch):
    """The offsets of each call of `varlen_attn`."""
    if device not in ("cpu", "cuda") or (
        device == "cuda" and not torch.cuda.is_bf16_supported(False)
    ):
        pytest.skip("this device has no FlashAttention")
    from torch.nn.attention import varlen

    def spy(*args, **kwargs):
        seen.append(args[3:5])
        return real(*args, **kwargs)

    seen, real = [], varlen.varlen_attn
    monkeypatch.setattr(varlen, "varlen_attn", spy)
    with on_the_cpu() if device == "cpu" else nullcontext():
        yield seen


@each_layer
@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "autocast"])
def test_a_batch_equals_its_sequences_alone(case, batch, precision, calls, device):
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
    assert len(calls) == 1 and not found["out"][~mask].any() and not found["x"][~mask].any()


@each_layer
def test_nan_stays_in_its_sequence_and_nothing_real_gives_zeros(case, calls, device):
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
    assert len(calls) == 2


def test_the_layers_of_a_stack_share_their_offsets(calls, device):
    model = ml.MaskedSequential(*(ml.DecoderBlock(16, 2) for _ in range(3))).to(device, torch.half)
    model(torch.randn(5, 7, 16).to(device, torch.half), HOLES.to(device))
    assert len(calls) == 3 and len({id(offsets) for call in calls for offsets in call}) == 1


def test_a_prompt_goes_through_it_and_the_next_chunk_follows(calls, device):
    layer, cache = LAYERS["causal window"].build().to(device, torch.half), ml.KVCache()
    x, mask = torch.randn(5, 7, 8).to(device, torch.half), HOLES.to(device)
    chunks = [
        layer(*chunk, cache=cache) for chunk in zip(x.split(4, 1), mask.split(4, 1), strict=True)
    ]
    assert len(calls) == 1
    close(torch.cat(chunks, 1), layer(x, mask), 1e-2)


@pytest.mark.parametrize(
    "options",
    [{"dropout": 0.1}, {"score_bias": ml.ALiBi(2)}, {"head_dim": 12}, {"head_dim": 264}, {}],
    ids=["dropout", "bias", "odd heads", "wide heads", "float32"],
)
def test_what_the_kernel_cannot_do_takes_the_other_way(options, calls, device):
    dtype = torch.half if options else torch.float32
    layer = ml.SelfAttention(16, 2, **options).to(device, dtype)
    out = layer(torch.randn(5, 7, 16).to(device, dtype), HOLES.to(device))
    assert out.isfinite().all() and calls == []


def test_a_sequence_without_a_context_takes_the_other_way(calls, device):
    layer, x = (
        ml.CrossAttention(16, 2).to(device, torch.half),
        torch.randn(5, 7, 16).to(device).half(),
    )
    out = layer(x, context=x, context_mask=HOLES.to(device))
    assert not out[2].any() and out.isfinite().all() and calls == []


def test_a_user_who_turns_flash_off_gets_second_order_gradients(calls, device):
    layer = ml.SelfAttention(16, 2).to(device, torch.half)
    x = torch.randn(5, 7, 16).to(device, torch.half).requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        (first,) = torch.autograd.grad(layer(x, HOLES.to(device)).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), x)
    assert second.any() and calls == []
