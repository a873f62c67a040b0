"""Shifting, reversing, joining and unpadding, against the same on each sequence alone."""

from functools import partial

import pytest
import torch

import maskedlayers as ml
from maskedlayers.functional import masked_flip, masked_shift
from tests.accelerator.device import counting
from tests.cases import DOCUMENTS, MASKS, close, poison
from tests.toolchain.tracing import OTHER_SIZES, dynamic, export

HOLES, GAPS = MASKS["holes"], DOCUMENTS["gaps"]
# Each mask, and the form in which it is passed.
BATCHES = {
    **{name: (mask, mask) for name, mask in MASKS.items()},
    "none": (MASKS["full"], None),
    "nothing real": (HOLES & False, HOLES & False),
    "no slots": (HOLES[:, :0], HOLES[:, :0]),
    "max_tokens": (HOLES, ml.Layout(HOLES, max_tokens=21)),
    "documents": (GAPS != 0, ml.Layout(GAPS != 0, documents=GAPS)),
}


@pytest.fixture(params=["floats", "ids"])
def draw(request):
    def draw(mask):
        if request.param == "ids":
            return poison(torch.randint(1, 99, mask.shape), mask)
        return poison(torch.randn(*mask.shape, 3), mask).requires_grad_()

    return draw


def same(found, expected, *inputs):
    close(found, expected, 0)
    assert found.dtype == expected.dtype
    if inputs[0].requires_grad:
        mix = torch.randn(found.shape)
        close(*(torch.autograd.grad(out.cpu(), inputs, mix) for out in (found, expected)), 1e-6)


def shifted(row, steps, value):
    filler = row.new_full((abs(steps), *row.shape[1:]), value)
    return torch.cat([filler, row, filler])[abs(steps) - steps :][: len(row)]


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("steps", [1, 0, -2, 9, "flip"])
def test_shift_and_flip_act_on_each_sequence(name, steps, draw, device):
    mask, given = BATCHES[name]
    x, value = draw(mask), 0 if steps == "flip" else -100
    rows = x[mask].split(ml.as_layout(given, x).lengths.tolist())
    there = x.to(device), None if given is None else given.to(device)
    if steps == "flip":
        found, rows = masked_flip(*there), [row.flip(0) for row in rows]
    else:
        found, rows = masked_shift(*there, steps, value), [shifted(r, steps, value) for r in rows]
    same(found, torch.full_like(x, value).index_put((mask,), torch.cat(rows)), x)


def test_shifted_documents_have_no_target_across_a_boundary():
    tokens, layout = ml.pack_batch([[1, 2, 3, 4], [5], [6, 7, 8]], 5)
    labels = masked_shift(tokens, layout, -2, -100)
    assert labels[labels != -100].tolist() == [3, 4, 8]


@pytest.mark.parametrize("name", BATCHES)
def test_unpad_batch_gives_a_copy_of_each_sequence(name, draw, device):
    mask, given = BATCHES[name]
    x = draw(mask)
    rows = ml.unpad_batch(x.to(device), None if given is None else given.to(device))
    assert [len(row) for row in rows] == ml.as_layout(given, x).lengths.tolist()
    same(torch.cat(rows), x[mask], x)
    rows[0].detach().zero_()
    assert x[mask].all()


