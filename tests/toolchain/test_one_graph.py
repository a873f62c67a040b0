"""With `max_tokens`, one compiled or exported graph skips the padding of every mask."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import maskedlayers as ml
from maskedlayers.core.runtime import modes
from tests.cases import CASES, MASKS, USERS, close, each_case, masks, needs_jit, poison, results
from tests.toolchain.tracing import (
    OTHER_SIZES,
    dynamic,
    each_group,
    export,
    in_onnx_runtime,
    weekly,
)

pytestmark = pytest.mark.skipif(modes.TORCH_VERSION < (2, 7), reason="torch 2.6 cannot trace it")
HOLES = MASKS["holes"]
SAME_SIZE = [HOLES, ~HOLES, ml.lengths_to_mask([7, 0, 6, 7, 0], side="left"), HOLES & False]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Bounded(nn.Module):
    """Without a `bound`, it takes the mask's own count."""

    def __init__(self, layer, bound=20):
        super().__init__()
        self.layer, self.bound = layer, bound

    def forward(self, x, mask):
        return self.layer(x, ml.Layout(mask, max_tokens=self.bound or mask.sum().item()))


def graph_of(run, *inputs):
    graphs = []
    torch.compile(run, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)(*inputs)
    (graph,) = graphs
    parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
    return [node for part in parts for node in part.graph.nodes]


@each_group(lambda case: case.compiles)
@pytest.mark.parametrize("built", ["inside", weekly("outside")])
def test_one_compiled_graph_is_right_for_every_mask(case, built):
    layer, counter = case.build(), CompileCounter()
    model = Bounded(layer) if built == "inside" else layer
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for mask in SAME_SIZE:
        x = poison(case.input(mask), mask)
        given = mask if built == "inside" else ml.Layout(mask, max_tokens=20)
        found = results(lambda x, given=given: compiled(x, given), layer, x)
        close(found, results(lambda x, mask=mask: layer(x, mask), layer, x), 1e-3)
    assert counter.frame_count == 1


MODELS = {name: (CASES | USERS)[name] for name in ("gpt", "encoder", "stack", "seq2seq")}
MODELS |= {name: USERS[name] for name in ("copied_gpt", "copied_encoder", "subclass")}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("where", "wrap"),
    [
        ("cpu", checkpoint_wrapper),
        weekly("cpu", nn.Identity()),
        weekly("meta", checkpoint_wrapper),
        ("meta", nn.Identity()),
    ],
)
def test_a_graph_has_no_unknown_size_and_its_products_follow_the_bound(name, where, wrap):
    layer, x = MODELS[name].build().to(where), MODELS[name].input(HOLES).to(where)
    nodes = graph_of(Bounded(ml.MaskedSequential(wrap(layer))), x, HOLES.to(where))
    values = [node.meta.get("example_value") for node in nodes]
    assert not free_unbacked_symbols([each for each in values if isinstance(each, torch.Tensor)])
    products = [node for node in nodes if node.target is nn.functional.linear]
    tokens = {node.meta["example_value"].shape[:-1].numel() for node in products}
    assert tokens == ({20, 12} if name == "stack" else {20})  # That one has a stride.
    ours = {str(node.target) for node in nodes if str(node.target).startswith("maskedlayers.")}
    assert ours == ({"maskedlayers.checked.default"} if where == "cpu" else set())


@pytest.mark.parametrize("name", [weekly("gpt"), "copied_gpt"])
def test_inductor_trains_with_a_few_bounds_and_refuses_too_many_tokens(name):
    def loss(tokens, mask, bound):
        return model(tokens, ml.Layout(mask, max_tokens=bound), target_mask=tokens > 3)

    model, tokens = MODELS[name].build(), MODELS[name].input(HOLES)
    compiled = torch.compile(loss, fullgraph=True)
    expected = results(lambda x: model(x, HOLES, target_mask=x > 3), model, tokens)
    close(results(lambda x: compiled(x, HOLES, 20), model, tokens), expected, 1e-3)
    with pytest.raises(ValueError, match=r"\(got 35\) than max_tokens=20"):
        compiled(tokens, HOLES | True, 20)


@pytest.mark.parametrize("built", ["inside", "outside"])
def test_new_bounds_and_widths_take_few_graphs(built):
    def run(tokens, mask, bound):
        return model(tokens, mask if bound is None else ml.Layout(mask, max_tokens=bound))

    model, counter = USERS["copied_gpt"].build(), CompileCounter()
    compiled = torch.compile(run, fullgraph=True, backend=counter)
    for time in range(8, 18):
        mask, tokens = torch.rand(5, time) < 0.4, torch.randint(11, (5, time))
        bound = int(mask.sum()) + 1
        given = (mask, bound) if built == "inside" else (ml.Layout(mask, max_tokens=bound), None)
        close(compiled(tokens, *given), model(tokens, mask))
    assert counter.frame_count <= 3


