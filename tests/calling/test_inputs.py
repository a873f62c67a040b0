"""Inputs besides x and the mask, which layers declare in `per_token` and `per_sequence`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import maskedlayers as ml
from maskedlayers.models import GPT
from tests.calling.batches import LENGTHS, each_storage, ids, real, stored, vectors
from tests.cases import Decay, SummingBlock, close, running_sum


class Passing(ml.MaskedLayer):
    def __init__(self, part):
        super().__init__()
        self.parts = nn.ModuleList([part])

    def forward(self, x, mask=None, **kwargs):
        return self.parts[0](x, mask, **kwargs)


class DecayChild(Decay):
    def forward(self, x, mask=None, **kwargs):
        return super().forward(x, mask, **kwargs)


class DecayWithLayout(Decay):
    takes_layout = True

    def forward(self, x, mask=None, *, times, scale):
        layout = ml.as_layout(mask, x)
        pieces = layout.pack(x + times[..., None]).split(layout.lengths.tolist())
        return layout.unpack(
            torch.cat([p.cumsum(0) * s for p, s in zip(pieces, scale, strict=True)])
        )


def block(kind=ml.EncoderBlock, **parts):
    return kind(8, **dict.fromkeys(["attention", "feed_forward", "norm"], nn.Identity()) | parts)


def twice(step):
    return lambda x, f: step(step(x, f), f)


def adapted(layer):
    peft = pytest.importorskip("peft")
    model = ml.MaskedSequential(ml.Residual(nn.Linear(8, 8, bias=False)), layer)
    nn.init.zeros_(model[0][0].weight)
    return model, peft


def with_lora():
    model, peft = adapted(Decay())
    return stack(peft.get_peft_model(model, peft.LoraConfig(target_modules=["0.0"])))


def saved_by_peft():
    model, peft = adapted(Decay())
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["0.0"], modules_to_save=["1"])
    )


def compiled(layer, **options):
    torch.compiler.reset()
    return torch.compile(layer, backend="eager", **options)


def once(x, f):
    return f(x)


stack = ml.MaskedSequential
# Each model, and what it computes on one sequence `x`, if `f` is what Decay does.
MODELS = {
    "bare": (Decay, once),
    "stack": (lambda: stack(nn.Tanh(), Decay(), Decay()), lambda x, f: f(f(x.tanh()))),
    "residual": (lambda: ml.Residual(Decay()), lambda x, f: x + f(x)),
    "nested": (lambda: stack(stack(ml.Residual(stack(Decay())))), lambda x, f: x + f(x)),
    "attention": (lambda: block(attention=Decay()), lambda x, f: 2 * (x + f(x))),
    "feed_forward": (lambda: stack(block(feed_forward=Decay())), lambda x, f: 2 * x + f(2 * x)),
    "norm": (lambda: block(ml.DecoderBlock, norm=Decay()), twice(lambda x, f: x + f(x))),
    "post_norm": (lambda: block(norm=Decay(), norm_first=False), twice(lambda x, f: f(2 * x))),
    "block_subclass": (
        lambda: stack(block(SummingBlock, attention=Decay())),
        lambda x, f: 2 * (x + f(x)).cumsum(0),
    ),
    "subclass": (lambda: stack(DecayChild()), once),
    "own_container": (lambda: stack(Passing(stack(Decay()))), once),
    "takes_layout": (lambda: stack(DecayWithLayout()), once),
    "checkpointed": (lambda: stack(checkpoint_wrapper(Decay())), once),
    "checkpointed_stack": (lambda: stack(checkpoint_wrapper(stack(Decay()))), once),
    "lora": (with_lora, once),
    "saved_by_peft": (saved_by_peft, once),
    "compiled_part": (lambda: stack(compiled(Decay())), once),
    "compiled_inner_stack": (lambda: stack(compiled(stack(Decay()))), once),
    "compiled": (lambda: compiled(ml.Residual(Decay()), fullgraph=True), lambda x, f: x + f(x)),
}


def batch(storage):
    (x, mask), (times, _) = stored(vectors(8), storage), stored(vectors(), storage)
    return x, mask, {"times": times, "scale": torch.randn(len(LENGTHS))}


@each_storage
@pytest.mark.parametrize(("make", "formula"), MODELS.values(), ids=MODELS)
def test_declared_inputs_reach_their_layers_with_each_sequence(make, formula, storage):
    x, mask, inputs = batch(storage)
    leaves = [each.requires_grad_() for each in (x, *inputs.values())]
    rows = (real(each, mask).split(LENGTHS) for each in (x, inputs["times"]))
    expected = torch.cat(
        [
            formula(own, lambda x, t=times, s=scale: (x + t[:, None]).cumsum(0) * s)
            for own, times, scale in zip(*rows, inputs["scale"], strict=True)
        ]
    )
    out = real(make()(x, mask, **inputs), mask)
    close(out, expected)
    close(torch.autograd.grad(out.sum(), leaves), torch.autograd.grad(expected.sum(), leaves))


@pytest.mark.parametrize("name", ["stack", "residual", "nested", "norm", "block_subclass", "lora"])
@pytest.mark.parametrize("value", [torch.ones(4, 4), None], ids=["tensor", "none"])
def test_a_misspelt_keyword_is_refused_by_its_name(name, value):
    x, mask, inputs = batch("right")
    with pytest.raises(TypeError, match="takes tiems="):
        MODELS[name][0]()(x, mask, **inputs, tiems=value)


@each_storage
@pytest.mark.parametrize("name", ["times", "scale"])
def test_an_input_that_would_broadcast_is_refused(name, storage):
    x, mask, inputs = batch(storage)
    inputs[name] = inputs[name][:1]
    for model in [stack(Decay())] + [Decay()] * (storage == "packed"):
        with pytest.raises(ValueError, match=f"{name} is declared per_"):
            model(x, mask, **inputs)


def test_a_name_that_is_not_in_a_tuple_is_refused():
    with pytest.raises(TypeError, match="per_token is a tuple of names"):
        type("Wrong", (ml.MaskedLayer,), {"per_token": "times"})


def test_an_undeclared_tensor_is_refused_only_on_documents():
    class Undeclared(Decay):
        per_sequence = ()

    x, mask, inputs = batch("right")
    close(Undeclared()(x, ml.Layout(mask), **inputs), Decay()(x, mask, **inputs))
    x, mask, inputs = batch("packed")
    with pytest.raises(TypeError, match=r"\['scale'\] would not line up"):
        Undeclared()(x, mask, **inputs)


def test_a_per_sequence_input_is_not_moved_even_if_it_has_the_shape_of_the_mask():
    class Shifted(ml.MaskedLayer):
        per_sequence = ("shift",)

        def forward(self, x, mask=None, *, shift):
            return x + shift.sum(1)[:, None, None]

    layout, shift = ml.Layout(None, documents=torch.tensor([[1, 1], [2, 2]])), torch.ones(2, 2)
    layout &= torch.tensor([[0, 1], [1, 1]])
    out = stack(Shifted())(torch.zeros(2, 2, 1), layout, shift=shift)
    assert out[..., 0].tolist() == [[0, 2], [2, 2]]


class Scaled(ml.MaskedLayer):
    per_sequence = ("scale",)

    def forward(self, x, mask=None, *, scale):
        return running_sum(x, mask) * scale[:, None, None]


def stride():
    return ml.MaskedAvgPool1d(1, 2)


@each_storage
@pytest.mark.parametrize(
    "make",
    [
        lambda: stack(stride(), Decay()),
        lambda: stack(stack(stride()), Decay()),
        lambda: stack(stride(), ml.Residual(Decay())),
        lambda: stack(Decay(), stride(), Decay()),
    ],
)
def test_a_per_token_input_is_refused_after_a_stride(make, storage, path):
    x, mask, inputs = batch(storage)
    with pytest.raises(ValueError, match=r"times is laid out as the input was.*moved the tokens"):
        make()(x, mask, **inputs)


@each_storage
def test_a_per_sequence_input_still_fits_after_a_stride(storage, path):
    x, mask, inputs = batch(storage)
    out = stack(Decay(), stride(), Scaled(), ml.MaskedLastPool())(x, mask, **inputs)
    rows = real(x + inputs["times"][..., None], mask).split(LENGTHS)
    sums = torch.stack([each.cumsum(0)[::2].sum(0) for each in rows])
    close(out, sums * inputs["scale"][:, None] ** 2)


@each_storage
def test_a_pool_takes_declared_inputs(storage):
    class Weighted(ml.MaskedPool):
        per_token = ("times",)

        def forward(self, x, mask=None, *, times):
            return ml.zero_padding(x * times[..., None], mask).sum(1)

    x, mask, inputs = batch(storage)
    rows = real(x * inputs["times"][..., None], mask).split(LENGTHS)
    out = stack(Weighted(), nn.Tanh())(x, mask, times=inputs["times"])
    close(out, torch.stack([each.sum(0).tanh() for each in rows]))


@each_storage
def test_a_converted_bert_takes_token_types_in_a_stack(storage):
    from maskedlayers.convert import from_transformers
    from tests.convert.sources import small

    source, head, sequences, types = small("bert"), nn.LazyLinear(3), ids(), ids(2)
    pairs = zip(sequences, types, strict=True)
    expected = [head(source(s[None], token_type_ids=t[None])[0].mean(1)) for s, t in pairs]
    model = stack(from_transformers(source), head)
    out = model(*stored(sequences, storage), token_types=stored(types, storage)[0])
    close(out, torch.cat(expected))


@each_storage
@pytest.mark.parametrize("nested", [False, True])
def test_the_gpt_takes_a_target_mask_in_a_stack(nested, storage, path):
    model, sequences = GPT(11, 8, num_heads=2, num_layers=1), ids()
    nn.init.normal_(model.embedding.weight)
    marks = [torch.arange(length) % 2 == 1 for length in LENGTHS]
    logits = [model(s[None])[0, :-1][m[1:]] for s, m in zip(sequences, marks, strict=True)]
    expected = F.cross_entropy(torch.cat(logits), torch.cat(sequences)[torch.cat(marks)])
    stacked = stack(stack(model)) if nested else stack(model)
    close(stacked(*stored(sequences, storage), target_mask=stored(marks, storage)[0]), expected)


@each_storage
def test_a_subclass_that_passes_keywords_on_adds_its_inputs_to_its_parents(storage):
    class Gated(Decay):
        per_token, per_sequence = ("gate",), ("shift",)

        def forward(self, x, mask=None, *, gate, shift, **kwargs):
            return super().forward(x, mask, **kwargs) * gate + shift[:, None, None]

    x, mask, inputs = batch(storage)
    out = stack(Gated())(x, mask, gate=x, shift=torch.arange(4.0), **inputs)
    shifts = torch.arange(4.0).repeat_interleave(torch.tensor(LENGTHS))[:, None]
    close(real(out, mask), real(Decay()(x, mask, **inputs) * x, mask) + shifts)


@each_storage
def test_a_per_sequence_input_reaches_a_layer_after_the_pool(storage):
    class Head(ml.MaskedLayer):
        per_sequence = ("scale",)

        def forward(self, x, mask=None, *, scale):
            return x * scale[:, None]

    sequences, scale = vectors(8), torch.randn(4)
    out = stack(ml.MaskedSumPool(), Head())(*stored(sequences, storage), scale=scale)
    close(out, torch.stack([each.sum(0) for each in sequences]) * scale[:, None])


@each_storage
def test_an_input_named_context_is_what_it_is_declared_to_be(storage):
    class Local(ml.MaskedLayer):
        per_token = ("context",)

        def forward(self, x, mask, context):
            return running_sum(x * context, mask)

    sequences = vectors(8)
    x, mask = stored(sequences, storage)
    expected = torch.cat([(2 * each * each).cumsum(0) for each in sequences])
    for model in (Local(), ml.MaskedSequential(Local())):
        close(real(model(x, mask, context=2 * x), mask), expected)


def test_an_input_for_a_part_that_a_block_will_not_run_is_refused():
    block, x = ml.DecoderBlock(8, 2), torch.randn(2, 3, 8)
    block.cross_attention, block.decay = ml.CrossAttention(8, 2), Decay()
    reader = ml.DecoderBlock(8, 2, cross_attention=ml.CrossAttention(8, 2))
    for model in (block, ml.MaskedSequential(reader, block)):
        with pytest.raises(TypeError, match="DecoderBlock reads a context"):
            model(x, context=x)
    with pytest.raises(TypeError, match="takes times="):
        block(x, times=x[..., 0])


def test_a_subclass_may_run_an_assigned_cross_attention_itself():
    class Reading(ml.DecoderBlock):
        def forward(self, x, mask=None, **inputs):
            x = super().forward(x, mask, **inputs)
            return x + self.cross_attention(x, mask, **inputs)

    block, x = Reading(8, 2), torch.randn(2, 3, 8)
    block.cross_attention = ml.CrossAttention(8, 2)
    plain = ml.DecoderBlock.forward(block, x)
    close(ml.MaskedSequential(block)(x, context=x), plain + block.cross_attention(plain, context=x))
