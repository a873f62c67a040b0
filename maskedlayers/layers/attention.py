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
from maskedlayers.core.cache.states import Past
from maskedlayers.core.cache.steps import require_whole_sequences
from maskedlayers.core.checks import check_sizes
from maskedlayers.core.faster import run_faster
from maskedlayers.core.runtime.hooks import is_sharded

MAX_CACHED_LENGTH = 32_768  # That is a gigabyte for each layer.


class Attention(MaskedLayer):
    """What the attention layers share: four projections, and the heads."""

    window: int | None = None
    _defaults: ClassVar = {"_scale": None, "score_bias": None}
    _observer: Callable[[Tensor], None] | None = None
    """Is shown the weights of each call, while `record_attention` runs."""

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
        scale: float | None = None,
        score_bias: ScoreBias | None = None,
    ) -> None:
        super().__init__()
        context_dim = dim if context_dim is None else context_dim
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

    def _scoring(
        self,
        causal: bool = False,
        causal_mask: Callable[[torch.device], Tensor] | None = None,
        last_query: Tensor | None = None,
    ) -> Scoring:
        if isinstance(self.score_bias, nn.Module) and is_sharded(self.score_bias):
            raise TypeError(
                "FSDP shards this score_bias on its own. Each rank calls it as often as its "
                "lengths need, so they would hang. Shard the attention or a module around it."
            )
        return Scoring(
            self.num_heads,
            causal=causal,
            window=self.window and min(self.window, 2**60),  # It is compared with int64 positions.
            scale=self._scale,
            bias=self.score_bias,
            dropout=self.dropout if self.training else 0.0,
            causal_mask=causal_mask,
            last_query=last_query,
        )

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
            dim,
            num_heads,
            dropout=dropout,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            bias=bias,
            scale=scale,
            score_bias=score_bias,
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
        q, k, v = self._project(x, layout)
        heads = self._attend((q, k, v), layout, layout, self._self_scoring())
        return layout.unpack(self._merge(heads))

    def project(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (tokens, heads, head_dim). Override it to change them.

        `tokens`, (tokens, dim), come from many sequences: treat each alone. `positions`,
        (tokens,), tells where each stands in its own, and is yours to edit.
        """
        q, k, v = self._qkv(tokens)
        if self.rotary is not None:
            q, k = self.rotary(q, k, positions)
        return q, k, v

    def attention_weights(self, x: Tensor, mask: Mask = None) -> Tensor:
        """(batch, heads, queries, keys), before dropout; zero for blocked pairs and padding."""
        layout = checked_layout(x, mask, self.dim)
        q, k, _ = self._project(x, layout)
        return attention_weights(q, k, layout, layout, self._self_scoring())

    def _project(
        self, x: Tensor, layout: Layout, past: Past | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`project`, on the real tokens and on their positions after any `past`."""
        if past is None:
            require_whole_sequences(self)
        tokens, chunk = layout.pack(x), layout.sequences
        if not self._reads_positions():
            return self._qkv(tokens)
        positions = chunk.positions if past is None else past.positions(chunk)
        return self.project(tokens, positions.clone())

    def _reads_positions(self) -> bool:
        has_own_project = type(self).project is not _PROJECT or "project" in self.__dict__
        return has_own_project or self.rotary is not None

    def _qkv(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = self._heads(self.q_proj, tokens)
        k = self._heads(self.k_proj, tokens)
        v = self._heads(self.v_proj, tokens)
        return q, k, v

    def _self_scoring(self) -> Scoring:
        return self._scoring()


_PROJECT = SelfAttention.project  # As it is before anybody patches the class.


class CausalSelfAttention(SelfAttention):
    """`SelfAttention` in which a token sees only itself and earlier ones. It takes a `KVCache`.

    It has the options of `SelfAttention`. Without them, this is all that it computes:

    >>> layer, x = CausalSelfAttention(dim=8, num_heads=2), torch.randn(1, 5, 8)
    >>> def heads(projection):  # (batch, time, dim) to (batch, heads, time, head_dim)
    ...     return projection(x).unflatten(2, (layer.num_heads, -1)).transpose(1, 2)
    >>> q, k, v = heads(layer.q_proj), heads(layer.k_proj), heads(layer.v_proj)
    >>> scores = q @ k.mT / layer.head_dim**0.5
    >>> scores = scores.masked_fill(~layer.causal_mask[:5, :5], -torch.inf)
    >>> attended = scores.softmax(-1) @ v
    >>> out = layer.out_proj(attended.transpose(1, 2).flatten(2))
    >>> torch.testing.assert_close(out, layer(x))

    The fused kernel is simply told to be causal, and needs no mask. The buffer `causal_mask` is
    read only when an eager call must spell the mask out: with a window or a score bias, for several
    tokens after a cached past, and in `attention_weights`. It is `cached_length` square, at most
    32,768, and a longer call computes its own mask, so it does not limit the length. It is not in
    the `state_dict`, and is built again only if a loader or an average replaces or overwrites it.
    """

    causal_mask: Tensor
    sees_future = False

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        cached_length: int = 512,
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
        layout = checked_layout(x, mask, self.dim)
        if cache is None:
            q, k, v = self._project(x, layout)
            heads = self._attend((q, k, v), layout, layout, self._self_scoring())
        else:
            heads = self._continue(x, layout, cache)
        return layout.unpack(self._merge(heads))

    def _continue(self, x: Tensor, layout: Layout, cache: KVCache) -> Tensor:
        """The heads of a chunk, which attends to the cached keys and to its own."""
        past = cache.ledger.past(self, layout)
        q, k, v = self._project(x, layout, past)
        window = self.window if cache.forget else None
        keys = cache.ledger.add_keys(self, layout, past, k, v, window)
        if past.state is None:
            return self._attend((q, k, v), layout, layout, self._self_scoring())
        return attend_with_past(q, layout.sequences, keys, past.lengths, self._self_scoring())

    def _self_scoring(self) -> Scoring:
        return self._scoring(causal=True, causal_mask=self._intact_mask)

    def _intact_mask(self, device: torch.device) -> Tensor:
        """The buffer, if it is still as we built it, and otherwise a new one."""
        mask, (built, version) = self.causal_mask, self._built
        same = mask.untyped_storage() is built.untyped_storage() and mask._version == version
        return built if same and built.device == device else self._build_mask(device)

    def _build_mask(self, device: torch.device | None) -> Tensor:
        with torch.inference_mode(False):  # An inference tensor has no version.
            mask = causal_mask(self.cached_length, device=device)
            self._built = mask.detach(), mask._version  # `mask.data = ...` leaves this alias alone.
        self.register_buffer("causal_mask", mask, persistent=False)
        return mask

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        # `to_empty` leaves garbage in the buffer, and loading a `state_dict` does not mend it.
        self._intact_mask(self.causal_mask.device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._build_mask(self.causal_mask.device)  # A copy has lost its version.


def _follow_loaded_weights(layer: CausalSelfAttention, _keys: Any) -> None:
    """`load_state_dict(assign=True)` moves the weights, and would leave the buffer behind."""
    layer._intact_mask(next(layer.parameters(), layer.causal_mask).device)
