import pytest
import torch

import maskedlayers as ml
from tests.cases import close


@pytest.mark.parametrize("vocab_size", [4096, 5003])
@pytest.mark.parametrize("time", [0, 1, 7, 100])
@torch.no_grad()
def test_the_tied_head_is_a_product_with_the_embedding(vocab_size, time):
    embedding, x = ml.TokenEmbedding(vocab_size, 8), torch.randn(2, time, 8)
    close(embedding.logits(x), x.double() @ embedding.weight.double().T, 1e-5)
