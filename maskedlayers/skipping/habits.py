"""What we know of transformers: the names of its arguments, and what its models do with them."""

import sys
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskedlayers.calling.forwards import parameters_of
from maskedlayers.core.runtime.hooks import home_of
from maskedlayers.core.runtime.internals import pytree
from maskedlayers.core.runtime.modes import is_distributed

OLDEST_VERSION = (5, 4)
"""Before it, each layer is also given a `cache_position`, which counts the slots."""
UNSCORED = -100
"""The label that a loss leaves out."""

# The arguments of a layer that have a packed form.
MASK = "attention_mask"
POSITIONS = ("position_ids", "position_embeddings")
SHARED_KEYS = "shared_kv_states"  # Gemma 4 hands keys and values from one layer to a later one.

Arguments = dict[str, Any]
"""Those of a call, by name."""


class Obstacle(NamedTuple):
    """Why a layer cannot skip its padding."""

    kind: str
    """A model warns once of each kind."""
    cause: str
    fix: str = ""
    part: nn.Module | None = None
    """The subject of the `cause`, if that has none."""
    is_quiet: bool = False
    """Whether it is to be expected, and so needs no warning."""

    def in_words(self, model: nn.Module) -> str:
        paths = (name for name, each in model.named_modules() if each is self.part)
        subject = "" if self.part is None else f"'{next(paths)}' ({type(self.part).__name__}) "
        return f"{subject}{self.cause}. {self.fix}".strip()


OWN_MASK = Obstacle("4-D mask", f"it is given a 4-D {MASK}", "Pass the (batch, time) one.")


def library() -> Any:
    """transformers, or None if it has not been imported, so that no model can be one of its."""
    return sys.modules.get("transformers")


def outermost(module: Any, kinds: Any) -> Iterator[Any]:
    """The modules of these `kinds`, without those inside another."""
    if isinstance(module, kinds):
        yield module
    elif isinstance(module, nn.Module):
        for child in module.children():
            yield from outermost(child, kinds)


def models_in(module: Any) -> list[Any]:
    """The models to change. A decoder reads its encoder's padding only through the mask."""
    kind = () if library() is None else library().PreTrainedModel

    def to_change(model: Any) -> Any:
        has_encoder = getattr(model.config, "is_encoder_decoder", False)
        return (
            model.get_encoder() if has_encoder and isinstance(model.get_encoder(), kind) else model
        )

    return [to_change(model) for model in outermost(module, kind)]


def layers_in(model: nn.Module) -> list[Any]:
    return [*outermost(model, library().GradientCheckpointingLayer)]


def own_layers(model: nn.Module) -> list[Any]:
    """The layers that `model` calls itself, which leaves out those of a model inside it."""
    kinds = library().GradientCheckpointingLayer, library().PreTrainedModel
    found = (part for child in model.children() for part in outermost(child, kinds))
    return [part for part in found if isinstance(part, kinds[0])]


def is_stock(kind: Any) -> bool:
    """Whether its `forward` is transformers', whose head reads nothing but the hidden states."""
    return home_of(kind.forward).startswith("transformers.")


def is_language_loss(loss: Any) -> bool:
    return getattr(loss, "__name__", None) == "ForCausalLMLoss"


def answers_questions(model: nn.Module) -> bool:
    kind = type(model)
    return "QuestionAnswering" in kind.__name__ or "start_positions" in parameters_of(kind.forward)


def expands_queries(part: nn.Module) -> bool:
    """Whether sentence-transformers scores a query's padding here, as ColBERT does."""
    expansion = getattr(part, "query_expansion", None)
    return isinstance(expansion, dict) and not expansion.get("attend", False)


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(value, is_cache))


def scored_slots(model: nn.Module, given: Arguments) -> list[Tensor]:
    """For each tensor of labels, True where the loss reads it."""
    if "ForSequenceClassification" in type(model).__name__:  # Its labels are for whole sequences.
        return []
    labels = given.get("labels"), given.get("shift_labels")
    return [each != UNSCORED for each in labels if isinstance(each, Tensor)]


