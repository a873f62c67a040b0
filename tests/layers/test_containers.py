import inspect
import operator
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import maskedlayers as ml
from maskedlayers.testing import check_padding
from tests.cases import MASKS, UnitLength, alone, close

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
        (nn.Sequential(ml.SelfAttention(8, 2)), "without its mask"),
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


class Impostor(nn.Module):
    """Has a child with the name that peft uses."""

    def __init__(self):
        super().__init__()
        self.base_layer, self.conv = nn.Linear(8, 8), nn.Conv1d(8, 8, 3, padding=1)


@pytest.mark.parametrize(
    ("module", "fix"),
    [
        (Impostor(), "MaskedConv1d"),
        (nn.Embedding(5, 4, scale_grad_by_freq=True), "Turn it off"),
        (nn.Dropout1d(), r"Sequencewise\(module, channels_first=True\)"),
        (nn.MaxPool1d(2), "MaskedMaxPool1d"),
        (nn.ConvTranspose1d(8, 8, 2), "channels_first=True, output_length"),
        (nn.Softmax(dim=0), "dim=-1"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_no_container_admits_a_leak_or_advises_one(module, fix):
    block, feed_forward = ml.EncoderBlock(8, 2), ml.FeedForward(8)
    for add in (
        ml.MaskedSequential,
        ml.Tokenwise,
        lambda m: setattr(block, "attention_norm", m),
        lambda m: block.add_module("feed_forward_dropout", m),
        lambda m: setattr(feed_forward, "activation", m),
    ):
        with pytest.raises(TypeError, match=fix):
            add(module)


@pytest.mark.parametrize("make", [ml.Residual, lambda m: ml.EncoderBlock(8, 2, feed_forward=m)])
def test_a_branch_that_moves_tokens_to_other_slots_still_lines_up(make, path):
    branch = ml.MaskedSequential(*(ml.MaskedConv1d(8, 8, 4, padding=n) for n in (2, 1)))
    layer, x = make(branch), torch.randn(5, 7, 8)
    close(layer(x, HOLES), alone(layer, x, HOLES))


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantized_stack_runs(path):
    model, x = classifier(), torch.randn(5, 7, 8)
    close(torch.ao.quantization.quantize_dynamic(model)(x, HOLES), model(x, HOLES), 0.1)


def test_initialisers_find_our_twins_of_torchs_layers():
    model = ml.MaskedSequential(
        ml.TokenEmbedding(5, 8),
        ml.LearnedPositions(4, 8),
        ml.MaskedConv1d(8, 8, 1),
        ml.MaskedBatchNorm(8),
    )
    for part in model.modules():
        if isinstance(part, nn.Embedding | nn.Conv1d | nn.BatchNorm1d):
            nn.init.constant_(part.weight, 7)
    assert all(part.weight.eq(7).all() for part in model)
    assert (model[0].num_embeddings, model[0].embedding_dim, model[0].padding_idx) == (5, 8, None)


def test_tokenwise_takes_a_convolution_over_each_tokens_own_image():
    cnn = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.Flatten())
    x = torch.randn(5, 7, 8)
    close(ml.Tokenwise(cnn)(x, HOLES)[HOLES], cnn(x[HOLES]))


def test_a_layer_that_a_tool_slips_in_is_refused_when_it_runs():
    stack = ml.MaskedSequential(nn.Identity())
    stack._modules["0"] = nn.Conv1d(3, 3, 1)
    with pytest.raises(TypeError, match="MaskedConv1d"):
        stack(torch.randn(2, 3, 3), ml.lengths_to_mask([3, 1]))


class LikeTorchsLayer(ml.MaskedLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None):
        return ml.zero_padding(src, ~src_key_padding_mask)


class LikeTorchsAttention(ml.MaskedLayer):
    def forward(self, x, key_padding_mask=None):
        return ml.zero_padding(x, ~key_padding_mask)


@pytest.mark.parametrize("kind", [LikeTorchsLayer, LikeTorchsAttention])
def test_a_stack_refuses_a_mask_that_is_named_for_the_padding(kind):
    layer, x = kind(), torch.randn(5, 7, 8)
    name = list(inspect.signature(layer.forward).parameters)[-1]
    close(layer(x, **{name: ~HOLES}), ml.zero_padding(x, HOLES))
    for build in (ml.MaskedSequential, lambda part: ml.EncoderBlock(8, attention=part)):
        with pytest.raises(TypeError, match=f"invert it: {name}=~"):
            build(layer)
    stack = ml.MaskedSequential(ml.FeedForward(8))
    stack[0].forward = layer.forward
    with pytest.raises(TypeError, match="invert it"):
        stack(x, HOLES)
