"""The faster forms compute what torch's do, and hooks and patches see what they would."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import maskedlayers as ml
from maskedlayers.core import faster
from maskedlayers.core.runtime import modes
from tests.cases import CASES, MASKS, close, poison, results
from tests.conftest import force_faster_products

HOLES = MASKS["holes"]
with_and_without_gradients = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])


@pytest.fixture
def taken(monkeypatch):
    """The weights of the products that took a faster form."""
    return force_faster_products(monkeypatch)


def batch():
    return ml.FeedForward(8), poison(torch.randn(5, 7, 8), HOLES)


def by_hand(layer, x, up=1, down=1):
    """A `FeedForward` without `F.linear`, with the result of each projection scaled."""
    hidden = up * (x[HOLES] @ layer.up_proj.weight.T + layer.up_proj.bias)
    out = down * (F.gelu(hidden) @ layer.down_proj.weight.T + layer.down_proj.bias)
    return torch.zeros_like(x).index_put((HOLES,), out)


@pytest.mark.parametrize("tokens", [0, 1, 4, 5, 64, 65, 900])
@pytest.mark.parametrize(("size", "bias"), [(512, True), (500, False), (40, True)])
@torch.no_grad()
def test_every_form_of_the_product_is_the_product(tokens, size, bias, monkeypatch):
    monkeypatch.setattr(faster, "_AMD_WITH_AVX512", True)
    layer, x = nn.Linear(140_000 // size, size, bias), torch.randn(tokens, 140_000 // size)
    close(faster.run_faster(layer, x), layer.double()(x.double()))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("amd", [False, True])
@with_and_without_gradients
def test_a_large_product_reaches_onednn_only_where_that_is_faster(amd, mode, monkeypatch):
    monkeypatch.setattr(faster, "_AMD_WITH_AVX512", amd)
    layer, x = ml.FeedForward(256), torch.randn(2, 200, 256)
    with mode(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        layer(x)
    names = [event.name for event in run.events()]
    assert (names.count("aten::mkldnn_convolution"), names.count("aten::addmm")) == (
        (2, 0) if amd else (0, 2)
    )


@pytest.mark.parametrize("name", ["gated", "encoder_block", "llama_block", "cross", "stack", "gpt"])
@pytest.mark.parametrize("padding", ["full", "holes"])
def test_outputs_and_gradients_are_those_of_float64(name, padding, taken):
    layer, mask = CASES[name].build(), MASKS[padding]
    x, twin = poison(CASES[name].input(mask), mask), copy.deepcopy(layer).double()
    expected = results(lambda x: twin(x, mask), twin, x if CASES[name].ids else x.double())
    assert taken == []
    close(results(lambda x: layer(x, mask), layer, x), expected)
    weights = [part.weight for part in layer.modules() if isinstance(part, nn.Linear)]
    weights += [layer.embedding.weight] if name == "gpt" else []
    assert sorted(map(id, taken)) == sorted(map(id, weights))


def test_second_derivatives_are_right(taken):
    layer, x = batch()
    leaves = [x.requires_grad_(), *layer.parameters()]

    def second(out):
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    close(second(layer(x, HOLES)), second(by_hand(layer, x)))
    assert len(taken) == 2


@with_and_without_gradients
@pytest.mark.parametrize("tokens", [2, 64], ids=["many", "few"])
def test_forward_derivatives_are_right(mode, tokens, taken, monkeypatch):
    monkeypatch.setattr(faster, "_FEW_TOKENS", tokens)
    layer, x = batch()
    with mode(), forward_ad.dual_level():
        x = forward_ad.make_dual(x, torch.randn_like(x))
        close(*(tuple(forward_ad.unpack_dual(y)) for y in (layer(x, HOLES), by_hand(layer, x))))
    assert len(taken) == (0 if tokens == 64 and mode is torch.enable_grad else 2)


def test_torch_func_is_right(taken):
    layer, x = batch()
    runs = partial(layer, mask=HOLES), partial(by_hand, layer)
    close(*(torch.func.jvp(run, (x,), (torch.ones_like(x),)) for run in runs))


@pytest.mark.parametrize("switch", ["autocast", "mkldnn"])
@pytest.mark.parametrize("tokens", [2, 64], ids=["many", "few"])
@with_and_without_gradients
def test_autocast_and_torchs_switch_turn_it_off(switch, tokens, mode, taken, monkeypatch):
    monkeypatch.setattr(faster, "_FEW_TOKENS", tokens)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", switch != "mkldnn")
    layer, x = batch()
    with mode(), torch.autocast("cpu", torch.bfloat16, enabled=switch == "autocast"):
        found, expected = layer(x, HOLES)[HOLES], layer.down_proj(F.gelu(layer.up_proj(x[HOLES])))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert taken == []


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("default_device", [False, True])
def test_checkpointing_computes_the_same_again(reentrant, default_device, taken):
    block, x = CASES["decoder_block"].build(), torch.randn(5, 7, 8, requires_grad=True)
    twin, wide = copy.deepcopy(block).double(), x.detach().double().requires_grad_()
    twin(wide, HOLES).sin().sum().backward()
    with torch.device("cpu") if default_device else torch.enable_grad():
        checkpoint(block, x, HOLES, use_reentrant=reentrant).sin().sum().backward()
    close(*([t.grad for t in (y, *m.parameters())] for y, m in ((x, block), (wide, twin))))
    assert len(taken) == 12


@pytest.mark.parametrize("until", ["forward", "backward"])
def test_checkpointing_works_under_a_torch_function_mode(until, taken):
    layer, x = batch()
    with Doubling(torch.sin):
        out = checkpoint(layer, x, HOLES, use_reentrant=False).square().sum()
        if until == "backward":
            out.backward()
    if until == "forward":
        out.backward()
    expected = torch.autograd.grad(by_hand(layer, x).square().sum(), list(layer.parameters()))
    close([each.grad for each in layer.parameters()], list(expected))


def test_it_saves_no_more_for_the_backward_pass_than_torchs_product(taken, monkeypatch):
    def saved_bytes():
        sizes = {}

        def keep(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            _graph = block(x, HOLES)
        return sum(sizes.values())

    block, x = ml.EncoderBlock(8, 2), torch.randn(5, 7, 8, requires_grad=True)
    with_it = saved_bytes()
    monkeypatch.setattr(faster, "_AMD_WITH_AVX512", False)
    assert with_it <= saved_bytes()
    assert len(taken) == 6


def test_the_flops_are_the_same(taken):
    layer, x = batch()
    with FlopCounterMode(display=False) as counter:
        layer(x, HOLES)
    assert counter.get_total_flops() == 2 * 2 * int(HOLES.sum()) * 8 * 32


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_is_used_and_trained(dora, taken):
    config = peft.LoraConfig(
        target_modules=["q_proj", "up_proj"], init_lora_weights=False, use_dora=dora
    )
    tuned, x = peft.get_peft_model(CASES["encoder_block"].build(), config), torch.randn(5, 7, 8)
    twin = copy.deepcopy(tuned).double()
    found = results(lambda x: tuned(x, HOLES), tuned, x)
    close(found, results(lambda x: twin(x, HOLES), twin, x.double()))
    assert all(gradient.any() for gradient in found.values())
    assert len(taken) >= 6


@pytest.mark.parametrize("scope", ["own", "global"])
@pytest.mark.parametrize(
    "kind", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]
)
def test_a_hook_sees_and_changes_what_it_would(scope, kind, taken):
    (layer, x), seen = batch(), []

    def hook(module, *values):
        if module is not layer.up_proj:
            return None
        seen.append(values)
        return 2 * values[1] if kind == "forward_hook" else (2 * values[0][0],)

    def plain(x):
        out = layer.down_proj(F.gelu(layer.up_proj(x[HOLES])))
        return torch.zeros_like(x).index_put((HOLES,), out)

    own, everyones = (layer.up_proj, "register_"), (nn.modules.module, "register_module_")
    home, prefix = own if scope == "own" else everyones
    with getattr(home, prefix + kind)(hook):
        close(results(lambda x: layer(x, HOLES), layer, x), results(plain, layer, x))
    ours, theirs = seen
    close(ours, theirs)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoublingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        out = super().__torch_function__(func, types, args, kwargs)
        return 2 * out if func is F.linear else out


class Doubling(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        return 2 * out if func is self.function else out


@pytest.mark.parametrize("tokens", [2, 64], ids=["many", "few"])
@with_and_without_gradients
class TestWhateverWouldSeeALinearLayerStillDoes:
    @pytest.fixture(autouse=True)
    def setting(self, tokens, mode, taken, monkeypatch):
        monkeypatch.setattr(faster, "_FEW_TOKENS", tokens)
        with mode():
            yield

    @pytest.mark.parametrize(
        ("home", "name"), [(nn.Linear, "forward"), (nn.Linear, "__call__"), (F, "linear")]
    )
    def test_a_patch_of_torch(self, home, name, monkeypatch):
        layer, x = batch()
        monkeypatch.setattr(home, name, doubled(getattr(home, name)))
        close(layer(x, HOLES), by_hand(layer, x, 2, 2))

    def test_a_patch_of_torch_reaches_the_tied_head(self, monkeypatch):
        embedding, x = ml.TokenEmbedding(11, 8), torch.randn(2, 7, 8)
        monkeypatch.setattr(F, "linear", doubled(F.linear))
        close(embedding.logits(x), 2 * x @ embedding.weight.T)

    def test_a_patch_of_one_layer(self):
        layer, x = batch()
        layer.up_proj.forward = doubled(layer.up_proj.forward)
        close(layer(x, HOLES), by_hand(layer, x, up=2))

    def test_a_subclass(self):
        layer, x = batch()
        layer.down_proj = DoubledLinear(32, 8)
        close(layer(x, HOLES), by_hand(layer, x, down=2))

    def test_a_parametrization(self):
        layer, x = batch()
        nn.utils.parametrize.register_parametrization(layer.up_proj, "weight", nn.Softplus())
        close(layer(x, HOLES), by_hand(layer, x))

    @pytest.mark.parametrize("name", ["weight", "bias"])
    def test_a_parameter_of_a_tensor_subclass(self, name):
        layer, x = batch()
        expected, old = by_hand(layer, x, down=2), getattr(layer.down_proj, name)
        setattr(layer.down_proj, name, nn.Parameter(old.detach().as_subclass(DoublingTensor)))
        close(layer(x, HOLES).as_subclass(torch.Tensor), expected)

    def test_an_input_of_a_tensor_subclass(self):
        layer, x = batch()
        found = layer(x.as_subclass(DoublingTensor), HOLES)
        close(found.as_subclass(torch.Tensor), by_hand(layer, x, 2, 2))

    def test_a_torch_function_mode(self):
        layer, x = batch()
        with Doubling(F.linear):
            found = layer(x, HOLES)
        close(found, by_hand(layer, x, 2, 2))


def test_a_product_that_fails_leaves_torch_as_it_was(taken):
    layer, x = batch()
    layer.up_proj.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer(x, HOLES)
    layer.down_proj(torch.randn(9, 32))
    assert len(taken) == 1


def operators(run, names):
    """The first input's shape in each call of these operators."""
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    return [
        tuple(e.input_shapes[0]) for e in profile.events() if e.name.removeprefix("aten::") in names
    ]


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))


