"""Llama, as a `GPT` with rotary positions."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import (
    CausalSelfAttention,
    DecoderBlock,
    GatedFeedForward,
    LengthLimit,
    MaskedSequential,
    RotaryEmbedding,
)
from maskedlayers.convert import parts
from maskedlayers.convert.weights import Weights
from maskedlayers.models import GPT

_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.q_proj": "self_attn.q_proj",
    "attention.k_proj": "self_attn.k_proj",
    "attention.v_proj": "self_attn.v_proj",
    "attention.out_proj": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
}
_STRETCH = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Llama3Rotary(RotaryEmbedding):
    """Rotary positions whose slow waves are stretched, for rows longer than `original_length`.

    `stretch` is `(factor, low, high, original_length)`. A wave that turns fewer than `low` times in
    that length is slowed by `factor`. One that turns more than `high` times stays as it is, and
    those between are blended.
    """

    def __init__(self, head_dim: int, *, base: float, stretch: tuple[float, ...]) -> None:
        super().__init__(head_dim, base=base)
        self.stretch = stretch

    def frequencies(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        factor, low, high, original_length = self.stretch
        plain = super().frequencies(dtype, device)
        turns = plain * original_length / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return kept * plain + (1 - kept) * plain / factor

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, stretch={self.stretch}"


def build(source: Any, weights: Weights) -> GPT:
    config, dim = source.config, source.config.hidden_size
    parts.require(config, is_causal=True, sliding_window=None)
    norm = partial(nn.RMSNorm, dim, config.rms_norm_eps)

    def block(path: str) -> DecoderBlock:
        attention = CausalSelfAttention(
            dim,
            config.num_attention_heads,
            dropout=source.get_submodule(f"{path}.self_attn").attention_dropout,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            rotary=_rotary(config),
            bias=config.attention_bias,
        )
        activation = parts.activation(config.hidden_act, source, f"{path}.mlp.act_fn")
        mlp = GatedFeedForward(
            dim, hidden_dim=config.intermediate_size, activation=activation, bias=config.mlp_bias
        )
        block = DecoderBlock(dim, attention=attention, feed_forward=mlp, norm=norm())
        return weights.link_parts(block, f"{path}.", _BLOCK)

    layers = MaskedSequential(
        LengthLimit(config.max_position_embeddings),
        *map(block, parts.paths(source, "model.layers")),
        weights.link_module(norm(), "model.norm"),
    )
    _check_frequencies(source, weights, "model.rotary_emb.inv_freq")
    return parts.language_model(source, weights, "model.embed_tokens", layers)


outputs = parts.language_outputs


def _rotary(config: Any) -> RotaryEmbedding:
    rope = getattr(config, "rope_parameters", None)
    if rope is None:  # transformers 4
        rope = {"rope_theta": config.rope_theta, **(config.rope_scaling or {})}
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return RotaryEmbedding(config.head_dim, base=rope["rope_theta"])
    if kind == "llama3":
        stretch = tuple(rope[option] for option in _STRETCH)
        return Llama3Rotary(config.head_dim, base=rope["rope_theta"], stretch=stretch)
    raise ValueError(f"cannot convert rope_type={kind!r}: only 'default' and 'llama3'")


def _check_frequencies(source: Any, weights: Weights, name: str) -> None:
    """A few tokens cannot show the slow waves, and casting the source rounds them all."""
    found = source.get_buffer(name)
    exact = _rotary(source.config).frequencies(torch.float64, torch.device("cpu"))
    weights.exact_buffers[found] = exact
    if not weights.is_meta and (
        found.shape != exact.shape or not torch.allclose(found.cpu().double(), exact, 1e-2, 1e-7)
    ):
        raise ValueError(
            f"cannot convert '{name}': these are not the frequencies that the config gives. "
            "Build the source from a config with the rotary settings that you mean."
        )
