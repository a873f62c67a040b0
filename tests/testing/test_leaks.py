import copy
import random
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import maskedlayers as ml
from maskedlayers.functional import masked_mean
from maskedlayers.models import SequenceEncoder
from maskedlayers.testing import LeakError, check_causal, check_padding
from tests.cases import close, needs_jit
from tests.testing.parts import Model, Part, channels_first

MASK = ml.lengths_to_mask([12, 7, 9])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def torch_encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options)


def attention(allowed):
    def attend(x, mask, _):
        scores = (x @ x.mT / 8).masked_fill(
            ~allowed(torch.ones(x.shape[1], x.shape[1]).bool()), -1e4
        )
        return scores.softmax(-1) @ x

    return Part(attend)


def packed_rnn(then):
    def run(x, mask, rnn):
        packed = nn.utils.rnn.pack_padded_sequence(x, mask.sum(1), True, enforce_sorted=False)
        return then(nn.utils.rnn.pad_packed_sequence(rnn(packed)[0], True)[0])

    return Part(run, nn.GRU(8, 4, bidirectional=True))


PADDING_LEAKS = {
    "last slot of a packed rnn": (lambda: packed_rnn(lambda out: out[:, -1]), "part"),
    "mean of a packed rnn": (lambda: packed_rnn(lambda out: out.mean(1)), "part"),
    "plain mean": (lambda: Part(lambda x, m, _: x.mean(1)), "part"),
    "mean over the width": (lambda: Part(lambda x, m, _: (x * m[..., None]).mean(1)), "part"),
    "max after multiplying": (lambda: Part(lambda x, m, _: (x * m[..., None]).amax(1)), "part"),
    "last slot": (lambda: Part(lambda x, m, _: x[:, -1]), "part"),
    "conv": (lambda: channels_first(nn.Conv1d(8, 8, 3, padding=1)), "part.inner"),
    "batch norm": (lambda: channels_first(nn.BatchNorm1d(8)), "part.inner"),
    "group norm": (lambda: channels_first(nn.GroupNorm(2, 8)), "part.inner"),
    "time-first lstm": (
        lambda: Part(
            lambda x, m, rnn: rnn(x.transpose(0, 1))[0].transpose(0, 1),
            nn.LSTM(8, 4, bidirectional=True),
        ),
        "part.inner",
    ),
    "inverted mask": (
        lambda: Part(lambda x, m, encoder: encoder(x, src_key_padding_mask=m), torch_encoder()),
        "part.inner.layers.0.self_attn",
    ),
    "parent mixes for its child": (
        lambda: Part(lambda x, m, linear: linear(x + x.mean(1, keepdim=True)), nn.Linear(8, 8)),
        "part",
    ),
    "forgotten mask": (
        lambda: Part(lambda x, m, b: b(x), ml.EncoderBlock(8, 2)),
        "part",
    ),
    "gradient only": (
        lambda: Part(lambda x, m, _: x + (x - x.detach()).sum(1, keepdim=True)),
        "part",
    ),
}

FUTURE_LEAKS = {
    "total length": (lambda: Part(lambda x, m, _: x.cumsum(1) / x.shape[1]), "part"),
    "inverted": (lambda: attention(lambda ones: ~ones.tril()), "part"),
    "off by one": (lambda: attention(lambda ones: ones.tril(1)), "part"),
    "one pair": (
        lambda: attention(lambda o: o.tril() | (torch.arange(len(o)) == 6) & o.tril(1)),
        "part",
    ),
    "detached": (lambda: Part(lambda x, m, _: x + x.roll(-1, 1).detach()), "part"),
    "softmax over time": (lambda: Part(lambda x, m, f: f(x), nn.Softmax(dim=1)), "part.inner"),
    "norm over time": (lambda: channels_first(nn.GroupNorm(1, 8)), "part.inner"),
    "our batch norm": (lambda: ml.MaskedBatchNorm(8), "part"),
    "torch's mask inverted": (
        lambda: Part(lambda x, m, e: e(x, ml.causal_mask(x.shape[1])), torch_encoder()),
        "part.inner.layers.0.self_attn",
    ),
}


