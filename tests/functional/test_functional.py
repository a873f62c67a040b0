import math

import pytest
import torch
import torch.nn.functional as F

from maskedlayers import functional as mf
from maskedlayers import token_positions
from tests.cases import MASKS, close, poison

pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.parametrize(
    ("pool", "values", "mask", "expected"),
    [
        (mf.masked_mean, [2, 4, 9], [1, 1, 0], [3]),
        (mf.masked_sum, [2, 4, 9], [1, 0, 1], [11]),
        (mf.masked_max, [-3, -1, 0], [1, 1, 0], [-1]),
        (mf.masked_max, [-math.inf, 0], [1, 0], [-math.inf]),
        (mf.masked_first, [7, 8, 9], [0, 1, 1], [8]),
        (mf.masked_first, [7, 8, 9], [0, 0, 1], [9]),
        (mf.masked_first, [7, 8, 9], [1, 1, 1], [7]),
        (mf.masked_last, [7, 8, 9], [0, 1, 1], [9]),
        (mf.masked_last, [7, 8, 9], [0, 0, 1], [9]),
        (mf.masked_last, [7, 8, 9], [1, 1, 0], [8]),
        (mf.masked_stats, [5], [1], [5, 0]),
        (mf.masked_stats, [10001, 10005, 0], [1, 1, 0], [10003, 2]),
    ],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_pools_give_the_values_worked_out_on_paper(pool, values, mask, expected, gradients):
    x = torch.tensor(values, dtype=torch.float32).reshape(1, -1, 1).requires_grad_(gradients)
    out = pool(x, torch.tensor([mask]))
    assert out.tolist() == [expected]
    assert not gradients or torch.autograd.grad(out.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "length", "value"),
    [(torch.float16, 1024, 100), (torch.bfloat16, 4096, 1), (torch.float32, 1_000_000, 100.1)],
)
def test_a_long_mean_neither_overflows_nor_drifts(dtype, length, value):
    x, mask = torch.full((1, length + 1, 2), value, dtype=dtype), torch.arange(length + 1) > 0
    torch.testing.assert_close(mf.masked_mean(x, mask[None]), x[:, 0], rtol=1e-5, atol=0)


def test_pools_agree_with_sentence_transformers():
    from sentence_transformers.sentence_transformer.modules import Pooling

    modes = {"mean": mf.masked_mean, "max": mf.masked_max}
    modes |= {"cls": mf.masked_first, "lasttoken": mf.masked_last}
    for mask in (MASKS["right"], MASKS["left"]):
        x = torch.randn(*mask.shape, 4)
        for mode, pool in modes.items():
            features = {"token_embeddings": x.clone(), "attention_mask": mask.long()}
            close(pool(x, mask), Pooling(4, mode)(features)["sentence_embedding"], 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_masked_softmax_ignores_what_is_masked(dtype):
    scores = torch.tensor([[0, 0, math.nan], [math.inf, 1, 2]], dtype=dtype, requires_grad=True)
    weights = mf.masked_softmax(scores, torch.tensor([[1, 1, 0], [0, 0, 0]]))
    assert (weights.tolist(), weights.dtype) == ([[0.5, 0.5, 0], [0, 0, 0]], dtype)
    weights[:, 0].sum().backward()
    assert scores.grad.tolist() == [[0.25, -0.25, 0], [0, 0, 0]]


def test_masked_softmax_broadcasts_only_a_mask_of_the_same_rank():
    scores, mask = torch.randn(3, 3), torch.tensor([True, False, True])
    close(mf.masked_softmax(scores, mask[:, None], dim=0)[mask], scores[mask].softmax(0))
    for wrong in (mask, mask[None, :2]):
        with pytest.raises(ValueError, match="does not fit"):
            mf.masked_softmax(scores, wrong)


@pytest.mark.parametrize(
    ("tokens", "mask", "target_mask", "predictors"),
    [
        ([5, 2, 2], [1, 1, 0], None, {1: 0}),
        ([-100, 3, 4], [0, 1, 1], None, {2: 1}),
        ([3, -100, 4], [1, 0, 1], None, {2: 0}),
        ([1, 3, 1, 4], [1, 1, 1, 1], [0, 1, 0, 1], {1: 0, 3: 2}),
        ([1, 3, 1], [1, 1, 0], [1, 0, 1], {}),
        ([], [], None, {}),
    ],
)
def test_each_target_is_predicted_by_the_real_token_before(tokens, mask, target_mask, predictors):
    logits = torch.randn(1, len(tokens), 6, requires_grad=True)
    expected = torch.zeros(1, len(tokens))
    for target, source in predictors.items():
        expected[0, target] = -logits[0, source].log_softmax(0)[tokens[target]].item()
    arguments = (logits, torch.tensor([tokens], dtype=torch.long), torch.tensor([mask]))
    options = {"target_mask": target_mask and torch.tensor([target_mask])}
    close(mf.next_token_loss(*arguments, **options, reduction="none"), expected)
    mean = mf.next_token_loss(*arguments, **options)
    close(mean, expected.sum() / max(len(predictors), 1))
    mean.backward()
    assert logits.grad[0].any(1).nonzero().flatten().tolist() == list(predictors.values())


def test_summed_losses_accumulate_to_the_mean_over_all_rows():
    mask = MASKS["holes"]
    logits, tokens = torch.randn(*mask.shape, 6), torch.randint(6, mask.shape)
    rows = zip(logits, tokens, mask, strict=True)
    expected = torch.cat(
        [F.cross_entropy(x[m][:-1], t[m][1:], reduction="none") for x, t, m in rows]
    )
    batch = (poison(logits, mask), poison(tokens, mask), mask)
    halves = zip(*(tensor.chunk(2) for tensor in batch), strict=True)
    total = sum(mf.next_token_loss(*half, reduction="sum") for half in halves)
    close(total / (token_positions(mask) > 0).sum(), expected.mean())
    close(mf.next_token_loss(*batch), expected.mean())


def test_a_half_precision_sum_of_losses_does_not_overflow():
    logits, tokens = torch.zeros(1, 100_001, 4).half(), torch.zeros(1, 100_001, dtype=torch.long)
    close(mf.next_token_loss(logits, tokens, reduction="sum").item(), 100_000 * math.log(4))


def test_the_loss_refuses_bad_input():
    logits, tokens = torch.randn(1, 3, 6), torch.tensor([[1, 2, -100]])
    with pytest.raises(ValueError, match=r"got -100.*target_mask"):
        mf.next_token_loss(logits, tokens)
    with pytest.raises(ValueError, match="unshifted"):
        mf.next_token_loss(logits[:, :-1], tokens)
    with pytest.raises(ValueError, match="target_mask must be"):
        mf.next_token_loss(logits, tokens, target_mask=torch.ones(1, 2))
    with pytest.raises(ValueError, match="'avg'"):
        mf.next_token_loss(logits, tokens, reduction="avg")
