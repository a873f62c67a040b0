"""Multi-head self-attention, bidirectional and causal."""

import copy
from typing import Any

from torch import Tensor, nn

from maskedlayers.calling.parts import refuse_mixing
from maskedlayers.core.attention.attend import attend_with_past
from maskedlayers.core.attention.pairs import pairs_of
from maskedlayers.core.attention.scoring import ScoreBias
from maskedlayers.core.attention.weights import attention_weights
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import checked_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.states import Past
from maskedlayers.core.cache.steps import refuse_pairs, require_whole_sequences
from maskedlayers.core.checks import check_sizes
from maskedlayers.layers.causal_buffer import CausalBuffer
from maskedlayers.layers.heads import Attention


class SelfAttention(Attention):
    """Each real token attends to the real tokens of its sequence: (batch, time, dim) in and out.

    Args:
        dropout: on the attention weights, in training.
        num_kv_heads: fewer heads for keys and values, each shared by a group of query heads.
        head_dim: the width of a head, if not `dim // num_heads`.
        window: a query sees the real tokens fewer than this many positions away, itself included.
        rotary: a `RotaryEmbedding`, or any module called as `q, k = rotary(q, k, positions)`.
        qk_norm: a norm for one head, such as `nn.RMSNorm(head_dim)`. It becomes `q_norm`, and a
            copy of it `k_norm`. They run on the queries and the keys, before the rotation.
        bias: whether the projections have one.
        scale: what the scores are multiplied by, if not `head_dim ** -0.5`.
        score_bias: called with 1-D query positions and key positions, for (heads or 1, queries,
            keys) to add to the scores, as `ALiBi` is. -inf blocks a pair.

    A call takes `pair_mask`, which is True where a query may see a key, and `pair_bias`, which is
    added to the scores. Each is (batch, time, time) or (batch, time, time, heads or 1), with the
    queries first. A query with no key left has weights of zero, and so gives `out_proj`'s bias.

    >>> SelfAttention(8, 2)(torch.randn(1, 3, 8), torch.tensor([[1, 1, 0]])).shape
    torch.Size([1, 3, 8])
    """

    per_pair = ("pair_mask", "pair_bias")
    sees_future = True
    _has_qk_norm = False  # A subclass may have a `q_norm` of its own, and call it itself.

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
        qk_norm: nn.Module | None = None,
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
        if qk_norm is not None:
            if not isinstance(qk_norm, nn.Module):
                raise TypeError(f"pass qk_norm=nn.RMSNorm({self.head_dim}), not {qk_norm!r}")
            refuse_mixing(qk_norm)
            self.q_norm, self.k_norm, self._has_qk_norm = qk_norm, copy.deepcopy(qk_norm), True

    def forward(
        self,
        x: Tensor,
        mask: Mask = None,
        *,
        pair_mask: Tensor | None = None,
        pair_bias: Tensor | None = None,
    ) -> Tensor:
        layout = checked_layout(x, mask, self.dim)
        pairs = pairs_of(pair_mask, pair_bias, layout, self.num_heads)
        tokens = layout.pack(x)
        q, k, v = self.project(tokens, self._positions(layout))
        heads = self._attend((q, k, v), layout, layout, self._scoring(), pairs)
        return layout.unpack(self._merge(heads))

    def project(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (tokens, heads, head_dim). Override it to change them.

        `tokens`, (tokens, dim), come from many sequences: treat each alone. `positions`,
        (tokens,), tells where each stands in its own, and is yours to edit.

        What `super().project` returns has already been rotated. A norm with a learned gain belongs
        before the rotation, so pass it as `qk_norm`.
        """
        q = self._heads(self.q_proj, tokens)
        k = self._heads(self.k_proj, tokens)
        v = self._heads(self.v_proj, tokens)
        if self._has_qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary is not None:
            q, k = self.rotary(q, k, positions)
        return q, k, v

    def attention_weights(
        self,
        x: Tensor,
        mask: Mask = None,
        *,
        pair_mask: Tensor | None = None,
        pair_bias: Tensor | None = None,
    ) -> Tensor:
        """(batch, heads, queries, keys), before dropout; zero for blocked pairs and padding."""
        layout = checked_layout(x, mask, self.dim)
        pairs = pairs_of(pair_mask, pair_bias, layout, self.num_heads)
        q, k, _ = self.project(layout.pack(x), self._positions(layout))
        return attention_weights(q, k, layout, layout, self._scoring(), pairs)

    def _positions(self, layout: Layout, past: Past | None = None) -> Any:
        """Those of the tokens, after any `past`. They are None if `project` would not read them."""
        if past is None:
            require_whole_sequences(self)
        has_own_project = type(self).project is not _PROJECT or "project" in self.__dict__
        if self.rotary is None and not has_own_project:
            return None
        chunk = layout.sequences
        return (chunk.positions if past is None else past.positions(chunk)).clone()


_PROJECT = SelfAttention.project  # As it is before anybody patches the class.


class CausalSelfAttention(SelfAttention, CausalBuffer):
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
        qk_norm: nn.Module | None = None,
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
            qk_norm=qk_norm,
            bias=bias,
            scale=scale,
            score_bias=score_bias,
        )
        self._register_mask(cached_length)

    def forward(
        self,
        x: Tensor,
        mask: Mask = None,
        *,
        cache: KVCache | None = None,
        pair_mask: Tensor | None = None,
        pair_bias: Tensor | None = None,
    ) -> Tensor:
        layout = checked_layout(x, mask, self.dim)
        pairs = pairs_of(pair_mask, pair_bias, layout, self.num_heads)
        tokens = layout.pack(x)
        if cache is None:
            q, k, v = self.project(tokens, self._positions(layout))
            heads = self._attend((q, k, v), layout, layout, self._scoring(), pairs)
        elif pairs is None:
            heads = self._attend_to_past(tokens, layout, cache)
        else:
            refuse_pairs("pair_bias" if pair_mask is None else "pair_mask")
        return layout.unpack(self._merge(heads))

    def _attend_to_past(self, tokens: Tensor, layout: Layout, cache: KVCache) -> Tensor:
        """The heads of a chunk, which attends to the cached keys and to its own."""
        past = cache.ledger.past(self, layout)
        q, k, v = self.project(tokens, self._positions(layout, past))
        window = self.window if cache.forget else None
        keys = cache.ledger.add_keys(self, layout, past, k, v, window)
        if past.state is None:
            return self._attend((q, k, v), layout, layout, self._scoring())
        return attend_with_past(q, layout.sequences, keys, past.lengths, self._scoring())
