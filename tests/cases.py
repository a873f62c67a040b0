"""Every layer, once. A line in `CASES` puts it through the contract and the toolchain tests."""

import inspect
import itertools
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.core.batch.reading import checked_layout
from maskedlayers.models import GPT, Seq2Seq, SequenceEncoder

DIM, VOCAB = 8, 11
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no JIT")


def masks(*rows):
    return torch.tensor([[c == "1" for c in row] for row in rows])


MASKS = {
    "full": masks("1111111", "1111111"),
    "right": masks("1111111", "1110000", "1000000", "1110000"),
    "left": masks("0011111", "1111111", "0000001"),
    "holes": masks("1011011", "0101010", "0000000", "1100001", "1111111"),
}

DOCUMENTS = {
    name: torch.tensor([[int(c) for c in row] for row in rows])
    for name, rows in {
        "full": ["1112222", "1233331"],
        "equal": ["1110222", "0333000"],
        "gaps": ["0110202", "0000000", "2201112", "2000000"],
    }.items()
}


@dataclass
class Case:
    make: Callable[[], nn.Module]
    ids: bool = False
    causal: bool = False
    mixes_rows_in_training: bool = False
    compiles: bool = True
    exports: bool = True
    documents: bool = True  # False for code that is shown documents as packed, and mixes them.

    def build(self):
        """With every parameter and statistic moved off its start, where zeros would hide faults."""
        layer = self.make()
        with torch.no_grad():
            for tensor in layer.state_dict().values():
                if tensor.is_floating_point():
                    tensor.add_(torch.rand_like(tensor) * 0.4 - 0.2)
        return layer

    def input(self, mask):
        return torch.randint(VOCAB, mask.shape) if self.ids else torch.randn(*mask.shape, DIM)


class UnitLength(nn.Module):
    """Has no finite gradient at zero."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(DIM))

    def forward(self, x):
        return self.scale * x / x.norm(dim=-1, keepdim=True)


class Cross(ml.MaskedLayer):
    """Gives CrossAttention a narrower and shorter context: a strided view of its own input."""

    def __init__(self):
        super().__init__()
        self.shorten = ml.MaskedConv1d(DIM, 6, 3, stride=2, padding=1)
        self.attention = ml.CrossAttention(DIM, 4, context_dim=6, num_kv_heads=2)

    def forward(self, x, mask=None):
        mask = ml.as_mask(mask, x)
        context, context_mask = self.shorten(x, mask), self.shorten.output_mask(mask)
        return self.attention(x, mask, context=context, context_mask=context_mask)


class Translator(ml.MaskedLayer):
    """Gives Seq2Seq a source: its own input, with other ids."""

    takes_layout = True

    def __init__(self):
        super().__init__()
        self.model = Seq2Seq(VOCAB, DIM, num_heads=2, num_layers=1)

    def forward(self, tokens, mask=None):
        layout = ml.as_layout(mask, tokens)
        return self.model(tokens, layout, context=tokens // 2, context_mask=layout)


class RunningSum(ml.MaskedLayer):
    """A user's layer, which knows only (x, mask), and keeps a state through public names."""

    def forward(self, x, mask=None, *, cache=None):
        mask = ml.as_mask(mask, x)
        x, start = ml.zero_padding(x, mask), x.new_zeros(x.shape[0], 1, x.shape[2])
        if cache is not None:
            start = cache.recall(self, start)
            cache.remember(self, mask, start + x.sum(1, keepdim=True))
        return ml.zero_padding(start + x.cumsum(1), mask)


class QKNorm(ml.CausalSelfAttention):
    def project(self, tokens, positions):
        q, k, v = super().project(tokens, positions)
        return q / q.norm(dim=-1, keepdim=True), k / k.norm(dim=-1, keepdim=True), v


