import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import ctc_loss, masked_loss, masked_softmax, next_token_loss
from tests.cases import MASKS, close, poison

pytestmark = pytest.mark.usefixtures("path")
HOLES = MASKS["holes"]


def test_squared_error_on_paper():
    prediction = torch.ones(1, 2, requires_grad=True)
    loss = masked_loss(
        F.mse_loss, prediction, torch.tensor([[0, torch.nan]]), torch.tensor([[1, 0]])
    )
    assert (loss.item(), torch.autograd.grad(loss, prediction)[0].tolist()) == (1, [[2, 0]])


@pytest.mark.parametrize(
    "loss", [F.l1_loss, F.binary_cross_entropy, nn.MSELoss(reduction="none"), F.cross_entropy]
)
@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_masked_loss_is_the_loss_of_the_selected_values(loss, missing, reduction):
    classes = loss is F.cross_entropy
    prediction = torch.rand(5, 7, 3, 4) if classes else torch.rand(5, 7, 3)
    target = torch.randint(4, (5, 7, 3)) if classes else torch.rand(5, 7, 3)
    whole = torch.rand(5, 7, 3) < 0.5 if missing else HOLES[..., None].expand(5, 7, 3)
    prediction[~whole], target[~whole] = torch.nan, -100 if classes else torch.nan
    prediction.requires_grad_()
    options = {} if isinstance(loss, nn.Module) else {"reduction": "none"}
    each = loss(prediction[whole], target[whole], **options)
    placed = torch.zeros(5, 7, 3).index_put((whole,), each)
    expected = {"mean": each.mean(), "sum": each.sum(), "none": placed}[reduction]
    found = masked_loss(loss, prediction, target, whole if missing else HOLES, reduction=reduction)
    close(*((out, torch.autograd.grad(out.sum(), prediction)) for out in (found, expected)))


def test_with_nothing_to_score_the_loss_is_zero():
    x = torch.full((2, 3, 4), torch.nan, requires_grad=True)
    loss = masked_loss(F.mse_loss, x, x.detach(), torch.zeros(2, 3))
    assert loss == 0
    assert not torch.autograd.grad(loss, x)[0].any()


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        (F.mse_loss, torch.zeros(2, 3), "would broadcast"),
        (nn.MSELoss(), torch.zeros(2, 3, 4), "a value for each token"),
        (F.cross_entropy, torch.full((2, 3), -100), "got -100"),
    ],
)
def test_a_loss_that_would_go_wrong_is_refused(loss, target, message):
    with pytest.raises(ValueError, match=message):
        masked_loss(loss, torch.zeros(2, 3, 4), target, None)


def test_off_the_cpu_a_target_of_minus_100_becomes_one_that_the_kernel_refuses(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with pytest.raises(IndexError, match="out of bounds"):
        next_token_loss(torch.zeros(1, 3, 5), torch.tensor([[1, -100, 2]]))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ctc_is_torchs_on_each_row_however_it_is_padded(reduction):
    scores = poison(torch.randn(5, 7, 6), HOLES).requires_grad_()
    labels, marked = ml.pad_batch([[1, 1, 2], [3], [], [4, 5], [2, 3, 2]], value=-1, side="left")
    log_probs = ml.zero_padding(scores, HOLES).log_softmax(-1)
    rows, _ = ml.pad_batch(log_probs[HOLES].split(HOLES.sum(1).tolist()))
    expected = F.ctc_loss(
        rows.transpose(0, 1), labels[marked], HOLES.sum(1), marked.sum(1), 0, reduction
    )
    found = ctc_loss(poison(log_probs, HOLES), labels, HOLES, marked, reduction=reduction)
    close(
        *(
            (out, torch.autograd.grad(out.sum(), scores, retain_graph=True))
            for out in (found, expected)
        )
    )
    with pytest.raises(ValueError, match="is the blank"):
        ctc_loss(log_probs, labels.clamp(min=0), HOLES)


@pytest.mark.parametrize("mask", [None, torch.tensor([[1, 1, 0]])])
def test_softmax_over_blocked_scores_is_zero(mask):
    scores = torch.full((1, 3), -torch.inf, requires_grad=True)
    weights = masked_softmax(scores, mask)
    assert not weights.any()
    assert not torch.autograd.grad(weights.sum(), scores)[0].any()


def test_soft_labels_have_their_classes_last_too():
    scores, ids = torch.randn(5, 7, 2, 4), torch.randint(4, (5, 7, 2))
    soft = masked_loss(F.cross_entropy, scores, F.one_hot(ids, 4).float(), HOLES)
    close(soft, F.cross_entropy(scores[HOLES].flatten(0, 1), ids[HOLES].flatten()))


def test_the_gradient_of_ctc_on_paper():
    log_probs = torch.tensor([[[0.5, 0.5]]]).log().requires_grad_()
    ctc_loss(log_probs, torch.tensor([[1]])).backward()
    close(log_probs.grad.flatten().tolist(), [0, -1], 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_the_gradient_of_ctc_is_its_slope_without_a_log_softmax(reduction, zero_infinity):
    mask, scores = HOLES[:4, :5], torch.randn(4, 5, 3).double().requires_grad_()
    labels, marked = ml.pad_batch([[1, 2], [2, 2] if zero_infinity else [2], [], [1]], value=-1)
    options = {"reduction": reduction, "zero_infinity": zero_infinity}
    assert torch.autograd.gradcheck(
        lambda scores: ctc_loss(poison(scores, mask), labels, mask, marked, **options), scores
    )
