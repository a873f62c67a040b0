"""`layout & keep` makes padding of some tokens, and keeps every document."""

import copy

import pytest
import torch

import maskedlayers as ml
from maskedlayers.functional import masked_mean, next_token_loss
from tests.cases import CASES, DOCUMENTS, MASKS, alone, close, each_case, masks, poison, results

# Eight documents, of which the first, the last and two neighbours end up empty.
IDS = torch.tensor([[1, 1, 2, 2, 2, 0, 3], [1, 2, 2, 0, 3, 3, 3], [4, 4, 4, 5, 5, 0, 0]])
KEEP = masks("0010111", "0001111", "1110011")
LENGTHS = [0, 2, 1, 0, 0, 3, 3, 0]


def packed(ids, device="cpu"):
    return ml.Layout(ids != 0, documents=ids).to(device)


@pytest.mark.parametrize("form", ["padded", "layout", "packed"])
@pytest.mark.parametrize("flipped", [False, True], ids=["layout & keep", "keep & layout"])
def test_the_mean_after_two_tokens_on_paper(form, flipped, path, device):
    rows = [torch.tensor(r)[:, None] for r in ([100.0, 100, 2, 4], [100.0, 100], [100.0, 100, 9])]
    x, mask = ml.pack_batch(rows, 6) if form == "packed" else ml.pad_batch(rows)
    x, mask = x.to(device), (ml.Layout(mask) if form == "layout" else mask).to(device)
    keep = ml.token_positions(mask) >= 2
    assert masked_mean(x, keep & mask if flipped else mask & keep).tolist() == [[3], [0], [9]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32], ids=str)
def test_it_counts_what_is_left_and_changes_neither_side(dtype, device):
    layout, keep = packed(IDS, device), KEEP.to(device, dtype)
    narrow = layout & keep
    assert narrow.lengths.tolist() == LENGTHS
    assert narrow.mask.tolist() == (KEEP & (IDS != 0)).tolist()
    assert narrow.mask.device.type == device
    assert (layout.lengths.tolist(), keep.tolist()) == ([2, 3, 1, 1, 2, 3, 3, 2], KEEP.tolist())
    assert (narrow & keep).lengths.tolist() == narrow.to("cpu").lengths.tolist() == LENGTHS
    assert (narrow & torch.zeros_like(keep)).lengths.tolist() == [0] * 8


def test_documents_with_one_id_stay_apart_when_the_one_between_them_empties():
    narrow = packed(torch.tensor([[1, 1, 2, 1]])) & masks("1101")
    assert narrow.lengths.tolist() == [2, 0, 1]
    assert ml.token_positions(narrow).tolist() == [[0, 1, 0, 0]]


def test_as_mask_does_not_hide_two_documents_in_a_row():
    with pytest.raises(ValueError, match="several sequences in a row"):
        ml.as_mask(packed(IDS) & KEEP, IDS)


@each_case()
@pytest.mark.parametrize("inside", [False, True], ids=["bare", "in a stack"])
def test_every_layer_takes_documents_that_are_empty(case, inside, path, device):
    real, rows = KEEP & (IDS != 0), ml.lengths_to_mask(LENGTHS, 3)
    layer, x = case.build().eval(), case.input(real)
    twin = copy.deepcopy(layer)
    in_place = not layer.ends_time and layer.output_mask(rows) is rows

    def each_alone(x):
        out = alone(twin, x.new_zeros(*rows.shape, *x.shape[2:]).index_put((rows,), x[real]), rows)
        return out if layer.ends_time else out[twin.output_mask(rows)]

    def together(x):
        out = run(x, narrow)
        if layer.ends_time:
            return out
        assert not in_place or not out[~narrow.mask].any()
        return out[layer.output_mask(narrow).mask]

    expected, narrow = results(each_alone, twin, x), packed(IDS, device) & KEEP.to(device)
    run = (ml.MaskedSequential(layer) if inside else layer).to(device)
    close(results(together, layer, poison(x, real).to(device)), expected)


def test_a_loss_takes_documents_that_are_empty(device):
    model, tokens = CASES["gpt"].build(), CASES["gpt"].input(KEEP)
    rows = ml.pad_batch(tokens[KEEP & (IDS != 0)].split(LENGTHS))
    expected = next_token_loss(model(*rows), *rows).detach()
    model, tokens, narrow = (each.to(device) for each in (model, tokens, packed(IDS) & KEEP))
    close(next_token_loss(model(tokens, narrow), tokens, narrow), expected)
    close(model(tokens, narrow, target_mask=narrow), expected)


@pytest.mark.parametrize(
    "layout", [ml.Layout(MASKS["holes"][:4]), packed(DOCUMENTS["gaps"])], ids=["rows", "documents"]
)
@pytest.mark.parametrize(
    ("keep", "error", "message"),
    [
        (torch.ones(1, 7), ValueError, r"keep must be.*\(4, 7\)"),
        (torch.ones(4, 1), ValueError, r"keep must be.*\(4, 7\)"),
        (torch.ones(4, 6), ValueError, r"keep must be.*\(4, 7\)"),
        (torch.ones(7), ValueError, "keep must be"),
        (torch.full((4, 7), 2), ValueError, "keep must hold only 1"),
        ([[True] * 7] * 4, TypeError, "keep must be a tensor"),
    ],
)
def test_a_keep_that_does_not_fit_is_refused(layout, keep, error, message):
    with pytest.raises(error, match=message):
        layout & keep
