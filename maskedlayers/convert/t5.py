"""T5, with ReLU or gated feed-forwards, as a `Seq2Seq`."""

import copy
from contextlib import ExitStack
from functools import reduce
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
from maskedlayers.convert.proof import Outputs
from maskedlayers.convert.weights import Weights
from maskedlayers.models import Seq2Seq

_ATTENTION = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "out_proj": "o"}


class Scale(nn.Module):
    """Multiplies by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor

    def extra_repr(self) -> str:
        return f"{self.factor:.4g}"


class BiasOf:
    """Whatever `score_bias` another layer has when it is called, for a tool may swap that."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __call__(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        return self.owner.score_bias.forward(query_positions, key_positions)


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


def outputs(model: Seq2Seq, source: Any, tokens: Tensor, mask: Tensor) -> Outputs:
    context = tokens.flip(0)
    expected = source(context, mask, decoder_input_ids=tokens, use_cache=False).logits
    return model(tokens, context=context), expected


def untie_head(source: Any, undo: ExitStack) -> None:
    """transformers 5 gives a later T5 its own head only when it reads one from a checkpoint."""
    is_later = not getattr(source.config, "scale_decoder_outputs", True)
    if is_later and source.lm_head.weight is source.shared.weight:
        undo.callback(setattr, source.lm_head, "weight", source.shared.weight)
        source.lm_head.weight = copy.deepcopy(source.shared.weight)


def share_bias(bias: RelativePositionBias, blocks: list[Any]) -> None:
    """As in T5, the first block owns the bias and the others only call it.

    With several owners, safetensors would refuse the state_dict and torchinfo would miscount.
    """
    for index, block in enumerate(blocks):
        block.attention.score_bias = BiasOf(blocks[0].attention) if index else bias


def _stack(source: Any, weights: Weights, side: str) -> MaskedSequential:
    config = source.config
    if source.get_submodule(side).embed_tokens.weight is source.shared.weight or weights.is_meta:
        weights.skip(f"{side}.embed_tokens.weight")
    bias = RelativePositionBias(
        config.num_heads,
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        bidirectional=side == "encoder",
    )
    weights.link_module(bias, f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias")
    blocks = [_block(source, weights, path) for path in parts.paths(source, f"{side}.block")]
    share_bias(bias, blocks)
    norm = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)
    weights.link_module(norm, f"{side}.final_layer_norm")
    rate = weights.rate(f"{side}.dropout")
    return MaskedSequential(nn.Dropout(rate), *blocks, norm, nn.Dropout(rate))


def _block(source: Any, weights: Weights, path: str) -> MaskedLayer:
    config, decodes = source.config, path.startswith("decoder")
    kind = CausalSelfAttention if decodes else SelfAttention
    sublayers = {"attention": _attention(source, weights, kind, f"{path}.layer.0.SelfAttention")}
    if decodes:
        cross = f"{path}.layer.1.EncDecAttention"
        sublayers["cross_attention"] = _attention(source, weights, CrossAttention, cross)
    dense = f"{path}.layer.{len(sublayers)}.DenseReluDense"
    sublayers["feed_forward"] = _feed_forward(source, weights, dense)
    norm = nn.RMSNorm(config.d_model, config.layer_norm_epsilon)
    block = (DecoderBlock if decodes else EncoderBlock)(config.d_model, norm=norm, **sublayers)
    for index, name in enumerate(sublayers):
        names = {f"{name}_norm": "layer_norm", f"{name}_dropout": "dropout"}
        weights.link_parts(block, f"{path}.layer.{index}.", names)
    return block


def _attention(source: Any, weights: Weights, kind: type, path: str) -> Any:
    config, rate = source.config, source.get_submodule(path).dropout
    attention = kind(
        config.d_model, config.num_heads, head_dim=config.d_kv, dropout=rate, bias=False, scale=1.0
    )
    return weights.link_parts(attention, f"{path}.", _ATTENTION)


def _feed_forward(source: Any, weights: Weights, path: str) -> MaskedLayer:
    config, gated = source.config, source.config.is_gated_act
    activation = parts.activation(config.dense_act_fn, source, f"{path}.act")
    kind = GatedFeedForward if gated else FeedForward
    mlp = kind(config.d_model, hidden_dim=config.d_ff, activation=activation, bias=False)
    inputs = {"gate_proj": "wi_0", "up_proj": "wi_1"} if gated else {"up_proj": "wi"}
    return weights.link_parts(mlp, f"{path}.", {**inputs, "dropout": "dropout", "down_proj": "wo"})
