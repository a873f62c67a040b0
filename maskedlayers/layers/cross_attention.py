"""Multi-head attention from one batch of sequences to another."""

from torch import Tensor

from maskedlayers.core.attention.kernel import attend_rows
from maskedlayers.core.attention.scoring import Grid, Scoring, last_position
from maskedlayers.core.attention.weights import attention_weights
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.batch.sequences import Sequences, keep
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import require_whole_sequences
from maskedlayers.core.checks import check_features
from maskedlayers.layers.heads import Attention


class CrossAttention(Attention):
    """Each real token of `x` attends to the real tokens of its own sequence of `context`.

    `context` is (batch, context_time, context_dim); `context_dim` defaults to `dim`. Documents are
    paired with their contexts in reading order. A sequence whose context is empty gives zeros.
    With a cache, the context is projected once. The other options are those of `SelfAttention`.

    >>> attention = CrossAttention(8, 2, context_dim=4)
    >>> attention(torch.randn(1, 3, 8), context=torch.randn(1, 7, 4)).shape
    torch.Size([1, 3, 8])
    """

    def forward(
        self,
        x: Tensor,
        mask: Mask = None,
        *,
        context: Tensor | None = None,
        context_mask: Mask = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        layout, context = as_layout(mask, x), self._checked(x, context)
        queries, q = layout.sequences, self._heads(self.q_proj, layout.pack(x))
        if cache is None:
            keys = self._paired(layout, context, context_mask)
            scoring, lengths = self._cross_scoring(queries), keys.sequences.device_lengths
            heads = self._attend((q, *self._keys(context, keys)), layout, keys, scoring)
        else:
            past = cache.ledger.past(self, layout)
            k, v, lengths = cache.once(self, self._key_rows, context, context_mask)
            _check_counts(queries.count, len(lengths))
            grid = Grid(lengths, 0 if self.score_bias is None else queries.put(past.lengths))
            # The keys may have been projected under an autocast that has ended since.
            rows = queries.to_rows(q), k.to(q.dtype), v.to(q.dtype)
            scoring = self._cross_scoring(queries, past.lengths)
            heads = queries.from_rows(attend_rows(*rows, scoring, grid))
            cache.ledger.advance(self, layout, past)
        return layout.unpack(keep(self._merge(heads), queries.repeat(lengths > 0)))

    def attention_weights(
        self, x: Tensor, mask: Mask = None, *, context: Tensor, context_mask: Mask = None
    ) -> Tensor:
        """(batch, heads, time, context_time), before dropout; zero at the padding of either."""
        layout = as_layout(mask, x)
        keys = self._paired(layout, self._checked(x, context), context_mask)
        q, (k, _) = self._heads(self.q_proj, layout.pack(x)), self._keys(context, keys)
        return attention_weights(q, k, layout, keys, self._cross_scoring(layout.sequences))

    def _keys(self, context: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        tokens = layout.pack(context)
        return self._heads(self.k_proj, tokens), self._heads(self.v_proj, tokens)

    def _key_rows(self, context: Tensor, mask: Mask) -> tuple[Tensor, Tensor, Tensor]:
        layout = as_layout(mask, context, name="context_mask")
        k, v = self._keys(context, layout)
        return layout.sequences.to_rows(k), layout.sequences.to_rows(v), layout.lengths

    def _cross_scoring(self, queries: Sequences, past: Tensor | None = None) -> Scoring:
        if self.score_bias is None:
            return self._scoring()
        if past is None:  # A bias asks where the queries stand in their sequences.
            require_whole_sequences(self)
        lengths = queries.device_lengths if past is None else queries.put(queries.added_to(past))
        return self._scoring(last_query=last_position(lengths))

    def _checked(self, x: Tensor, context: Tensor | None) -> Tensor:
        check_features(x, self.dim)
        if context is None:
            raise TypeError("CrossAttention needs a context. Pass context=, and context_mask=.")
        check_features(context, self.context_dim, name="context")
        if context.device != x.device:
            raise ValueError(f"context is on {context.device}; move it to {x.device}, with x")
        return context

    def _paired(self, layout: Layout, context: Tensor, context_mask: Mask) -> Layout:
        keys = as_layout(context_mask, context, name="context_mask")
        _check_counts(layout.sequences.count, keys.sequences.count)
        return keys


def _check_counts(sequences: int, contexts: int) -> None:
    if sequences != contexts:
        raise ValueError(
            f"x has {sequences} sequences but context has {contexts}. Give each row, or each "
            "document, a context of its own, in the same order."
        )