LEVEL = {
    "feed_forward": lambda: ml.FeedForward(8),
    "gated": lambda: ml.GatedFeedForward(8, activation=nn.GELU()),
    "stack": lambda: ml.MaskedSequential(*mlp()),
}


@pytest.mark.parametrize("make", LEVEL.values(), ids=LEVEL)
def test_onednn_meets_few_numbers_of_tokens(make, taken):
    def run():
        for count in range(257, 513, 13):
            layer(x, ml.lengths_to_mask([count], 520)).sum().backward()

    layer, x = make(), torch.randn(1, 520, 8)
    assert len(set(operators(run, ["gelu", "gelu_backward"]))) == 16
    assert len({shape[3] for shape in operators(run, ["conv2d"])}) == 16


def test_the_spare_rows_reach_no_hook_no_result_and_no_gradient(taken):
    layer, x, seen = ml.FeedForward(8), torch.randn(1, 131, 8), []
    twin = copy.deepcopy(layer).double()
    for part in layer.children():
        part.register_forward_hook(lambda _, args, out: seen.extend([len(args[0]), len(out)]))
    close(results(layer, layer, x), results(twin, twin, x.double()))
    assert seen == [131] * 8 and len(taken) == 2


@pytest.mark.skipif(not modes.COMPILES_UNKNOWN_SIZES, reason="it takes the static path there")
@pytest.mark.parametrize("name", ["llama_block", "gpt"])
def test_a_compiled_step_takes_the_faster_product_in_both_passes(name, taken):
    torch.compiler.reset()
    layer, mask = CASES[name].build(), torch.rand(5, 30) < 0.9
    x, compiled = CASES[name].input(mask), torch.compile(layer, fullgraph=True, backend="aot_eager")
    expected, forward = results(lambda x: layer(x, mask), layer, x), len(taken)
    close(results(lambda x: compiled(x, mask), layer, x), expected, 1e-3)
    assert len(taken) == 3 * forward
    gradients = operators(lambda: compiled(x, mask).sum().backward(), ["convolution_backward"])
    assert len(gradients) == forward
    assert not compiled(x, mask & False).any()


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.9])
def test_dropout_keeps_its_rate_and_scale_and_follows_the_seed(rate, taken):
    layer, x = ml.MaskedSequential(nn.Dropout(rate)), torch.ones(1, 1001, 999)
    assert operators(lambda: layer(x), ["bernoulli_"]) == []
    torch.manual_seed(1)
    out = layer(x).flatten()
    close(out.unique(), torch.tensor([0, 1 / (1 - rate)]), 1e-6)
    for half in (out[::2], out[1::2]):  # Neighbours share a draw of 64 bits.
        assert abs((half == 0).float().mean() - rate) < 4 * (rate * (1 - rate) / len(half)) ** 0.5
    assert abs(torch.corrcoef(torch.stack([out[:-1:2], out[1::2]]))[0, 1]) < 0.006
    assert not torch.equal(layer(x).flatten(), out)
    torch.manual_seed(1)
    assert torch.equal(layer(x).flatten(), out) and torch.equal(layer.eval()(x), x)