@dtypes
@pytest.mark.parametrize("time", [12, 8], ids=["time != dim", "time == dim"])
@pytest.mark.parametrize(
    ("check", "make", "culprit"),
    [(check_padding, *leak) for leak in PADDING_LEAKS.values()]
    + [(check_causal, *leak) for leak in FUTURE_LEAKS.values()],
    ids=[*PADDING_LEAKS, *FUTURE_LEAKS],
)
def test_the_zoo_is_caught_and_the_culprit_named(check, make, culprit, time, dtype):
    with pytest.raises(LeakError, match=r"row \d") as caught:
        check(Model(make()).to(dtype), torch.randn(3, time, 8, dtype=dtype), MASK[:, :time])
    assert caught.value.culprit == culprit
    assert f"First to leak: '{culprit}'" in str(caught.value)


def test_a_report_reads_plainly():
    conv = nn.Conv1d(1, 1, 3, padding=1, bias=False)
    nn.init.ones_(conv.weight)
    x, mask = torch.tensor([[1.0, 1, 1], [1, 1, 5]])[..., None], ml.lengths_to_mask([3, 2])
    with pytest.raises(LeakError) as caught:
        check_padding(channels_first(conv), x, mask)
    first, second, *rest = str(caught.value).splitlines()
    assert first == "Real outputs depend on what is stored in the padding, in evaluation mode."
    assert second.endswith("at row 1, position 1.")
    assert rest == [
        "  First to leak: 'inner' (Conv1d).",
        "  Usual fix: its kernel reaches into the padding. Use MaskedConv1d.",
    ]


def test_a_batch_without_padding_is_given_some():
    with pytest.raises(LeakError):
        check_padding(Part(lambda x, m, _: x.mean(1)), torch.randn(1, 2, 8), torch.ones(1, 2))


def test_a_leak_after_a_stride_is_found():
    class Strided(ml.MaskedLayer):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = ml.MaskedConv1d(8, 8, 3, 2), nn.GroupNorm(1, 8)
            self.output_mask = self.conv.output_mask

        def forward(self, x, mask):
            return self.norm(self.conv(x, mask).mT).mT

    with pytest.raises(LeakError, match="'norm'"):
        check_padding(Strided(), torch.randn(3, 12, 8), MASK)


