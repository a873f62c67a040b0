from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import (
    ctc_loss,
    masked_log_softmax,
    masked_loss,
    masked_softmax,
    next_token_loss,
)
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
        (nn.MSELoss(reduction="sum"), torch.zeros(2, 3, 4), "a value for each token"),
        (F.cross_entropy, torch.full((2, 3), -1), "got -1"),
        (nn.CrossEntropyLoss(ignore_index=0), torch.full((2, 3), -100), "got -100"),
        (lambda x, y: F.nll_loss(x, y, reduction="none"), torch.full((2, 3), -100), "got -100"),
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


WEIGHT = torch.tensor([0.1, 0.02, 0.3, 0.04])
OPTIONS = {
    "plain": {},
    "ignore 0": {"ignore_index": 0},
    "weights": {"weight": WEIGHT},
    "both": {"weight": WEIGHT, "ignore_index": 2},
}
FORMS = {
    "cross_entropy": lambda **options: partial(F.cross_entropy, **options),
    "smoothed": lambda **options: partial(F.cross_entropy, label_smoothing=0.2, **options),
    "nll_loss": lambda **options: partial(F.nll_loss, **options),
    "CrossEntropyLoss": nn.CrossEntropyLoss,
    "NLLLoss": nn.NLLLoss,
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)], ids=str)
def test_the_mean_over_class_ids_is_torchs(options, form, shape, device):
    options = {k: v.to(device) if k == "weight" else v for k, v in options.items()}
    logits, ids, loss = torch.randn(*shape, 4), torch.randint(4, shape), form(**options)
    ids[torch.rand(shape) < 0.2] = options.get("ignore_index", -100)
    logits[~HOLES], ids[~HOLES] = torch.nan, -7
    logits, ids, mask = logits.to(device).requires_grad_(), ids.to(device), HOLES.to(device)
    expected = loss(logits[mask].flatten(0, -2), ids[mask].flatten())
    found = masked_loss(loss, logits, ids, mask)
    close(*((out, torch.autograd.grad(out, logits)) for out in (found, expected)))
    assert getattr(loss, "reduction", "mean") == "mean"


def test_an_ignored_id_is_left_out_of_the_divisor():
    logits, ids = torch.zeros(1, 3, 4), torch.tensor([[1, 0, 2]])
    loss = partial(F.cross_entropy, ignore_index=0)
    close(masked_loss(loss, logits, ids, None), torch.tensor(4.0).log())


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_with_every_id_ignored_the_loss_is_zero_and_a_scored_nan_shows(weight):
    logits, loss = torch.randn(5, 7, 4, requires_grad=True), nn.CrossEntropyLoss(weight)
    nothing = masked_loss(loss, logits, torch.full((5, 7), -100), HOLES)
    assert nothing == 0 and not torch.autograd.grad(nothing, logits)[0].any()
    assert masked_loss(loss, logits * torch.nan, torch.ones(5, 7).long(), HOLES).isnan()


@pytest.mark.parametrize(
    "loss",
    [nn.MSELoss(), nn.HuberLoss(delta=0.1), nn.BCEWithLogitsLoss(pos_weight=WEIGHT)],
    ids=lambda loss: type(loss).__name__,
)
def test_torchs_loss_modules_work_as_they_are_built(loss):
    prediction, target = torch.rand(2, 5, 7, 4)
    close(masked_loss(loss, prediction, target, HOLES), loss(prediction[HOLES], target[HOLES]))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_weighted_loss_compiles(form):
    torch.compiler.reset()
    logits, ids, loss = torch.randn(5, 7, 4), torch.randint(4, (5, 7)), form(**OPTIONS["both"])
    if isinstance(loss, partial) and torch.__version__ < (2, 7):
        pytest.skip("the compiler cannot look into a partial there")
    compiled = torch.compile(masked_loss, fullgraph=True, backend="aot_eager")
    close(compiled(loss, logits, ids, HOLES), loss(logits[HOLES], ids[HOLES]))


def test_log_softmax_does_not_underflow_and_the_padding_never_wins():
    found = masked_log_softmax(torch.tensor([[-300.0, -1, 0]]), torch.tensor([[1, 1, 0]]))
    assert found.tolist() == [[-299, 0, -torch.inf]]