@pytest.mark.parametrize("kind", [ml.SelfAttention, ml.CausalSelfAttention])
@pytest.mark.parametrize(
    "options", [{"num_kv_heads": 1}, {"score_bias": ml.ALiBi(2), "scale": 2.0}]
)
def test_attention_dropout_averages_to_attention(kind, options, taken):
    layer, x = kind(8, 2, dropout=0.3, **options), torch.randn(5, 7, 8)
    many = layer(x.repeat(2000, 1, 1), HOLES.repeat(2000, 1)).view(2000, 5, 7, 8)
    close(many.mean(0), layer.eval()(x, HOLES), 0.05)
    assert many.std(0)[HOLES].min() > 0.01


@pytest.mark.parametrize("implementation", CheckpointImpl)
@pytest.mark.parametrize(
    "where",
    [
        "0",
        "0.attention",
        "0.feed_forward",
        "0.attention_dropout",
        "0.feed_forward.dropout",
        "1.module.1",
    ],
)
def test_dropout_repeats_wherever_the_checkpoint_stands(where, implementation, taken):
    def gradients(recompute):
        model = copy.deepcopy(stack)
        function = None if recompute else lambda run, *args, **kwargs: run(*args, **kwargs)
        part = checkpoint_wrapper(model.get_submodule(where), implementation, function)
        owner, _, name = where.rpartition(".")
        setattr(model.get_submodule(owner), name, part)
        torch.manual_seed(1)
        model(x, HOLES).sin().sum().backward()
        return [each.grad for each in model.parameters()]

    inner = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))
    stack = ml.MaskedSequential(ml.EncoderBlock(8, 2, dropout=0.5), ml.Tokenwise(inner))
    x = torch.randn(5, 7, 8, requires_grad=True)
    close(gradients(recompute=True), gradients(recompute=False))


