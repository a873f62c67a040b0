"""When a submodule is handed the wrong thing, its caller is to blame."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.functional import masked_mean
from maskedlayers.testing import LeakError, check_causal, check_documents, check_padding
from tests.testing.parts import Model, Part, channels_first

MASK = ml.lengths_to_mask([12, 7, 9])


def report(part, check=check_padding, mask=MASK, **options):
    with pytest.raises(LeakError) as caught:
        check(Model(part), torch.randn(3, 12, 8), mask, **options)
    return caught.value


class Film(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(8, 8)

    def forward(self, x, *, by):
        return x * self.scale(by["mean"] if isinstance(by, dict) else by.float())[:, None]


@pytest.mark.parametrize(
    "summary",
    [
        lambda x, m: x.mean(1),
        lambda x, m: {"mean": x.mean(1)},
        lambda x, m: (~m).sum(1, True).expand(-1, 8),
        lambda x, m: masked_mean(x, m) * torch.nan,
    ],
    ids=["a float", "in a dict", "an integer", "NaN"],
)
def test_a_leak_in_a_later_argument_is_the_callers(summary):
    part = Part(lambda x, m, parts: parts[0](parts[1](x), by=summary(x, m)) + x)
    part.inner = nn.ModuleList([Film(), nn.Tanh()])
    assert report(part).culprit == "part"


def test_the_future_in_a_later_argument_is_the_callers():
    part = Part(lambda x, m, film: film(x, by=masked_mean(x, m)), Film())
    assert report(part, check_causal).culprit == "part"


def test_a_later_argument_that_does_no_harm_hides_no_culprit():
    parts = nn.ModuleList([Part(lambda x, *_: x), channels_first(nn.Conv1d(8, 8, 3, padding=1))])
    part = Part(lambda x, m, parts: parts[1](parts[0](x, x.mean(1)), m), parts)
    assert report(part).culprit == "part.inner.1.inner"


@pytest.mark.parametrize(
    ("make", "caller", "callee"),
    [
        (lambda: ml.EncoderBlock(8, 2), "part", "part.inner"),
        (lambda: ml.MaskedSequential(ml.MaskedBatchNorm(8)), "part", "part.inner"),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), "part", "part.inner"),
        (lambda: nn.Sequential(nn.Tanh(), ml.EncoderBlock(8, 2)), "part.inner", "part.inner.1"),
    ],
    ids=["a block", "a stack", "torch's layer", "in torch's Sequential"],
)
def test_the_caller_that_forgets_the_mask_is_named(make, caller, callee):
    error = report(Part(lambda x, m, inner: inner(x), make()))
    assert error.culprit == caller
    assert str(error).splitlines()[-2:] == [
        f"  No mask was passed to '{callee}'.",
        "  Usual fix: pass the mask on in that call.",
    ]


def test_a_call_that_forgets_the_mask_is_named():
    error = report(ml.EncoderBlock(8, 2), call=lambda model, x, mask: model(x))
    assert error.culprit == ""
    assert "No mask was passed to the module itself." in str(error)


def test_a_layer_that_needs_no_mask_may_go_without():
    parts = nn.ModuleList([ml.FeedForward(8), nn.Softmax(dim=1)])
    error = report(Part(lambda x, m, parts: parts[1](parts[0](x)), parts))
    assert error.culprit == "part.inner.1"
    assert "was passed" not in str(error)


def test_a_forgotten_context_mask_is_the_fix():
    error = report(Part(lambda x, m, cross: cross(x, m, context=x), ml.CrossAttention(8, 2)))
    assert "context_mask=" in str(error)


@pytest.mark.parametrize(
    "passed", [lambda layout: layout.mask, lambda _: None], ids=["mask", "none"]
)
def test_the_caller_that_drops_the_documents_is_named(passed):
    part = Part(lambda x, layout, block: block(x, passed(layout)), ml.EncoderBlock(8, 2))
    error = report(part, check_documents, torch.tensor([[1] * 5 + [2] * 7] * 3))
    assert error.culprit == "part"
    assert "No Layout was passed to 'part.inner'." in str(error)


@pytest.mark.parametrize(("used", "culprit"), [(True, "part.inner"), (False, "part")])
def test_a_later_field_of_a_dataclass_is_blamed_only_if_it_is_used(used, culprit):
    @dataclass
    class Both:
        tokens: torch.Tensor
        mean: torch.Tensor

    def pool(x, mask, inner):
        both = inner(x, mask)
        return both.mean if used else both.tokens.amax(1)

    assert report(Part(pool, Part(lambda x, *_: Both(x, x.mean(1))))).culprit == culprit
