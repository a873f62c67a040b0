import copy
import inspect

import pytest
import torch
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close, masks, poison

pytestmark = pytest.mark.usefixtures("path")
HOLES = MASKS["holes"]


def loaded(ours, twin):
    for parameter in twin.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(twin.state_dict())
    return ours, twin


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize("mask", [HOLES, torch.ones_like(HOLES)], ids=["holes", "full"])
def test_batch_norm_is_torchs_on_the_real_tokens(options, mask):
    ours, twin = loaded(ml.MaskedBatchNorm(4, **options), nn.BatchNorm1d(4, **options))
    for training in (True, True, True, False):
        x = poison(3 * torch.randn(5, 7, 4) + 2, mask)
        close(ours.train(training)(x, mask)[mask], twin.train(training)(x[mask]), 1e-5)
        close(ours.state_dict(), twin.state_dict(), 1e-5)


def test_batch_norm_on_paper():
    norm = ml.MaskedBatchNorm(1, eps=0, momentum=1.0)
    out = norm(torch.tensor([[[1.0], [3.0], [9.0], [9.0]]]), masks("1100"))
    assert out.flatten().tolist() == [-1, 1, 0, 0]
    assert (norm.running_mean.item(), norm.running_var.item()) == (2, 2)


@pytest.mark.parametrize("row", ["000", "010"])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_too_few_tokens_stay_finite_and_leave_the_statistics(row, momentum):
    norm, x = ml.MaskedBatchNorm(4, momentum=momentum), torch.randn(1, 3, 4, requires_grad=True)
    before = copy.deepcopy(norm.state_dict())
    norm(x, masks(row)).sum().backward()
    assert x.grad.isfinite().all()
    close(norm.state_dict(), before, 0)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("affine", [False, True])
def test_group_norm_is_torchs_on_each_row(groups, affine):
    ours, twin = loaded(
        *(kind(groups, 4, affine=affine) for kind in (ml.MaskedGroupNorm, nn.GroupNorm))
    )
    x = poison(3 * torch.randn(5, 7, 4) + 2, HOLES)
    out = ours(x, HOLES)
    for row in (0, 1, 3, 4):
        close(out[row, HOLES[row]], twin(x[row, HOLES[row]].T[None])[0].T, 1e-5)


@pytest.mark.parametrize("make", [lambda: ml.MaskedBatchNorm(4), lambda: ml.MaskedGroupNorm(2, 4)])
def test_half_precision_variance_does_not_overflow(make):
    x = (1000 * torch.randn(5, 7, 4)).half()
    close(make().half()(x, HOLES), make()(x.float(), HOLES), 2e-3)


def test_convert_sync_batchnorm_fails_and_names_the_way_that_works():
    with pytest.raises(TypeError, match="sync=True"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.ModuleList([ml.MaskedBatchNorm(4)]))


def test_update_bn_recomputes_the_statistics():
    model, x = ml.MaskedSequential(ml.MaskedBatchNorm(4)), 3 * torch.randn(5, 7, 4) + 2
    torch.optim.swa_utils.update_bn([x], model)
    close((model[0].running_var, model[0].running_mean), torch.var_mean(x, (0, 1)))


@pytest.mark.parametrize("padding", [0, 100])
def test_group_norm_does_not_magnify_the_rounding_of_a_long_mean(padding):
    x, mask = torch.full((1, 4000 + padding, 1), 101.3), ml.lengths_to_mask([4000], 4000 + padding)
    assert ml.MaskedGroupNorm(1, 1)(x, mask).abs().max() < 1e-5
    assert ml.MaskedStatsPool()(x, mask)[0, 1] < 1e-6


@pytest.mark.parametrize("sync", [1, None, object()], ids=["number", "none", "group"])
def test_sync_takes_only_a_bool(sync):
    with pytest.raises(TypeError, match=r"sync must be a bool.*process_group="):
        ml.MaskedBatchNorm(4, sync=sync)


def test_batch_norm_takes_torchs_arguments_in_torchs_order():
    ours, theirs = (inspect.signature(k).parameters for k in (ml.MaskedBatchNorm, nn.BatchNorm1d))
    assert [(p.name, p.default) for p in theirs.values()] == [
        (p.name, p.default) for p in list(ours.values())[: len(theirs)]
    ]
    assert [name for name, _ in ml.MaskedBatchNorm(2, bias=False).named_parameters()] == ["weight"]