@pytest.mark.parametrize("tokens", [2, 64], ids=["many", "few"])
@pytest.mark.parametrize("odd", ["number", "one", "row", "each token", "sparse", "sparse rows"])
@torch.no_grad()
def test_what_only_torchs_product_takes_is_left_to_it(odd, tokens, taken, monkeypatch):
    monkeypatch.setattr(faster, "_FEW_TOKENS", tokens)
    x, weight = torch.randn(9, 8), torch.randn(6, 8)
    shape = {"number": (), "one": (1,), "row": (1, 6), "each token": (9, 6)}.get(odd, (6,))
    bias = torch.randn(shape)
    given = {"sparse": x.to_sparse, "sparse rows": x.to_sparse_csr}.get(odd, x.clone)()
    with faster.faster_forms(True):
        close(F.linear(given, weight, bias), x @ weight.T + bias)
    assert taken == []


@pytest.mark.parametrize("how", ["weights", "autocast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_products_in_half_precision_meet_few_numbers_of_tokens_too(how, dtype, taken, monkeypatch):
    def run():
        for count in range(257, 513, 13):
            lowered(layer)(x, ml.lengths_to_mask([count], 520)).sum().backward()

    monkeypatch.setattr(faster, "_AMD_WITH_AVX512", False)
    layer, x = ml.FeedForward(8), torch.randn(1, 520, 8)
    expected = layer(x[:, :131])
    layer, x = (each.to(dtype) if how == "weights" else each for each in (layer, x))
    lowered = torch.autocast("cpu", dtype, enabled=how == "autocast")
    assert len({shape[0] for shape in operators(run, ["linear"])}) == 16
    close(lowered(layer)(x[:, :131]), expected, 0.02)


class Expert(nn.Linear):
    def forward(self, tokens):
        return F.dropout(tokens @ self.weight, 0.5)


NARROW = {
    "feed_forward": lambda: ml.FeedForward(8),
    "pool": lambda: ml.MaskedAttentionPool(8),
    "lora": lambda: peft.get_peft_model(
        ml.FeedForward(8), peft.LoraConfig(target_modules=["up_proj"])
    ),
    "tokenwise": lambda: ml.Tokenwise(nn.Sequential(mlp(), Expert(8, 8))),
    "sequential": lambda: ml.MaskedSequential(mlp()),
    "sequencewise": lambda: ml.Sequencewise(mlp()),
}


@pytest.mark.parametrize("make", NARROW.values(), ids=NARROW)
@torch.no_grad()
def test_without_gradients_any_half_product_is_rounded_and_no_value_changes(make, monkeypatch):
    def run():
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x, ml.lengths_to_mask([131], 140))

    layer, x = make(), torch.randn(1, 140, 8)
    assert {shape[0] for shape in operators(run, ["mm", "linear"])} == {136}
    rounded = run()
    monkeypatch.setattr(faster, "recurring_tokens", lambda count: count)
    close(rounded, run(), 0.01)


def test_with_gradients_a_users_module_is_left_alone():
    class Checkpointed(nn.Sequential):
        def forward(self, tokens):
            return checkpoint(super().forward, tokens, use_reentrant=False)

    layer = ml.Tokenwise(Checkpointed(mlp())).bfloat16()
    x = torch.randn(1, 131, 8).bfloat16()
    close(results(layer, layer, x), results(lambda x: layer.module(x[0])[None], layer, x), 0)


def random_stack(activation=nn.RReLU):
    inner = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.LayerNorm(8), nn.Dropout(0.2, True))
    others = nn.AlphaDropout(0.3), activation(), ml.Tokenwise(nn.Dropout(0.1))
    return ml.MaskedSequential(ml.EncoderBlock(8, 2, dropout=0.5), nn.Dropout(0.5), inner, *others)