@pytest.mark.parametrize("form", ["tensor", "layout", "documents"])
def test_log_softmax_is_that_of_each_sequence_and_never_nan(form, device):
    scores = (200 * torch.randn(5, 7)).masked_fill(~HOLES, torch.nan).requires_grad_()
    ids = (torch.arange(7) // 4 if form == "documents" else torch.zeros(7).long()).expand(5, 7)
    expected = torch.full((5, 7), -torch.inf)
    for row in range(5):
        for own in (HOLES[row] & (ids[row] == each) for each in (0, 1)):
            expected[row, own] = scores[row, own].log_softmax(0)
    mask = HOLES if form == "tensor" else ml.Layout(HOLES, documents=ids if ids.any() else None)
    found = masked_log_softmax(scores.to(device), mask.to(device), dim=1).cpu()
    mix = torch.randn(5, 7)
    close(*((out, torch.autograd.grad(out, scores, mix)) for out in (found, expected)))


def test_log_softmax_over_nothing_but_minus_infinity_has_finite_gradients():
    scores = torch.full((2, 3), -torch.inf, requires_grad=True)
    for mask in (None, torch.ones(2, 3), ml.Layout(torch.ones(2, 3))):
        out = masked_log_softmax(scores, mask, dim=1)
        assert (out == -torch.inf).all()
        assert not torch.autograd.grad(out, scores, torch.ones(2, 3))[0].any()


@pytest.mark.parametrize(
    ("loss", "fix"),
    [
        (partial(F.kl_div, reduction="batchmean"), "divide by the number of real tokens"),
        (nn.KLDivLoss(reduction="batchmean"), "divide by the number of real tokens"),
        (partial(F.kl_div, reduction="sum"), "pass reduction='sum' to masked_loss"),
        (nn.KLDivLoss(reduction="sum"), "pass reduction='sum' to masked_loss"),
    ],
    ids=["batchmean partial", "batchmean module", "sum partial", "sum module"],
)
def test_another_reduction_is_refused_with_a_way_to_its_value(loss, fix):
    student, teacher = torch.randn(5, 7, 64).log_softmax(2), torch.randn(5, 7, 64).softmax(2)
    with pytest.raises(ValueError, match=fix):
        masked_loss(loss, student, teacher, HOLES)
    total = masked_loss(
        F.kl_div if "divide" in fix else loss, student, teacher, HOLES, reduction="sum"
    )
    close(total / HOLES.sum() if "divide" in fix else total, loss(student[HOLES], teacher[HOLES]))


class DoubledError(nn.MSELoss):
    def __call__(self, prediction, target):
        return 2 * super().__call__(prediction, target)


@pytest.mark.parametrize("how", ["hook", "hook on all modules", "call"])
def test_a_loss_module_is_called_as_usual(how):
    loss, (prediction, target) = (
        DoubledError() if how == "call" else nn.MSELoss(),
        torch.rand(2, 5, 7, 4),
    )
    everyones = nn.modules.module.register_module_forward_hook
    register = everyones if how == "hook on all modules" else loss.register_forward_hook
    with register(lambda _, args, out: None if how == "call" else 2 * out):
        found = masked_loss(loss, prediction, target, HOLES)
    close(found, 2 * F.mse_loss(prediction[HOLES], target[HOLES]))
    assert loss.reduction == "mean"


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="this torch lacks it")
@pytest.mark.parametrize(
    "options", [*OPTIONS.values(), {"out_features": (2,)}], ids=[*OPTIONS, "2"]
)
@pytest.mark.parametrize("features", [1, 2, 9])
def test_a_loss_with_its_own_head_is_torchs(options, features):
    loss, x = nn.LinearCrossEntropyLoss(features, 4, **options), torch.randn(5, 7, features)
    ids = torch.randint(4, (5, 7, *options.get("out_features", ())))
    ids[0, 0] = options.get("ignore_index", -100)
    both = masked_loss(loss, poison(x, HOLES), ids, HOLES), loss(x[HOLES], ids[HOLES])
    close(*((out, torch.autograd.grad(out, loss.linear.weight)) for out in both))
    with pytest.raises(ValueError, match=r"from 0 to 3 \(got 4\)"):
        masked_loss(loss, x, torch.full_like(ids, 4), HOLES)


def test_a_loss_of_ones_own_may_make_its_logits():
    def loss(x, ids, reduction="mean"):
        return F.cross_entropy(head(x), ids, reduction=reduction)

    head, x, ids = nn.Linear(2, 9), torch.randn(5, 7, 2), torch.randint(9, (5, 7))
    close(masked_loss(loss, x, ids, HOLES), loss(x[HOLES], ids[HOLES]))


@pytest.mark.parametrize("shape", [(5, 4), (5, 7, 4), (5, 7, 2, 4)], ids=str)
@pytest.mark.parametrize("count", [4, 11], ids=["as many as the classes", "more"])
@pytest.mark.parametrize("option", ["pos_weight", "weight"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_with_missing_labels_each_class_keeps_its_weight(shape, count, option, reduction, device):
    logits = torch.randn(shape).to(device).requires_grad_()
    labels, weights = torch.rand(shape).round().to(device), {option: WEIGHT.to(device)}
    known = (torch.randperm(logits.numel()).view(shape) < count).to(device)
    each = F.binary_cross_entropy_with_logits(logits, labels, reduction="none", **weights) * known
    expected = {"mean": each.sum() / count, "sum": each.sum(), "none": each}[reduction]
    given = logits.masked_fill(~known, torch.nan), labels.masked_fill(~known, torch.nan), known
    found = masked_loss(nn.BCEWithLogitsLoss(**weights), *given, reduction=reduction)
    close(*((out, torch.autograd.grad(out.sum(), logits)) for out in (found, expected)))


def test_a_mask_of_single_values_is_refused_by_a_loss_that_sums_over_the_classes():
    scores = torch.rand(5, 7, 4)
    with pytest.raises(ValueError, match="a value for each entry of the mask"):
        masked_loss(F.cross_entropy, scores, scores, scores > 0.5)


@pytest.mark.parametrize("options", [{"weight": torch.rand(4) + 1}, {"ignore_index": 0}])
def test_the_mean_of_a_subclass_that_weighs_its_classes_is_refused(options):
    class Smoothed(nn.CrossEntropyLoss):
        def forward(self, logits, ids):
            return super().forward(logits / 2, ids)

    logits, ids = torch.randn(5, 7, 4), torch.randint(4, (5, 7))
    loss = Smoothed(reduction="none", **options)
    with pytest.raises(ValueError, match="cannot know what its mean divides by"):
        masked_loss(loss, logits, ids, HOLES)
    total = masked_loss(loss, logits, ids, HOLES, reduction="sum")
    close(total, loss(logits[HOLES], ids[HOLES]).sum())