def test_a_subclass_that_is_compiled_on_its_own_keeps_the_bound():
    block, graphs = USERS["subclass"].build(), []
    model, x = ml.MaskedSequential(block), torch.randn(5, 7, 8)
    expected = model(x, HOLES)
    block.compile(fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    close(model(x, ml.Layout(HOLES, max_tokens=20)), expected)
    assert "f32[20, 32]" in graphs[0].print_readable(print_output=False)


@pytest.mark.parametrize("bound", [0, 2.5])
def test_a_bad_constant_is_refused_in_traced_code_too(bound):
    class Bad(nn.Module):
        def forward(self, mask):
            return ml.Layout(mask, max_tokens=bound).lengths

    for trace in (lambda: export(Bad(), (HOLES,)), lambda: torch.compile(Bad())(HOLES)):
        with pytest.raises((TypeError, ValueError), match="max_tokens must be"):
            trace()


@each_case(lambda case: not case.compiles)
def test_the_other_layers_compile_with_graph_breaks(case):
    layer, x = case.build(), torch.randn(5, 7, 8)
    close(torch.compile(Bounded(layer), backend="aot_eager")(x, HOLES), layer(x, HOLES))


@each_group(lambda case: case.compiles)
def test_an_exported_program_runs_at_other_sizes(case):
    layer = case.build().eval()
    program = export(Bounded(layer), (case.input(HOLES), HOLES), dynamic_shapes=dynamic(layer))
    assert "maskedlayers." not in program.graph_module.code
    has_stride = dynamic(layer)[0][1] is Dim.AUTO  # torch rules out an output of one slot then.
    for mask in [*OTHER_SIZES, ~HOLES, HOLES & False, *[masks("1")] * (not has_stride)]:
        x = poison(case.input(mask), mask)
        close(program.module()(x, mask), layer(x, mask))
    with pytest.raises(RuntimeError, match="more real tokens than max_tokens=20"):
        program.module()(case.input(HOLES), HOLES | True)


ONNX = ["gpt", "encoder", "stack", "llama_block", "group_norm", "last", "attention_pool", "lstm"]
ONNX += ["cross", "copied_encoder"]


@pytest.mark.skipif(not modes.COMPILES_UNKNOWN_SIZES, reason="this torch fixes more sizes")
@pytest.mark.parametrize(
    ("name", "bound", "rows"),
    [
        ("stack", 20, 1),
        ("lstm", 20, 1),
        ("copied_encoder", None, 5),  # Without a bound, it takes the mask's count.
        *(weekly(name, *each) for name in ONNX for each in ((20, 1), (None, 5))),
    ],
)
def test_onnx_runtime_matches_at_other_sizes(name, bound, rows):
    case = (CASES | USERS)[name]
    layer, example = case.build().eval(), (case.input(HOLES[:rows]), HOLES[:rows].long())
    run = in_onnx_runtime(Bounded(layer, bound).eval(), example, dynamic(layer))
    for mask in [*OTHER_SIZES, ~HOLES, HOLES & False, masks("00100"), HOLES | True]:  # 35 > 20
        x = poison(case.input(mask), mask)
        close(run(x, mask.long()), layer(x, mask))


@needs_jit
@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_follows_other_masks_and_sizes():
    layer = CASES["stack"].build().eval()
    traced = torch.jit.trace(Bounded(layer), (CASES["stack"].input(HOLES), HOLES))
    for mask in (~HOLES, *OTHER_SIZES):
        x = CASES["stack"].input(mask)
        close(traced(x, mask), layer(x, mask))


@pytest.mark.skipif(not modes.COMPILES_UNKNOWN_SIZES, reason="it has not been tried there")
def test_aot_inductor_runs_every_mask(tmp_path):
    layer, x = ml.MaskedSequential(ml.DecoderBlock(8, 2)).eval(), torch.randn(5, 7, 8)
    program, file = export(Bounded(layer), (x, HOLES)), str(tmp_path / "model.pt2")
    run = aoti_load_package(aoti_compile_and_package(program, package_path=file))
    for mask in SAME_SIZE:
        close(run(poison(x, mask), mask), layer(x, mask))
