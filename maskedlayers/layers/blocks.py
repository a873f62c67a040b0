"""Transformer blocks: attention and a feed-forward, each with a norm and a residual."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.calling.call import Call
from maskedlayers.calling.parts import check_branch, takes_context
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_features
from maskedlayers.layers.attention import CausalSelfAttention, SelfAttention
from maskedlayers.layers.tokenwise import FeedForward


class Block(MaskedLayer):
    """What `EncoderBlock` and `DecoderBlock` share: all but the kind of attention."""

    _attention: type[SelfAttention]
    _whole_step, _holds_layers = False, True
    _defaults: ClassVar = {"cross_attention": None}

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
        cross_attention: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if attention is None:
            if num_heads is None:
                raise TypeError(f"{type(self).__name__} needs num_heads, or your own attention=")
            attention = self._attention(dim, num_heads, dropout=dropout)
        feed_forward = FeedForward(dim, dropout=dropout) if feed_forward is None else feed_forward
        norm = nn.LayerNorm(dim) if norm is None else norm
        for part in (attention, feed_forward, norm):
            self._check(part)
        if cross_attention is not None:
            self._check(cross_attention)
            if not takes_context(cross_attention):
                raise TypeError("cross_attention must take a context, as CrossAttention does")
        if num_heads not in (None, getattr(attention, "num_heads", num_heads)):
            raise ValueError(
                f"num_heads={num_heads}, but the attention handed in has {attention.num_heads}. "
                "Leave num_heads out."
            )

        self.dim, self.norm_first = dim, norm_first
        self.attention_norm = norm
        self.attention = attention
        self.attention_dropout = nn.Dropout(dropout)
        if cross_attention is not None:
            self.cross_attention_norm = copy.deepcopy(norm)
        self.cross_attention = cross_attention
        if cross_attention is not None:
            self.cross_attention_dropout = nn.Dropout(dropout)
        self.feed_forward_norm = copy.deepcopy(norm)
        self.feed_forward = feed_forward
        self.feed_forward_dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None, **inputs: Any
    ) -> Tensor:
        check_features(x, self.dim)
        call = Call(self, x, mask, cache, inputs)
        x = call.pack(x)
        # `call(x, norm, layer, dropout)` computes `dropout(layer(norm(x)))`. It gives each of them
        # the mask, the cache and the inputs, if it takes those.
        for norm, layer, dropout in self._sublayers():
            if self.norm_first:
                x = x + call(x, norm, layer, dropout)
            else:
                x = call(x + call(x, layer, dropout), norm)
        return call.unpack(x)

    def _sublayers(self) -> Iterator[tuple[Any, Any, Any]]:
        own = self._modules  # As attributes, a module's children take ten times as long to find.
        yield own["attention_norm"], own["attention"], own["attention_dropout"]
        if "cross_attention_norm" in own:  # A subclass may run `cross_attention` itself.
            yield own["cross_attention_norm"], self.cross_attention, own["cross_attention_dropout"]
        yield own["feed_forward_norm"], own["feed_forward"], own["feed_forward_dropout"]

    def _running_parts(self) -> Iterable[nn.Module]:
        if not self._knows_layouts():  # A subclass's own `forward` may call any.
            return self.children()
        return [part for sublayer in self._sublayers() for part in sublayer]

    def _check_part(self, name: str, part: nn.Module) -> None:
        # What a subclass's own `forward` calls, it may call in any way.
        kind = name.removesuffix("_norm").removesuffix("_dropout")
        if self._knows_layouts() and kind in ("attention", "cross_attention", "feed_forward"):
            self._check(part)

    def _check(self, part: nn.Module) -> None:
        check_branch(part, "the block")
        for layer in part.modules():
            if getattr(layer, "sees_future", False) and not self._attention.sees_future:
                raise TypeError(
                    f"{type(layer).__name__} sees the future. Give {type(self).__name__} causal "
                    "parts, such as CausalSelfAttention, nn.LayerNorm and "
                    "Sequencewise(module, causal=True), or use an EncoderBlock."
                )

    def extra_repr(self) -> str:
        return "" if self.norm_first else "norm_first=False"


class EncoderBlock(Block):
    """A pre-norm transformer block with bidirectional attention: (batch, time, dim) in and out.

    Args:
        dropout: on both residual branches, and inside the default attention and feed-forward.
        attention, feed_forward, norm: your own, each a `MaskedLayer` or one of torch's per-token
            modules. The other norms are copies of `norm`. With `attention`, leave `num_heads` out.
        norm_first: False puts each norm after its residual sum, as in BERT.
        cross_attention: a `CrossAttention`, which then reads `context=` after the attention.

    Further keywords of a call go to the parts that declare them.

    >>> EncoderBlock(8, 2, norm=nn.RMSNorm(8))(torch.randn(2, 5, 8)).shape
    torch.Size([2, 5, 8])
    """

    _attention = SelfAttention


class DecoderBlock(Block):
    """A GPT-style block: `EncoderBlock`, with its options, but causal. It takes a `KVCache`.

    It refuses parts that are known to see the future.

    >>> from maskedlayers import GatedFeedForward, RotaryEmbedding
    >>> attention = CausalSelfAttention(8, 2, num_kv_heads=1, rotary=RotaryEmbedding(4), bias=False)
    >>> llama = DecoderBlock(
    ...     8, attention=attention, feed_forward=GatedFeedForward(8), norm=nn.RMSNorm(8)
    ... )
    """

    _attention = CausalSelfAttention
