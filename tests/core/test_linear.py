import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.core import linear
from tests.cases import close


@pytest.mark.parametrize("tokens", [0, 1, 4, 5, 64, 65, 900])
@pytest.mark.parametrize(("size", "bias"), [(512, True), (500, False), (40, True)])
@torch.no_grad()
def test_every_form_of_the_product_is_the_product(tokens, size, bias, monkeypatch):
    monkeypatch.setattr(linear, "_AMD_WITH_AVX512", True)
    layer, x = nn.Linear(140_000 // size, size, bias), torch.randn(tokens, 140_000 // size)
    close(linear.apply_linear(layer, x), layer.double()(x.double()))


@torch.no_grad()
def test_a_linear_layer_that_somebody_watches_is_called():
    layer, calls = ml.FeedForward(256), []
    layer.up_proj.register_forward_hook(lambda *_: calls.append("own"))
    layer(torch.randn(1, 1, 256))
    with nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(m)):
        layer(torch.randn(1, 1, 256))
    assert calls[0] == "own"
    assert layer.down_proj in calls
