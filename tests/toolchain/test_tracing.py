"""torch.compile, torch.export and ONNX."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import onnxruntime
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import maskedlayers as ml
from maskedlayers.core.attention import kernel
from maskedlayers.core.runtime import modes
from maskedlayers.functional import masked_loss, masked_mean, masked_softmax, next_token_loss
from maskedlayers.models import GPT
from tests.cases import (
    CASES,
    DOCUMENTS,
    MASKS,
    close,
    each_case,
    needs_jit,
    poison,
    results,
    running_sum,
)
from tests.toolchain.tracing import (
    GROUPS,
    OTHER_SIZES,
    dynamic,
    each_group,
    export,
    in_onnx_runtime,
    side_by_side,
    weekly,
)

HOLES = MASKS["holes"]
traceable = each_group(lambda case: case.compiles)
exportable = each_group(lambda case: case.exports)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_groups_hold_every_kind_of_layer_that_exports():
    def kinds(cases):
        return {type(part) for case in cases if case.exports for part in case.make().modules()}

    missing = kinds(CASES.values()) - kinds(GROUPS.values())
    assert [kind for kind in missing if kind.__module__.startswith("maskedlayers.")] == []


@traceable
@pytest.mark.parametrize("dtype", [torch.long, weekly(torch.bool)], ids=str)
def test_one_compiled_graph_gives_the_outputs_and_gradients_for_every_mask(case, dtype):
    layer, counter = case.build(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for mask in (HOLES, ~HOLES, HOLES | True, HOLES & False):
        x = poison(case.input(mask), mask)
        expected = results(partial(layer, mask=mask), layer, x)
        close(results(partial(compiled, mask=mask.to(dtype)), layer, x), expected)
    assert counter.frame_count == 1


@traceable
def test_new_lengths_seldom_recompile(case):
    layer, counter = case.build().eval(), CompileCounter()
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for time in range(7, 17):
        mask = torch.rand(5, time) < 0.7
        x = case.input(mask)
        close(compiled(x, mask), layer(x, mask))
    assert counter.frame_count <= 3


def test_inductor_trains_every_kind_of_layer_and_still_checks_values():
    names = ["embedding", "learned", "llama_block", "residual", "batch_norm", "group_norm"]
    names += ["tokenwise", "stack", "attention_pool"]
    model = ml.MaskedSequential(*(CASES[name].build() for name in names))
    compiled, tokens = (
        torch.compile(model, fullgraph=True),
        poison(CASES["gpt"].input(HOLES), HOLES),
    )
    expected = results(lambda x: model(x, HOLES), model, tokens)
    close(results(lambda x: compiled(x, HOLES.long()), model, tokens), expected, 1e-3)
    with pytest.raises(ValueError, match="got 2"):
        compiled(tokens, HOLES * 2)
    with pytest.raises(ValueError, match="got -100"):
        compiled(tokens, torch.ones_like(HOLES).long())


@pytest.mark.parametrize("name", ["gpt", weekly("llama_block"), "causal_modern"])
@torch.no_grad()
def test_a_long_cached_decode_compiles_a_few_times(name):
    layer = GPT(11, 8, num_heads=2, num_layers=2) if name == "gpt" else CASES[name].build()
    counter, cache, mask = CompileCounter(), ml.KVCache(), torch.rand(2, 105) < 0.8
    compiled, x = torch.compile(layer, fullgraph=True, backend=counter), CASES[name].input(mask)
    chunks = zip(x.split([5] + [1] * 100, 1), mask.split([5] + [1] * 100, 1), strict=True)
    close(torch.cat([compiled(*chunk, cache=cache) for chunk in chunks], 1), layer(x, mask))
    assert counter.frame_count <= 4


def test_a_compiled_model_generates():
    model, batch = CASES["gpt"].build(), ml.pad_batch([[1, 2, 3], [4], [5, 6], [7, 1]])

    def end_row_i_at_step_3i(logits, tokens, mask):
        logits[:, 0] = torch.where(3 * torch.arange(4) == tokens.shape[1] - 5, 1e9, -1e9)
        return logits

    options = {"max_new_tokens": 20, "eos_token_id": 0, "edit_logits": end_row_i_at_step_3i}
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    close(ml.generate(compiled, *batch, **options), ml.generate(model, *batch, **options), 0)


@traceable  # torch.export fixes the length of an RNN, as it does for torch's own.
@pytest.mark.parametrize("given", ["no mask", "integer mask"])
def test_an_exported_program_runs_at_other_sizes(case, given):
    layer, count = case.build().eval(), 1 if given == "no mask" else 2
    example = (case.input(HOLES), HOLES.long())[:count]
    program = export(layer, example, dynamic_shapes=dynamic(layer)[:count])
    assert "maskedlayers." not in program.graph_module.code
    for mask in OTHER_SIZES:
        inputs = (case.input(mask), mask.long())[:count]
        close(program.module()(*inputs), layer(*inputs))


def test_an_exported_program_still_checks_values():
    model = GPT(11, 8, num_heads=2, num_layers=1, max_length=7)
    example = (torch.ones(5, 7).long(), HOLES.long())
    saved = io.BytesIO()
    torch.export.save(export(model, example, dynamic_shapes=dynamic(model)), saved)
    saved.seek(0)
    program, wide = torch.export.load(saved).module(), torch.ones(2, 9).long()
    close(program(wide, wide.tril()), model(wide, wide.tril()))
    with pytest.raises(RuntimeError, match="max_length=7"):
        program(wide, wide)
    with pytest.raises(RuntimeError, match="only 1 for real"):
        program(wide, wide.tril() * 2)


def test_the_functions_compile_and_export():
    class Functions(torch.nn.Module):
        def forward(self, logits, tokens):
            mask = ml.lengths_to_mask(tokens[:, 0], tokens.shape[1], side="left")
            weights = masked_softmax(logits @ logits.mT, ml.pairwise_mask(mask, causal=True))
            losses = next_token_loss(logits, tokens, mask, target_mask=tokens > 0, reduction="none")
            return weights, losses, next_token_loss(logits, tokens, mask)

    module, example = Functions(), (torch.randn(3, 7, 5), torch.randint(5, (3, 7)))
    other = (torch.randn(2, 9, 5), torch.randint(5, (2, 9)))
    program = export(module, example, dynamic_shapes=dynamic(module))
    close(program.module()(*other), module(*other))
    close(
        torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)(*other),
        module(*other),
    )


@exportable
@pytest.mark.parametrize("rows", [1, weekly(5)] if modes.COMPILES_UNKNOWN_SIZES else [5])
def test_onnx_runtime_matches_at_other_sizes(case, rows):
    """An older torch fixes every size that is 1 in the example."""
    layer = case.build().eval()
    if not case.compiles and not hasattr(torch.onnx, "ops"):
        pytest.skip("this torch cannot emit ONNX's own RNN operators")
    example = (case.input(HOLES[:rows]), HOLES[:rows].long())
    run = in_onnx_runtime(layer, example, dynamic(layer))
    for mask in OTHER_SIZES:
        x = poison(case.input(mask), mask)
        close(run(x, mask.long()), layer(x, mask))


@each_case(lambda case: not case.compiles)
def test_the_other_layers_compile_with_graph_breaks(case):
    layer, x = case.build(), torch.randn(5, 7, 8)
    close(torch.compile(layer, backend="aot_eager")(x, HOLES), layer(x, HOLES))


def test_sequencewise_refuses_export():
    with pytest.raises(Exception, match="cannot be exported"):
        export(CASES["sequencewise"].build(), (torch.randn(5, 7, 8), HOLES))


@pytest.mark.parametrize(
    ("given", "fullgraph"),
    [("mask", False), ("documents", True), weekly("mask", True), weekly("documents", False)],
)
@pytest.mark.skipif(not modes.COMPILES_UNKNOWN_SIZES, reason="it takes the static path there")
def test_a_compiled_model_skips_the_padding_in_a_few_graphs(given, fullgraph):
    names = ["learned", "conv_strided", "relative", "llama_block", "users"]
    layers = [CASES[name].build() for name in names]
    model = ml.MaskedSequential(
        *layers[:2], torch.nn.Linear(6, 8), *layers[2:], ml.MaskedMeanPool()
    )
    graphs, seen = [], set()

    def backend(graph, inputs):
        graphs.append(graph)

        def run(*args):
            with FlopCounterMode(display=False) as counter:
                out = graph(*args)
            seen.add(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
            return out

        return run

    compiled = torch.compile(model, fullgraph=fullgraph, backend=backend)
    for time in [14] * 4 + [11, 12, 13, 15, 16]:
        ids = (torch.rand(3, time) < 0.15).cumsum(1)
        mask, x = torch.rand(3, time) < 0.8, torch.randn(3, time, 8)
        mask = mask if given == "mask" else ml.Layout(mask, documents=ids)
        close(compiled(x, mask), model(x, mask))
        assert time == 14 or len(seen) > 1  # At one shape, the work followed the mask.
    assert len(graphs) <= (2 if given == "mask" else 5)


@traceable
def test_compiled_layers_are_right_on_documents(case):
    ids = DOCUMENTS["gaps"]
    layer, x, layout = case.build(), case.input(ids), ml.Layout(ids != 0, documents=ids)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    close(*(results(lambda x, run=run: run(x, layout), layer, x) for run in (compiled, layer)))


def test_many_kinds_of_layer_compile_in_one_process():
    x = torch.randn(5, 7, 8)
    for case in [case for case in CASES.values() if case.compiles and not case.ids][:12]:
        layer = case.build()
        close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_compiled_dropout_is_the_same_in_the_backward_pass():
    layer, x = ml.SelfAttention(8, 2, dropout=0.5, bias=False), torch.randn(5, 7, 8)
    out = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, HOLES).sum()
    (gradient,) = torch.autograd.grad(out, layer.v_proj.weight)
    close((gradient * layer.v_proj.weight).sum(), out)  # The output is linear in that weight.


def test_a_compiled_loss_matches():
    model, tokens = CASES["gpt"].build(), CASES["gpt"].input(HOLES)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for mask in (HOLES, HOLES & False):
        runs = [partial(each, mask=mask, target_mask=tokens > 3) for each in (compiled, model)]
        close(*(results(run, model, tokens) for run in runs))


def test_an_eager_rnn_runs_while_another_thread_compiles():
    rnn, x, outs = CASES["lstm"].build(), torch.randn(5, 7, 8), []

    def backend(graph, inputs):
        with ThreadPoolExecutor(1) as pool:
            outs.append(pool.submit(rnn, x, HOLES).result())
        return graph

    torch.compile(torch.sin, backend=backend)(x)
    close(outs, [rnn(x, HOLES)], 0)


@pytest.mark.parametrize("inputs", [1, 2], ids=["no mask", "mask"])
def test_exported_pools_give_zeros_for_a_batch_with_no_slots(inputs):
    layer = side_by_side("mean max sum first last stats").make()
    example, axes = (torch.randn(5, 7, 8), HOLES)[:inputs], dynamic(layer)[:inputs]
    empty = [each[:, :0] for each in example]
    for run in (
        export(layer, example, dynamic_shapes=axes).module(),
        in_onnx_runtime(layer, example, axes),
    ):
        close(run(*empty), layer(*empty), 0)


def test_exported_positions_survive_onnx_runtimes_conversion_to_float16():
    class Positions(torch.nn.Module):
        def forward(self, x):
            first = torch.tensor([1.0, 0.0]).expand(6, 1, 2) + x[0, :, None]
            rotated = ml.RotaryEmbedding(2)(first, first, torch.arange(6) + x[0, :, 0].long())
            return ml.SinusoidalPositions(2)(x)[0, :, 0], rotated[0][:, 0, 1]

    x, steps = torch.zeros(1, 6, 2), torch.arange(6)
    model = torch.onnx.export(Positions().eval(), (x,), dynamo=True, verbose=False).model_proto
    model = convert_float_to_float16(model, keep_io_types=True)
    sines = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    close([*map(torch.from_numpy, sines)], [steps.sin()] * 2, 0.005)
    assert "Mod" not in {node.op_type for node in model.graph.node}  # OpenVINO would narrow it.


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_a_cache_that_outlives_the_graph_is_refused_and_stays_as_it_was(strict):
    class Streaming(torch.nn.Module):
        def forward(self, x):
            return layer(x, cache=cache)

    if strict and not modes.COMPILES_UNKNOWN_SIZES:
        pytest.skip("this torch does not tell a strict export from compiling")
    layer, x, cache = ml.DecoderBlock(8, 2), torch.randn(2, 5, 8), ml.KVCache()
    layer(x[:, :3], cache=cache)
    with pytest.raises(Exception, match="KVCache cannot be exported"):
        export(Streaming(), (x[:, 3:],), strict=strict)
    close(layer(x[:, 3:], cache=cache), layer(x)[:, 3:])


def test_onnx_fails_on_bad_values_too():
    model, tokens = CASES["embedding"].build().eval(), torch.ones(5, 7).long()
    run = in_onnx_runtime(model, (tokens, HOLES.long()))
    for ids, mask in ((-tokens, HOLES.long()), (tokens, HOLES * 2)):
        with pytest.raises(Exception, match="out of data bounds"):
            run(ids, mask)


@needs_jit
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["conv_strided", "conv_same", "stack", "gpt", "gru", "last"])
def test_a_jit_trace_follows_other_masks_and_sizes(name):
    layer = CASES[name].build().eval()
    traced = torch.jit.trace(layer, (CASES[name].input(HOLES), HOLES))
    for mask in (~HOLES, *OTHER_SIZES):
        x = CASES[name].input(mask)
        close(traced(x, mask), layer(x, mask))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_the_old_onnx_exporter_writes_a_valid_file_or_is_told_the_way_that_works(name):
    layer, file = CASES[name].build().eval(), io.BytesIO()
    axes = {each: {0: "batch", 1: "time"} for each in ("x", "mask")}
    options = {"dynamo": False, "input_names": list(axes), "dynamic_axes": axes}
    write = partial(torch.onnx.export, layer, (CASES[name].input(HOLES), HOLES), file, **options)
    if name not in ("mean", "max", "sum", "first", "last", "stats"):
        with pytest.raises(TypeError, match=r"dynamo=True|cannot be exported"):
            write()
        return
    write()
    session = onnxruntime.InferenceSession(file.getvalue())
    for mask in OTHER_SIZES:
        x = poison(CASES[name].input(mask), mask)
        (out,) = session.run(None, {"x": x.numpy(), "mask": mask.numpy()})
        close(torch.from_numpy(out), layer(x, mask))


def test_a_stack_that_ends_on_another_length_trains_at_several_shapes():
    model = ml.MaskedSequential(ml.MaskedConv1d(8, 8, 3, padding="same"), ml.MaskedMaxPool1d(2))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for mask in (HOLES, torch.rand(4, 12) < 0.7):
        x = torch.randn(*mask.shape, 8)
        close(*(results(partial(run, mask=mask), model, x) for run in (compiled, model)))


def test_masked_loss_compiles():
    x, y = torch.randn(2, 5, 7, 3)
    compiled = torch.compile(masked_loss, fullgraph=True, backend="aot_eager")
    close(compiled(torch.nn.functional.mse_loss, x, y, HOLES), (x - y)[HOLES].square().mean())


def test_a_compiled_encoder_decoder_generates():
    model, (source, mask) = CASES["seq2seq"].build().model, ml.pad_batch([[1, 2, 3], [4]])
    options = {"context": source, "context_mask": mask, "max_new_tokens": 6}
    compiled, start = (
        torch.compile(model, fullgraph=True, backend="eager"),
        torch.zeros(2, 1).long(),
    )
    close(ml.generate(compiled, start, **options), ml.generate(model, start, **options), 0)


@pytest.mark.parametrize("kind", [ml.SelfAttention, ml.CausalSelfAttention])
def test_compiled_dropout_is_the_same_while_another_thread_draws(kind, monkeypatch):
    layer, x = kind(8, 2, dropout=0.5, bias=False), torch.randn(5, 7, 8)
    without_dropout = copy.deepcopy(layer).eval()(x, HOLES).sum()
    compiled, attend = torch.compile(layer, fullgraph=True, backend="aot_eager"), kernel.attend_rows
    with ThreadPoolExecutor(1) as other:
        draws = []

        def interrupted(*args):
            draws.append(other.submit(torch.rand, 1 + len(draws)).result())
            return attend(*args)

        if modes.COMPILES_UNKNOWN_SIZES:  # Otherwise attention is in the graph, and runs once.
            monkeypatch.setattr(kernel, "attend_rows", interrupted)
        out = compiled(x, HOLES).sum()
        (gradient,) = torch.autograd.grad(out, layer.v_proj.weight)
    close((gradient * layer.v_proj.weight).sum(), out)  # The output is linear in that weight.
    assert len(draws) >= 2 * modes.COMPILES_UNKNOWN_SIZES
    assert not torch.allclose(out, without_dropout)


@pytest.mark.parametrize("how", ["in place", "wrapped"])
def test_blocks_that_are_compiled_one_by_one_take_every_kind_of_batch(how):
    eager, counter = GPT(11, 8, num_heads=2, num_layers=2), CompileCounter()
    model, limit = copy.deepcopy(eager), torch._dynamo.config.cache_size_limit
    if how == "wrapped":
        model.layers[2] = torch.compile(model.layers[2], fullgraph=True, backend=counter)
    else:
        for block in model.layers[2:4]:
            block.compile(fullgraph=True, backend=counter)
    for lengths in [[1], [5], [1, 1], [4, 4, 4], [9, 2, 5, 1]] * 2:
        mask = ml.lengths_to_mask(lengths)
        tokens = torch.randint(11, mask.shape)
        runs = [partial(each.train(), mask=mask) for each in (model, eager)]
        found, expected = results(runs[0], model, tokens), results(runs[1], eager, tokens)
        close(list(found.values()), list(expected.values()))
        with torch.no_grad():
            close(model.eval()(tokens, mask), expected["out"])
    assert counter.frame_count > limit
    assert torch._dynamo.config.cache_size_limit == limit


@pytest.mark.parametrize("documents", [False, True], ids=["rows", "documents"])
@pytest.mark.parametrize("flipped", [False, True], ids=["layout & keep", "keep & layout"])
def test_narrowing_a_layout_compiles_with_a_graph_break(documents, flipped):
    def pool(x, layout):
        keep = ml.token_positions(layout) >= 2
        return masked_mean(x, keep & layout if flipped else layout & keep)

    compiled = torch.compile(pool, backend="aot_eager")
    for rows in ([[100, 100, 2, 4], [100, 100], [100, 100, 9]], [[1, 1, 3], [1, 1], [1, 1, 8, 10]]):
        rows = [torch.tensor(row).float()[:, None] for row in rows]
        x, mask = ml.pack_batch(rows, 6) if documents else ml.pad_batch(rows)
        assert compiled(x, ml.as_layout(mask, x)).flatten().tolist() == [3, 0, 9]


def test_a_stack_with_an_assigned_forward_compiles():
    stack, x = ml.MaskedSequential(ml.FeedForward(8)), torch.randn(5, 7, 8)
    stack[0].forward = lambda x, step=2.0, mask=None: running_sum(step * x, mask)
    compiled = torch.compile(stack, fullgraph=True, backend="eager")
    close(compiled(x, HOLES), running_sum(2 * x, HOLES))
