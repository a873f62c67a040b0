"""With `max_tokens`, the operators of one training step are right for every other mask."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import maskedlayers as ml
from maskedlayers.models import GPT
from tests.accelerator.device import capturing, counting, on_the_host
from tests.accelerator.flash import standing_in
from tests.cases import CASES, MASKS, alone, close, each_case, masks, poison

HOLES, BOUND = MASKS["holes"], 20
OTHERS = [
    ~HOLES,
    ml.lengths_to_mask([7, 0, 6, 7, 0], side="left"),  # Exactly the bound.
    masks(*["0000000"] * 4, "0001000"),
    HOLES & False,
]


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it runs the same operators again on the same memory."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, out)) if isinstance(x, torch.Tensor)]
        assert not any(x.is_cpu for x in tensors), operator
        self.steps.append((operator, args, kwargs or {}, out))
        return out

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, out in self.steps:
            if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
                again = operator(*args, **kwargs)
                for old, new in zip(tree_leaves(out), tree_leaves(again), strict=True):
                    if old is not None and old is not new:
                        old.copy_(new)


def step(run, layer, x):
    out = run(x.requires_grad_(x.is_floating_point()))
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return out, torch.autograd.grad(out.sin().sum(), leaves)


def check_replays(layer, make_input, run, reference, accelerator, tolerance=1e-3):
    moved = copy.deepcopy(layer).to(accelerator)
    x, mask, graph = make_input(HOLES).to(accelerator), HOLES.to(accelerator), Graph()
    with capturing(), graph:
        found = step(lambda x: run(moved, x, ml.Layout(mask, max_tokens=BOUND)), moved, x)
    for other in OTHERS:
        new = make_input(other)
        x.detach().copy_(poison(new, other))
        mask.copy_(other)
        graph.replay()
        close(found, step(lambda x, other=other: reference(layer, x, other), layer, new), tolerance)


def call(layer, x, mask):
    return layer(x, mask)


@each_case(lambda case: case.exports, users=True)
def test_a_replayed_step_equals_each_sequence_alone(case, accelerator):
    check_replays(case.build().eval(), case.input, call, alone, accelerator)


def test_so_does_a_replayed_loss(accelerator):
    def loss(model, tokens, mask):
        return model(tokens, mask, target_mask=tokens > 3)

    check_replays(CASES["gpt"].build(), CASES["gpt"].input, loss, loss, accelerator)


def test_half_precision_replays_through_flash_attention(accelerator):
    def run(model, tokens, layout):
        with counting() as counts:
            out = model(tokens, layout)
        assert counts.sdpa == []
        return out

    def reference(model, tokens, mask):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return alone(model, tokens, mask)

    model = GPT(11, 16, num_heads=2, num_layers=2).half()
    with standing_in("PrivateUse1", on_the_host):
        check_replays(model, CASES["gpt"].input, run, reference, accelerator, 0.1)


@each_case(lambda case: case.compiles, users=True)
@pytest.mark.parametrize("dtype", [torch.bool, torch.long], ids=str)
def test_an_eager_step_neither_waits_nor_uploads(case, dtype, accelerator):
    layer, x = case.build().to(accelerator), case.input(HOLES).to(accelerator)
    mask = HOLES.to(accelerator, dtype)
    uploads_slopes = any(isinstance(part, ml.ALiBi) for part in layer.modules())
    with counting() as counts:
        step(lambda x: layer(x, ml.Layout(mask, max_tokens=BOUND)), layer, x)
    assert (counts.waits, counts.uploads) == (0, uploads_slopes), counts


def test_nor_do_the_checks_of_lengths_wait(accelerator):
    branch = ml.Residual(ml.MaskedConv1d(8, 8, 3, padding=2), ml.MaskedConv1d(8, 8, 3))
    model = ml.MaskedSequential(ml.LearnedPositions(4, 8), branch).to(accelerator)
    layout = ml.Layout(ml.lengths_to_mask([4, 2], 7), max_tokens=8)
    x = torch.randn(2, 7, 8).to(accelerator)
    with counting() as counts:
        model(x, layout.to(accelerator))
    assert (counts.waits, counts.uploads) == (0, 1), counts


@pytest.mark.parametrize("captured", [False, True])
def test_too_many_real_tokens_fail_an_assertion(captured, accelerator):
    mask, graph = HOLES.to(accelerator), Graph()
    with capturing() if captured else nullcontext(), graph:
        ml.Layout(mask, max_tokens=BOUND)
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="more real tokens than max_tokens=20"):
        graph.replay() if captured else ml.Layout(mask, max_tokens=BOUND)
