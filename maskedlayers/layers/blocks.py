"""Transformer blocks: attention and a feed-forward, each with a norm and a residual."""

import copy

from torch import Tensor, nn

from maskedlayers.cache import KVCache, cache_step
from maskedlayers.checks import check_features
from maskedlayers.layers.attention import CausalSelfAttention, SelfAttention
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layers.routing import check_layer, ends_time, run_layer, run_per_token, takes_mask
from maskedlayers.layers.tokenwise import FeedForward
from maskedlayers.layout import zero_padding
from maskedlayers.masks import as_mask


class Block(MaskedLayer):
    """What `EncoderBlock` and `DecoderBlock` share: all but the kind of attention."""

    _attention: type[SelfAttention]

    def __init__(
        self,
        dim: int,
        num_heads: int | None = None,
        *,
        dropout: float = 0.0,
        attention: nn.Module | None = None,
        feed_forward: nn.Module | None = None,
        norm: nn.Module | None = None,
        norm_first: bool = True,
    ) -> None:
        super().__init__()
        if attention is None:
            if num_heads is None:
                raise TypeError(f"{type(self).__name__} needs num_heads, or your own attention=")
            attention = self._attention(dim, num_heads, dropout=dropout)
        feed_forward = FeedForward(dim, dropout=dropout) if feed_forward is None else feed_forward
        norm = nn.LayerNorm(dim) if norm is None else norm
        for part in (attention, feed_forward, norm):
            self._check_part(part)
        if num_heads not in (None, getattr(attention, "num_heads", num_heads)):
            raise ValueError(
                f"num_heads={num_heads}, but the attention handed in has {attention.num_heads}. "
                "Leave num_heads out."
            )

        self.dim, self.norm_first = dim, norm_first
        self.attention_norm = norm
        self.attention = attention
        self.attention_dropout = nn.Dropout(dropout)
        self.feed_forward_norm = copy.deepcopy(norm)
        self.feed_forward = feed_forward
        self.feed_forward_dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, cache: KVCache | None = None
    ) -> Tensor:
        check_features(x, self.dim)
        mask = as_mask(mask, x)
        x = zero_padding(x, mask)
        with cache_step(cache, whole=False):
            for norm, layer, dropout in (
                (self.attention_norm, self.attention, self.attention_dropout),
                (self.feed_forward_norm, self.feed_forward, self.feed_forward_dropout),
            ):
                if self.norm_first:
                    x = _add(
                        x, dropout(run_layer(layer, _normed(norm, x, mask, cache), mask, cache))
                    )
                else:
                    x = _add(x, dropout(run_layer(layer, x, mask, cache)))
                    x = _normed(norm, x, mask, cache)
        return x if self.norm_first else zero_padding(x, mask)

    def _check_part(self, part: nn.Module) -> None:
        check_layer(part)
        if ends_time(part):
            raise TypeError(f"{type(part).__name__} ends the time axis: put it after the block")
        for layer in part.modules():
            if getattr(layer, "sees_future", False) and not self._attention.sees_future:
                raise TypeError(
                    f"{type(layer).__name__} sees the future. Give {type(self).__name__} causal "
                    "parts, such as CausalSelfAttention and nn.LayerNorm, or use an EncoderBlock."
                )

    def extra_repr(self) -> str:
        return "" if self.norm_first else "norm_first=False"


def _add(x: Tensor, branch: Tensor) -> Tensor:
    if branch.shape != x.shape:  # It might broadcast.
        raise ValueError(
            f"a part of the block turns {tuple(x.shape)} into {tuple(branch.shape)}. "
            "The attention and the feed-forward must keep the shape."
        )
    return x + branch


def _normed(norm: nn.Module, x: Tensor, mask: Tensor, cache: KVCache | None) -> Tensor:
    # The padding is finite here, and what comes next ignores it: torch's norms need no clearing.
    return run_layer(norm, x, mask, cache) if takes_mask(norm) else run_per_token(norm, x, mask)


class EncoderBlock(Block):
    """A pre-norm transformer block with bidirectional attention: (batch, time, dim) in and out.

    Args:
        dropout: on both residual branches, and inside the default attention and feed-forward.
        attention, feed_forward, norm: your own, each a `MaskedLayer` or one of torch's per-token
            modules. The feed-forward's norm is a copy of `norm`.
        norm_first: False puts each norm after its residual sum, as in BERT.

    >>> import torch
    >>> EncoderBlock(8, 2, norm=nn.RMSNorm(8))(torch.randn(2, 5, 8)).shape
    torch.Size([2, 5, 8])
    """

    _attention = SelfAttention


class DecoderBlock(Block):
    """A GPT-style block: `EncoderBlock`, with its options, but causal. It takes a `KVCache`.

    >>> from maskedlayers import GatedFeedForward, RotaryEmbedding
    >>> attention = CausalSelfAttention(8, 2, num_kv_heads=1, rotary=RotaryEmbedding(4), bias=False)
    >>> llama = DecoderBlock(
    ...     8, attention=attention, feed_forward=GatedFeedForward(8), norm=nn.RMSNorm(8)
    ... )
    """

    _attention = CausalSelfAttention
