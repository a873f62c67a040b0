"""What only a real GPU can show."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters

import maskedlayers as ml
from maskedlayers.models import GPT
from tests.cases import CASES, MASKS, close, each_case, poison, results

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
HOLES = MASKS["holes"]


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()


@each_case(lambda case: case.compiles)
@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_a_captured_graph_follows_new_inputs(case, masked):
    layer, x = case.build().eval().cuda(), case.input(HOLES).cuda()
    mask, graph = HOLES.cuda() if masked else None, torch.cuda.CUDAGraph()
    layer(x, mask)
    with torch.cuda.graph(graph):
        out = layer(x, mask)
    x.copy_(case.input(HOLES))
    if masked:
        mask.copy_(HOLES.flip(0))
    graph.replay()
    close(out, layer(x, mask))


@pytest.mark.parametrize("how", ["captured", "reduce-overhead"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_with_max_tokens_one_graph_trains_on_every_mask(how, dtype):
    def loss(tokens, mask):
        return model(tokens, ml.Layout(mask, max_tokens=20), target_mask=tokens > 3)

    def step(run):
        out = run(tokens, mask)
        return out, torch.autograd.grad(out, list(model.parameters()))

    model = GPT(11, 32, num_heads=2, num_layers=2).to("cuda", dtype)
    tokens, mask = torch.randint(11, HOLES.shape).cuda(), HOLES.cuda()
    if how == "captured":
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # A capture needs a warm-up, away from the default stream.
            step(loss)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            found = step(loss)
    else:
        compiled = torch.compile(loss, fullgraph=True, mode=how)
    skips = counters["inductor"]["cudagraph_skips"]
    for other in (HOLES, ~HOLES, HOLES.flip(1), ml.lengths_to_mask([7, 0, 6, 7, 0]), HOLES & False):
        mask.copy_(other)
        tokens.random_(11)
        if how == "captured":
            graph.replay()
        else:
            torch.compiler.cudagraph_mark_step_begin()
            found = step(compiled)
        expected = step(lambda tokens, mask: model(tokens, mask, target_mask=tokens > 3))
        close(found, expected, 1e-3 if dtype == torch.float32 else 2e-2)
    assert counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_with_a_layout_never_waits(dtype):
    model = GPT(11, 32, num_heads=2, num_layers=2).to("cuda", dtype)
    tokens, layout = torch.randint(11, HOLES.shape).cuda(), ml.Layout(HOLES).to("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(tokens, layout).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.embedding.weight.grad.any()


@pytest.mark.parametrize("width", [64, 192])
@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"score_bias": ml.ALiBi(4)}], ids=str)
def test_large_scores_have_finite_gradients_at_every_width(width, options):
    layer = ml.SelfAttention(256, 4, **options).to("cuda", torch.bfloat16)
    for size in range(1, 60, 3):
        mask = ml.lengths_to_mask([width, *torch.randint(1, width, (5,))]).cuda()
        x = size * torch.randn(6, width, 256).to("cuda", torch.bfloat16)
        found = results(lambda x, mask=mask: layer(x, mask), layer, x)
        assert all(each.isfinite().all() for each in found.values())


@pytest.mark.parametrize("rows", [58_000, 70_000])
@pytest.mark.parametrize("options", [{}, {"score_bias": ml.ALiBi(2)}], ids=str)
def test_very_many_rows(rows, options):
    layer = ml.SelfAttention(16, 2, **options).to("cuda", torch.half)
    mask = ml.lengths_to_mask(torch.randint(1, 4, (rows,))).cuda()
    x = torch.randn(rows, 3, 16).to("cuda", torch.half).requires_grad_()
    (out := layer(x, mask))[-50:].sum().backward()
    close(out[-50:], layer(x[-50:], mask[-50:]), 1e-2)
    assert x.grad.isfinite().all()


def test_a_bias_alone_trains():
    layer = ml.SelfAttention(32, 4, score_bias=ml.RelativePositionBias(4)).requires_grad_(False)
    layer.score_bias.requires_grad_()
    moved, x = copy.deepcopy(layer).cuda(), torch.randn(5, 7, 32)
    moved(x.cuda(), HOLES.cuda()).sin().sum().backward()
    layer(x, HOLES).sin().sum().backward()
    close(moved.score_bias.weight.grad, layer.score_bias.weight.grad)


@pytest.mark.parametrize("name", ["llama_block", "relative", "gpt"])
@pytest.mark.parametrize("form", [torch.clone, ml.Layout], ids=["tensor", "layout"])
@pytest.mark.parametrize("autocast", [False, True])
def test_compiled_outputs_and_gradients_match(name, form, autocast):
    layer, x = CASES[name].build().cuda(), poison(CASES[name].input(HOLES), HOLES).cuda()
    mask, compiled = (
        form(HOLES).to("cuda"),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    )
    lowered = torch.autocast("cuda", torch.half, enabled=autocast)
    found = [
        results(lowered(lambda x, run=run: run(x, mask)), layer, x) for run in (compiled, layer)
    ]
    close(*found, 3e-2 if autocast else 1e-3)


@pytest.mark.parametrize("form", [torch.clone, ml.Layout], ids=["tensor", "layout"])
def test_a_compiled_step_with_dropout_takes_linear_memory(form):
    layer = ml.SelfAttention(64, 4, dropout=0.1).cuda()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, mask = torch.randn(2, 16384, 64).cuda(), form(ml.lengths_to_mask([16384, 9000])).to("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(x, mask).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 16384**2 * 2


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_gives_the_tokens_of_the_cpu(beams):
    model, prompts = CASES["gpt"].build(), ml.pad_batch([[1, 2, 3], [4], [5, 6]])
    model.layers[2].attention = ml.CausalSelfAttention(8, 4, num_kv_heads=2, window=9)
    options = {"max_new_tokens": 150, "num_beams": beams}
    expected = ml.generate(model.double(), *prompts, **options)
    close(ml.generate(model.cuda(), *(each.cuda() for each in prompts), **options), expected, 0)