def classified_slots(model: Any, given: Arguments) -> list[Tensor]:
    """A decoder's classifier reads each row's last id that is no pad id, whatever the mask says."""
    if "score" not in model._modules or not isinstance(ids := given.get("input_ids"), Tensor):
        return []
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    if pad is None:
        return []
    is_token = ids != pad
    tokens_from_here = is_token.flip(-1).cumsum(-1).flip(-1)
    is_last_token = is_token & (tokens_from_here == 1)
    return [is_last_token]


def hides_a_token(pairs: Tensor) -> bool:
    """Whether a 4-D mask keeps a token from attending to itself, which makes it padding."""
    own = pairs.diagonal(dim1=2, dim2=3)
    return not (own if own.dtype == torch.bool else own == 0).all()


def obstacle_in_call(model: Any, given: Arguments) -> Obstacle | None:
    """What a model was asked for that takes every slot."""
    for name, fix in _NEED_EVERY_SLOT.items():
        asked = given.get(name)
        if getattr(model.config, name, False) if asked is None else asked:
            return Obstacle(name, f"{name} is on, and gives something for every slot", fix)
    keep = given.get("logits_to_keep")
    if isinstance(keep, Tensor) or (keep and scored_slots(model, given)):
        cause = "logits_to_keep is a tensor or comes with labels, so any slot may be scored"
        return Obstacle("logits_to_keep", cause, "Leave it out.")
    return None


def obstacle_in_cache(given: Arguments) -> Obstacle | None:
    """Ask before the call, which fills the cache."""
    for name, cache in given.items():
        if not is_cache(cache):
            continue
        if type(cache) is not library().DynamicCache:
            cause = f"{name} is a {type(cache).__name__}"
            return Obstacle("cache", cause, "Only a DynamicCache can be filled from packed tokens.")
        if cache.get_seq_length():
            return Obstacle("past", f"{name} already holds a past, as it does in prefix tuning")
    return None


_NEED_EVERY_SLOT = {
    "output_attentions": "Turn it off.",
    "output_router_logits": "Turn it off if you can do without the router's auxiliary loss. In "
    "TRL's trainers, set router_aux_loss_coef=0.",
}


def obstacle_in_device(device: torch.device) -> Obstacle:
    """For one that `compiles_each_shape`."""
    cause = f"the device '{device.type}' would compile it anew for each number of real tokens"
    return Obstacle("device", cause, "Pad to a few fixed lengths instead.")


def obstacle_in_attention(model: Any) -> Obstacle | None:
    if (attention := model.config._attn_implementation) == "sdpa":
        return None
    if not model._supports_sdpa:
        return Obstacle("attention", "transformers has no 'sdpa' attention for it")
    fix = "Call model.set_attn_implementation('sdpa')."
    return Obstacle("attention", f"its attention is {attention!r}, not 'sdpa'", fix)


def obstacle_in_arguments(
    layer: nn.Module, names: tuple[str, ...], given: Arguments, shape: tuple[int, ...]
) -> Obstacle | None:
    """What keeps a layer's arguments from being packed. `shape` is that of the model's mask."""
    x, mask = given.get(names[0]), given.get(MASK)
    if not isinstance(x, Tensor) or x.ndim != 3 or x.shape[:2] != shape:
        # Gemma 4 gives its last layers only the tokens that need logits.
        cause = "its layers' input is not (batch, time, dim) as in the mask"
        return Obstacle("shape", cause, is_quiet=True)
    if is_distributed(x):
        return Obstacle("DTensor", "its layers are given a DTensor", "Set use_local_output=True.")
    is_pairwise = isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[3] == shape[1]
    if not is_pairwise or mask.dtype != torch.bool:  # type: ignore[union-attr]
        return Obstacle("mask", f"its layers are not given SDPA's usual {MASK}")
    for name in names[1:]:
        value = given.get(name)
        is_other_cache = is_cache(value) and type(value) is not library().DynamicCache
        is_other = is_other_cache or has_tensor(value) or isinstance(value, MutableMapping)
        if is_other and name not in (MASK, *POSITIONS, SHARED_KEYS):
            return Obstacle("argument", f"its layers are given {name}, which cannot be packed")
    if getattr(layer, "chunk_size_feed_forward", 0):
        cause = "chunk_size_feed_forward would have to divide the number of tokens"
        return Obstacle("chunks", cause, "Set it to 0.")
    return None
