import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.models import GPT
from maskedlayers.testing import LeakError, check_documents
from tests.testing.parts import Part

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DOCUMENTS = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 3], [0, 5, 5, 0, 5, 4, 4, 0], [0] * 8])


class Packed(nn.Module):
    """Plain torch, which takes the ids themselves."""

    def __init__(self, restarts, separates):
        super().__init__()
        self.restarts, self.separates = restarts, separates
        self.positions = nn.Embedding(8, 8)
        self.attention = nn.MultiheadAttention(8, 1, batch_first=True)

    def forward(self, x, documents):
        same = documents[:, :, None] == documents[:, None]
        real = (documents != 0)[:, None] | same
        x = x + self.positions((same if self.restarts else real).tril(-1).sum(-1))
        return self.attention(x, x, x, attn_mask=~(same if self.separates else real).tril())[0]


def with_ids(module, x, documents):
    return module(x, documents)


def test_a_right_model_in_plain_torch_passes():
    check_documents(Packed(True, True), torch.randn(3, 8, 8), DOCUMENTS, call=with_ids)


@pytest.mark.parametrize(
    ("restarts", "separates", "cause", "culprit"),
    [(True, False, "other documents", "attention"), (False, True, "place in its row", "positions")],
)
def test_a_document_that_is_not_on_its_own_is_caught(restarts, separates, cause, culprit):
    with pytest.raises(LeakError, match=cause) as caught:
        check_documents(Packed(restarts, separates), torch.randn(3, 8, 8), DOCUMENTS, call=with_ids)
    assert caught.value.culprit == culprit


@pytest.mark.parametrize(
    "make",
    [
        lambda: ml.EncoderBlock(8, 2),
        lambda: ml.MaskedBatchNorm(8),
        lambda: ml.MaskedSequential(ml.EncoderBlock(8, 2), ml.MaskedMeanPool(), nn.Linear(8, 8)),
        lambda: ml.MaskedSequential(ml.MaskedConv1d(8, 8, 3, 2, 1), ml.EncoderBlock(8, 2)),
        lambda: ml.MaskedConv1d(8, 8, 2),
    ],
    ids=["per token", "batch norm", "pooled", "strided", "shortened"],
)
@pytest.mark.parametrize("documents", [DOCUMENTS, torch.tensor([[1] * 5 + [2] * 3, [0] * 8])])
def test_our_layers_pass(make, documents):
    check_documents(make(), torch.randn(*documents.shape, 8), documents)


def test_a_gpt_passes_unless_it_is_given_the_mask_alone():
    model, tokens = GPT(20, 8, num_heads=2, num_layers=2), torch.randint(20, (3, 8))
    check_documents(model, tokens, DOCUMENTS)
    with pytest.raises(LeakError, match="No Layout was passed to the module itself"):
        check_documents(model, tokens, DOCUMENTS, call=lambda model, x, ids: model(x, ids != 0))


def test_a_leak_before_a_pool_is_named():
    parts = nn.ModuleList([nn.Softmax(dim=1), ml.MaskedMeanPool()])
    model = Part(lambda x, layout, parts: parts[1](parts[0](x), layout), parts)
    with pytest.raises(LeakError, match=r"'inner\.0'"):
        check_documents(model, torch.randn(3, 8, 8), DOCUMENTS)


@pytest.mark.parametrize(
    ("documents", "error", "message"),
    [
        (DOCUMENTS != 0, TypeError, "integer ids"),
        (DOCUMENTS.tolist(), TypeError, "integer ids"),
        (DOCUMENTS[:, :5], ValueError, r"documents must be \(batch, time\)"),
        (DOCUMENTS.clamp(max=1), ValueError, "two documents in a row"),
    ],
)
def test_bad_documents_are_refused(documents, error, message):
    with pytest.raises(error, match=message):
        check_documents(ml.EncoderBlock(8, 2), torch.randn(3, 8, 8), documents)


def test_one_vector_for_a_whole_row_is_refused():
    with pytest.raises(ValueError, match="one vector for each sequence"):
        check_documents(
            ml.MaskedMeanPool(), torch.randn(3, 8, 8), DOCUMENTS, call=lambda p, x, d: p(x, d != 0)
        )
