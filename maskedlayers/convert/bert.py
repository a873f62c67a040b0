"""The modules that BERT and its kin become: an encoder with token types, and a classifier."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers import MaskedLayer, MaskedSequential, TokenEmbedding, as_layout
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.checks import check_ids, check_pair, check_tokens
from maskedlayers.models import SequenceEncoder


class TypedEmbedding(TokenEmbedding):
    """A `TokenEmbedding` that adds a vector for each token's type, which defaults to 0.

    With `num_types=0` it adds nothing, and refuses types.
    """

    per_token = ("token_types",)

    def __init__(self, vocab_size: int, dim: int, num_types: int) -> None:
        super().__init__(vocab_size, dim, std=0.02)
        self.types = nn.Parameter(torch.zeros(num_types, dim)) if num_types else None

    def forward(  # type: ignore[override]
        self, tokens: Tensor, mask: Mask = None, *, token_types: Tensor | None = None
    ) -> Tensor:
        layout = as_layout(mask, tokens)
        words = super().forward(tokens, layout)
        if self.types is None:
            if token_types is not None:
                raise ValueError("this model has no token types, so leave token_types out")
            return words
        if token_types is None:
            token_types = torch.zeros_like(tokens)
        if getattr(token_types, "dtype", None) != torch.bool:
            check_tokens(token_types, "token_types")
        check_pair("token_types", token_types, "tokens", tokens, "Pad and move both alike.")
        fix = "These are token_types: pass the tokenizer's token_type_ids."
        ids = check_ids(layout.pack(token_types.long()), len(self.types), fix)
        return words + layout.unpack(F.embedding(ids, self.types))


class Bert(SequenceEncoder):
    """A `SequenceEncoder` that takes `token_types`, (batch, time): 1 in a pair's second text."""

    per_token = ("token_types",)

    def __init__(self, embedding: TypedEmbedding, layers: MaskedSequential) -> None:
        limit = layers[0].max_length
        super().__init__(*embedding.weight.shape, num_heads=1, num_layers=0, max_length=limit)
        self.embedding, self.layers = embedding, layers
        if embedding.types is not None:
            self.register_load_state_dict_pre_hook(_unfold_first_type)

    def encode(
        self, tokens: Tensor, mask: Mask = None, *, token_types: Tensor | None = None
    ) -> Tensor:
        """One vector for each token, (batch, time, dim)."""
        layout = as_layout(mask, tokens)
        return self.layers(self.embedding(tokens, layout, token_types=token_types), layout)

    def forward(
        self, tokens: Tensor, mask: Mask = None, *, token_types: Tensor | None = None
    ) -> Tensor:
        layout = as_layout(mask, tokens)
        x = self.encode(tokens, layout, token_types=token_types)
        return self.pool(x, self.layers.output_mask(layout))


def _unfold_first_type(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Release 0.1.0 saved no types, and under `layers.0` the positions with type 0 added."""
    if f"{prefix}layers.0.weight" in state and f"{prefix}embedding.types" not in state:
        folded, types = state.pop(f"{prefix}layers.0.weight"), model.embedding.types.detach()
        types = folded.new_zeros(types.shape) if types.is_meta else types.to(folded)
        # Moving type 0 out of the types, and not out of the positions, rounds nothing that it used.
        state[f"{prefix}layers.positions.weight"] = folded
        state[f"{prefix}embedding.types"] = types - types[0]


class BertClassifier(MaskedLayer):
    """A `Bert` and a head that gives logits: for each sequence if it pools, else for each token."""

    per_token = ("token_types",)

    def __init__(self, bert: Bert, head: MaskedSequential) -> None:
        super().__init__()
        self.max_length, self.bert, self.head = bert.max_length, bert, head

    @property
    def ends_time(self) -> bool:
        return self.head.ends_time

    def forward(
        self, tokens: Tensor, mask: Mask = None, *, token_types: Tensor | None = None
    ) -> Tensor:
        layout = as_layout(mask, tokens)
        x = self.bert.encode(tokens, layout, token_types=token_types)
        return self.head(x, self.bert.layers.output_mask(layout))

    def _output_layout(self, layout: Layout) -> Layout:
        return self.head.output_mask(self.bert.layers.output_mask(layout))