class WithPairs(ml.MaskedLayer):
    """Gives a stack a mask and a bias for each pair, made from its own input."""

    takes_layout = True

    def __init__(self):
        super().__init__()
        norm = nn.RMSNorm(4, eps=1e-6)
        causal = modern(ml.CausalSelfAttention, qk_norm=norm, score_bias=ml.ALiBi(2), window=4)
        self.stack = ml.MaskedSequential(ml.Residual(ml.SelfAttention(DIM, 2)), causal)

    def forward(self, x, mask=None):
        mask = checked_layout(x, mask, DIM)
        gaps = x[:, :, None, :3] - x[:, None, :, 3:6]  # It holds whatever the padding of x does.
        return self.stack(x, mask, pair_mask=~(gaps[..., 2] > 0.5), pair_bias=gaps[..., :2])


def twice(length):
    return 2 * length


def upsample():
    module = nn.ConvTranspose1d(DIM, 6, 2, stride=2)
    return ml.Sequencewise(module, channels_first=True, output_length=twice)


class Scan(nn.Module):
    """Is causal, works in place, and gives NaN on zeros."""

    def __init__(self):
        super().__init__()
        self.norm, self.conv = UnitLength(), nn.Conv1d(DIM, DIM, 3)

    def forward(self, x):
        return self.conv(nn.functional.pad(self.norm(x.mul_(2)).mT, (2, 0))).mT.cumsum(1)


def modern(kind, **options):
    return kind(DIM, 2, num_kv_heads=1, rotary=ml.RotaryEmbedding(4), **options)


def llama_block():
    parts = {"feed_forward": ml.GatedFeedForward(DIM), "norm": nn.RMSNorm(DIM, eps=1e-6)}
    return ml.DecoderBlock(DIM, attention=modern(ml.CausalSelfAttention, bias=False), **parts)


def stack():
    return ml.MaskedSequential(
        nn.Linear(DIM, DIM),
        ml.MaskedConv1d(DIM, DIM, 3, stride=2, padding=1),
        nn.GELU(),
        ml.EncoderBlock(DIM, 2),
        nn.LayerNorm(DIM),
    )


