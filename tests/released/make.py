"""Writes a release's fixture. Run it once, with that release on the path, and never again for it.

git worktree add --detach /tmp/release COMMIT
cp tests/released/make.py /tmp/release/tests/released/
PYTHONPATH=/tmp/release python tests/released/make.py tests/released/VERSION.pt.xz
"""

import io
import lzma
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn

import maskedlayers as ml
from maskedlayers.convert import from_transformers
from maskedlayers.models import GPT, Seq2Seq, SequenceEncoder

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1]], dtype=torch.bool)
TOKENS = torch.tensor([[1, 2, 3, 4, 0], [0, 4, 0, 2, 1]])
DOCUMENTS = torch.tensor([[1, 1, 2, 2, 2], [0, 1, 0, 1, 2]])


def source(kind, auto, **options):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 5}
    sizes |= {"max_position_embeddings": 8}
    return auto.from_config(transformers.AutoConfig.for_model(kind, **sizes | options))


def converted(kind, auto, **options):
    return from_transformers(source(kind, auto, **options))


def skipping():
    """Between them, their modules play every role."""
    sizes = {"vocab_size": 12, "intermediate_size": 4}
    llama = source("llama", transformers.AutoModelForCausalLM, **sizes)
    bert = source("bert", transformers.AutoModelForMaskedLM, **sizes)
    return {"llama": ml.skip_padding(llama.eval()), "bert": ml.skip_padding(bert.eval())}


@torch.no_grad()
def skipping_output(model):
    mask = ml.lengths_to_mask([8, 2])
    ids = 3 + torch.arange(16).view(2, 8) % 7
    out = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask, -100))
    return out.loss, out.logits  # Those of the skipped slots are zeros.


class Gate(ml.MaskedLayer):
    """A user's layer, as the manual of 0.2.0 shows it."""

    takes_layout = True

    def __init__(self, dim):
        super().__init__()
        self.proj = nn.Linear(dim, dim)

    def forward(self, x, mask=None):
        layout = ml.as_layout(mask, x)
        tokens = layout.pack(x)
        return layout.unpack(tokens * self.proj(tokens).sigmoid())


def scaled(x, scale=2.0, mask=None):
    return ml.zero_padding(scale * x, mask)


def one_hot(tokens, mask=None):
    return ml.zero_padding(nn.functional.one_hot(tokens, 5).float(), mask)


def edited():
    """Has functions assigned in place of a `forward` and an `encode`."""
    encoder = SequenceEncoder(5, 4, num_heads=2, num_layers=0, max_length=8)
    encoder.encode = one_hot
    layer = ml.MaskedLayer()
    layer.forward = scaled
    return ml.MaskedSequential(ml.TokenEmbedding(5, 4), layer), encoder


def streamer():
    """Leaves every kind of state in a cache."""
    attention = ml.CausalSelfAttention(4, 2, window=2, score_bias=ml.ALiBi(2), cached_length=4)
    return ml.MaskedSequential(
        ml.TokenEmbedding(5, 4),
        ml.SinusoidalPositions(4),
        ml.MaskedConv1d(4, 4, 2, padding="causal"),
        ml.MaskedRNN(nn.LSTM(4, 4)),
        ml.DecoderBlock(4, attention=attention),
    )


