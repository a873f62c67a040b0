"""Multi-head self-attention, bidirectional and causal."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.attention.attend import attend, attend_with_past
from maskedlayers.core.attention.scoring import ScoreBias, Scoring
from maskedlayers.core.attention.weights import attention_weights
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.masks import causal_mask
from maskedlayers.core.batch.reading import checked_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.states import Keys
from maskedlayers.core.checks import check_sizes
from maskedlayers.core.faster import run_faster

MAX_CACHED_LENGTH = 32_768  # That is a gigabyte for each layer.


class Attention(MaskedLayer):
    """What the attention layers share: four projections, and the heads."""

    window: int | None = None
    _causal = False
    _triangle: Any = None
    _defaults: ClassVar = {"_scale": None, "score_bias": None}
    _observer: Callable[[Tensor], None] | None = None
    """Is shown the weights of each call, while `record_attention` runs."""

    def __init__(
        self,
        dim: int,
        context_dim: int,
        num_heads: int,
        num_kv_heads: int | None,
        head_dim: int | None,
        dropout: float,
        bias: bool,
        scale: float | None,
        score_bias: ScoreBias | None,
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
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < torch.inf):
            raise ValueError(
                f"scale must be a positive number, got {scale!r}. "
                "For a learned one, multiply the queries in `project`."
            )
        if score_bias is not None and (not callable(score_bias) or isinstance(score_bias, type)):
            raise TypeError(f"pass a module such as ALiBi({num_heads}), not {score_bias!r}")
        self.dim, self.context_dim, self.dropout = dim, context_dim, dropout
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.q_proj = nn.Linear(dim, num_heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(context_dim, num_kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(context_dim, num_kv_heads * head_dim, bias=bias)
        self.out_proj = nn.Linear(num_heads * head_dim, dim, bias=bias)
        self._scale, self.score_bias = scale, score_bias

    def _heads(self, projection: nn.Module, tokens: Tensor) -> Tensor:
        """(tokens, dim) to (tokens, heads, head_dim)."""
        return torch.unflatten(run_faster(projection, tokens), 1, (-1, self.head_dim))

    def _merge(self, heads: Tensor) -> Tensor:
        return run_faster(self.out_proj, heads.flatten(1))

    def _attend(
        self, qkv: tuple[Tensor, Tensor, Tensor], queries: Layout, keys: Layout, scoring: Scoring
    ) -> Tensor:
        if self._observer is not None:
            with torch.no_grad():
                self._observer(attention_weights(qkv[0], qkv[1], queries, keys, scoring))
        return attend(*qkv, queries.sequences, keys.sequences, scoring)

    def _scoring(self, last_query: Tensor | None = None) -> Scoring:
        window = self.window and min(self.window, 2**60)  # It is compared with int64 positions.
        dropout = self.dropout if self.training else 0.0
        options = self._causal, window, self._scale, self.score_bias, dropout
        return Scoring(self.num_heads, *options, self._triangle, last_query)

    def extra_repr(self) -> str:
        grouped = self.num_kv_heads if self.num_kv_heads != self.num_heads else None
        options = {
            "dim": self.dim,
            "num_heads": self.num_heads,
            "num_kv_heads": grouped,
            "dropout": self.dropout,
            "window": self.window,
            "scale": self._scale,
        }
        return ", ".join(f"{name}={value}" for name, value in options.items() if value is not None)


class SelfAttention(Attention):
    """Each real token attends to the real tokens of its sequence: (batch, time, dim) in and out.

    Args:
        dropout: on the attention weights, in training.
        num_kv_heads: fewer heads for keys and values, each shared by a group of query heads.
        head_dim: the width of a head, if not `dim // num_heads`.
        window: a query sees the real tokens fewer than this many positions away, itself included.
        rotary: a `RotaryEmbedding`, or any module called as `q, k = rotary(q, k, positions)`.
        bias: whether the projections have one.
        scale: what the scores are multiplied by, if not `head_dim ** -0.5`.
        score_bias: called with 1-D query positions and key positions, for (heads or 1, queries,
            keys) to add to the scores, as `ALiBi` is. -inf blocks a pair.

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
        scale: float | None = None,
        score_bias: ScoreBias | None = None,
    ) -> None:
        super().__init__(
            dim, dim, num_heads, num_kv_heads, head_dim, dropout, bias, scale, score_bias
        )
        if window is not None:
            check_sizes(window=window)
        fits = getattr(rotary, "head_dim", self.head_dim) == self.head_dim
        if not isinstance(rotary, nn.Module | None) or not fits:
            error = ValueError if isinstance(rotary, nn.Module) else TypeError
            raise error(f"pass rotary=RotaryEmbedding({self.head_dim}), not {rotary!r}")
        self.window, self.rotary = window, rotary

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        layout = checked_layout(x, mask, self.dim)
        q, k, v = self.project(layout.pack(x), layout.sequences.positions.clone())
        heads = self._attend((q, k, v), layout, layout, self._scoring())
        return layout.unpack(self._merge(heads))

    def project(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (tokens, heads, head_dim). Override it to change them.

        `tokens`, (tokens, dim), come from many sequences: treat each alone. `positions`,
        (tokens,), tells where each stands in its own, and is yours to edit.
        """
        q = self._heads(self.q_proj, tokens)
        k = self._heads(self.k_proj, tokens)
        v = self._heads(self.v_proj, tokens)
        if self.rotary is not None:
            q, k = self.rotary(q, k, positions)
        return q, k, v

    def attention_weights(self, x: Tensor, mask: Mask = None) -> Tensor:
        """(batch, heads, queries, keys), before dropout; zero for blocked pairs and padding."""
        layout = checked_layout(x, mask, self.dim)
        q, k, _ = self.project(layout.pack(x), layout.sequences.positions.clone())
        return attention_weights(q, k, layout, layout, self._scoring())


class CausalSelfAttention(SelfAttention):
    """`SelfAttention` in which a token sees only itself and earlier ones. It takes a `KVCache`.

    The buffer `causal_mask`, `cached_length` square, serves the eager calls that need an explicit
    mask and fit in it. It is built once, and again only if a loader replaces or overwrites it. It
    is not in the `state_dict`, and does not limit the length. `cached_length` is at most 32,768.

    >>> CausalSelfAttention(8, 1).attention_weights(torch.zeros(1, 2, 8)).tolist()
    [[[[1.0, 0.0], [0.5, 0.5]]]]
    """

    causal_mask: Tensor
    sees_future = False
    _causal = True
    _remembers = True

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
        scale: float | None = None,
        score_bias: ScoreBias | None = None,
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
            scale=scale,
            score_bias=score_bias,
        )
        check_sizes(0, cached_length=cached_length)
        if cached_length > MAX_CACHED_LENGTH:
            raise ValueError(
                f"cached_length must be at most {MAX_CACHED_LENGTH}, got {cached_length}. It does "
                "not limit the length of a sequence, so leave it out."
            )
        self.cached_length = cached_length
        self._build_mask(None)
        self.register_load_state_dict_post_hook(_follow_loaded_weights)

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        if cache is None:
            return super().forward(x, mask)
        layout = checked_layout(x, mask, self.dim)
        chunk, past = layout.sequences, cache.ledger.past(self, layout)
        q, k, v = self.project(layout.pack(x), chunk.clear(chunk.continued(past.lengths)).clone())
        keys = (past.state or Keys.empty(chunk.count, k, v)).extend(k, v, chunk, past.lengths)
        window = self.window if cache.forget else None
        kept = keys if window is None else keys.forget(chunk.added_to(past.lengths), window)
        cache.ledger.advance(self, layout, past, kept)
        if past.state is None:
            heads = self._attend((q, k, v), layout, layout, self._scoring())
        else:
            heads = attend_with_past(q, chunk, keys, past.lengths, self._scoring())
        return layout.unpack(self._merge(heads))

    def _triangle(self, device: torch.device) -> Tensor:
        """The buffer, if it is still the tensor that we built, and otherwise a new one."""
        mask, version = self._built
        if self.causal_mask is mask and mask._version == version and mask.device == device:
            return mask
        return self._build_mask(device)

    def _build_mask(self, device: torch.device | None) -> Tensor:
        with torch.inference_mode(False):  # An inference tensor has no version.
            mask = causal_mask(self.cached_length, device=device)
        self.register_buffer("causal_mask", mask, persistent=False)
        self._built = mask, mask._version
        return mask

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._triangle(self.causal_mask.device)  # `to_empty` leaves garbage, and no load mends it.
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._build_mask(self.causal_mask.device)  # A copy has lost its version.


def _follow_loaded_weights(layer: CausalSelfAttention, _keys: Any) -> None:
    """`load_state_dict(assign=True)` moves the weights, and would leave the buffer behind."""
    layer._triangle(next(layer.parameters(), layer.causal_mask).device)