@dtypes
@pytest.mark.parametrize("options", [{}, {"norm_first": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*nested")
def test_torchs_encoder_passes_when_masked_right(dtype, options):
    encoder, x = torch_encoder(**options).to(dtype), torch.randn(3, 12, 8, dtype=dtype)
    check_padding(encoder, x, MASK, call=lambda m, x, mask: m(x, src_key_padding_mask=~mask))
    check_causal(encoder, x, call=lambda m, x, _: m(x, ~ml.causal_mask(x.shape[1])))


@dtypes
@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.filterwarnings("ignore:.*DynamicCache")
def test_transformers_models_pass_at_their_length_limit(name, dtype):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(name, max_position_embeddings=12, **sizes)
    model, tokens = transformers.AutoModel.from_config(config).to(dtype), torch.randint(50, (3, 12))

    def call(model, tokens, mask):
        return model(tokens, attention_mask=mask)

    check_padding(model, tokens, MASK.long(), call=call)
    with pytest.raises(LeakError, match="where the padding is"):
        check_padding(model, tokens, MASK.long(), call=call, strict=True)
    if name == "gpt2":
        check_causal(model, tokens)
    else:
        with pytest.raises(LeakError, match=r"'encoder\.layer\.0\.attention\.self'"):
            check_causal(model, tokens)


def drop_rows(x, mask, inner):
    return x * (torch.rand(x.shape[:2])[..., None] > 0.3) * random.random() if inner.training else x


@pytest.mark.parametrize(
    "part",
    [
        Part(lambda x, m, _: x.masked_fill(~m[..., None], torch.nan)),
        Part(drop_rows, nn.Identity()),
        Part(lambda x, m, rnn: rnn(x)[0], nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True)),
        Part(lambda x, m, _: F.dropout(x.relu_())),
    ],
    ids=["nan in padded outputs", "own randomness", "rnn dropout", "dropout always on"],
)
def test_unusual_but_right_models_pass(part):
    check_padding(Model(part), torch.randn(3, 12, 8), MASK)
    check_causal(Model(part), torch.randn(3, 12, 8), MASK)


def test_a_model_of_fixed_width_passes_with_a_warning():
    model = Part(lambda x, m, linear: linear(ml.zero_padding(x, m).flatten(1)), nn.Linear(96, 2))
    with pytest.warns(UserWarning, match="amount of padding was not checked"):
        check_padding(model, torch.randn(3, 12, 8), MASK)


def clean(x, mask):
    return ml.zero_padding(x, mask)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, m, f: clean(x + torch.arange(x.shape[1])[:, None], m), "moved to the left"),
        (lambda x, m, f: clean(x + F.pad(clean(x, m), (0, 0, 1, -1)), m), "moved to the middle"),
        (lambda x, m, f: (x * m[..., None]).sum(1), "nan in the padding"),
        (lambda x, m, f: clean(x, m).sum(1) / m.sum(1, keepdim=True), "not zero"),
        (lambda x, m, f: f(clean(x, m)), "not zero"),
        (lambda x, m, f: clean(f(x), m), "gradient of 'inner.weight' depends on nan"),
        (lambda x, m, f: clean(x + masked_mean(x, m).sum(0), m), "the other rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_strict_asks_for_the_whole_contract(function, message):
    model, x = Part(function, nn.Linear(8, 8)), torch.randn(3, 12, 8)
    with pytest.warns(match="rows affect") if message == "the other rows" else nullcontext():
        check_padding(model, x, MASK)
    with pytest.raises(LeakError, match=message):
        check_padding(model, x, MASK, strict=True)


@pytest.mark.parametrize(
    ("check", "function", "mask", "message"),
    [
        (check_padding, lambda x, m, _: x, MASK[:, :1], "prove nothing"),
        (check_padding, lambda x, m, _: x, MASK & False, "prove nothing"),
        (check_causal, lambda x, m, _: x, ml.lengths_to_mask([1, 1, 0], 5), "prove nothing"),
        (check_padding, lambda x, m, _: x * 0, MASK, "same for any input"),
        (check_padding, lambda x, m, _: x[m], MASK, "call="),
        (check_padding, lambda x, m, _: x.sum(), MASK, "batch first"),
        (check_causal, lambda x, m, _: masked_mean(x, m), MASK, "pooled"),
    ],
)
def test_a_check_that_cannot_prove_anything_says_so(check, function, mask, message):
    with pytest.raises(ValueError, match=message):
        check(Part(function), torch.randn(*mask.shape, 8), mask)


@pytest.mark.parametrize("leaks", [False, True])
def test_the_module_is_left_exactly_as_it_was(leaks):
    model = Model(channels_first(nn.BatchNorm1d(8)) if leaks else ml.MaskedBatchNorm(8))
    model.lock, model.log = threading.Lock(), []
    handle = model.register_forward_hook(lambda module, *_: module.log.append(1))
    x = torch.randn(3, 12, 8)
    model(x, MASK).sum().backward()
    model.dropout.eval()
    pending = model(x, MASK).sum()

    def state():
        flags = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        tensors = model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()
        return copy.deepcopy((flags, model.log, tensors, x, random.getstate()[1]))

    before = state()
    try:
        with torch.inference_mode():
            check_padding(model, x, MASK)
    except LeakError:
        assert leaks
    else:
        assert not leaks
    close(state(), before, 0)
    pending.backward()
    handle.remove()
    assert not model._forward_hooks


def test_stored_outputs_and_frozen_flags_survive():
    class Stateful(ml.FeedForward):
        def train(self, mode=True):
            return super().train(mode).requires_grad_(not mode)

    model = Stateful(8)
    model.last = transformers.modeling_outputs.BaseModelOutput(torch.ones(1))
    check_padding(model, torch.randn(3, 12, 8), MASK)
    assert list(model.last) == ["last_hidden_state"]
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lengths", [[12, 7, 9], [5, 2, 3]])
def test_an_output_that_ends_at_the_last_real_token_is_checked(lengths):
    rnn, x, mask = (
        packed_rnn(lambda out: out),
        torch.randn(3, 12, 8),
        ml.lengths_to_mask(lengths, 12),
    )
    check_padding(rnn, x, mask)
    leaky = Part(lambda x, m, rnn: rnn(x - clean(x, m).mean(1, keepdim=True), m), rnn)
    with pytest.raises(LeakError, match="amount of padding"):
        check_padding(leaky, x, mask)


@pytest.mark.filterwarnings("error")
def test_checkpointing_batch_statistics_and_a_head_inside_a_pool_pass():
    x, head = torch.randn(3, 12, 8), ml.MaskedSequential(ml.MaskedMeanPool(), nn.Linear(8, 2))
    check_padding(checkpoint_wrapper(ml.EncoderBlock(8, 2, dropout=0.1)), x, MASK, strict=True)
    check_padding(ml.MaskedBatchNorm(8, track_running_stats=False), x, MASK)
    encoder = SequenceEncoder(9, 8, num_heads=2, num_layers=1, pool=head)
    check_padding(encoder, torch.randint(9, (3, 12)), MASK, strict=True)


def test_each_field_of_a_token_keeps_to_its_own_vocabulary():
    ids = torch.stack([torch.randint(2, (3, 12)), torch.randint(50, (3, 12))], dim=-1)
    tables = nn.ModuleList([nn.Embedding(2, 4), nn.Embedding(50, 4)])
    check_padding(Part(lambda x, m, t: t[0](x[..., 0]) + t[1](x[..., 1]), tables), ids, MASK)


@pytest.mark.parametrize(
    ("name", "on", "off"), [("allow_tf32", True, False), ("fp32_precision", "tf32", "ieee")]
)
def test_tf32_is_off_during_a_check_and_comes_back(name, on, off, request):
    matmul, seen = torch.backends.cuda.matmul, set()
    if not hasattr(matmul, name):
        pytest.skip(f"this torch has no {name}")
    request.addfinalizer(partial(setattr, matmul, name, getattr(matmul, name)))
    setattr(matmul, name, on)
    model = Part(lambda x, m, _: seen.add(getattr(matmul, name)) or x)
    check_padding(model, torch.randn(3, 12, 8), MASK)
    assert seen == {off}
    assert getattr(matmul, name) == on


def test_the_probes_follow_the_input_and_not_the_default_device():
    model, x = Part(lambda x, m, _: clean(x, m)), torch.randn(3, 12, 8)
    leaky = channels_first(nn.Conv1d(8, 8, 3, 2, 1))
    with torch.device("meta"):
        check_padding(model, x, MASK, strict=True)
        with pytest.raises(LeakError, match="'inner'"):
            check_padding(leaky, x, MASK)


def test_the_culprit_inside_a_compiled_model_is_named():
    model = torch.compile(channels_first(nn.Conv1d(8, 8, 3, padding=1)), backend="eager")
    with pytest.raises(LeakError, match=r"'_orig_mod\.inner'"):
        check_padding(model, torch.randn(3, 12, 8), MASK)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@needs_jit
def test_a_scripted_module_is_blamed_as_a_whole():
    model = torch.jit.script(nn.Sequential(nn.Softmax(dim=1)))
    with pytest.raises(LeakError, match="the module itself"):
        check_padding(model, torch.randn(3, 12, 8), MASK, call=lambda model, x, _: model(x))
