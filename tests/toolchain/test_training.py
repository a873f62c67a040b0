"""Mixed precision, checkpointing, torch.func, second derivatives and adapters."""

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import maskedlayers as ml
from maskedlayers.functional import next_token_loss
from tests.cases import CASES, DOCUMENTS, MASKS, alone, close, each_case, poison, results

HOLES = MASKS["holes"]


@each_case()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_stays_close_and_keeps_the_padding_zero(case, dtype, path, device):
    layer, mask = case.build().to(device), HOLES.to(device)
    x = poison(case.input(mask).to(device), mask)
    found = results(torch.autocast(device, dtype)(lambda x: layer(x, mask)), layer, x)
    assert all(tensor.isfinite().all() for tensor in found.values())
    close(found["out"], layer(x, mask), 8 * torch.finfo(dtype).eps)
    assert not found["out"][2].any()


@pytest.mark.parametrize("name", ["gpt", "llama_block"])
@torch.no_grad()
def test_a_cache_works_under_autocast(name, path):
    layer, x, cache = CASES[name].build(), CASES[name].input(HOLES), ml.KVCache()
    with torch.autocast("cpu", torch.bfloat16):
        chunks = zip(x.split(2, 1), HOLES.split(2, 1), strict=True)
        close(torch.cat([layer(*chunk, cache=cache) for chunk in chunks], 1), layer(x, HOLES), 0.05)


@each_case()
def test_checkpointing_gives_the_same_gradients(case, path):
    layer, x = case.build(), poison(case.input(HOLES), HOLES)
    found = results(lambda x: checkpoint(layer, x, HOLES, use_reentrant=False), layer, x)
    close(found, results(lambda x: layer(x, HOLES), layer, x), 1e-6)


@pytest.mark.parametrize("name", ["gpt", "encoder", "stack"])
@pytest.mark.parametrize(
    "kinds", [(ml.EncoderBlock, ml.DecoderBlock), (ml.MaskedLayer, nn.LayerNorm)]
)
def test_single_layers_inside_a_model_can_be_checkpointed(name, kinds, path):
    model, x = CASES[name].build(), poison(CASES[name].input(HOLES), HOLES)
    expected = results(lambda x: model(x, HOLES), model, x)
    apply_activation_checkpointing(model, check_fn=lambda part: isinstance(part, kinds))
    close(list(results(lambda x: model(x, HOLES), model, x).values()), list(expected.values()))


@each_case(lambda case: case.compiles)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients(case):
    layer, x = case.build().eval(), poison(case.input(HOLES), HOLES)

    def loss(parameters, x, mask):
        return torch.func.functional_call(layer, parameters, (x[None], mask[None])).sin().sum()

    parameters = dict(layer.named_parameters())
    gradient = torch.func.grad(loss, argnums=0 if parameters else 1)
    found = torch.vmap(gradient, in_dims=(None, 0, 0))(parameters, x, HOLES.long())
    for row in range(len(x)):
        own = x[row : row + 1].requires_grad_(not parameters)
        total = alone(layer, own, HOLES[row : row + 1]).sin().sum()
        expected = torch.autograd.grad(total, list(parameters.values()) or own)
        actual = [g[row] for g in found.values()] if parameters else [found[row : row + 1]]
        close(actual, list(expected))


def test_values_are_checked_under_vmap():
    pool, x = ml.MaskedMeanPool(), torch.randn(5, 1, 7, 8)
    with pytest.raises(ValueError, match="got 2"):
        torch.vmap(pool)(x, HOLES[:, None] * 2)


@each_case(lambda case: not case.ids)
def test_second_derivatives(case, path):
    layer, x = case.build().double(), case.input(HOLES).double().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):  # As for torch's layers: the fused kernel has none.
        assert torch.autograd.gradgradcheck(lambda x: layer(x, HOLES), x, fast_mode=True)