PLACES = ["0", "0.attention", "0.attention_dropout", "0.feed_forward.dropout", "1"]
PLACES += ["2", "2.0", "2.1", "2.3", "3", "4", "5.module"]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("amd", [False, True])
@pytest.mark.parametrize("padding", ["full", "holes"])
def test_a_hook_that_only_looks_changes_no_draw(where, amd, padding, path, taken, monkeypatch):
    def run():
        torch.manual_seed(1)
        return results(lambda x: model(x, mask), model, x)

    monkeypatch.setattr(faster, "_AMD", amd)
    # RReLU draws for each negative value, and so for a number of stand-ins that may differ.
    model = random_stack(nn.ReLU if path in ("static", "bounded") else nn.RReLU)
    mask, shapes = MASKS[padding], []
    x = torch.randn(*mask.shape, 8)
    expected = run()
    model.get_submodule(where).register_forward_hook(lambda *args: shapes.append(args[2].shape))
    close(run(), expected)
    is_inside_a_layer = where in ("0.feed_forward.dropout", "5.module")
    assert len(shapes) == 1 and (len(shapes[0]) == 2 if is_inside_a_layer else shapes == [x.shape])


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_may_be_gone_by_a_checkpoints_second_pass(where, reentrant, taken):
    def gradients(run):
        torch.manual_seed(1)
        model.zero_grad()
        with model.get_submodule(where).register_forward_hook(lambda *_: None):
            out = run(x, HOLES)
        out.sin().sum().backward()
        return [each.grad for each in model.parameters()]

    model, x = random_stack(), torch.randn(5, 7, 8, requires_grad=True)
    try:
        close(gradients(partial(checkpoint, model, use_reentrant=reentrant)), gradients(model))
    except CheckpointError:  # A hook that saw the padded batch made torch save other tensors.
        assert not reentrant and where not in ("0.feed_forward.dropout", "5.module")
