"""A transformer encoder that turns each sequence of token ids into one vector."""

from torch import Tensor, nn

from maskedlayers import (
    EncoderBlock,
    Layout,
    LearnedPositions,
    MaskedMeanPool,
    MaskedPool,
    MaskedSequential,
    TokenEmbedding,
    as_layout,
)


class SequenceEncoder(MaskedPool):
    """Token ids, (batch, time), to vectors, (batch, dim). `pool` defaults to the mean.

    It is a `MaskedPool` itself, because its output has no time axis.

    >>> from maskedlayers import pad_batch
    >>> encoder = SequenceEncoder(100, 16, num_heads=2, num_layers=2)
    >>> tokens, mask = pad_batch([[1, 2, 3], [4]])
    >>> encoder(tokens, mask).shape, encoder.encode(tokens, mask).shape
    (torch.Size([2, 16]), torch.Size([2, 3, 16]))
    """

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        *,
        num_heads: int,
        num_layers: int,
        max_length: int = 512,
        pool: MaskedPool | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if num_layers < 0:
            raise ValueError(f"num_layers must be 0 or more, got {num_layers}")
        if pool is not None and getattr(pool, "ends_time", False) is not True:
            raise TypeError(f"pool must be a MaskedPool such as MaskedMaxPool(), got {pool!r}")
        self.max_length = max_length
        self.embedding = TokenEmbedding(vocab_size, dim, std=0.02)
        self.layers = MaskedSequential(
            LearnedPositions(max_length, dim),
            nn.Dropout(dropout),
            *(EncoderBlock(dim, num_heads, dropout=dropout) for _ in range(num_layers)),
            nn.LayerNorm(dim),
        )
        self.pool = MaskedMeanPool() if pool is None else pool

    def encode(self, tokens: Tensor, mask: Tensor | Layout | None = None) -> Tensor:
        """One vector for each token, (batch, time, dim)."""
        layout = as_layout(mask, tokens)
        return self.layers(self.embedding(tokens, layout), layout)

    def forward(self, tokens: Tensor, mask: Tensor | Layout | None = None) -> Tensor:
        layout = as_layout(mask, tokens)
        x = self.encode(tokens, layout)
        return self.pool(x, _encoded_layout(self, layout))


def _encoded_layout(model: SequenceEncoder, layout: Layout) -> Layout:
    """Where the layers leave the tokens. That is `layout` itself, unless one of them moves some."""
    after = model.layers.output_mask(layout) if hasattr(model.layers, "output_mask") else layout
    has_own_encode = type(model).encode is not SequenceEncoder.encode or "encode" in model.__dict__
    if has_own_encode and after is not layout:
        raise ValueError(
            "one of this encoder's layers moves the tokens, and `encode` is overridden, so their "
            "final slots are unknown. Override `forward` too, and pool there with the right mask, "
            "such as self.layers.output_mask(mask)."
        )
    return after