def test_lora_attaches_by_name_and_trains(path, monkeypatch):
    # With a GPU, Adam would believe the capture that the static path pretends, and refuse to step.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model, tokens = CASES["gpt"].build(), CASES["gpt"].input(HOLES)
    before = model(tokens, HOLES)
    targets = ["q_proj", "k_proj", "v_proj", "out_proj", "up_proj", "down_proj"]
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))
    close(tuned(tokens, HOLES), before, 1e-6)
    trained = [p for p in tuned.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        (loss := next_token_loss(tuned(tokens, HOLES), tokens, HOLES)).backward()
        optimizer.step()
    assert len(trained) == 24
    assert all(p.grad.any() for p in trained)
    assert loss < 0.9 * next_token_loss(before, tokens, HOLES)
    after, text = tuned(tokens, HOLES), ml.generate(tuned, tokens, max_new_tokens=3)
    merged = tuned.merge_and_unload()
    close((merged(tokens, HOLES), ml.generate(merged, tokens, max_new_tokens=3)), (after, text))


@each_case(lambda case: any(type(part) is nn.Linear for part in case.make().modules()))
def test_lora_reaches_every_linear_layer(case):
    layer, x = case.build(), poison(case.input(HOLES), HOLES)
    names = [name for name, part in layer.named_modules() if type(part) is nn.Linear]
    tuned = peft.get_peft_model(
        layer, peft.LoraConfig(target_modules=names, init_lora_weights=False)
    )
    found = results(lambda x: tuned(x, HOLES), tuned, x)
    assert sum("lora" in name and bool(g.any()) for name, g in found.items()) == 2 * len(names)
    close(found["out"], alone(layer, x, HOLES))


def test_peft_can_train_whole_layers_of_a_stack_and_refuses_our_convolution():
    def stack():
        conv = ml.MaskedConv1d(8, 8, 3)
        return ml.MaskedSequential(conv, nn.Linear(8, 8), ml.MaskedAttentionPool(8), nn.ReLU())

    model, x = stack(), torch.randn(5, 7, 8)
    before = model(x, HOLES)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["1"], modules_to_save=["2"]))
    close(tuned(x, HOLES), before)
    with pytest.raises(ValueError, match="not supported"):
        peft.get_peft_model(stack(), peft.LoraConfig(target_modules=["0"]))


@pytest.mark.parametrize("kind", [peft.LoraConfig, peft.IA3Config, peft.VeraConfig])
def test_an_adapter_on_a_linear_layer_of_a_stack_skips_the_padding(kind):
    options = {"feedforward_modules": []} if kind is peft.IA3Config else {}
    stack, x, seen = ml.MaskedSequential(nn.Linear(8, 8)), torch.randn(5, 7, 8), []
    tuned = peft.get_peft_model(stack, kind(target_modules=["0"], **options))
    with nn.modules.module.register_module_forward_pre_hook(
        lambda part, args: seen.append(args[0].shape) if type(part) is nn.Linear else None
    ):
        tuned(x, HOLES)
    assert {shape[:2] for shape in seen} == {(1, int(HOLES.sum()))}


def test_pools_have_forward_derivatives():
    x = torch.randn(5, 7, 8).double().requires_grad_()
    pool = ml.MaskedStatsPool()
    assert torch.autograd.gradcheck(
        lambda x: pool(x, HOLES), x, check_forward_ad=True, fast_mode=True
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_works_with_documents_and_dropout(reentrant):
    block, ids = ml.DecoderBlock(8, 2, dropout=0.3), DOCUMENTS["gaps"]
    x, layout, found = (
        torch.randn(4, 7, 8, requires_grad=True),
        ml.Layout(ids != 0, documents=ids),
        [],
    )
    for run in (block, lambda *args: checkpoint(block, *args, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(x, layout).sin().sum().backward()
        found.append([t.grad for t in (x, *block.parameters())])
        x.grad = None
        block.zero_grad()
    close(*found)
