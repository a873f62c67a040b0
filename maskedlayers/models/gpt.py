"""A GPT: a causal transformer that returns, at each token, the logits for the next token."""

from typing import Literal

from torch import Tensor, nn

from maskedlayers import (
    DecoderBlock,
    KVCache,
    Layout,
    LearnedPositions,
    MaskedLayer,
    MaskedSequential,
    TokenEmbedding,
    as_layout,
)
from maskedlayers.functional import masked_last, next_token_loss


class GPT(MaskedLayer):
    """Token ids, (batch, time), to logits, (batch, time, vocab_size), through a tied head.

    With `last_only`, only each sequence's last real token gets logits: (batch, vocab_size). With
    `target_mask`, it returns the loss on those targets, and computes no other logits. `reduction`
    is then that of `functional.next_token_loss`: "mean" by default, "sum" or "none".

    >>> from maskedlayers import pad_batch
    >>> model = GPT(100, 16, num_heads=2, num_layers=2)
    >>> model(*pad_batch([[1, 2, 3], [4]])).shape
    torch.Size([2, 3, 100])
    """

    per_token = ("target_mask",)

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        *,
        num_heads: int,
        num_layers: int,
        max_length: int = 1024,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if num_layers < 0:
            raise ValueError(f"num_layers must be 0 or more, got {num_layers}")
        self.max_length = max_length
        # The head is this matrix too. Small weights make the first predictions nearly uniform.
        self.embedding = TokenEmbedding(vocab_size, dim, std=0.02)
        self.layers = MaskedSequential(
            LearnedPositions(max_length, dim),
            nn.Dropout(dropout),
            *(DecoderBlock(dim, num_heads, dropout=dropout) for _ in range(num_layers)),
            nn.LayerNorm(dim),
        )

    def encode(
        self, tokens: Tensor, mask: Tensor | Layout | None = None, *, cache: KVCache | None = None
    ) -> Tensor:
        """The hidden states that the head reads, (batch, time, dim)."""
        layout = as_layout(mask, tokens)
        return self.layers(self.embedding(tokens, layout), layout, cache=cache)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | Layout | None = None,
        *,
        cache: KVCache | None = None,
        last_only: bool = False,
        target_mask: Tensor | Layout | None = None,
        reduction: Literal["mean", "sum", "none"] | None = None,
    ) -> Tensor:
        layout = as_layout(mask, tokens)
        _check_call(self, layout, cache, last_only, target_mask, reduction)
        # An override of `encode` need not take a cache, unless it is used with one.
        x = (
            self.encode(tokens, layout)
            if cache is None
            else self.encode(tokens, layout, cache=cache)
        )
        head = self.embedding.logits
        if target_mask is not None:
            reduction = "mean" if reduction is None else reduction
            return next_token_loss(
                x, tokens, layout, target_mask=target_mask, reduction=reduction, head=head
            )
        if last_only:
            last = masked_last(x, layout)[:, None]  # A batch of single tokens, with no padding
            return head(last, as_layout(None, last))[:, 0].clone()  # FSDP2 wants no view.
        return head(x, layout)


def _check_call(
    model: GPT,
    layout: Layout,
    cache: KVCache | None,
    last_only: bool,
    target_mask: Tensor | Layout | None,
    reduction: str | None,
) -> None:
    """Refuse options that do not go together, and layers that move the tokens."""
    if target_mask is not None and (cache is not None or last_only):
        raise ValueError("target_mask scores whole sequences: leave out cache and last_only")
    if target_mask is None and reduction is not None:
        raise ValueError("reduction is for the loss. To score every token, pass target_mask=mask.")
    if hasattr(model.layers, "output_mask") and model.layers.output_mask(layout) is not layout:
        raise ValueError(
            "a GPT needs each token to stay in its slot, but one of its layers moves them. If some "
            "layers shorten the sequence and later ones restore its length, put them all in a "
            "Residual. Otherwise override forward."
        )
