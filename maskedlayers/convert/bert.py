"""BERT, as a `SequenceEncoder` with token types, and its classifiers."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers import (
    EncoderBlock,
    FeedForward,
    LearnedPositions,
    MaskedFirstPool,
    MaskedLayer,
    MaskedSequential,
    SelfAttention,
    TokenEmbedding,
    as_layout,
)
from maskedlayers.convert import parts
from maskedlayers.convert.weights import Weights
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.checks import check_ids, describe
from maskedlayers.models import SequenceEncoder


class TypedEmbedding(TokenEmbedding):
    """A `TokenEmbedding` that adds a vector for each token's type, which defaults to 0."""

    takes_layout = True

    def __init__(self, vocab_size: int, dim: int, num_types: int) -> None:
        super().__init__(vocab_size, dim, std=0.02)
        self.types = nn.Parameter(torch.zeros(num_types, dim))

    def reset_parameters(self) -> None:
        for matrix in self.parameters():
            nn.init.normal_(matrix, std=self.std)

    def forward(  # type: ignore[override]
        self, tokens: Tensor, mask: Mask = None, *, token_types: Tensor | None = None
    ) -> Tensor:
        layout = as_layout(mask, tokens)
        words = super().forward(tokens, layout)
        if token_types is None:
            token_types = torch.zeros_like(tokens)
        _check_types(token_types, tokens)
        fix = "These are token_types: pass the tokenizer's token_type_ids."
        ids = check_ids(layout.pack(token_types.long()), len(self.types), fix)
        return words + layout.unpack(F.embedding(ids, self.types))


def _check_types(token_types: Tensor, tokens: Tensor) -> None:
    if not isinstance(token_types, Tensor) or token_types.is_floating_point():
        raise TypeError(
            f"token_types must be an integer tensor, got {describe(token_types)}. "
            "Batch lists of them with pad_batch, as you do the tokens."
        )
    if token_types.shape != tokens.shape or token_types.device != tokens.device:
        raise ValueError(
            f"token_types {tuple(token_types.shape)} on {token_types.device} do not match tokens "
            f"{tuple(tokens.shape)} on {tokens.device}. Pad and move both in the same way."
        )


class Bert(SequenceEncoder):
    """A `SequenceEncoder` that takes `token_types`, (batch, time): 1 in a pair's second text."""

    takes_layout = True

    def __init__(self, embedding: TypedEmbedding, layers: MaskedSequential) -> None:
        limit = layers[0].max_length
        super().__init__(*embedding.weight.shape, num_heads=1, num_layers=0, max_length=limit)
        self.embedding, self.layers = embedding, layers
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
        return self.pool(self.encode(tokens, layout, token_types=token_types), layout)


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

    takes_layout = True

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
        return self.head(self.bert.encode(tokens, layout, token_types=token_types), layout)


def build(source: Any, weights: Weights) -> Bert | BertClassifier:
    kind, dim = type(source).__name__, source.config.hidden_size
    if kind == "BertModel":
        weights.skip("pooler.")
        return _encoder(source, weights, "")
    head: OrderedDict[str, nn.Module] = OrderedDict()
    if kind == "BertForSequenceClassification":
        head.update(pool=MaskedFirstPool(), pooler=nn.Linear(dim, dim), activation=nn.Tanh())
        weights.link_module(head["pooler"], "bert.pooler.dense")
    if not isinstance(source.classifier, nn.Linear):
        raise ValueError("cannot convert 'classifier': only a single nn.Linear is reproduced")
    head["dropout"] = nn.Dropout(parts.dropout(source, "dropout"))
    head["classifier"] = nn.Linear(dim, source.classifier.out_features)
    weights.link_module(head["classifier"], "classifier")
    return BertClassifier(_encoder(source, weights, "bert."), MaskedSequential(head))


def outputs(model: Any, source: Callable, tokens: Tensor) -> tuple[Tensor, Tensor]:
    bert, run = (model.bert, model) if hasattr(model, "head") else (model, model.encode)
    types = torch.arange(tokens.shape[1]).expand_as(tokens) % len(bert.embedding.types)
    return run(tokens, token_types=types), source(tokens, token_type_ids=types)[0]


def _encoder(source: Any, weights: Weights, root: str) -> Bert:
    config, dim = source.config, source.config.hidden_size
    parts.require(config, is_decoder=False, is_causal=False, add_cross_attention=False)
    parts.require(config, position_embedding_type="absolute")
    norm = partial(nn.LayerNorm, dim, config.layer_norm_eps)
    dropout = partial(parts.dropout, source)

    def block(prefix: str) -> EncoderBlock:
        attention = SelfAttention(
            dim, config.num_attention_heads, dropout=dropout(f"{prefix}.attention.self.dropout")
        )
        activation = parts.activation(
            config.hidden_act, source, f"{prefix}.intermediate.intermediate_act_fn"
        )
        mlp = FeedForward(dim, hidden_dim=config.intermediate_size, activation=activation)
        block = EncoderBlock(
            dim, attention=attention, feed_forward=mlp, norm=norm(), norm_first=False
        )
        block.attention_dropout.p = dropout(f"{prefix}.attention.output.dropout")
        block.feed_forward_dropout.p = dropout(f"{prefix}.output.dropout")
        for name, part in {
            "attention.self.query": attention.q_proj,
            "attention.self.key": attention.k_proj,
            "attention.self.value": attention.v_proj,
            "attention.output.dense": attention.out_proj,
            "attention.output.LayerNorm": block.attention_norm,
            "intermediate.dense": mlp.up_proj,
            "output.dense": mlp.down_proj,
            "output.LayerNorm": block.feed_forward_norm,
        }.items():
            weights.link_module(part, f"{prefix}.{name}")
        return block

    embedding = TypedEmbedding(config.vocab_size, dim, config.type_vocab_size)
    # The positions have a name, which tells their key from the one that 0.1.0 saved.
    layers = MaskedSequential(
        OrderedDict(positions=LearnedPositions(config.max_position_embeddings, dim))
    )
    layers.extend([norm(), nn.Dropout(dropout(f"{root}embeddings.dropout"))])
    depth = len(source.base_model.encoder.layer)
    layers.extend(block(f"{root}encoder.layer.{index}") for index in range(depth))
    weights.link(embedding.weight, f"{root}embeddings.word_embeddings.weight")
    weights.link(embedding.types, f"{root}embeddings.token_type_embeddings.weight")
    weights.link_module(layers[0], f"{root}embeddings.position_embeddings")
    weights.link_module(layers[1], f"{root}embeddings.LayerNorm")
    return Bert(embedding, layers)
