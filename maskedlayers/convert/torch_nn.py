"""torch's attention, transformer encoder and transformer decoder, as our layers."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers import (
    CausalSelfAttention,
    CrossAttention,
    DecoderBlock,
    EncoderBlock,
    FeedForward,
    MaskedLayer,
    MaskedSequential,
    SelfAttention,
    causal_mask,
)
from maskedlayers.calling.parts import is_per_token
from maskedlayers.convert.proof import prove
from maskedlayers.convert.weights import Weights

_ACTIVATIONS = {F.relu: nn.ReLU, torch.relu: nn.ReLU, F.gelu: nn.GELU, F.silu: nn.SiLU}
_LAYERS: dict[type, type] = {
    nn.TransformerEncoder: nn.TransformerEncoderLayer,
    nn.TransformerDecoder: nn.TransformerDecoderLayer,
}


def from_torch(module: nn.Module, *, causal: bool) -> MaskedLayer:
    """Convert an `nn.MultiheadAttention`, or a transformer encoder or decoder or one's layer.

    `causal` says whether you called it with a causal mask, which torch's modules do not record.
    The result is a copy, called as `layer(x, mask)` with True at *real* tokens. A decoder's memory
    goes in as `context=` and `context_mask=`.

    >>> layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    >>> type(from_torch(layer, causal=True)).__name__
    'DecoderBlock'
    """
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    _require(module, nn.MultiheadAttention, *_LAYERS.values(), *_LAYERS)
    weights = Weights(module)
    with torch.device("meta"):
        skeleton: MaskedLayer
        if isinstance(module, nn.MultiheadAttention):
            cross = module.kdim != module.embed_dim
            if cross and causal:
                raise ValueError("cannot convert causal attention with kdim != embed_dim")
            kind = CrossAttention if cross else CausalSelfAttention if causal else SelfAttention
            skeleton = _attention(module, kind, weights, "")
        elif type(module) in _LAYERS:
            skeleton = _stack(module, causal, weights)
        else:
            skeleton = _block(module, causal, weights, "")
    ours = weights.load(skeleton)
    if not weights.is_meta:
        prove(ours, module, partial(_outputs, ours, module, causal), {})
    return ours


def _outputs(ours: nn.Module, source: nn.Module, causal: bool) -> tuple[Tensor, Tensor]:
    attentions = [part for part in source.modules() if isinstance(part, nn.MultiheadAttention)]
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    x, context = randn(2, 5, attentions[0].embed_dim), randn(2, 3, attentions[-1].kdim)
    future = ~causal_mask(5) if causal else None
    if isinstance(ours, CrossAttention):
        return ours(x, context=context), source(x, context, context)[0]
    if isinstance(source, nn.MultiheadAttention):
        return ours(x), source(x, x, x, attn_mask=future)[0]
    if isinstance(source, nn.TransformerDecoderLayer | nn.TransformerDecoder):
        return ours(x, context=context), source(x, context, future)
    return ours(x), source(x, future)


def _require(module: object, *kinds: type) -> None:
    if type(module) not in kinds:  # A subclass may compute something else.
        names = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
        raise TypeError(f"cannot convert a {type(module).__name__}: expected exactly {names}")


def _stack(source: Any, causal: bool, weights: Weights) -> MaskedSequential:
    if not source.layers:
        raise ValueError(f"cannot convert an nn.{type(source).__name__} that has no layers")
    stack = MaskedSequential()
    for index, layer in enumerate(source.layers):
        _require(layer, _LAYERS[type(source)])
        stack.append(_block(layer, causal, weights, f"layers.{index}."))
    if source.norm is not None:
        stack.append(_copy(source.norm, weights, "norm"))
    return stack


def _block(source: Any, causal: bool, weights: Weights, prefix: str) -> MaskedLayer:
    kind = CausalSelfAttention if causal else SelfAttention
    sublayers: dict[str, Any] = {}
    sublayers["attention"] = _attention(source.self_attn, kind, weights, f"{prefix}self_attn.")
    if isinstance(source, nn.TransformerDecoderLayer):
        sublayers["cross_attention"] = _attention(
            source.multihead_attn, CrossAttention, weights, f"{prefix}multihead_attn."
        )
    sublayers["feed_forward"] = _feed_forward(source, weights, prefix)
    block = (DecoderBlock if causal else EncoderBlock)(
        source.linear1.in_features, norm_first=source.norm_first, **sublayers
    )
    # torch numbers its norms and dropouts in the order of the sublayers.
    for number, name in enumerate(sublayers, start=1):
        norm, dropout = getattr(source, f"norm{number}"), getattr(source, f"dropout{number}")
        setattr(block, f"{name}_norm", _copy(norm, weights, f"{prefix}norm{number}"))
        getattr(block, f"{name}_dropout").p = getattr(dropout, "p", 0.0)
    return block


def _feed_forward(source: Any, weights: Weights, prefix: str) -> FeedForward:
    activation = source.activation
    activation = _ACTIVATIONS[activation]() if activation in _ACTIVATIONS else activation
    feed_forward = FeedForward(
        source.linear1.in_features,
        hidden_dim=source.linear1.out_features,
        activation=_copy(activation, weights, f"{prefix}activation"),
        dropout=getattr(source.dropout, "p", 0.0),
        bias=source.linear1.bias is not None,
    )
    weights.link_module(feed_forward.up_proj, f"{prefix}linear1")
    weights.link_module(feed_forward.down_proj, f"{prefix}linear2")
    return feed_forward


def _attention(source: Any, kind: type, weights: Weights, prefix: str) -> Any:
    _require(source, nn.MultiheadAttention)
    if not source.batch_first:
        raise ValueError(
            "the source is time-first (batch_first=False), and our layers take (batch, time, dim). "
            "Build it again with batch_first=True and every other argument the same, load its "
            "state_dict, and convert that. From then on, transpose its inputs and its output."
        )
    for option, used in {
        "add_bias_kv=True": source.bias_k is not None,
        "add_zero_attn=True": source.add_zero_attn,
        "kdim != vdim": source.kdim != source.vdim,
    }.items():
        if used:
            raise ValueError(f"cannot convert attention with {option}: our layers do not have it")

    options = {"dropout": source.dropout, "bias": source.in_proj_bias is not None}
    if kind is CrossAttention:
        options["context_dim"] = source.kdim
    attention = kind(source.embed_dim, source.num_heads, **options)
    if source.kdim == source.embed_dim:
        weights.link_qkv(attention, "weight", f"{prefix}in_proj_weight")
    else:
        for name in ("q_proj", "k_proj", "v_proj"):
            weights.link(attention.get_parameter(f"{name}.weight"), f"{prefix}{name}_weight")
    if options["bias"]:
        weights.link_qkv(attention, "bias", f"{prefix}in_proj_bias")
    weights.link_module(attention.out_proj, f"{prefix}out_proj")
    return attention


def _copy(part: Any, weights: Weights, name: str) -> nn.Module:
    if not isinstance(part, nn.Module) or not is_per_token(part):
        raise ValueError(
            f"cannot convert {name}={part!r}: only torch's own per-token modules are reproduced. "
            "If one of those computes the same function, put it in its place."
        )
    part = copy.deepcopy(part)
    weights.link_module(part, name)
    return part
