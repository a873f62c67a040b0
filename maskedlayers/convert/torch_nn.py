"""torch's attention and transformer encoder, as our layers."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from maskedlayers import (
    CausalSelfAttention,
    CrossAttention,
    DecoderBlock,
    EncoderBlock,
    FeedForward,
    MaskedLayer,
    MaskedSequential,
    SelfAttention,
)
from maskedlayers.convert.weights import Weights
from maskedlayers.layers.attention import Attention
from maskedlayers.layers.routing import is_per_token

_ACTIVATIONS = {F.relu: nn.ReLU, torch.relu: nn.ReLU, F.gelu: nn.GELU, F.silu: nn.SiLU}


def from_torch(module: nn.Module, *, causal: bool) -> MaskedLayer:
    """Convert an `nn.MultiheadAttention`, `nn.TransformerEncoderLayer` or `nn.TransformerEncoder`.

    `causal` says whether you called it with a causal mask, which torch's modules do not record.
    The result is a copy, called as `layer(x, mask)` with True at *real* tokens.

    >>> layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    >>> type(from_torch(layer, causal=True)).__name__
    'DecoderBlock'
    """
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    _require(module, nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
    weights = Weights(module)
    with torch.device("meta"):
        target: MaskedLayer
        if isinstance(module, nn.MultiheadAttention):
            target = _attention(module, causal, weights, "")
        elif isinstance(module, nn.TransformerEncoderLayer):
            target = _block(module, causal, weights, "")
        else:
            target = _stack(module, causal, weights)
    return weights.finish(target)


def _require(module: object, *kinds: type) -> None:
    if type(module) not in kinds:  # A subclass may compute something else.
        names = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
        raise TypeError(f"cannot convert a {type(module).__name__}: expected exactly {names}")


def _stack(source: Any, causal: bool, weights: Weights) -> MaskedSequential:
    stack = MaskedSequential()
    for index, layer in enumerate(source.layers):
        stack.append(_block(layer, causal, weights, f"layers.{index}."))
    if source.norm is not None:
        stack.append(_copy(source.norm, weights, "norm"))
    return stack


def _block(source: Any, causal: bool, weights: Weights, prefix: str) -> MaskedLayer:
    _require(source, nn.TransformerEncoderLayer)
    activation = source.activation
    activation = _ACTIVATIONS[activation]() if activation in _ACTIVATIONS else activation
    dim = source.linear1.in_features
    feed_forward = FeedForward(
        dim,
        hidden_dim=source.linear1.out_features,
        activation=_copy(activation, weights, f"{prefix}activation"),
        dropout=getattr(source.dropout, "p", 0.0),
        bias=source.linear1.bias is not None,
    )
    weights.fill(feed_forward.up_proj, f"{prefix}linear1")
    weights.fill(feed_forward.down_proj, f"{prefix}linear2")
    block = (DecoderBlock if causal else EncoderBlock)(
        dim,
        attention=_attention(source.self_attn, causal, weights, f"{prefix}self_attn."),
        feed_forward=feed_forward,
        norm_first=source.norm_first,
    )
    block.attention_norm = _copy(source.norm1, weights, f"{prefix}norm1")
    block.attention_dropout.p = getattr(source.dropout1, "p", 0.0)
    block.feed_forward_norm = _copy(source.norm2, weights, f"{prefix}norm2")
    block.feed_forward_dropout.p = getattr(source.dropout2, "p", 0.0)
    return block


def _attention(source: Any, causal: bool, weights: Weights, prefix: str) -> Attention:
    _require(source, nn.MultiheadAttention)
    if not source.batch_first:
        raise ValueError(
            "the source is time-first (batch_first=False), and our layers take (batch, time, dim). "
            "Load its state_dict into one built with batch_first=True, convert that, and pass "
            "x.transpose(0, 1) from then on."
        )
    dim, cross = source.embed_dim, source.kdim != source.embed_dim
    for option, used in {
        "add_bias_kv=True": source.bias_k is not None,
        "add_zero_attn=True": source.add_zero_attn,
        "kdim != vdim": source.kdim != source.vdim,
        "kdim != embed_dim, with causal=True": cross and causal,
    }.items():
        if used:
            raise ValueError(f"cannot convert attention with {option}: our layers do not have it")

    options = {"dropout": source.dropout, "bias": source.in_proj_bias is not None}
    attention: Attention
    if cross:
        attention = CrossAttention(dim, source.num_heads, context_dim=source.kdim, **options)
        for name in ("q_proj", "k_proj", "v_proj"):
            value = weights.take(f"{prefix}{name}_weight")
            weights.put(attention.get_parameter(f"{name}.weight"), value, value.requires_grad)
    else:
        kind = CausalSelfAttention if causal else SelfAttention
        attention = kind(dim, source.num_heads, **options)
        weights.fill_qkv(attention, f"{prefix}in_proj_weight", "weight")
    if options["bias"]:
        weights.fill_qkv(attention, f"{prefix}in_proj_bias", "bias")
    weights.fill(attention.out_proj, f"{prefix}out_proj")
    return attention


def _copy(part: Any, weights: Weights, name: str) -> nn.Module:
    if not isinstance(part, nn.Module) or not is_per_token(part):
        raise ValueError(
            f"cannot convert {name}={part!r}. Use one of torch's per-token modules there, "
            "such as nn.GELU() or nn.LayerNorm."
        )
    part = copy.deepcopy(part)
    weights.fill(part, name)
    return part