CASES = {
    "mean": Case(ml.MaskedMeanPool),
    "max": Case(ml.MaskedMaxPool),
    "sum": Case(ml.MaskedSumPool),
    "first": Case(ml.MaskedFirstPool),
    "last": Case(ml.MaskedLastPool),
    "stats": Case(ml.MaskedStatsPool),
    "attention_pool": Case(lambda: ml.MaskedAttentionPool(DIM)),
    "attention": Case(lambda: ml.SelfAttention(DIM, 2)),
    "attention_modern": Case(lambda: modern(ml.SelfAttention, window=3)),
    "causal": Case(lambda: ml.CausalSelfAttention(DIM, 2), causal=True),
    "causal_long": Case(lambda: ml.CausalSelfAttention(DIM, 2, cached_length=4), causal=True),
    "causal_modern": Case(lambda: modern(ml.CausalSelfAttention, window=3), causal=True),
    "alibi": Case(lambda: QKNorm(DIM, 2, bias=False, score_bias=ml.ALiBi(2)), causal=True),
    "relative": Case(
        lambda: ml.SelfAttention(DIM, 2, scale=1.0, window=4, score_bias=ml.RelativePositionBias(2))
    ),
    "pairs": Case(WithPairs),
    "cross": Case(Cross),
    "users": Case(lambda: ml.MaskedSequential(nn.Linear(DIM, DIM), RunningSum()), causal=True),
    "sequencewise": Case(upsample, compiles=False, exports=False),
    "causal_module": Case(lambda: ml.Sequencewise(Scan(), causal=True), causal=True),
    "max_pool": Case(lambda: ml.MaskedMaxPool1d(3, 2, 1)),
    "avg_pool": Case(lambda: ml.MaskedAvgPool1d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "seq2seq": Case(Translator, ids=True),
    "feed_forward": Case(lambda: ml.FeedForward(DIM), causal=True),
    "gated": Case(lambda: ml.GatedFeedForward(DIM), causal=True),
    "tokenwise": Case(lambda: ml.Tokenwise(UnitLength()), causal=True),
    "tokenwise_view": Case(lambda: ml.Tokenwise(nn.Identity()), causal=True),
    "encoder_block": Case(lambda: ml.EncoderBlock(DIM, 2)),
    "post_norm_block": Case(lambda: ml.EncoderBlock(DIM, 2, norm_first=False)),
    "own_norm_block": Case(lambda: ml.EncoderBlock(DIM, 2, norm=ml.Tokenwise(UnitLength()))),
    "decoder_block": Case(lambda: ml.DecoderBlock(DIM, 2), causal=True),
    "llama_block": Case(llama_block, causal=True),
    "embedding": Case(lambda: ml.TokenEmbedding(VOCAB, DIM), ids=True, causal=True),
    "learned": Case(lambda: ml.LearnedPositions(16, DIM), causal=True),
    "sinusoidal": Case(lambda: ml.SinusoidalPositions(DIM), causal=True),
    "limit": Case(lambda: ml.LengthLimit(16), causal=True),
    "batch_norm": Case(lambda: ml.MaskedBatchNorm(DIM), mixes_rows_in_training=True),
    "group_norm": Case(lambda: ml.MaskedGroupNorm(2, DIM)),
    "conv_same": Case(lambda: ml.MaskedConv1d(DIM, 6, 4, padding="same", groups=2)),
    "conv_causal": Case(lambda: ml.MaskedConv1d(DIM, 6, 3, 1, "causal", 2), causal=True),
    "conv_strided": Case(lambda: ml.MaskedConv1d(DIM, 6, 3, stride=2)),
    "gru": Case(lambda: ml.MaskedRNN(nn.GRU(DIM, 5)), causal=True, compiles=False),
    "bilstm": Case(lambda: ml.MaskedRNN(nn.LSTM(DIM, 3, bidirectional=True)), compiles=False),
    "lstm": Case(lambda: ml.MaskedRNN(nn.LSTM(DIM, 3, 2, bidirectional=True)), compiles=False),
    "residual": Case(lambda: ml.Residual(ml.MaskedConv1d(DIM, DIM, 3, padding=1), nn.Tanh())),
    "stack": Case(stack),
    "encoder": Case(lambda: SequenceEncoder(VOCAB, DIM, num_heads=2, num_layers=1), ids=True),
    "gpt": Case(lambda: GPT(VOCAB, DIM, num_heads=2, num_layers=2), ids=True, causal=True),
}


def running_sum(x, mask):
    """Mixes along axis 1, so it is right only if a row holds one sequence."""
    return ml.zero_padding(ml.zero_padding(x, mask).cumsum(1), mask)


_COPIES = itertools.count()


def copy_of(kind, old, new):
    """The class from a user's copy of its file, in which `old` has become `new`."""
    source, file = (
        inspect.getsource(inspect.getmodule(kind)),
        ModuleType(f"my_model_{next(_COPIES)}"),
    )
    assert old in source
    sys.modules[file.__name__] = file  # The compiler imports it.
    exec(source.replace(old, new), vars(file))
    return getattr(file, kind.__name__)


def summing_copy(kind):
    embedded = "self.embedding(tokens, layout)"
    return copy_of(kind, embedded, f"{embedded}.cumsum(1)")(VOCAB, DIM, num_heads=2, num_layers=1)


class SummingBlock(ml.EncoderBlock):
    def forward(self, x, mask=None, **kwargs):
        return running_sum(super().forward(x, mask, **kwargs), mask)


class ConvolvingBlock(ml.DecoderBlock):
    def __init__(self):
        super().__init__(DIM, 2)
        self.conv = ml.MaskedConv1d(DIM, DIM, 3, padding="causal")

    def forward(self, x, mask=None, *, cache=None):
        return self.conv(super().forward(x, mask, cache=cache), mask, cache=cache)


class SummingEncoder(SequenceEncoder):
    def encode(self, input_ids, attention_mask=None):
        return running_sum(super().encode(input_ids, attention_mask), attention_mask)


class SumWithStep(ml.MaskedLayer):
    def forward(self, x, step=1.0, mask=None):
        return running_sum(step * x, mask)


class SumWithLayout(ml.MaskedLayer):
    takes_layout = True

    def forward(self, x, mask=None):
        return running_sum(x, ml.as_layout(mask, x))


class Decay(ml.MaskedLayer):
    per_token = ("times",)
    per_sequence = ("scale",)

    def forward(self, x, mask=None, *, times, scale):
        return running_sum(x + times[..., None], mask) * scale[:, None, None]


class Declaring(ml.MaskedLayer):
    """Gives a block inputs of both kinds, made from its own."""

    takes_layout = True

    def __init__(self):
        super().__init__()
        self.stack = ml.MaskedSequential(ml.EncoderBlock(DIM, 2, feed_forward=Decay()))

    def forward(self, x, mask=None):
        layout = ml.as_layout(mask, x)
        scale = ml.functional.masked_mean(x, layout)[:, 0].cos()
        return self.stack(x, layout, times=x[..., 1], scale=scale)


def hooked(layer):
    layer.register_forward_hook(lambda _, args, out: out.cumsum(1))
    return layer


def patched(layer):
    def forward(self, x, mask=None):
        return running_sum(type(self).forward(self, x, mask), mask)

    layer.forward = forward.__get__(layer)
    return layer


def after_linear(*layers):
    return ml.MaskedSequential(nn.Linear(DIM, DIM), *layers)


# Users' code, written in the naive way. It goes through the contract, but not the toolchain.
USERS = {
    "subclass": Case(lambda: SummingBlock(DIM, 2)),
    "subclass_with_cache": Case(ConvolvingBlock, causal=True),
    "subclass_encode": Case(lambda: SummingEncoder(VOCAB, DIM, num_heads=2, num_layers=1), True),
    "copied_encoder": Case(lambda: summing_copy(SequenceEncoder), ids=True),
    "copied_gpt": Case(lambda: summing_copy(GPT), ids=True),
    "mask_comes_third": Case(lambda: after_linear(SumWithStep())),
    "declared": Case(Declaring),
    "patched": Case(lambda: patched(ml.FeedForward(DIM))),
    "takes_layout": Case(lambda: after_linear(SumWithLayout()), documents=False),
    "hooked_block": Case(lambda: after_linear(hooked(ml.EncoderBlock(DIM, 2))), documents=False),
    "hooked_linear": Case(
        lambda: after_linear(hooked(nn.Linear(DIM, DIM, bias=False))), documents=False
    ),
}


def each_case(keep=lambda case: True, users=False):
    chosen = {
        name: case for name, case in (CASES | USERS if users else CASES).items() if keep(case)
    }
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


def poison(x, mask, value=torch.nan):
    if x.is_floating_point():
        return x.masked_fill(~mask[..., None], value)
    return x.masked_fill(~mask, -100)


def alone(layer, x, mask):
    """The reference: each row's real tokens on their own, laid into a batch of zeros."""
    rows = [layer(row[real][None])[0] for row, real in zip(x, mask, strict=True)]
    if layer.ends_time:
        return torch.stack(rows)
    out_mask = layer.output_mask(mask)
    assert [len(row) for row in rows] == out_mask.sum(1).tolist()
    real = torch.cat(rows)
    return real.new_zeros(*out_mask.shape, real.shape[-1]).index_put((out_mask,), real)


def each_document(layer, x, documents):
    """The reference for packed rows: `alone`, on a batch with a row for each document."""
    real = documents != 0
    ids = [row[row != 0].unique_consecutive(return_counts=True)[1] for row in documents]
    mask = ml.lengths_to_mask(torch.cat(ids))
    out = alone(layer, x.new_zeros(*mask.shape, *x.shape[2:]).index_put((mask,), x[real]), mask)
    if layer.ends_time or layer.output_mask(mask) is not mask:
        return out
    return out.new_zeros(*real.shape, out.shape[-1]).index_put((real,), out[mask])


def results(run, layer, x):
    """The output of `run(x)`, and the gradients of a fixed mix of it."""
    x = x.detach().requires_grad_(x.is_floating_point())
    out = run(x)
    out = torch.cat([each.flatten() for each in out]) if isinstance(out, tuple) else out
    leaves = {name: t for name, t in [("x", x), *layer.named_parameters()] if t.requires_grad}
    mix = torch.arange(out.numel(), dtype=torch.float64).cos().reshape(out.shape).to(out)
    gradients = torch.autograd.grad(out, list(leaves.values()), mix)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False, check_device=False
    )


def on_two_ranks(script, **options):
    """What the script prints under torchrun."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.check_output([*launch, script], timeout=300, **options)
