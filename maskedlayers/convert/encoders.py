"""BERT and its kin, as a `Bert` or a `BertClassifier`."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import (
    EncoderBlock,
    FeedForward,
    LearnedPositions,
    MaskedFirstPool,
    MaskedSequential,
    RelativePositionBias,
    SelfAttention,
)
from maskedlayers.convert import parts
from maskedlayers.convert.bert import Bert, BertClassifier, TypedEmbedding
from maskedlayers.convert.bert_families import FAMILIES, Family
from maskedlayers.convert.proof import Outputs
from maskedlayers.convert.t5 import share_bias
from maskedlayers.convert.weights import Weights


def build(source: Any, weights: Weights) -> Bert | BertClassifier:
    family = FAMILIES[source.base_model_prefix]
    if source.base_model is source:
        weights.skip("pooler.")
        return _encoder(source, weights, family, "")
    bert = _encoder(source, weights, family, f"{source.base_model_prefix}.")
    return BertClassifier(bert, _head(source, weights, family))


def outputs(model: Any, source: Any, tokens: Tensor, mask: Tensor) -> Outputs:
    bert, run = (model.bert, model) if hasattr(model, "head") else (model, model.encode)
    # The source gives its pad id no position, where to us it is a word like any other.
    tokens = tokens.masked_fill(tokens == _pad_id(source), int(_pad_id(source) == 0))
    if bert.embedding.types is None:
        return run(tokens), source(tokens, mask)[0]
    types = torch.arange(tokens.shape[1]).expand_as(tokens) % len(bert.embedding.types)
    return run(tokens, token_types=types), source(tokens, mask, token_type_ids=types)[0]


def _pad_id(source: Any) -> int:
    """The id after which RoBERTa and MPNet start to count positions. For the others it is -1."""
    return getattr(source.base_model.embeddings, "padding_idx", -1)


def _encoder(source: Any, weights: Weights, family: Family, root: str) -> Bert:
    config, dim, embeddings = source.config, source.config.hidden_size, source.base_model.embeddings
    parts.require(config, is_decoder=False, is_causal=False, add_cross_attention=False)
    # MPNet reads 32 buckets, however many its config gives it.
    parts.require(config, position_embedding_type="absolute", relative_attention_num_buckets=32)
    paths = parts.paths(source, root + family.blocks)
    blocks = [_block(source, weights, family, f"{path}.") for path in paths]
    if source.base_model_prefix == "mpnet":
        bias = RelativePositionBias(config.num_attention_heads)
        share_bias(weights.link_module(bias, f"{root}encoder.relative_attention_bias"), blocks)

    path, first = f"{root}embeddings", _pad_id(source) + 1
    num_types = config.type_vocab_size if hasattr(embeddings, "token_type_embeddings") else 0
    embedding = TypedEmbedding(config.vocab_size, dim, num_types)
    embedding.padding_idx = embeddings.word_embeddings.padding_idx
    weights.link(embedding.weight, f"{path}.word_embeddings.weight")
    if embedding.types is not None:
        weights.link(embedding.types, f"{path}.token_type_embeddings.weight")
    positions = LearnedPositions(config.max_position_embeddings - first, dim)
    weights.link_module(positions, f"{path}.position_embeddings", lambda table: table[first:])
    norm = weights.link_module(nn.LayerNorm(dim, embeddings.LayerNorm.eps), f"{path}.LayerNorm")
    dropout = weights.link_module(nn.Dropout(), f"{path}.dropout")
    # The positions have a name, which tells their key from the one that 0.1.0 saved.
    layers = MaskedSequential(OrderedDict(positions=positions))
    return Bert(embedding, layers.extend([norm, dropout, *blocks]))


def _block(source: Any, weights: Weights, family: Family, prefix: str) -> EncoderBlock:
    config, dim = source.config, source.config.hidden_size
    rate = weights.rate(prefix + family.attention_dropout)
    attention = SelfAttention(dim, config.num_attention_heads, dropout=rate)
    name = getattr(config, family.activation_option)
    activation = parts.activation(name, source, prefix + family.activation)
    hidden_dim = source.get_submodule(prefix + family.block["feed_forward.up_proj"]).out_features
    mlp = FeedForward(dim, hidden_dim=hidden_dim, activation=activation)
    norm = nn.LayerNorm(dim, source.base_model.embeddings.LayerNorm.eps)
    block = EncoderBlock(dim, attention=attention, feed_forward=mlp, norm=norm, norm_first=False)
    return weights.link_parts(block, prefix, family.block)


def _head(source: Any, weights: Weights, family: Family) -> MaskedSequential:
    dim, pools = source.config.hidden_size, "Sequence" in type(source).__name__
    names = family.head if pools else {"dropout": "dropout", "classifier": "classifier"}
    if not isinstance(last := source.get_submodule(names["classifier"]), nn.Linear):
        raise ValueError(f"cannot convert '{names['classifier']}': only an nn.Linear is reproduced")
    head: OrderedDict[str, nn.Module] = OrderedDict()
    if pools:
        head.update(pool=MaskedFirstPool())
        if "pool_dropout" in names:
            head.update(pool_dropout=nn.Dropout())
        head.update(pooler=nn.Linear(dim, dim), activation=family.head_activation())
    head.update(dropout=nn.Dropout(), classifier=nn.Linear(dim, last.out_features))
    return weights.link_parts(MaskedSequential(head), "", names)
