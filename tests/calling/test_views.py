"""No layer returns a view, as FSDP2 loses its hook when one is edited in place."""

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.models import GPT
from tests.cases import CASES, MASKS, USERS, close, each_case

HOLES = MASKS["holes"]


@each_case()
@pytest.mark.parametrize("padding", ["full", "holes"])
def test_neither_a_hook_nor_the_caller_is_given_a_view(case, padding):
    layer, mask, seen = case.build(), MASKS[padding], []
    layer.register_forward_hook(lambda _, args, out: seen.append(out))
    out = layer(case.input(mask).requires_grad_(not case.ids), mask)
    assert seen[0] is out and out._base is None


@pytest.mark.parametrize("mask", [None, HOLES], ids=["full", "holes"])
def test_nor_is_any_other_result_a_view(mask):
    x, tokens = torch.randn(5, 7, 8, requires_grad=True), CASES["gpt"].input(HOLES)
    stacks = [(nn.Linear(8, 8),), (ml.MaskedMeanPool(), nn.Unflatten(1, (2, 4)))]
    outs = [ml.MaskedSequential(*layers)(x, mask) for layers in stacks]
    outs += [ml.MaskedStatsPool()(x[:, None], HOLES[:, None]), ml.zero_padding(x, ml.Layout(HOLES))]
    outs += [ml.MaskedRNN(nn.GRU(8, 8)).forward_with_state(x, mask)[0]]
    outs += [ml.SelfAttention(8, 2).attention_weights(x, mask)]
    for model in (CASES["gpt"].build(), USERS["copied_gpt"].build()):
        outs += [model.encode(tokens, mask), model.embedding.logits(x, mask)]
        outs += [model(tokens, mask, last_only=True)]
        outs += [model(tokens, mask, target_mask=tokens > 2, reduction="none")]
    assert [out._base is None for out in outs] == [True] * len(outs)


@pytest.mark.parametrize("mask", [None, HOLES], ids=["full", "holes"])
def test_an_edit_of_the_logits_gives_the_right_gradients(mask):
    model, tokens = GPT(11, 8, num_heads=2, num_layers=1), CASES["gpt"].input(HOLES)
    losses = model(tokens, mask).div_(0.7).sin().sum(), (model(tokens, mask) / 0.7).sin().sum()
    close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses), 1e-6)


def test_autograd_notices_an_edit_of_what_it_has_saved():
    out = ml.Tokenwise(nn.Sigmoid())(torch.randn(2, 3, 4, requires_grad=True))
    out *= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_view_of_a_parameter_stays_one():
    class Constant(ml.MaskedPool):
        def forward(self, x, mask=None):
            return weight[None]

    weight = nn.Parameter(torch.ones(3))
    with pytest.raises(RuntimeError, match="view of a leaf"):
        ml.MaskedSequential(Constant())(torch.ones(1, 2, 3)).mul_(2)