def models():
    """Between them they hold every class that a release can save."""
    attention = ml.CausalSelfAttention(
        4, 2, cached_length=4, num_kv_heads=1, window=2, rotary=ml.RotaryEmbedding(2)
    )
    language, sizes = transformers.AutoModelForCausalLM, {"intermediate_size": 4}
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 2.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 4}
    kin = {"roberta": sizes, "xlm-roberta": sizes, "mpnet": sizes, "distilbert": {"hidden_dim": 4}}
    pools = (ml.MaskedMaxPool, ml.MaskedSumPool, ml.MaskedFirstPool, ml.MaskedLastPool)
    return {
        "gpt": GPT(5, 4, num_heads=2, num_layers=1, max_length=8),
        "encoder": SequenceEncoder(5, 4, num_heads=2, num_layers=1, max_length=8),
        "stack": ml.MaskedSequential(
            nn.Embedding(5, 4),
            ml.SinusoidalPositions(4),
            ml.DecoderBlock(4, attention=attention, feed_forward=ml.GatedFeedForward(4)),
            ml.Residual(ml.MaskedConv1d(4, 4, 2, padding="causal"), ml.Tokenwise(nn.Tanh())),
            ml.MaskedConv1d(4, 2, 3, stride=2, padding=1),
            ml.MaskedBatchNorm(2),
            ml.MaskedRNN(nn.GRU(2, 2, bidirectional=True)),
            ml.MaskedGroupNorm(1, 4),
            ml.MaskedAttentionPool(4),
        ),
        **{
            pool.__name__: ml.MaskedSequential(ml.TokenEmbedding(5, 2), pool())
            for pool in (*pools, ml.MaskedStatsPool)
        },
        "cross": ml.CrossAttention(2, 1),
        "gpt2": converted("gpt2", language, n_inner=4, bos_token_id=0, eos_token_id=0),
        "llama": converted("llama", language, intermediate_size=4, tie_word_embeddings=False),
        "bert": converted("bert", transformers.AutoModel, intermediate_size=4),
        "streamer": streamer(),
        "windows": ml.MaskedSequential(
            ml.TokenEmbedding(5, 4),
            Gate(4),
            ml.SelfAttention(4, 2, scale=1.0, score_bias=ml.RelativePositionBias(2)),
            ml.Sequencewise(nn.Conv1d(4, 4, 3, padding=1), channels_first=True),
            ml.MaskedBatchNorm(4, sync=True),
            ml.MaskedAvgPool1d(2, 1, 1),
            ml.MaskedMaxPool1d(2),
        ),
        "seq2seq": Seq2Seq(5, 4, num_heads=2, num_layers=1, max_length=8),
        "llama3": converted("llama", language, rope_parameters=rope, **sizes),
        "t5": converted("t5", transformers.AutoModelForSeq2SeqLM, d_kv=2, d_ff=4),
        "classifier": converted("bert", transformers.AutoModelForSequenceClassification, **sizes),
        "tagger": converted("bert", transformers.AutoModelForTokenClassification, **sizes),
        **{
            kind: converted(kind, transformers.AutoModelForSequenceClassification, **options)
            for kind, options in kin.items()
        },
        "padding_idx": ml.TokenEmbedding(5, 2, padding_idx=0, sparse=True),
        **dict(zip(("own forward", "own encode"), edited(), strict=True)),
    }


@torch.no_grad()
def output(model):
    if isinstance(model, ml.CrossAttention):
        x = torch.stack([TOKENS, TOKENS.flip(1)], -1).float()
        return model.eval()(x, MASK, context=x, context_mask=MASK.flip(0))
    return model.eval()(TOKENS, MASK, **context(model))


def context(model):
    return {"context": TOKENS, "context_mask": MASK.flip(0)} if isinstance(model, Seq2Seq) else {}


def main():
    torch.manual_seed(0)
    saved = {}
    for name, model in models().items():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():  # Eighths compress well.
                tensor.copy_(torch.randint(1, 9, tensor.shape) / 8 - (tensor.ndim > 1) / 2)
        saved[name] = {"model": model, "state": model.state_dict(), "output": output(model)}

    # A user's model may also hold a cache, or one of our functions.
    holder = nn.Module()
    holder.gpt, holder.cache = saved["gpt"]["model"], ml.KVCache()
    holder.functions = [ml.zero_padding, ml.as_mask, ml.generate, ml.functional.masked_mean]
    with torch.no_grad():
        holder.gpt(TOKENS[:, :3], MASK[:, :3], cache=holder.cache)

    # Each cache has seen the first three slots, and the long one has forgotten most of its past.
    caches = {name: ml.KVCache() for name in ("streamer", "seq2seq", "t5", "llama3")}
    long = ml.KVCache(forget=True)
    with torch.no_grad():
        for name, cache in caches.items():
            model = saved[name]["model"]
            model(TOKENS[:, :3], MASK[:, :3], cache=cache, **context(model))
        for _ in range(10):
            saved["streamer"]["model"](TOKENS, MASK, cache=long)

    layouts = [ml.Layout(MASK), ml.Layout(MASK | True), ml.Layout(MASK, documents=DOCUMENTS)]
    names = {name: getattr(ml, name) for name in ml.__all__ if name != "functional"}
    names |= {name: getattr(ml.functional, name) for name in ml.functional.__all__}
    rest = {"holder": holder, "caches": caches, "long": long, "layouts": layouts, "names": names}
    rest["skipping"] = {
        name: {"model": model, "state": model.state_dict(), "output": skipping_output(model)}
        for name, model in skipping().items()
    }
    with mock.patch.object(torch.cpu, "is_current_stream_capturing", lambda: True, create=True):
        rest["unread layout"] = ml.as_layout(MASK, TOKENS)
    rest["bounded layout"] = ml.Layout(MASK, max_tokens=9)
    torch.save({"models": saved, **rest}, file := io.BytesIO())
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))


if __name__ == "__main__":
    from tests.released import make  # So that a pickle finds `Gate` under this module's own name.

    make.main()
