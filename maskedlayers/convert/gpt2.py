"""GPT-2, as a `GPT`."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from maskedlayers import (
    CausalSelfAttention,
    DecoderBlock,
    FeedForward,
    LearnedPositions,
    MaskedSequential,
)
from maskedlayers.convert import parts
from maskedlayers.convert.weights import Weights
from maskedlayers.models import GPT

_BLOCK = {
    "attention_norm": "ln_1",
    "attention.out_proj": "attn.c_proj",
    "attention_dropout": "attn.resid_dropout",
    "feed_forward_norm": "ln_2",
    "feed_forward.up_proj": "mlp.c_fc",
    "feed_forward.down_proj": "mlp.c_proj",
    "feed_forward_dropout": "mlp.dropout",
}


def build(source: Any, weights: Weights) -> GPT:
    config, dim = source.config, source.config.n_embd
    parts.require(config, is_causal=True, add_cross_attention=False)
    parts.require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    norm = partial(nn.LayerNorm, dim, config.layer_norm_epsilon)

    def block(path: str) -> DecoderBlock:
        rate = weights.rate(f"{path}.attn.attn_dropout")
        attention = CausalSelfAttention(dim, config.n_head, dropout=rate)
        activation = parts.activation(config.activation_function, source, f"{path}.mlp.act")
        mlp = FeedForward(dim, hidden_dim=config.n_inner, activation=activation)
        block = DecoderBlock(dim, attention=attention, feed_forward=mlp, norm=norm())
        # GPT-2 stores its linear weights as (in, out).
        for key in ("weight", "bias"):
            weights.link_qkv(attention, key, f"{path}.attn.c_attn.{key}", Tensor.t)
        return weights.link_parts(block, f"{path}.", _BLOCK, Tensor.t)

    layers = MaskedSequential(
        weights.link_module(LearnedPositions(config.n_positions, dim), "transformer.wpe"),
        weights.link_module(nn.Dropout(), "transformer.drop"),
        *map(block, parts.paths(source, "transformer.h")),
        weights.link_module(norm(), "transformer.ln_f"),
    )
    return parts.language_model(source, weights, "transformer.wte", layers)


outputs = parts.language_outputs
