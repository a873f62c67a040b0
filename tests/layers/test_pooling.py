import sys

import pytest
import torch

import maskedlayers as ml
from tests.cases import close


def test_the_attention_pool_is_a_softmax_weighted_mean():
    pool, x = ml.MaskedAttentionPool(4, hidden_dim=3).double(), torch.randn(6, 4).double()
    scores = (x @ pool.proj.weight.T + pool.proj.bias).tanh() @ pool.score.weight[0]
    close(pool(x[None])[0], scores.exp() @ x / scores.exp().sum(), 1e-12)


@pytest.mark.parametrize("kind", [ml.MaskedMeanPool, ml.MaskedMaxPool])
def test_a_small_pool_makes_at_most_20_calls_inside_the_package(kind):
    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("maskedlayers."):
            calls.append(frame.f_code.co_name)

    pool, x, mask, calls = kind(), torch.randn(3, 12, 32), ml.lengths_to_mask([12, 3, 7]), []
    sys.setprofile(note)
    try:
        pool(x, mask)
    finally:
        sys.setprofile(None)
    assert 0 < len(calls) <= 20, calls
