"""Writes a release's fixture. Run it with that release on the path, and never again for it.

git worktree add --detach /tmp/release COMMIT
PYTHONPATH=/tmp/release python tests/released/make.py tests/released/0.1.0.pt.xz
"""

import io
import lzma
import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import maskedlayers as ml
from maskedlayers.convert import from_transformers
from maskedlayers.models import GPT, SequenceEncoder

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1]], dtype=torch.bool)
TOKENS = torch.tensor([[1, 2, 3, 4, 0], [0, 4, 0, 2, 1]])


def converted(kind, auto, **options):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 5}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=8, **sizes, **options)
    return from_transformers(auto.from_config(config))


def models():
    """Between them they hold every class that a release can save."""
    attention = ml.CausalSelfAttention(
        4, 2, cached_length=4, num_kv_heads=1, window=2, rotary=ml.RotaryEmbedding(2)
    )
    language = transformers.AutoModelForCausalLM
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
    }


@torch.no_grad()
def output(model):
    if isinstance(model, ml.CrossAttention):
        x = torch.stack([TOKENS, TOKENS.flip(1)], -1).float()
        return model.eval()(x, MASK, context=x, context_mask=MASK.flip(0))
    return model.eval()(TOKENS, MASK)


if __name__ == "__main__":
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

    torch.save({"models": saved, "holder": holder}, file := io.BytesIO())
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))
