"""How RoBERTa, XLM-RoBERTa, MPNet and DistilBERT differ from BERT, in names and in their heads."""

from typing import NamedTuple

from torch import nn

from maskedlayers.convert.weights import Names

# Our name for each part of a block, and then BERT's, MPNet's and DistilBERT's.
_BLOCK = {
    "attention.q_proj": ("attention.self.query", "attention.attn.q", "attention.q_lin"),
    "attention.k_proj": ("attention.self.key", "attention.attn.k", "attention.k_lin"),
    "attention.v_proj": ("attention.self.value", "attention.attn.v", "attention.v_lin"),
    "attention.out_proj": ("attention.output.dense", "attention.attn.o", "attention.out_lin"),
    "attention_dropout": ("attention.output.dropout", "attention.dropout", None),
    "attention_norm": ("attention.output.LayerNorm", "attention.LayerNorm", "sa_layer_norm"),
    "feed_forward.up_proj": ("intermediate.dense", "intermediate.dense", "ffn.lin1"),
    "feed_forward.down_proj": ("output.dense", "output.dense", "ffn.lin2"),
    "feed_forward_dropout": ("output.dropout", "output.dropout", "ffn.dropout"),
    "feed_forward_norm": ("output.LayerNorm", "output.LayerNorm", "output_layer_norm"),
}
# The same for the head of a sequence classifier.
_HEAD = {
    "pool_dropout": (None, "classifier.dropout", None),
    "pooler": ("bert.pooler.dense", "classifier.dense", "pre_classifier"),
    "dropout": ("dropout", "classifier.dropout", "dropout"),
    "classifier": ("classifier", "classifier.out_proj", "classifier"),
}
_BERT, _MPNET, _DISTILBERT = range(3)


def _column(table: dict[str, tuple], index: int) -> Names:
    return {ours: theirs[index] for ours, theirs in table.items() if theirs[index]}


class Family(NamedTuple):
    """Where a family keeps its parts and its settings. The defaults are BERT's."""

    block: Names = _column(_BLOCK, _BERT)
    head: Names = _column(_HEAD, _BERT)
    head_activation: type[nn.Module] = nn.Tanh
    blocks: str = "encoder.layer"
    # Under each block:
    attention_dropout: str = "attention.self.dropout"
    activation: str = "intermediate.intermediate_act_fn"
    activation_option: str = "hidden_act"  # In the config.


# By the source's `base_model_prefix`, which is "roberta" for XLM-RoBERTa too.
FAMILIES = {
    "bert": Family(),
    "roberta": Family(head=_column(_HEAD, _MPNET)),
    "mpnet": Family(
        _column(_BLOCK, _MPNET), _column(_HEAD, _MPNET), attention_dropout="attention.attn.dropout"
    ),
    "distilbert": Family(
        _column(_BLOCK, _DISTILBERT),
        _column(_HEAD, _DISTILBERT),
        head_activation=nn.ReLU,
        blocks="transformer.layer",
        attention_dropout="attention.dropout",
        activation="ffn.activation",
        activation_option="activation",
    ),
}
