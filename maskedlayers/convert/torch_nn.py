"""torch's attention, transformer encoder and transformer decoder, as our layers."""

import copy
from functools import partial
from typing import Any, Literal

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
    causal_mask,
)
from maskedlayers.calling.parts import is_per_token
from maskedlayers.convert import parts
from maskedlayers.convert.proof import Outputs, prove
from maskedlayers.convert.weights import Weights

_ACTIVATIONS = {F.relu: nn.ReLU, torch.relu: nn.ReLU, F.gelu: nn.GELU, F.silu: nn.SiLU}
_LAYERS: dict[type, type] = {
    nn.TransformerEncoder: nn.TransformerEncoderLayer,
    nn.TransformerDecoder: nn.TransformerDecoderLayer,
}


def from_torch(
    module: nn.Module, *, causal: bool, batch_first: Literal[True] | None = None
) -> MaskedLayer:
    """Convert an `nn.MultiheadAttention`, or a transformer encoder or decoder or one's layer.

    `causal` says whether you called it with a causal mask, which torch's modules do not record.
    The result is a copy, called as `layer(x, mask)` with True at *real* tokens. A decoder's memory
    goes in as `context=` and `context_mask=`.

    The result is always batch-first. To convert a time-first source, which is torch's default, pass
    `batch_first=True` to show that you will transpose its inputs and its output.

    >>> layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    >>> type(from_torch(layer, causal=True)).__name__
    'DecoderBlock'
    """
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    _require(module, nn.MultiheadAttention, *_LAYERS.values(), *_LAYERS)
    is_batch_first = all(getattr(part, "batch_first", True) for part in module.modules())
    if batch_first is not True and (batch_first is not None or not is_batch_first):
        raise ValueError(
            "our layers take (batch, time, dim), even if the source is time-first. Call from_torch "
            "with batch_first=True, and transpose time-first inputs and outputs from then on."
        )
    weights = Weights(module)
    with torch.device("meta"):
        skeleton = _build(module, causal, weights)
    ours = weights.load(skeleton)
    if not weights.is_meta:
        prove(ours, module, partial(_outputs, ours, module, causal, is_batch_first), {})
    return ours


def _outputs(ours: MaskedLayer, source: nn.Module, causal: bool, batch_first: bool) -> Outputs:
    attentions = [part for part in source.modules() if isinstance(part, nn.MultiheadAttention)]
    # With both axes of one size, a source that mixes the two orders still runs, and then differs.
    randn = partial(torch.randn, 5, 5, generator=torch.Generator().manual_seed(0), device="cpu")
    x, context = randn(attentions[0].embed_dim), randn(attentions[-1].kdim)
    future = ~causal_mask(5) if causal else None
    swap = partial(torch.transpose, dim0=0, dim1=0 if batch_first else 1)
    inputs = {"context": swap(context)} if ours.takes_context else {}
    actual = swap(ours(swap(x), **inputs))
    if isinstance(source, nn.MultiheadAttention):
        keys = context if inputs else x
        return actual, source(x, keys, keys, attn_mask=future)[0]
    return actual, source(x, context, future) if inputs else source(x, future)


def _require(module: object, *kinds: type) -> None:
    if type(module) not in kinds:  # A subclass may compute something else.
        names = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
        raise TypeError(f"cannot convert a {type(module).__name__}: expected exactly {names}")


def _build(source: Any, causal: bool, weights: Weights) -> MaskedLayer:
    if isinstance(source, nn.MultiheadAttention):
        cross = source.kdim != source.embed_dim
        if cross and causal:
            raise ValueError("cannot convert causal attention with kdim != embed_dim")
        kind = CrossAttention if cross else CausalSelfAttention if causal else SelfAttention
        return _attention(source, kind, weights, "")
    if type(source) not in _LAYERS:
        return _block(source, causal, weights, "")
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
    sublayers = {"attention": _attention(source.self_attn, kind, weights, f"{prefix}self_attn.")}
    if isinstance(source, nn.TransformerDecoderLayer):
        cross, path = source.multihead_attn, f"{prefix}multihead_attn."
        sublayers["cross_attention"] = _attention(cross, CrossAttention, weights, path)
    sublayers["feed_forward"] = _feed_forward(source, weights, prefix)
    block = (DecoderBlock if causal else EncoderBlock)(
        source.linear1.in_features, norm_first=source.norm_first, **sublayers
    )
    # torch numbers its norms and dropouts in the order of the sublayers.
    for number, name in enumerate(sublayers, start=1):
        norm = _copy(getattr(source, f"norm{number}"), weights, f"{prefix}norm{number}")
        setattr(block, f"{name}_norm", norm)
        weights.link_module(getattr(block, f"{name}_dropout"), f"{prefix}dropout{number}")
    return block


def _feed_forward(source: Any, weights: Weights, prefix: str) -> FeedForward:
    activation = source.activation
    activation = _ACTIVATIONS[activation]() if activation in _ACTIVATIONS else activation
    feed_forward = FeedForward(
        source.linear1.in_features,
        hidden_dim=source.linear1.out_features,
        activation=_copy(activation, weights, f"{prefix}activation"),
        bias=source.linear1.bias is not None,
    )
    names = {"up_proj": "linear1", "dropout": "dropout", "down_proj": "linear2"}
    return weights.link_parts(feed_forward, prefix, names)


def _attention(source: Any, kind: type, weights: Weights, prefix: str) -> Any:
    _require(source, nn.MultiheadAttention)
    if source.bias_k is not None:
        raise ValueError("cannot convert add_bias_kv=True: our attention does not have it")
    parts.require(source, add_zero_attn=False, vdim=source.kdim)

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
    return weights.link_module(copy.deepcopy(part), name)
