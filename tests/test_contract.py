"""The contract, for every layer on both paths, against each row run alone in float64."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers import models
from maskedlayers.testing import check_causal, check_padding
from tests.cases import (
    CASES,
    DIM,
    DOCUMENTS,
    MASKS,
    alone,
    close,
    each_case,
    each_document,
    poison,
    results,
)
from tests.conftest import PATHS, force

HOLES = MASKS["holes"]


def double(x):
    return x.double() if x.is_floating_point() else x


def test_every_public_layer_is_in_the_suite():
    public = [getattr(package, name) for package in (ml, models) for name in package.__all__]
    layers = {kind for kind in public if isinstance(kind, type) and issubclass(kind, nn.Module)}
    covered = {type(part) for case in CASES.values() for part in case.make().modules()}
    assert layers - covered == {ml.MaskedLayer, ml.MaskedPool}


@each_case(users=True)
@pytest.mark.parametrize("padding", MASKS)
def test_a_batch_equals_its_rows_alone(case, padding, path, device):
    compare_with_rows_alone(case, MASKS[padding], device, training=True)


@each_case(lambda case: case.mixes_rows_in_training or not case.compiles)
@pytest.mark.parametrize("padding", MASKS)
def test_so_it_does_in_evaluation_where_that_differs(case, padding, path, device):
    compare_with_rows_alone(case, MASKS[padding], device, training=False)


def compare_with_rows_alone(case, mask, device, training):
    layer, x = case.build().train(training), case.input(mask)
    twin = copy.deepcopy(layer).double()

    def reference(x):
        if training and case.mixes_rows_in_training:  # Then the batch is one long row.
            return torch.zeros_like(x).index_put((mask,), twin(x[mask][None])[0])
        return alone(twin, x, mask)

    expected = results(reference, twin, double(x))
    layer.to(device)
    for value in (torch.nan, torch.inf):
        given = poison(x, mask, value).to(device)
        actual = results(lambda x: layer(x, mask.to(device)), layer, given)
        close(actual, expected)
        with torch.no_grad():
            close(layer(given, mask.to(device)), expected["out"])
    padded = ~mask.any(1) if layer.ends_time else ~layer.output_mask(mask)
    assert actual["out"].device.type == device
    assert not actual["out"][padded].any()
    assert case.ids or not actual["x"][~mask].any()


def with_dropout(layer):
    for part in layer.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.3
        elif isinstance(getattr(part, "dropout", None), float):  # Attention, and torch's RNNs.
            part.dropout = 0.3
    return layer


@pytest.mark.parametrize("name", ["attention_modern", "alibi", "cross", "gated", "lstm", "seq2seq"])
def test_with_dropout_and_one_seed_the_padding_changes_nothing(name, path, device):
    def run(x):
        torch.manual_seed(1)
        return layer(x, mask)

    layer, mask = with_dropout(CASES[name].build()).to(device), HOLES.to(device)
    x = CASES[name].input(HOLES).to(device)
    found = results(run, layer, poison(x, mask))
    close(found, results(run, layer, x), 1e-6)
    assert not found["out"][~mask].any()
    assert not torch.allclose(found["out"], layer.eval()(x, mask), atol=1e-3)


@each_case(lambda case: case.documents, users=True)
@pytest.mark.parametrize("packing", DOCUMENTS)
@pytest.mark.parametrize("inside", [False, True], ids=["bare", "in a stack"])
def test_packed_documents_equal_each_alone(case, packing, inside, path, device):
    documents = DOCUMENTS[packing]
    mask = documents != 0
    layer, x = case.build().eval(), case.input(mask)
    twin = copy.deepcopy(layer).double()
    expected = results(lambda x: each_document(twin, x, documents), twin, double(x))
    layout = ml.Layout(mask, documents=documents).to(device)
    run = (ml.MaskedSequential(layer) if inside else layer).to(device)
    close(results(lambda x: run(x, layout), layer, poison(x, mask).to(device)), expected)


@each_case(users=True)
@pytest.mark.parametrize("shape", [(3, 5), (3, 0), (0, 5), (0, 0)], ids=str)
def test_nothing_real_gives_zeros_and_a_gradient_for_every_parameter(case, shape, path, device):
    mask = torch.zeros(shape, dtype=torch.bool)
    layer, x = case.build(), poison(case.input(mask), mask)
    width = layer(case.input(HOLES), HOLES).shape[-1]
    layer.to(device)
    found = results(lambda x: layer(x, mask.to(device)), layer, x.to(device))
    rows = shape[:1] if layer.ends_time else layer.output_mask(mask).shape
    assert found["out"].shape == (*rows, width)
    assert not any(tensor.any() for tensor in found.values())


@each_case(lambda case: not case.ids, users=True)
def test_nan_in_a_real_token_shows_in_its_own_row_only(case, path):
    layer, x = case.build().eval(), case.input(HOLES)
    clean = layer(x, HOLES)
    x[0, HOLES[0]] = torch.nan
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients):
            out = layer(x, HOLES)
        assert out[0].isnan().any()
        close(out[1:], clean[1:])
        assert layer.ends_time or not out[~layer.output_mask(HOLES)].any()
    assert (
        torch.autograd.grad(layer(x.requires_grad_(), HOLES)[1:].sum(), x)[0][1:].isfinite().all()
    )


@each_case(users=True)
def test_every_mask_dtype_gives_the_same_result(case, path):
    layer, x = case.build().eval(), case.input(HOLES)
    expected = layer(x, HOLES)
    for dtype in (torch.int64, torch.int32, torch.uint8, torch.float32, torch.float16):
        assert torch.equal(layer(x, HOLES.to(dtype)), expected)
    close(layer(x, ml.Layout(HOLES)), expected, 1e-5)
    close(layer(x), layer(x, torch.ones_like(HOLES)), 1e-6)


@each_case()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_keeps_its_dtype_and_stays_close(case, dtype, path, device):
    layer, x = case.build().eval().to(dtype), case.input(HOLES)
    x = x if case.ids else x.to(dtype)
    expected = alone(copy.deepcopy(layer).double(), double(x), HOLES)
    layer.to(device).train(not case.compiles)
    found = results(lambda x: layer(x, HOLES.to(device)), layer, poison(x, HOLES).to(device))
    assert all(tensor.dtype == dtype and tensor.isfinite().all() for tensor in found.values())
    close(found["out"], expected, 8 * torch.finfo(dtype).eps)


@each_case()
@pytest.mark.parametrize("padding", ["full", "holes"])
def test_a_forward_pass_changes_nothing_and_calls_each_part_once(case, padding, path):
    layer, mask = case.build().eval(), MASKS[padding].clone()
    x, calls = case.input(mask), Counter()
    for name, part in layer.named_modules():
        part.register_forward_hook(lambda *_, name=name: calls.update([name]))

    def attributes():
        return [{key: id(value) for key, value in vars(part).items()} for part in layer.modules()]

    before, ids = copy.deepcopy((x, mask, layer.state_dict())), attributes()
    out = layer(x, mask)
    assert type(out) is torch.Tensor
    out.detach().zero_()  # Were it a view of the input, this would show.
    close((x, mask, layer.state_dict()), before, 0)
    assert attributes() == ids
    assert set(calls) == {name for name, _ in layer.named_modules()}
    # A bias runs for each bucket, Sequencewise for each length, Seq2Seq's embedding for each side.
    again = {name.removeprefix("stack.1.") for name, count in calls.items() if count > 1}
    assert again <= {"score_bias", "model.embedding"} or isinstance(layer, ml.Sequencewise)


@each_case(users=True)
def test_training_works_after_inference_mode(case, path):
    layer, x = case.build().eval(), case.input(HOLES)
    with torch.inference_mode():
        layer(x, HOLES)
    found = results(lambda x: layer.train()(x, HOLES), layer, x)
    assert all(tensor.isfinite().all() for tensor in found.values())


@each_case()
def test_the_leak_checks_pass(case, monkeypatch):
    """The other tests cover each path, so the cases share the paths and precisions out."""
    turn = [*CASES.values()].index(case)
    dtype = torch.bfloat16 if turn % 3 == 0 else torch.float32
    force(PATHS[turn % len(PATHS)], monkeypatch)
    layer, x = case.build().to(dtype), case.input(HOLES)
    x = x if case.ids else x.to(dtype)
    check_padding(layer, x, HOLES, strict=True)
    if case.causal:
        check_causal(layer, x, HOLES)


@each_case()
def test_bad_input_is_refused_with_its_cause(case):
    layer, x = case.build(), case.input(HOLES)
    for mask, message in [
        (HOLES[:1], r"\(5, 7\), got shape \(1, 7\)"),
        (HOLES[..., None], r"got shape \(5, 7, 1\)"),
        (ml.causal_mask(7), "causality is built in"),
        (HOLES.float().log(), r"got -inf.*additive"),
        (HOLES * 0.5, "got 0.5"),
        (HOLES * 3, r"got 3.*token ids"),
        (HOLES.to("meta"), "mask is on meta but the input is on cpu"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(x, mask)
    with pytest.raises(TypeError, match="mask must be a tensor, got a list"):
        layer(x, HOLES.tolist())
    with pytest.raises(TypeError, match="pad_batch"):
        layer(list(x))
    takes_lists = isinstance(layer, ml.FeedForward | ml.GatedFeedForward)
    one_row = (x[0], HOLES[0]) if takes_lists else (x[0],)
    for wrong_rank in [one_row] if isinstance(layer, ml.Sequencewise) else [one_row, (x[None],)]:
        with pytest.raises(ValueError, match=r"must be \(batch, time"):
            layer(*wrong_rank)


@each_case(
    lambda case: not case.ids and not isinstance(case.make(), ml.Tokenwise | ml.Sequencewise)
)
def test_a_wrong_width_is_refused(case):
    layer, x = case.build(), torch.randn(2, 3, DIM + 1)
    if list(layer.parameters()):
        with pytest.raises(ValueError, match=r"\(batch, time, 8\), got shape \(2, 3, 9\)"):
            layer(x)
    with pytest.raises((TypeError, ValueError), match=r"floating-point|must be \(batch"):
        layer(x[..., :DIM].long())
