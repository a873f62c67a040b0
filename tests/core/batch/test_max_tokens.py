"""`Layout(mask, max_tokens=)` in eager mode. The contract's tests also take it, as a path."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import maskedlayers as ml
from maskedlayers.functional import masked_mean, next_token_loss
from tests.cases import CASES, MASKS, USERS, alone, close, each_case, poison, results

HOLES = MASKS["holes"]
REAL = int(HOLES.sum())


@each_case(users=True)
@pytest.mark.parametrize("bound", [REAL, 1000], ids=["exact", "above batch x time"])
@pytest.mark.parametrize("built", ["on the host", "on the device"])
def test_a_batch_equals_its_rows_alone(case, bound, built, device):
    layer, x = case.build().eval(), case.input(HOLES)
    expected = results(lambda x: alone(layer, x, HOLES), layer, x)
    mask = HOLES.to(device if built == "on the device" else "cpu")
    layout, layer = ml.Layout(mask, max_tokens=bound).to(device), layer.to(device)
    close(results(lambda x: layer(x, layout), layer, poison(x, HOLES).to(device)), expected, 1e-3)


def products(run):
    with FlopCounterMode(display=False) as counter:
        run()
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(each, 0) for each in (torch.ops.aten.mm, torch.ops.aten.addmm))


@pytest.mark.parametrize("name", ["gpt", "encoder", "copied_gpt", "copied_encoder", "subclass"])
@pytest.mark.parametrize("how", ["bare", "in a stack", "checkpointed"])
def test_the_linear_layers_and_the_head_compute_that_many_tokens(name, how, device):
    case = (CASES | USERS)[name]
    layer, x = case.build().to(device), case.input(HOLES).to(device)
    run = {
        "bare": layer,
        "in a stack": ml.MaskedSequential(layer),
        "checkpointed": lambda *args: checkpoint(layer, *args, use_reentrant=False),
    }[how]
    layout = ml.Layout(HOLES, max_tokens=24).to(device)
    assert products(lambda: run(x, layout)) == 24 * products(lambda: layer(x[:1, :1]))


def test_the_loss_computes_that_many_logits():
    model, tokens, sizes = CASES["gpt"].build(), CASES["gpt"].input(HOLES), []
    layout, marked = ml.Layout(HOLES, max_tokens=24), tokens > 3

    def head(x):
        sizes.append(x.shape[1])
        return model.embedding.logits(x)

    hidden = model.encode(tokens, layout)
    loss = next_token_loss(hidden, tokens, layout, target_mask=marked, head=head)
    close(loss, model(tokens, HOLES, target_mask=marked))
    assert sizes == [24]


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("padding", [0, 4])
def test_a_window_leaves_room_for_all_its_outputs_and_still_skips(size, stride, padding):
    conv = ml.MaskedConv1d(1, 1, size, stride, padding)
    for lengths in ([1, 1, 1, 1], [4, 7, 1, 0], [6, 6, 30, 2]):
        mask = ml.lengths_to_mask(lengths, 60)
        x, layout = torch.randn(4, 60, 1), ml.Layout(mask, max_tokens=sum(lengths))
        close(conv(x, layout), conv(x, mask))
        after = conv.output_mask(layout)
        assert after.lengths.sum() <= after.bound < 0.5 * after.mask.numel()


def test_it_keeps_its_bound_when_it_is_narrowed_copied_or_handed_out():
    layout, x = ml.Layout(HOLES, max_tokens=24), torch.randn(5, 7, 2)
    copies = [copy.deepcopy(layout), pickle.loads(pickle.dumps(layout)), layout.to("meta")]
    others = [layout & (x[..., 0] > 0), ml.as_layout(layout.mask, x), *copies]
    assert [len(each.pack(x.to(each.device))) for each in others] == [24] * 5
    close(masked_mean(x, others[0]), masked_mean(x, HOLES & (x[..., 0] > 0)))
    assert repr(layout) == "Layout(shape=(5, 7), max_tokens=24, device='cpu')"


def test_a_mask_that_it_handed_out_may_be_filled_in():
    layer, x = ml.FeedForward(8), torch.randn(5, 7, 8)
    close(layer(x, ml.Layout(HOLES, max_tokens=REAL).mask.fill_(True)), layer(x))


def test_the_callers_mask_may_be_filled_again():
    mask, layer, x = HOLES.clone(), ml.FeedForward(8), torch.randn(5, 7, 8)
    layout = ml.Layout(mask, max_tokens=REAL)
    mask.fill_(True)
    close(layer(x, layout), layer(x, HOLES))


def test_a_norm_in_float16_meets_no_token_of_zeros():
    stack = ml.MaskedSequential(ml.SelfAttention(8, 2, bias=False), nn.RMSNorm(8, 1e-12)).half()
    layout = ml.Layout(HOLES, max_tokens=30)
    found = results(lambda x: stack(x, layout), stack, torch.randn(5, 7, 8).half())
    assert all(each.isfinite().all() for each in found.values())


def test_too_many_real_tokens_are_refused_with_both_numbers():
    with pytest.raises(ValueError, match=rf"\(got {REAL}\) than max_tokens={REAL - 1}\. Raise"):
        ml.Layout(HOLES, max_tokens=REAL - 1)


@pytest.mark.parametrize("bound", [0, -1, 24.0, True, "24", torch.tensor(24.0)], ids=repr)
def test_a_bound_that_is_no_positive_integer_is_refused(bound):
    with pytest.raises((TypeError, ValueError), match=r"max_tokens must be (an integer|at least)"):
        ml.Layout(HOLES & False, max_tokens=bound)


def test_documents_and_bad_masks_are_refused():
    with pytest.raises(ValueError, match="cannot be used with documents"):
        ml.Layout(HOLES, documents=HOLES.long(), max_tokens=24)
    with pytest.raises(ValueError, match="only 1 for real"):
        ml.Layout(2 * HOLES, max_tokens=24)
    with pytest.raises(TypeError, match="mask must be a tensor"):
        ml.Layout(None, max_tokens=24)
