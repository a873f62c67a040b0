"""What users' code is given, and which of its results go back into the caller's packing."""

from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.models import GPT, SequenceEncoder
from tests.calling.batches import (
    GAPS,
    LENGTHS,
    each_storage,
    ids,
    one_by_one,
    packed,
    real,
    stored,
    vectors,
)
from tests.cases import SummingEncoder, SumWithLayout, SumWithStep, close, copy_of, running_sum

ONES, TWO_AND_THREE = torch.ones(1, 5, 1), packed(torch.tensor([[1, 1, 2, 2, 2]]))
SUMS = [1, 2, 1, 2, 3]


class Sum(ml.MaskedLayer):
    def forward(self, x, mask=None):
        return running_sum(x, mask)


class Applying(ml.MaskedLayer):
    """Returns what a function makes of the running sum."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, mask=None):
        return self.function(running_sum(x, mask))


# What goes in.


@pytest.mark.parametrize("storage", ["right", "packed"])
@pytest.mark.parametrize("kind", [SequenceEncoder, GPT])
def test_a_copied_model_that_counts_positions_by_slot_is_right_in_a_stack(kind, storage, path):
    embedded = "self.embedding(tokens, layout)"
    copied = copy_of(kind, embedded, f"{embedded} + self.table[: tokens.shape[1]]")
    model, head, sequences = copied(11, 8, num_heads=2, num_layers=1), nn.LazyLinear(3), ids()
    model.table = torch.randn(16, 8)
    expected = torch.cat([head(model(each[None])).reshape(-1, 3) for each in sequences])
    tokens, mask = stored(sequences, storage)
    out = ml.MaskedSequential(model, head)(tokens, mask)
    close(out if model.ends_time else real(out, mask), expected)


@each_storage
@pytest.mark.parametrize("container", [ml.MaskedSequential, ml.Residual])
def test_takes_layout_gives_the_shape_that_the_user_passed_in_and_a_layout(container, storage):
    seen = []

    class Looking(ml.MaskedLayer):
        takes_layout = True

        def forward(self, x, mask=None):
            seen.append((x.shape, mask.lengths.tolist()))
            return x

    x, mask = stored(vectors(8), storage)
    ml.MaskedSequential(nn.Linear(8, 8), container(Looking()))(x, mask)
    assert seen == [(x.shape, list(LENGTHS))]


def test_a_sum_that_takes_a_layout_stays_in_its_row(path):
    out = ml.MaskedSequential(SumWithLayout())(torch.ones(2, 3, 1), ml.lengths_to_mask([2, 3]))
    assert out[..., 0].tolist() == [[1, 2, 0], [1, 2, 3]]


def test_takes_layout_is_not_inherited_by_a_new_forward():
    class Child(SumWithLayout):
        def forward(self, x, mask=None):
            return (x * mask[..., None]).cumsum(1)

    assert Child()(ONES, TWO_AND_THREE).flatten().tolist() == SUMS


class Renamed(ml.MaskedLayer):
    def forward(self, hidden, valid=None):
        return running_sum(hidden, valid)


class MaskFirst(ml.MaskedLayer):
    def forward(self, valid, hidden):
        return running_sum(hidden, valid)


class Starred(ml.MaskedLayer):
    def forward(self, *args, **kwargs):
        return running_sum(*args, **kwargs)


class SumMixin:
    def forward(self, x, mask=None):
        return running_sum(x, mask)


class Mixed(SumMixin, ml.FeedForward):
    pass


CALLS = {
    "third": lambda x, mask: SumWithStep()(x, 1.0, mask),
    "third_by_name": lambda x, mask: SumWithStep()(x, 1.0, mask=mask),
    "third_after_a_0d_tensor": lambda x, mask: SumWithStep()(x, torch.tensor(1.0), mask),
    "third_in_a_stack": lambda x, mask: ml.MaskedSequential(SumWithStep())(x, mask),
    "renamed": lambda x, mask: Renamed()(x, mask),
    "keywords_reversed": lambda x, mask: Renamed()(valid=mask, hidden=x),
    "renamed_in_a_stack": lambda x, mask: ml.MaskedSequential(Renamed())(x, mask),
    "first": lambda x, mask: MaskFirst()(mask, x),
    "starred": lambda x, mask: Starred()(x, mask),
    "starred_by_name": lambda x, mask: Starred()(x, mask=mask),
    "from_a_mixin": lambda x, mask: ml.MaskedSequential(Mixed(1))(x, mask),
    "forward_called_directly": lambda x, mask: Sum().forward(x, mask),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_mask_is_found_in_any_place_and_under_any_name(call):
    assert call(ONES, TWO_AND_THREE).flatten().tolist() == SUMS


@each_storage
def test_an_encode_with_other_names_gives_each_sequence_as_alone(storage):
    model, sequences = SummingEncoder(11, 8, num_heads=2, num_layers=1), ids()
    tokens, mask = stored(sequences, storage)
    expected = one_by_one(model.encode, sequences)
    close(real(model.encode(tokens, mask), mask), expected)
    close(real(model.encode(attention_mask=mask, input_ids=tokens), mask), expected)


@each_storage
@pytest.mark.parametrize("target", ["instance", "our class", "a subclass", "takes_layout"])
def test_a_forward_that_is_assigned_later_is_the_users_code(target, storage, monkeypatch):
    kinds = {"a subclass": type("Mine", (ml.FeedForward,), {})(8), "takes_layout": SumWithLayout()}
    layer, sequences = kinds.get(target, ml.FeedForward(8)), vectors(8)
    stack = ml.MaskedSequential(layer)
    x, mask = stored(sequences, storage)
    stack(x, mask)
    if target == "instance":
        layer.forward = running_sum
    else:
        monkeypatch.setattr(type(layer), "forward", SumMixin.forward)
    for run in (layer, stack):
        close(real(run(x, mask), mask), torch.cat([each.cumsum(0) for each in sequences]))


def test_a_forward_that_is_assigned_later_may_put_its_mask_third():
    layer = Sum()
    layer.forward = lambda x, step=1.0, mask=None: running_sum(step * x, mask)
    assert layer(ONES, 1.0, TWO_AND_THREE).flatten().tolist() == SUMS
    assert ml.MaskedSequential(layer)(ONES, TWO_AND_THREE).flatten().tolist() == SUMS


class OldEncoder(SequenceEncoder):
    def encode(self, tokens, mask=None):
        return super().encode(tokens, mask).cumsum(1) * mask[..., None]


class EveryOther(ml.MaskedLayer):
    def forward(self, x, mask):
        return ml.zero_padding(x, self.output_mask(mask))

    def output_mask(self, mask):
        return mask & (ml.token_positions(mask) % 2 == 0)


class Doubled(ml.EncoderBlock):
    def forward(self, x, mask=None):
        return 2 * super().forward(x, mask) * mask[..., None]


class OldGPT(GPT):
    def forward(self, tokens, mask=None, *, cache=None):
        mask = ml.as_mask(mask, tokens)
        return self.embedding.logits(self.layers(self.embedding(tokens, mask), mask), mask)


@pytest.mark.parametrize(
    "make",
    [
        lambda: OldEncoder(11, 8, num_heads=2, num_layers=1),
        lambda: OldGPT(11, 8, num_heads=2, num_layers=1),
        lambda: ml.MaskedSequential(nn.Embedding(11, 8), Doubled(8, 2)),
        lambda: ml.MaskedSequential(
            nn.Embedding(11, 8), EveryOther(), Doubled(8, 2), ml.MaskedSumPool()
        ),
    ],
)
def test_code_that_knows_only_bool_masks_is_right_on_documents(make, path):
    model, tokens = make(), torch.randint(11, GAPS.shape)
    rows, mask = ml.pad_batch(packed().pack(tokens).split(packed().lengths.tolist()))
    out, expected = model(tokens, packed()), model(rows, mask)
    close(
        out if model.ends_time else out[GAPS != 0], expected if model.ends_time else expected[mask]
    )


def test_a_users_layer_with_further_tensors_is_refused_on_documents():
    class Gated(ml.MaskedLayer):
        def forward(self, x, mask, gate):
            return x * gate

    x = torch.randn(4, 7, 8)
    with pytest.raises(TypeError, match="would not line up"):
        Gated()(x, packed(), x)


# What comes out.


@pytest.mark.parametrize("longest", [3, 4, 5])
def test_only_the_first_result_goes_back_whatever_the_lengths(longest):
    layer = Applying(lambda sums: (sums, sums.amax(1)[:, None].expand(-1, 4, 2)))
    out, summary = layer(*ml.pack_batch([torch.ones(2, 1), torch.ones(longest, 1)]))
    assert out.flatten().tolist() == [1, 2, *range(1, longest + 1)]
    assert summary.tolist() == [[[2] * 2] * 4, [[longest] * 2] * 4]


@pytest.mark.parametrize("longest", [4, 5])
def test_another_methods_result_keeps_a_row_for_each_sequence(longest):
    class Ranking(Sum):
        def top(self, x, mask):
            return x[..., 0].masked_fill(~mask, -1).argsort(stable=True, descending=True)[:, :4]

    rising = [torch.arange(float(length))[:, None] for length in (2, longest)]
    expected = [[1, 0, 2, 3], list(range(longest))[::-1][:4]]
    assert Ranking().top(*ml.pack_batch(rising)).tolist() == expected


RESULTS = {
    "vectors": (lambda sums: sums, [[[n] for n in SUMS]]),
    "matrices": (lambda sums: sums[..., None], [[[[n]] for n in SUMS]]),
    "ids": (lambda sums: sums[..., 0].long(), [SUMS]),
    "a_float_for_each_token": (lambda sums: sums[..., 0], [[1, 2, 0], [1, 2, 3]]),
    "an_id_for_each_sequence": (lambda sums: sums.amax((1, 2)).long(), [2, 3]),
    "a_loss": (lambda sums: sums.sum(), 9),
}


@pytest.mark.parametrize(("function", "expected"), RESULTS.values(), ids=RESULTS)
def test_a_results_kind_tells_whether_it_goes_back(function, expected):
    assert Applying(function)(ONES, TWO_AND_THREE).tolist() == expected


def test_the_first_result_of_a_dict_goes_back():
    out = Applying(lambda sums: {"z": sums, "a": sums})(ONES, TWO_AND_THREE)
    assert out["z"].flatten().tolist() == SUMS
    assert out["a"].tolist() == [[[1], [2], [0]], [[1], [2], [3]]]


def test_a_pools_result_stays_even_if_it_would_fit_the_mask():
    class Slots(ml.MaskedPool):
        def forward(self, x, mask=None):
            return running_sum(x, mask).amax(1, keepdim=True).expand(-1, 3, -1)

    for layer in (Slots(), ml.MaskedSequential(Slots())):
        assert layer(ONES, TWO_AND_THREE).tolist() == [[[2]] * 3, [[3]] * 3]


def test_a_first_result_that_does_not_fit_the_mask_is_refused():
    layer = Applying(lambda sums: sums[:, :2])
    with pytest.raises(ValueError, match=r"Applying returned.*output_mask"):
        layer(ONES, TWO_AND_THREE)
    with pytest.raises(ValueError, match=r"Applying returned.*output_mask"):
        ml.MaskedSequential(layer)(*stored(vectors(8), "left"))


@each_storage
def test_a_loss_may_end_a_stack_but_not_stand_inside_one(storage):
    loss, sequences = Applying(torch.sum), vectors(8)
    x, mask = stored(sequences, storage)
    close(ml.MaskedSequential(loss)(x, mask), sum(each.cumsum(0).sum() for each in sequences))
    with pytest.raises(ValueError, match="Applying returned"):
        ml.MaskedSequential(loss, nn.ReLU())(x, mask)


@each_storage
def test_an_output_mask_that_edits_its_argument_still_drops_tokens(storage):
    class DropFirst(ml.MaskedLayer):
        def forward(self, x, mask):
            return ml.zero_padding(x, self.output_mask(mask))

        def output_mask(self, mask):
            mask &= ml.token_positions(mask) > 0
            return mask

    sequences = vectors(8)
    out = ml.MaskedSequential(DropFirst(), ml.MaskedMeanPool())(*stored(sequences, storage))
    close(out, torch.stack([each[1:].mean(0).nan_to_num() for each in sequences]))


# Errors.


@each_storage
@pytest.mark.parametrize("nested", [False, True])
def test_an_error_names_the_part_and_speaks_of_the_users_batch(nested, storage):
    x, mask = stored(vectors(4), storage)
    block = ml.EncoderBlock(16, 2)
    stack = ml.MaskedSequential(nn.Linear(4, 8), ml.Residual(block) if nested else block)
    with pytest.raises(ValueError, match=rf"got shape \({len(x)}, {x.shape[1]}, 8\)") as caught:
        stack(x, mask)
    assert f"part '{0 if nested else 1}', the EncoderBlock" in str(caught.value)
    assert not nested or "part '1', the Residual" in str(caught.value)
    assert f"(1, {sum(LENGTHS)}" not in str(caught.value)


def test_an_error_from_one_of_torchs_parts_names_it_too():
    block, (x, mask) = ml.EncoderBlock(8, 2, norm=nn.LayerNorm(6)), stored(vectors(8), "right")
    with pytest.raises(RuntimeError, match=r"(?s)\[4, 4, 8\].*'attention_norm', the LayerNorm"):
        block(x, mask)


@pytest.mark.parametrize("context_storage", ["right", "left", "packed"])
@each_storage
def test_a_context_is_given_a_row_for_each_sequence_too(storage, context_storage):
    class AddsTheContext(ml.MaskedLayer):
        def forward(self, x, mask, *, context, context_mask):
            return ml.zero_padding(x + ml.zero_padding(context, context_mask).sum(1, True), mask)

    sequences, contexts = vectors(8), vectors(8)[::-1]
    (x, mask), (context, context_mask) = (
        stored(sequences, storage),
        stored(contexts, context_storage),
    )
    expected = torch.cat(
        [own + other.sum(0) for own, other in zip(sequences, contexts, strict=True)]
    )
    for model in (AddsTheContext(), ml.MaskedSequential(AddsTheContext())):
        close(real(model(x, mask, context=context, context_mask=context_mask), mask), expected)


@dataclass
class Batch:
    x: torch.Tensor
    mask: ml.Layout


class TakesBatch(ml.MaskedLayer):
    def forward(self, batch):
        batch = batch if isinstance(batch, dict | UserDict) else vars(batch)
        return running_sum(batch["x"], batch["mask"])


@pytest.mark.parametrize("kind", [dict, UserDict, SimpleNamespace, Batch])
def test_documents_inside_a_batch_are_refused(kind):
    x, layout = ml.pack_batch([torch.ones(2, 1)] * 2)
    with pytest.raises(TypeError, match=r"arguments of their own.*takes_layout"):
        TakesBatch()(kind(x=x, mask=layout))
    assert TakesBatch()(kind(x=x, mask=ml.Layout(layout.mask))).flatten().tolist() == [1, 2, 3, 4]
