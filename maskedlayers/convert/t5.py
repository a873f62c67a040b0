"""T5, with ReLU or gated feed-forwards, as a `Seq2Seq`."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import (
    CausalSelfAttention,
    CrossAttention,
    DecoderBlock,
    EncoderBlock,
    FeedForward,
    GatedFeedForward,
    MaskedLayer,
    MaskedSequential,
    RelativePositionBias,
    SelfAttention,
    Tokenwise,
)
from maskedlayers.convert import parts
from maskedlayers.convert.weights import Weights
from maskedlayers.models import Seq2Seq


class Scale(nn.Module):
    """Multiplies by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor

    def extra_repr(self) -> str:
        return f"{self.factor:.4g}"


def build(source: Any, weights: Weights) -> Seq2Seq:
    config, dim = source.config, source.config.d_model
    # Loaded in float16, T5 keeps some layers in float32, because they would overflow.
    weights.dtype = reduce(torch.promote_types, (p.dtype for p in source.parameters()))
    model = Seq2Seq(config.vocab_size, dim, num_heads=1, num_layers=1)
    del model.max_length  # Relative positions set no limit.
    # The first T5 ties its head and scales before it, and later ones do neither.
    is_original = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    model.embedding = parts.embedding_and_head(source, weights, "shared", is_original)
    model.encoder = _stack(source, weights, "encoder")
    model.decoder = _stack(source, weights, "decoder")
    if is_original:
        model.decoder.append(Tokenwise(Scale(dim**-0.5)))
    return model


def outputs(model: Seq2Seq, source: Callable, tokens: Tensor) -> tuple[Tensor, Tensor]:
    context = tokens.flip(0)
    expected = source(context, decoder_input_ids=tokens, use_cache=False).logits
    return model(tokens, context=context), expected


def _stack(source: Any, weights: Weights, side: str) -> MaskedSequential:
    config, stack = source.config, source.get_submodule(side)
    if stack.embed_tokens.weight is source.shared.weight or weights.is_meta:
        weights.skip(f"{side}.embed_tokens.weight")
    bias = RelativePositionBias(
        config.num_heads,
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        bidirectional=side == "encoder",
    )
    weights.link_module(bias, f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias")
    norm = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)
    weights.link_module(norm, f"{side}.final_layer_norm")
    rate = parts.dropout(source, f"{side}.dropout")
    # As in T5, the first block owns the bias and the others only call it. With several owners,
    # safetensors would refuse the state_dict and torchinfo would miscount.
    blocks = [_block(source, weights, f"{side}.block.0", bias)]
    for index in range(1, len(stack.block)):
        blocks.append(_block(source, weights, f"{side}.block.{index}", BiasOf(blocks[0].attention)))
    return MaskedSequential(nn.Dropout(rate), *blocks, norm, nn.Dropout(rate))


class BiasOf:
    """Whatever `score_bias` another layer has when it is called, for a tool may swap that."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __call__(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        return self.owner.score_bias.forward(query_positions, key_positions)


def _block(source: Any, weights: Weights, prefix: str, bias: Callable) -> MaskedLayer:
    config, dim = source.config, source.config.d_model
    attention = partial(_attention, source, weights)
    first, second, third = (f"{prefix}.layer.{index}" for index in range(3))
    norm = nn.RMSNorm(dim, config.layer_norm_epsilon)
    block: Any
    if prefix.startswith("encoder"):
        sublayers = {"attention": first, "feed_forward": second}
        block = EncoderBlock(
            dim,
            attention=attention(SelfAttention, f"{first}.SelfAttention", score_bias=bias),
            feed_forward=_feed_forward(source, weights, f"{second}.DenseReluDense"),
            norm=norm,
        )
    else:
        sublayers = {"attention": first, "cross_attention": second, "feed_forward": third}
        block = DecoderBlock(
            dim,
            attention=attention(CausalSelfAttention, f"{first}.SelfAttention", score_bias=bias),
            cross_attention=attention(CrossAttention, f"{second}.EncDecAttention"),
            feed_forward=_feed_forward(source, weights, f"{third}.DenseReluDense"),
            norm=norm,
        )
    for ours, theirs in sublayers.items():
        weights.link_module(block.get_submodule(f"{ours}_norm"), f"{theirs}.layer_norm")
        block.get_submodule(f"{ours}_dropout").p = parts.dropout(source, f"{theirs}.dropout")
    return block


def _attention(source: Any, weights: Weights, kind: type, path: str, **options: Any) -> Any:
    config = source.config
    attention = kind(
        config.d_model,
        config.num_heads,
        head_dim=config.d_kv,
        dropout=source.get_submodule(path).dropout,
        bias=False,
        scale=1.0,
        **options,
    )
    for ours, theirs in {"q_proj": "q", "k_proj": "k", "v_proj": "v", "out_proj": "o"}.items():
        weights.link_module(attention.get_submodule(ours), f"{path}.{theirs}")
    return attention


def _feed_forward(source: Any, weights: Weights, path: str) -> MaskedLayer:
    config, gated = source.config, source.config.is_gated_act
    feed_forward = (GatedFeedForward if gated else FeedForward)(
        config.d_model,
        hidden_dim=config.d_ff,
        activation=parts.activation(config.dense_act_fn, source, f"{path}.act"),
        dropout=parts.dropout(source, f"{path}.dropout"),
        bias=False,
    )
    inputs = {"gate_proj": "wi_0", "up_proj": "wi_1"} if gated else {"up_proj": "wi"}
    for ours, theirs in {**inputs, "down_proj": "wo"}.items():
        weights.link_module(feed_forward.get_submodule(ours), f"{path}.{theirs}")
    return feed_forward
