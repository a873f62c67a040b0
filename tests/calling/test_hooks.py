"""A stack packs once, and nobody but our own layers sees the packed row."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.overrides import TorchFunctionMode

import maskedlayers as ml
from tests.calling.batches import (
    GAPS,
    each_storage,
    one_by_one,
    packed,
    stored,
    vectors,
)
from tests.cases import CASES, MASKS, close, hooked

HOLES = MASKS["holes"]


@pytest.mark.parametrize("documents", [False, True])
def test_hooks_see_the_users_shape_and_change_no_result(documents, path):
    model, x, seen = CASES["stack"].build().append(ml.FeedForward(8)), torch.randn(4, 7, 8), {}
    mask = packed() if documents else GAPS != 0
    expected = model(x, mask)
    for name, part in model.named_children():
        part.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args}))
    close(model(x, mask), expected)
    assert seen["0"][0].shape == seen["1"][0].shape == x.shape
    assert seen["4"][0].shape == seen["5"][0].shape == expected.shape
    assert isinstance(seen["1"][1], ml.Layout if documents else torch.Tensor)
    assert seen["3"][1].dtype == torch.bool


def test_hooks_inside_a_sequential_and_on_a_wrapper_see_the_users_shape():
    mlp, shapes = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), []
    model, x = (
        ml.MaskedSequential(mlp, checkpoint_wrapper(ml.EncoderBlock(8, 2))),
        torch.randn(5, 7, 8),
    )
    expected = model(x, HOLES)
    for part in (mlp[1], model[1]):
        part.register_forward_hook(lambda _, args, out: shapes.append(out.shape))
    close(model(x, HOLES), expected)
    assert shapes == [x.shape] * 2


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["attention_norm", "attention", "feed_forward_dropout"])
def test_a_hook_on_a_blocks_part_may_mix_along_time(name, side, path):
    block, sequences = ml.EncoderBlock(8, 2).eval(), vectors(8)
    plain = one_by_one(block, sequences)
    hooked(getattr(block, name))  # A new norm has no bias, so its padding stays zero.
    x, mask = stored(sequences, side)
    out = ml.MaskedSequential(block)(x, mask)[mask]
    close(out, one_by_one(block, sequences))
    assert not torch.allclose(out, plain)


@pytest.mark.parametrize("target", ["instance", "class"])
def test_a_patch_on_one_of_torchs_modules_sees_the_users_shape(target, monkeypatch):
    tanh, sequences = nn.Tanh(), vectors(8)
    stack = ml.MaskedSequential(tanh)
    monkeypatch.setattr(
        tanh if target == "instance" else nn.Tanh, "forward", lambda *args: args[-1].cumsum(1)
    )
    x, mask = stored(sequences, "left")
    close(stack(x, mask)[mask], torch.cat([each.cumsum(0) for each in sequences]))


@each_storage
def test_a_stack_of_only_our_layers_packs_once(storage):
    moves = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.shape == x.shape:
                moves.append(out)
            return out

    stack = ml.MaskedSequential(
        nn.Linear(8, 8),
        ml.SinusoidalPositions(8),
        ml.EncoderBlock(8, 2, norm=ml.MaskedGroupNorm(2, 8)),
        ml.Residual(nn.LayerNorm(8), ml.MaskedSequential(ml.FeedForward(8))),
        ml.DecoderBlock(8, 2, norm_first=False),
    )
    x, mask = stored(vectors(8), storage)
    with Spy():
        out = stack(x, mask)
    assert [id(each) for each in moves] == [id(out)]


def test_a_pre_hook_on_a_wrapper_sees_the_users_shape():
    wrapper, shapes = checkpoint_wrapper(ml.FeedForward(8)), []
    wrapper.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    ml.MaskedSequential(wrapper)(torch.randn(5, 7, 8), HOLES)
    assert shapes == [(5, 7, 8)]


@pytest.mark.parametrize("kind", [ml.EncoderBlock, ml.SelfAttention, ml.FeedForward, nn.Module])
def test_a_stack_goes_through_a_call_that_was_patched_later(kind, monkeypatch):
    def call(self, *args, **kwargs):
        called.append(type(self))
        return own(self, *args, **kwargs)

    model, own, called = ml.MaskedSequential(ml.EncoderBlock(8, 2)), kind.__call__, []
    monkeypatch.setattr(kind, "__call__", call)
    model(torch.randn(5, 7, 8), HOLES)
    assert (ml.FeedForward if kind is nn.Module else kind) in called


def test_a_hook_on_all_modules_sees_each_layer_of_a_block():
    block, seen = ml.EncoderBlock(8, 2), []
    with nn.modules.module.register_module_forward_hook(lambda part, *_: seen.append(part)):
        ml.MaskedSequential(block)(torch.randn(5, 7, 8), HOLES)
    assert {block, block.attention, block.feed_forward} <= set(seen)
