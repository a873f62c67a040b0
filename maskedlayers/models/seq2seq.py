"""An encoder-decoder transformer, which writes one sequence of ids from another."""

from torch import Tensor, nn

from maskedlayers import (
    CrossAttention,
    DecoderBlock,
    EncoderBlock,
    KVCache,
    Layout,
    LearnedPositions,
    MaskedLayer,
    MaskedSequential,
    TokenEmbedding,
    as_layout,
)
from maskedlayers.functional import masked_last


class Seq2Seq(MaskedLayer):
    """Target ids, (batch, time), to logits, given the source's ids as `context`.

    Source, target and head share one embedding. `last_only` is as in `GPT`. With a cache, the
    source is encoded once.

    >>> from maskedlayers import pad_batch
    >>> model = Seq2Seq(100, 16, num_heads=2, num_layers=2)
    >>> source, source_mask = pad_batch([[5, 6, 7, 8], [9]])
    >>> model(*pad_batch([[1, 2, 3], [1]]), context=source, context_mask=source_mask).shape
    torch.Size([2, 3, 100])
    """

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        *,
        num_heads: int,
        num_layers: int,
        max_length: int = 512,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"num_layers must be 1 or more, got {num_layers}")
        self.max_length = max_length
        self.embedding = TokenEmbedding(vocab_size, dim, std=0.02)
        self.encoder = MaskedSequential(
            LearnedPositions(max_length, dim),
            nn.Dropout(dropout),
            *(EncoderBlock(dim, num_heads, dropout=dropout) for _ in range(num_layers)),
            nn.LayerNorm(dim),
        )
        self.decoder = MaskedSequential(
            LearnedPositions(max_length, dim),
            nn.Dropout(dropout),
            *(
                DecoderBlock(
                    dim,
                    num_heads,
                    dropout=dropout,
                    cross_attention=CrossAttention(dim, num_heads, dropout=dropout),
                )
                for _ in range(num_layers)
            ),
            nn.LayerNorm(dim),
        )

    def encode(self, tokens: Tensor, mask: Tensor | Layout | None = None) -> Tensor:
        """The source's ids to one vector for each, (batch, time, dim)."""
        layout = as_layout(mask, tokens, name="context_mask")
        return self.encoder(self.embedding(tokens, layout), layout)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | Layout | None = None,
        *,
        context: Tensor,
        context_mask: Tensor | Layout | None = None,
        cache: KVCache | None = None,
        last_only: bool = False,
    ) -> Tensor:
        if cache is None:
            context_mask = as_layout(context_mask, context, name="context_mask")
            source = self._source(context, context_mask)
        else:
            source = cache.once(self, self._source, context, context_mask)
        layout = as_layout(mask, tokens)
        _check_tokens_stay(self.decoder, layout)
        x = self.embedding(tokens, layout)
        x = self.decoder(x, layout, context=source, context_mask=context_mask, cache=cache)
        if last_only:
            last = masked_last(x, layout)[:, None]  # A batch of single tokens, with no padding
            logits = self.embedding.logits(last, as_layout(None, last))
            return logits[:, 0].clone()  # FSDP2 wants no view.
        return self.embedding.logits(x, layout)

    def _source(self, context: Tensor, mask: Tensor | Layout | None) -> Tensor:
        layout = as_layout(mask, context, name="context_mask")
        _check_tokens_stay(self.encoder, layout)
        return self.encode(context, layout)


def _check_tokens_stay(layers: MaskedSequential, layout: Layout) -> None:
    """Refuse layers that move the tokens, as `layout` would no longer fit their output."""
    if hasattr(layers, "output_mask") and layers.output_mask(layout) is not layout:
        raise ValueError(
            "a Seq2Seq needs each token to stay in its slot, but one of its layers moves them. If "
            "some layers shorten the sequence and later ones restore its length, put them all in a "
            "Residual. Otherwise override forward."
        )
