"""Changing a model's classes, and keeping the change only if the model still gives its results."""

import operator
from contextlib import ExitStack
from typing import Any, TypeVar

from torch import nn

from maskedlayers.core.checks import check_sizes
from maskedlayers.core.runtime.devices import compiles_each_shape
from maskedlayers.skipping import habits, roles, self_check, trust
from maskedlayers.skipping.classes import give_role, head_of, is_changed, take_role
from maskedlayers.skipping.habits import Obstacle

Model = TypeVar("Model", bound=nn.Module)

_CONVERTIBLE = {"mpnet": "MPNet", "t5": "T5"}  # Those of the refused models that we can convert.


def skip_padding(model: Model, enabled: bool = True, *, min_slots: int | None = None) -> Model:
    """Make a transformers `model`, or those inside a module, skip the padding. Returns `model`.

    Outputs at real tokens, losses and gradients stay the model's own, and so do its names, its
    signature and its `state_dict`. Outputs at the padding are no longer computed, and a backward
    pass raises if the loss has read them. `testing.check_skipping` checks any other use.

    The model is run on a few tokens with and without the change, and is left as it was if this
    raises. `enabled=False` undoes the change.

    A batch that is too small to keep an accelerator busy runs as before. `min_slots` replaces our
    estimate of that size, on any device: only a batch of at least so many slots, which are its rows
    times its padded length, then skips its padding. Each call of this function sets it anew.

    >>> from transformers import BertConfig, BertModel
    >>> bert = skip_padding(BertModel(BertConfig(hidden_size=12, num_hidden_layers=1)))
    >>> mask = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0]])
    >>> bert(input_ids=7 * mask, attention_mask=mask).last_hidden_state.shape
    torch.Size([2, 4, 12])
    """
    if min_slots is not None:
        check_sizes(0, min_slots=min_slots)
        min_slots = operator.index(min_slots)
    if not enabled and isinstance(model, nn.Module):
        for part in filter(is_changed, model.modules()):
            take_role(part)
        return model
    if not (found := habits.models_in(model)):
        raise TypeError(
            f"there is no transformers model in this {type(model).__name__}. Our own layers skip "
            "the padding already. For a pipeline, pass its `model`."
        )
    _check_version()
    _check_wrapper(model)
    with ExitStack() as undo:
        for each in found:
            if not (is_changed(each) and any(map(is_changed, habits.layers_in(each)))):
                _check_model(each)
                _change(each, undo)
        undo.pop_all()
    for part in model.modules():
        if hasattr(part, "_min_slots"):
            vars(part)["_min_slots"] = min_slots
    return model


def _change(model: Any, undo: ExitStack) -> None:
    """Give the parts their roles, and put in `undo` how to take them back."""
    try:
        expected, obstacles = self_check.run_unchanged(model)
    except Exception as error:
        cause = f"the check cannot run it on input_ids and an attention_mask ({error!r})"
        raise _refusal(model, f"{cause}. Try the text model inside it.") from error
    fitting = [layer for layer, obstacle in obstacles.items() if obstacle is None]
    if not fitting:
        splits = (trust.split_in(layer) for layer in obstacles)
        causes = [habits.obstacle_in_attention(model), *splits, *obstacles.values()]
        raise _refusal_for(model, causes)

    for part, role in _roles(model, fitting).items():
        if not is_changed(part):
            undo.callback(take_role, part)
            give_role(part, role)
            if role is roles.as_layer:
                part._checked_parts = trust.own_parts(part) if part in fitting else None
                part._checked_forwards = trust.own_forwards(part)

    try:
        found, plans = self_check.run_changed(model)
        same = self_check.agree(found, expected)
    except Exception as error:
        raise _refusal(model, f"its layers fail on a packed row ({error!r}).") from error
    if not any(plan.packed for plan in plans):
        raise _refusal_for(model, [obstacle for plan in plans for obstacle in plan.obstacles])
    if not same:
        cause = "it then gives other results, so it reads the padding or counts slots."
        raise _refusal(model, cause)


def _roles(model: Any, fitting: list[nn.Module]) -> dict[Any, roles.Role]:
    """The role of each part to change, given the layers whose arguments can be packed."""
    found: dict[Any, roles.Role] = {model: roles.as_model}
    for part in model.modules():
        is_model = isinstance(part, habits.library().PreTrainedModel)
        if is_model and any(layer in fitting for layer in habits.own_layers(part)):
            found[part] = roles.as_stack
    # Their whole class changes, since accelerate finds the layers to shard by one class's name.
    kinds = set(map(type, fitting))
    found |= {layer: roles.as_layer for layer in habits.layers_in(model) if type(layer) in kinds}
    if (head := head_of(model)) is not None:
        found[head] = roles.as_head
    return found


def _check_version() -> None:
    version = habits.library().__version__
    if tuple(map(int, version.split(".")[:2])) < habits.OLDEST_VERSION:
        oldest = ".".join(map(str, habits.OLDEST_VERSION))
        raise RuntimeError(
            f"skip_padding needs transformers {oldest} or later, got {version}. Upgrade it, or "
            "convert the model with convert.from_transformers."
        )


def _check_wrapper(wrapper: nn.Module) -> None:
    if any(map(habits.expands_queries, wrapper.modules())):
        raise ValueError(
            f"this {type(wrapper).__name__} has a query_expansion with attend=False, as ColBERT "
            "does. Its scores then read the outputs at each query's padding, so that padding "
            "cannot be skipped."
        )


def _check_model(model: Any) -> None:
    name = type(model).__name__
    if habits.answers_questions(model):
        raise ValueError(
            f"a {name} takes a softmax over all slots, so its results depend on the padding. Use "
            "the base model, and a span head of your own with functional.masked_log_softmax."
        )
    if model._supports_sdpa and (obstacle := habits.obstacle_in_attention(model)):
        raise _refusal_for(model, [obstacle])
    if compiles_each_shape(model.device):
        raise _refusal_for(model, [habits.obstacle_in_device(model.device)])
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError(
            f"this {name} is offloaded or on the meta device. Call skip_padding once the weights "
            "are loaded, and before accelerate offloads them."
        )
    if "forward" in vars(model):
        raise ValueError(
            f"the forward of this {name} has been replaced, as accelerate and trainers do. Call "
            "skip_padding before that. If a trainer built the model itself, change the model "
            "inside: skip_padding(trainer.model.base_model), or with an adapter, "
            "skip_padding(trainer.model.get_base_model().base_model)."
        )


def _refusal_for(model: Any, obstacles: list[Obstacle | None]) -> ValueError:
    """For a model in which no layer can pack."""
    if obstacle := next(filter(None, obstacles), None):
        return _refusal(model, obstacle.in_words(model))
    if habits.layers_in(model):
        return _refusal(model, "it does not pass its mask and its keywords on to its layers.")
    return _refusal(model, "none of its layers is a GradientCheckpointingLayer.")


def _refusal(model: Any, cause: str) -> ValueError:
    message = f"this {type(model).__name__} cannot skip its padding, and is left as it was: {cause}"
    if family := _CONVERTIBLE.get(model.config.model_type):
        message += f" {family} skips it once you convert it with convert.from_transformers."
    return ValueError(message)