@pytest.mark.parametrize("name", [name for name in BATCHES if name != "documents"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_join_batches_joins_each_rows_real_tokens(name, side, draw, device):
    mask, given = BATCHES[name]
    other = torch.rand(len(mask), 4) < 0.5
    x, y = draw(mask), draw(other)
    first = x.to(device), None if given is None else given.to(device)
    found, real = ml.join_batches(first, (y.to(device), other.to(device)), side=side, value=7)
    rows = [torch.cat([x[i, mask[i]], y[i, other[i]]]) for i in range(len(mask))]
    expected, expected_mask = ml.pad_batch(rows, side=side, value=7)
    same(found, expected, x, y)
    close(real, expected_mask, 0)


@pytest.mark.parametrize("side", ["right", "left"])
def test_pad_batch_pads_to_max_length_and_never_cuts(side):
    tokens, mask = ml.pad_batch([[1, 2], [], [3]], max_length=4, value=9, side=side)
    assert torch.equal(mask, ml.lengths_to_mask([2, 0, 1], 4, side=side))
    assert (tokens[mask].tolist(), tokens[~mask].tolist()) == ([1, 2, 3], [9] * 9)
    with pytest.raises(ValueError, match="sequence 1 has 10 tokens, more than max_length=8"):
        ml.pad_batch([[1], range(10)], max_length=8)


def test_zero_padding_takes_a_mask_of_more_axes():
    x, mask = torch.randn(2, 3, 4, 5), torch.rand(2, 3, 4) < 0.5
    close(ml.zero_padding(poison(x, mask), mask.long()), x * mask[..., None], 0)
    with pytest.raises(ValueError, match="must start with that of its mask"):
        ml.zero_padding(x, mask[:, :1])


class Everything(torch.nn.Module):
    def forward(self, x, mask):
        parts = (masked_shift(x, mask, 2, 5.0), mask), (masked_flip(x, mask), mask)
        return ml.join_batches(*parts, side="left")


@pytest.mark.parametrize("how", ["compile", "compile with max_tokens", "export"])
def test_they_trace_as_one_graph_that_is_as_wide_as_its_parts(how):
    if "max" in how and torch.__version__ < (2, 7):
        pytest.skip("torch 2.6 cannot trace max_tokens")
    torch.compiler.reset()
    module, form = Everything(), partial(ml.Layout, max_tokens=20) if "max" in how else torch.clone
    if how == "export":
        traced = export(
            module, (torch.randn(5, 7, 3), HOLES), dynamic_shapes=dynamic(module)
        ).module()
    else:
        traced = torch.compile(module, fullgraph=True, backend="aot_eager")
    for mask in (HOLES, ~HOLES, OTHER_SIZES[0]):
        x = poison(torch.randn(*mask.shape, 3), mask)
        found = traced(x, form(mask))
        assert found[1].shape[1] == 2 * mask.shape[1]
        close(ml.join_batches(found, side="left"), module(x, mask), 0)


def test_shift_and_flip_never_wait(accelerator):
    x, mask = torch.randn(5, 7, 3).to(accelerator), HOLES.to(accelerator)
    with counting() as counts:
        masked_flip(masked_shift(x, mask), mask)
    assert counts.waits == 0, counts


IDS, FLOATS = (torch.ones(5, 7).long(), HOLES), (torch.ones(5, 7), HOLES)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ((IDS, (IDS[0][:2], HOLES[:2])), "differ only in time"),
        ((FLOATS, (torch.ones(5, 7, 2), HOLES)), "differ only in time"),
        ((IDS, FLOATS), "ids cannot be joined to floats"),
        (((GAPS, BATCHES["documents"][1]),), "batch 0 has documents"),
        (IDS, r"batch 0 must be a pair \(x, mask\)"),
        ((), "at least one batch"),
    ],
)
def test_join_batches_names_what_it_refuses(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ml.join_batches(*batches)


@pytest.mark.parametrize("move", [masked_shift, masked_flip])
def test_a_step_refuses_them_unless_it_is_paused(move):
    expected, cache = move(*IDS), ml.KVCache()
    with cache.step():
        with pytest.raises(TypeError, match=f"{move.__name__} was called during a step"):
            move(*IDS)
        with cache.paused():
            close(move(*IDS), expected, 0)


def test_a_negative_value_is_refused_for_bytes():
    ids = torch.tensor([[1, 2]], dtype=torch.uint8)
    for fill in (masked_shift, lambda ids, _, value: ml.pad_batch(ids, 3, value=value)):
        with pytest.raises(ValueError, match="-100 does not fit in uint8"):
            fill(ids, None, value=-100)
