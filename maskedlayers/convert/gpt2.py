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


def build(source: Any, weights: Weights) -> GPT:
    config, dim = source.config, source.config.n_embd
    parts.require(config, is_causal=True, add_cross_attention=False)
    parts.require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    norm = partial(nn.LayerNorm, dim, config.layer_norm_epsilon)
    dropout = partial(parts.dropout, source)

    def block(prefix: str) -> DecoderBlock:
        attention = CausalSelfAttention(
            dim, config.n_head, dropout=dropout(f"{prefix}.attn.attn_dropout")
        )
        activation = parts.activation(config.activation_function, source, f"{prefix}.mlp.act")
        mlp = FeedForward(dim, hidden_dim=config.n_inner, activation=activation)
        block = DecoderBlock(dim, attention=attention, feed_forward=mlp, norm=norm())
        block.attention_dropout.p = dropout(f"{prefix}.attn.resid_dropout")
        block.feed_forward_dropout.p = dropout(f"{prefix}.mlp.dropout")
        # GPT-2 stores its linear weights as (in, out).
        for key in ("weight", "bias"):
            weights.link_qkv(attention, key, f"{prefix}.attn.c_attn.{key}", Tensor.t)
        for name, part in {
            "ln_1": block.attention_norm,
            "attn.c_proj": attention.out_proj,
            "ln_2": block.feed_forward_norm,
            "mlp.c_fc": mlp.up_proj,
            "mlp.c_proj": mlp.down_proj,
        }.items():
            weights.link_module(part, f"{prefix}.{name}", Tensor.t)
        return block

    layers = MaskedSequential(
        LearnedPositions(config.n_positions, dim),
        nn.Dropout(dropout("transformer.drop")),
        *(block(f"transformer.h.{index}") for index in range(len(source.transformer.h))),
        norm(),
    )
    weights.link_module(layers[0], "transformer.wpe")
    weights.link_module(layers[-1], "transformer.ln_f")
    embedding = parts.embedding_and_head(
        source, weights, "transformer.wte", config.tie_word_embeddings
    )
    return parts.language_model(embedding, layers)


outputs = parts.language_outputs
