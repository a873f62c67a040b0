import pytest
import torch
from torch import nn

import maskedlayers as ml
from tests.cases import close


@pytest.mark.parametrize("vocab_size", [4096, 5003])
@pytest.mark.parametrize("time", [0, 1, 7, 100])
@torch.no_grad()
def test_the_tied_head_is_a_product_with_the_embedding(vocab_size, time):
    embedding, x = ml.TokenEmbedding(vocab_size, 8), torch.randn(2, time, 8)
    close(embedding.logits(x), x.double() @ embedding.weight.double().T, 1e-5)


@pytest.mark.parametrize("options", [{"padding_idx": 3}, {"padding_idx": -1}, {"sparse": True}])
@pytest.mark.parametrize("how", ["given", "set"])
def test_padding_idx_and_sparse_are_those_of_torch(options, how, path):
    twin, ours = nn.Embedding(5, 4, **options), ml.TokenEmbedding(5, 4, **options)
    assert ours.padding_idx == twin.padding_idx and repr(ours) == f"Token{twin}"
    assert ours.padding_idx is None or not ours.weight[ours.padding_idx].any()
    if how == "set":
        ours = ml.TokenEmbedding(5, 4)
        ours.padding_idx, ours.sparse = twin.padding_idx, twin.sparse
    ours.load_state_dict(twin.state_dict())
    tokens, mask = torch.tensor([[3, 4, 1], [3, 2, -100]]), ml.lengths_to_mask([3, 2])
    ours(tokens, mask).exp()[mask].sum().backward()
    twin(tokens[mask]).exp().sum().backward()
    assert ours.weight.grad.is_sparse == twin.sparse
    close(ours.weight.grad.to_dense(), twin.weight.grad.to_dense())


def test_options_that_cannot_hold_are_refused():
    for index in (5, -6):
        with pytest.raises(ValueError, match="padding_idx"):
            ml.TokenEmbedding(5, 4, padding_idx=index)
    embedding = ml.TokenEmbedding(5, 4)
    embedding.scale_grad_by_freq = True
    with pytest.raises(TypeError, match="Turn it off"):
        embedding(torch.tensor([[1]]))
