"""Multi-head attention: bidirectional, causal and cross."""

from collections.abc import Callable
from typing import Any, Self

from einops import rearrange
from torch import Tensor, nn

from maskedlayers import kernel
from maskedlayers.cache import KVCache, cache_step
from maskedlayers.checks import check_features, check_sizes
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import Layout
from maskedlayers.masks import as_mask, causal_mask, token_positions


class Attention(MaskedLayer):
    """What the attention layers share: four projections, and the split into heads."""

    def __init__(
        self,
        dim: int,
        context_dim: int,
        num_heads: int,
        num_kv_heads: int | None,
        head_dim: int | None,
        dropout: float,
        bias: bool,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_sizes(dim=dim, context_dim=context_dim, num_heads=num_heads)
        if head_dim is None and dim % num_heads:
            raise ValueError(
                f"dim={dim} is not divisible by num_heads={num_heads}. Change one, or set head_dim."
            )
        head_dim = dim // num_heads if head_dim is None else head_dim
        check_sizes(num_kv_heads=num_kv_heads, head_dim=head_dim)
        if num_heads % num_kv_heads:
            raise ValueError(f"num_kv_heads={num_kv_heads} must divide num_heads={num_heads}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, got {dropout}")
        self.dim, self.context_dim, self.dropout = dim, context_dim, dropout
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.q_proj = nn.Linear(dim, num_heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(context_dim, num_kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(context_dim, num_kv_heads * head_dim, bias=bias)
        self.out_proj = nn.Linear(num_heads * head_dim, dim, bias=bias)

    def _project(self, tokens: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            rearrange(t, "tokens (heads head_dim) -> tokens heads head_dim", head_dim=self.head_dim)
            for t in (self.q_proj(tokens), self.k_proj(context), self.v_proj(context))
        )
        return q, k, v

    def _merge(self, heads: Tensor, layout: Layout) -> Tensor:
        return layout.unpack(self.out_proj(heads.flatten(1)))

    @property
    def _dropout(self) -> float:
        return self.dropout if self.training else 0.0

    def extra_repr(self) -> str:
        grouped = f", num_kv_heads={self.num_kv_heads}" * (self.num_kv_heads != self.num_heads)
        return f"dim={self.dim}, num_heads={self.num_heads}{grouped}, dropout={self.dropout}"


class SelfAttention(Attention):
    """Each real token attends to the real tokens of its row: (batch, time, dim) in and out.

    Args:
        dropout: on the attention weights, in training.
        num_kv_heads: fewer heads for keys and values, each shared by a group of query heads.
        head_dim: the width of a head, if not `dim // num_heads`.
        window: a query sees the real tokens fewer than this many positions away, itself included.
        rotary: a `RotaryEmbedding`, or any module called as `q, k = rotary(q, k, positions)`.
        bias: whether the projections have one.

    >>> import torch
    >>> SelfAttention(8, 2)(torch.randn(1, 3, 8), torch.tensor([[1, 1, 0]])).shape
    torch.Size([1, 3, 8])
    """

    sees_future = True

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        window: int | None = None,
        rotary: nn.Module | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(dim, dim, num_heads, num_kv_heads, head_dim, dropout, bias)
        if window is not None:
            check_sizes(window=window)
        if not isinstance(rotary, nn.Module | None):
            raise TypeError(f"pass rotary=RotaryEmbedding({self.head_dim}), not {rotary!r}")
        if getattr(rotary, "head_dim", self.head_dim) != self.head_dim:
            raise ValueError(f"pass rotary=RotaryEmbedding({self.head_dim}), not {rotary!r}")
        self.window, self.rotary = window, rotary

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        layout, q, k, v = self._qkv(x, mask)
        heads = kernel.attend_within(q, k, v, layout, self._sight(), self._dropout)
        return self._merge(heads, layout)

    def attention_weights(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, heads, queries, keys), before dropout; zero for blocked pairs and padding."""
        layout, q, k, _ = self._qkv(x, mask)
        q, k = layout.spread(q), layout.spread(k)
        return kernel.attention_weights(q, k, layout.mask, layout.mask, self._sight())

    def _qkv(
        self, x: Tensor, mask: Tensor | None, cache: KVCache | None = None
    ) -> tuple[Layout, Tensor, Tensor, Tensor]:
        check_features(x, self.dim)
        layout = Layout(x, mask, grouped=True)
        tokens = layout.pack(x)
        q, k, v = self._project(tokens, tokens)
        if self.rotary is not None:
            mask = layout.mask
            positions = token_positions(mask) if cache is None else cache.positions(mask, self)
            q, k = self.rotary(q, k, layout.pack(positions))
        return layout, q, k, v

    def _sight(self) -> kernel.Sight:
        return kernel.Sight(window=self.window)

    def extra_repr(self) -> str:
        return super().extra_repr() + f", window={self.window}" * (self.window is not None)


class CausalSelfAttention(SelfAttention):
    """`SelfAttention` in which a token sees only itself and earlier ones. It takes a `KVCache`.

    The buffer `causal_mask`, `cached_length` square, serves the eager calls that need an explicit
    mask and fit in it. It is not in the `state_dict`, and does not limit the length.

    >>> import torch
    >>> CausalSelfAttention(8, 1).attention_weights(torch.zeros(1, 2, 8)).tolist()
    [[[[1.0, 0.0], [0.5, 0.5]]]]
    """

    causal_mask: Tensor
    sees_future = False

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        cached_length: int = 512,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        window: int | None = None,
        rotary: nn.Module | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(
            dim,
            num_heads,
            dropout=dropout,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            window=window,
            rotary=rotary,
            bias=bias,
        )
        check_sizes(0, cached_length=cached_length)
        self.cached_length = cached_length
        self.register_buffer("causal_mask", causal_mask(cached_length), persistent=False)
        self.register_load_state_dict_post_hook(_follow_loaded_weights)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, cache: KVCache | None = None
    ) -> Tensor:
        if cache is None:
            return super().forward(x, mask)
        with cache_step(cache, whole=False):
            layout, q, k, v = self._qkv(x, mask, cache)
            seen, keys, values = cache.extend(self, layout.mask, layout.spread(k), layout.spread(v))
            sight, dropout = self._sight(), self._dropout
            if seen.shape == layout.mask.shape:  # There is no past yet.
                heads = kernel.attend_within(q, k, v, layout, sight, dropout)
            else:
                heads = kernel.attend_to(q, keys, values, layout, seen, sight, dropout)
            return self._merge(heads, layout)

    def _sight(self) -> kernel.Sight:
        return kernel.Sight(causal=True, window=self.window, triangle=self.causal_mask)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.causal_mask
        super()._apply(fn, recurse)
        if self.causal_mask is not before:  # `to_empty` leaves garbage, which no load overwrites.
            self.causal_mask = causal_mask(self.cached_length, device=self.causal_mask.device)
        return self


def _follow_loaded_weights(layer: CausalSelfAttention, _keys: Any) -> None:
    """`load_state_dict(assign=True)` moves the weights, and would leave the buffer behind."""
    device = next(layer.parameters(), layer.causal_mask).device
    if layer.causal_mask.device != device:
        layer.causal_mask = causal_mask(layer.cached_length, device=device)


class CrossAttention(Attention):
    """Each real token of `x` attends to the real tokens of its row of `context`.

    `context` is (batch, context_time, context_dim); `context_dim` defaults to `dim`. A row whose
    context is empty gives zeros. The other options are those of `SelfAttention`.

    >>> import torch
    >>> attention = CrossAttention(8, 2, context_dim=4)
    >>> attention(torch.randn(1, 3, 8), context=torch.randn(1, 7, 4)).shape
    torch.Size([1, 3, 8])
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        context_dim: int | None = None,
        dropout: float = 0.0,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = True,
    ) -> None:
        context_dim = dim if context_dim is None else context_dim
        super().__init__(dim, context_dim, num_heads, num_kv_heads, head_dim, dropout, bias)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        context: Tensor,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        layout, key_mask, q, k, v = self._qkv(x, mask, context, context_mask)
        heads = kernel.attend_to(q, k, v, layout, key_mask, kernel.Sight(), self._dropout)
        return self._merge(heads, layout)

    def attention_weights(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        context: Tensor,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        """(batch, heads, time, context_time), before dropout; zero at the padding of either."""
        layout, key_mask, q, k, _ = self._qkv(x, mask, context, context_mask)
        return kernel.attention_weights(layout.spread(q), k, layout.mask, key_mask, kernel.Sight())

    def _qkv(
        self, x: Tensor, mask: Tensor | None, context: Tensor, context_mask: Tensor | None
    ) -> tuple[Layout, Tensor, Tensor, Tensor, Tensor]:
        check_features(x, self.dim)
        check_features(context, self.context_dim, name="context")
        if context.shape[0] != x.shape[0] or context.device != x.device:
            raise ValueError(
                f"x has {x.shape[0]} rows on {x.device} but context has {context.shape[0]} on "
                f"{context.device}. Give each row its own context, on the same device."
            )
        keys = Layout(context, as_mask(context_mask, context, name="context_mask"))
        layout = Layout(x, as_mask(mask, x) & keys.mask.any(1, keepdim=True))
        q, k, v = self._project(layout.pack(x), keys.pack(context))
        return layout, keys.mask, q, keys.spread(k), keys.spread(v)
