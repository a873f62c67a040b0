import operator
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import maskedlayers as ml
from maskedlayers.testing import check_padding
from tests.cases import MASKS, UnitLength, close

HOLES = MASKS["holes"]


class SneakyLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(1)


def classifier():
    return ml.MaskedSequential(
        nn.Linear(8, 8), ml.EncoderBlock(8, 2), ml.MaskedMeanPool(), nn.BatchNorm1d(8), nn.ReLU()
    ).eval()


def test_slices_compose_to_the_whole():
    model, x = classifier(), torch.randn(5, 7, 8)
    assert [type(model[:2]), type(model[3:])] == [ml.MaskedSequential, nn.Sequential]
    close(model[3:](model[1:3](model[:1](x, HOLES), HOLES)), model(x, HOLES))
    close((model[:2] + model[2:])(x, HOLES), model(x, HOLES))
    assert repr(model) == "Masked" + repr(nn.Sequential(*model))


def test_editing_keeps_every_layer_and_the_mask():
    a, b, c = (ml.FeedForward(8) for _ in range(3))
    assert list(ml.MaskedSequential(a, b)[1:].append(c)) == [b, c]
    assert list(ml.MaskedSequential(a).insert(0, b).extend([c])) == [b, a, c]
    assert ml.MaskedSequential(OrderedDict(first=a)).first is a
    residual = ml.Residual(a)
    for joined, layers in [
        (ml.MaskedSequential(a) * 2, [a, a]),
        (nn.Sequential(b) + ml.MaskedSequential(a), [b, a]),
        (residual + ml.MaskedSequential(b), [residual, b]),
        (operator.iadd(residual, ml.MaskedSequential(b)), [residual, b]),
        (operator.imul(residual, 2), [residual, residual]),
    ]:
        assert (type(joined), list(joined)) == (ml.MaskedSequential, layers)


@pytest.mark.parametrize(
    ("module", "fix"),
    [
        (nn.Conv1d(8, 8, 3), "MaskedConv1d"),
        (nn.BatchNorm1d(8), "MaskedBatchNorm"),
        (nn.GroupNorm(2, 8), "MaskedGroupNorm"),
        (nn.LSTM(8, 8), "MaskedRNN"),
        (nn.Sequential(nn.ReLU(), nn.Conv1d(8, 8, 3)), "MaskedConv1d"),
        (nn.Sequential(ml.FeedForward(8)), "without its mask"),
        (nn.LayerNorm((7, 8)), "Tokenwise"),
        (nn.Softmax(dim=1), "Tokenwise"),
        (SneakyLinear(8, 8), "MaskedLayer"),
        (UnitLength(), "Tokenwise"),
        (torch.relu, "nn.Module instance"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_module_that_may_mix_tokens_is_refused_however_it_is_added(module, fix):
    model = ml.MaskedSequential(nn.ReLU())
    for add in (
        ml.MaskedSequential,
        model.append,
        lambda m: model.extend([nn.Tanh(), m]),
        lambda m: model.insert(0, m),
        lambda m: model.__setitem__(0, m),
    ):
        with pytest.raises(TypeError, match=fix):
            add(module)
    assert [type(layer) for layer in model] == [nn.ReLU]


def test_a_pool_cannot_be_removed_from_before_a_module_that_needs_it():
    model = classifier()
    with pytest.raises(TypeError, match="MaskedBatchNorm"):
        del model[2]
    assert len(model) == 5


def test_a_module_slipped_in_by_assignment_is_refused_when_it_runs():
    model = ml.MaskedSequential()
    model.conv = nn.Conv1d(7, 7, 1)
    with pytest.raises(TypeError, match="MaskedConv1d"):
        model(torch.randn(5, 7, 8), HOLES)


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, lambda m: torch.compile(m, backend="eager")])
def test_wrapped_layers_still_get_their_mask(wrap):
    layers = [nn.Linear(8, 8), ml.MaskedConv1d(8, 8, 3, 2), ml.MaskedMeanPool(), nn.Linear(8, 2)]
    x = torch.randn(5, 7, 8)
    wrapped = ml.MaskedSequential(*map(wrap, layers))
    close(wrapped(x, HOLES), ml.MaskedSequential(*layers)(x, HOLES))


@pytest.mark.parametrize("make", [ml.MaskedSequential, ml.Tokenwise, ml.Residual])
@pytest.mark.parametrize("mask", [None, HOLES])
def test_an_in_place_module_does_not_touch_the_input(make, mask, path):
    x = -torch.ones(5, 7, 8)
    make(nn.ReLU(inplace=True))(x, mask)
    assert x.eq(-1).all()


@pytest.mark.parametrize("make", [ml.MaskedSequential, ml.Tokenwise])
def test_torchs_embedding_goes_in_as_it_is(make, path):
    check_padding(make(nn.Embedding(9, 4)), torch.randint(9, (5, 7)), HOLES, strict=True)


def test_tokenwise_refuses_what_is_not():
    with pytest.raises(TypeError, match="MaskedBatchNorm"):
        ml.Tokenwise(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    with pytest.raises(ValueError, match="one entry for each token"):
        ml.Tokenwise(nn.Flatten(0))(torch.randn(2, 3, 4))


def test_a_stack_reports_the_mask_after_its_strides():
    inner = ml.MaskedSequential(ml.MaskedConv1d(8, 8, 3, 2, 1), nn.ReLU())
    model = ml.MaskedSequential(inner, ml.MaskedConv1d(8, 8, 2))
    assert model.output_mask(HOLES.long()).sum(1).tolist() == [2, 1, 0, 1, 3]


def test_residual_refuses_a_branch_that_does_not_line_up():
    x = torch.randn(5, 7, 8)
    for branch in (nn.Linear(8, 1), ml.MaskedConv1d(8, 8, 7)):  # Both would broadcast.
        with pytest.raises(ValueError, match="cannot add"):
            ml.Residual(branch)(x, HOLES)
    with pytest.raises(ValueError, match="changes a sequence's length"):  # Short rows are lost.
        ml.Residual(ml.MaskedConv1d(8, 8, 5), ml.MaskedConv1d(8, 8, 1, padding=2))(x, HOLES)
    with pytest.raises(TypeError, match="ends the time axis"):
        ml.Residual(ml.MaskedMeanPool())


def test_a_lazy_linear_layer_goes_in_as_it_is():
    assert ml.MaskedSequential(nn.LazyLinear(4))(torch.randn(5, 7, 8), HOLES).shape == (5, 7, 4)
