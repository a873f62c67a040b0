import torch

import maskedlayers as ml
from tests.cases import close


def test_the_attention_pool_is_a_softmax_weighted_mean():
    pool, x = ml.MaskedAttentionPool(4, hidden_dim=3).double(), torch.randn(6, 4).double()
    scores = (x @ pool.proj.weight.T + pool.proj.bias).tanh() @ pool.score.weight[0]
    close(pool(x[None])[0], scores.exp() @ x / scores.exp().sum(), 1e-12)
