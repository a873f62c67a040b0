import pytest
import torch
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close, needs_jit, poison

HOLES = MASKS["holes"]


@pytest.mark.parametrize("kind", [nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU])
@pytest.mark.parametrize("dim", [0, -2])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda last: last,
        lambda last: nn.Sequential(nn.Linear(2, 2), last),
        lambda last: nn.Sequential(nn.Sequential(nn.ReLU(), nn.Sequential(last))),
        lambda last: nn.Sequential(nn.Unflatten(1, (1, 2)), nn.Flatten(), last),
    ],
    ids=["bare", "second", "nested", "flattened again"],
)
def test_a_module_that_works_along_the_tokens_is_refused(kind, dim, wrap):
    with pytest.raises(TypeError, match="mixes tokens"):
        ml.Tokenwise(wrap(kind(dim)))
    with pytest.raises(TypeError, match="mixes tokens"):
        ml.FeedForward(2, activation=wrap(kind(dim)))


def test_after_an_unflatten_the_axis_before_the_last_belongs_to_a_token():
    parts = nn.Linear(8, 6), nn.Unflatten(-1, (3, 2)), nn.Softmax(-2), nn.Flatten()
    x = poison(torch.randn(5, 7, 8), HOLES)
    expected = parts[0](x[HOLES]).view(-1, 3, 2).softmax(1).flatten(1)
    close(ml.Tokenwise(nn.Sequential(*parts))(x, HOLES)[HOLES], expected)
    with pytest.raises(TypeError, match="mixes tokens"):
        ml.Tokenwise(nn.Sequential(*parts[:2], nn.Softmax(-3)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("traced", [False, True], ids=["script", "trace"])
@needs_jit
def test_a_stack_refuses_torchscript_with_a_fix_that_works(traced):
    plain, x = nn.Linear(8, 8), poison(torch.randn(5, 7, 8), HOLES)
    module = torch.jit.trace(plain, torch.ones(3, 8)) if traced else torch.jit.script(plain)
    with pytest.raises(TypeError, match="Tokenwise"):
        ml.MaskedSequential(module)
    close(ml.MaskedSequential(ml.Tokenwise(module))(x, HOLES)[HOLES], plain(x[HOLES]))


@pytest.mark.parametrize("kind", [ml.FeedForward, ml.GatedFeedForward])
def test_a_feed_forward_takes_a_list_of_tokens_and_may_be_an_expert(kind):
    class WithMask(kind):
        def forward(self, x, mask=None):
            return super().forward(x, mask)

    layer, x, mask = kind(512), torch.randn(2, 3, 512), ml.lengths_to_mask([3, 1])
    torch.testing.assert_close(ml.Tokenwise(nn.Sequential(layer))(x, mask), layer(x, mask))
    with torch.no_grad():
        assert layer(x[0, :0]).shape == (0, 512)  # An expert that no token has chosen
    with pytest.raises(ValueError, match="width of 5"):
        layer(x[0, :, :5])
    with pytest.raises(TypeError, match="without its mask"):
        ml.Tokenwise(WithMask(8))
