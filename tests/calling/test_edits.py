"""What users are handed is theirs to edit: masks, positions and lengths."""

import pytest
import torch

import maskedlayers as ml
from tests.calling.batches import LENGTHS, each_storage, one_by_one, real, stored, vectors
from tests.cases import close

EDITS = {
    "in_place": lambda mask: mask[:, 0].fill_(False),
    "through_data": lambda mask: mask.data[:, 0].fill_(False),
    "through_numpy": lambda mask: mask.numpy()[:, 0].fill(False),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("storage", ["right", "packed"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edited_mask_counts_for_its_editor_and_for_nobody_else(edit, storage, mode):
    class AddsTheRest(ml.MaskedLayer):
        def forward(self, x, mask):
            edit(mask)
            return x + ml.MaskedSequential(ml.MaskedSumPool())(x, mask)[:, None]

    sequences = vectors(8)
    x, mask = stored(sequences, storage)
    with mode():
        out = ml.MaskedSequential(AddsTheRest(), ml.MaskedMeanPool())(x, mask)
    close(out, torch.stack([each.mean(0) + each[1:].sum(0) for each in sequences]))
    close(real(x, mask), torch.cat(sequences))


def test_an_edited_mask_is_read_again_on_any_device(device):
    mask = ml.Layout(ml.lengths_to_mask([2, 3])).to(device).mask
    mask[1, 0] = False
    assert ml.as_layout(mask, torch.zeros(2, 3, 1, device=device)).lengths.tolist() == [2, 2]


@pytest.mark.parametrize("view", [torch.t, lambda mask: mask[:2], lambda mask: mask[:, 1:]])
def test_a_view_of_a_handed_mask_is_read_for_what_it_holds(view, device):
    values = torch.tensor([[1, 1, 1], [1, 0, 0], [1, 1, 0]]).bool()
    mask = view(ml.Layout(values).to(device).mask)
    layout = ml.as_layout(mask, torch.zeros(*mask.shape, 1, device=device))
    assert layout.lengths.tolist() == view(values).sum(1).tolist()


@pytest.mark.parametrize("storage", ["right", "left", "packed", "full"])
def test_editing_what_a_layout_gives_changes_no_later_result(storage):
    x, mask = (
        (torch.randn(2, 3, 8), torch.ones(2, 3))
        if storage == "full"
        else stored(vectors(8), storage)
    )
    layout = ml.as_layout(mask, x)
    model = ml.MaskedSequential(ml.LearnedPositions(9, 8, std=1), ml.MaskedMeanPool())
    expected, lengths = model(x, mask), layout.lengths.tolist()
    layout.lengths.add_(2)
    layout.mask.fill_(False)
    ml.token_positions(layout).add_(2)
    close(model(x, layout), expected)
    assert layout.lengths.tolist() == lengths
    assert layout.mask.sum() == sum(lengths)


@pytest.mark.parametrize("time", [1, 2])
def test_editing_what_a_cache_gives_changes_no_later_result(time, path):
    model = ml.MaskedSequential(ml.LearnedPositions(9, 8, std=1), ml.DecoderBlock(8, 2))
    x, cache, layout = torch.randn(2, 3 + time, 8), ml.KVCache(), ml.Layout(torch.ones(2, time))
    model(x[:, :3], cache=cache)
    cache.positions(layout).add_(2)
    cache.lengths.add_(2)
    cache.output_mask.fill_(False)
    assert cache.lengths.tolist() == [3, 3]
    assert cache.output_mask.all()
    close(model(x[:, 3:], layout, cache=cache), model(x)[:, 3:])


class Halving(ml.CausalSelfAttention):
    def project(self, tokens, positions):
        positions //= 2
        return super().project(tokens, positions)


class HalvingRotary(ml.RotaryEmbedding):
    def forward(self, q, k, positions):
        return super().forward(q, k, positions.floor_divide_(2))


def halving_bias(queries, keys):
    queries //= 2
    keys //= 2
    return -(queries[:, None] - keys).abs()[None].float()


EDITORS = {
    "project": lambda: Halving(8, 2, rotary=ml.RotaryEmbedding(4)),
    "rotary": lambda: ml.CausalSelfAttention(8, 2, rotary=HalvingRotary(4)),
    "score_bias": lambda: ml.CausalSelfAttention(8, 2, score_bias=halving_bias),
}


@each_storage
@pytest.mark.parametrize("make", EDITORS.values(), ids=EDITORS)
def test_positions_that_one_layer_edits_reach_no_other(make, storage, path):
    first, second, sequences = make(), ml.SinusoidalPositions(8), vectors(8)
    expected = one_by_one(lambda x: second(first(x)), sequences)
    stack, (x, mask) = ml.MaskedSequential(first, second), stored(sequences, storage)
    close(real(stack(x, mask), mask), expected)
    if storage != "packed":
        cache, chunks = ml.KVCache(), zip(x.split(2, 1), mask.split(2, 1), strict=True)
        close(torch.cat([stack(*each, cache=cache) for each in chunks], 1)[mask], expected)
        assert cache.lengths.tolist() == list(LENGTHS)


@pytest.mark.parametrize("reduce", [ml.zero_padding, ml.MaskedMeanPool(), ml.MaskedMaxPool()])
def test_a_mask_may_be_edited_before_the_backward_pass(reduce):
    x, mask = torch.randn(2, 3, 4, requires_grad=True), ml.lengths_to_mask([3, 2])
    (expected,) = torch.autograd.grad(reduce(x, mask).sum(), x)
    out = reduce(x, mask)
    mask[:, 0] = False
    close(torch.autograd.grad(out.sum(), x)[0], expected, 0)
