"""A changed module's class: a subclass with the old one's name, whose `forward` plays a role.

A `forward` set on the instance would lie outside checkpointing, and point at the original module
in `DataParallel`'s replicas.
"""

import functools
import inspect
from typing import Any

from torch import nn

from maskedlayers.calling.forwards import parameters_of
from maskedlayers.core.runtime.compiling import with_own_code
from maskedlayers.core.runtime.hooks import is_sharded, kind_of
from maskedlayers.skipping import habits, roles, trust
from maskedlayers.skipping.roles import Role

# A pickle holds a role by this name.
_SAVED_ROLES: dict[str, Role] = {
    "model": roles.as_model,
    "stack": roles.as_stack,
    "layer": roles.as_layer,
    "head": roles.as_head,
}


def is_changed(module: nn.Module) -> bool:
    return hasattr(type(module), "_padding_role")


def give_role(module: nn.Module, role: Role) -> None:
    if not is_changed(module):
        kind: Any = type(module)
        module.__class__ = _with_role(kind, role)


def take_role(module: nn.Module) -> None:
    module.__class__ = _without_role(type(module))
    for name in ("_checked_parts", "_checked_forwards", "_padding_trial", "_min_slots"):
        vars(module).pop(name, None)


def head_of(model: Any) -> nn.Module | None:
    """The vocabulary's head, if it may play that role."""
    head = model.get_output_embeddings() if habits.is_stock(type(model)) else None
    is_sharded_linear = head is not None and is_sharded(head) and kind_of(head) is nn.Linear
    return head if type(head) is nn.Linear or is_sharded_linear else None


@functools.cache
def _with_role(kind: Any, role: Role) -> type[nn.Module]:
    names = parameters_of(kind.forward)
    saved_role = next(name for name, each in _SAVED_ROLES.items() if each is role)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A tool may patch `kind.forward` later, or keep this method after the change is undone.
        if not isinstance(self, changed):
            return kind.forward(self, *args, **kwargs)
        return role(kind.forward, names, self, *args, **kwargs)

    def reduce(self: nn.Module, _protocol: int) -> tuple:
        return _blank, (kind, saved_role), self.__getstate__()

    # transformers looks a model up by the name and the module of its class, and saves that name.
    body = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    body["forward"] = functools.wraps(kind.forward)(with_own_code(forward, kind.__name__))
    body |= {"__reduce_ex__": reduce, "_padding_role": saved_role}
    if role is roles.as_layer:
        body |= _members_of_a_layer(kind)
    elif role is not roles.as_head:
        body |= _members_of_a_model(kind)
    changed = type(kind.__name__, (kind,), body)
    return changed


def _members_of_a_layer(kind: Any) -> dict[str, Any]:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        kind.__setstate__(self, state)
        if "_checked_parts" not in state:  # It was pickled by 0.4.0.
            self._checked_parts = trust.own_parts(self)
        if "_checked_forwards" not in state:  # Or by 0.5.0.
            self._checked_forwards = trust.own_forwards(self)

    # The parts that the self-check has seen. They are None in a layer that never packs.
    return {"_checked_parts": None, "__setstate__": set_state}


def _members_of_a_model(kind: Any) -> dict[str, Any]:
    def set_output_embeddings(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.set_output_embeddings(self, *args, **kwargs)  # As when the vocabulary is resized.
        if is_changed(self) and (head := head_of(self)) is not None:
            give_role(head, roles.as_head)

    def loss_function(self: nn.Module) -> Any:
        loss = kind.loss_function.fget(self)
        if not habits.is_language_loss(loss):
            return loss
        return functools.update_wrapper(functools.partial(roles.language_loss, loss), loss)

    members: dict[str, Any] = {"_padding_trial": None, "_min_slots": None}
    members["set_output_embeddings"] = set_output_embeddings
    if habits.is_stock(kind) and isinstance(
        inspect.getattr_static(kind, "loss_function"), property
    ):
        members["loss_function"] = kind.loss_function.getter(loss_function)
    return members


def _without_role(kind: Any) -> Any:
    if not hasattr(kind, "_padding_role"):
        return kind
    if "_padding_role" in vars(kind):
        return kind.__base__
    # FSDP2 and torch's parametrizations put a class of their own making on top of ours.
    return type(kind.__name__, tuple(map(_without_role, kind.__bases__)), dict(vars(kind)))


def _blank(kind: type, role: str) -> nn.Module:
    """Pickles name this function and the role, since the subclass has no name of its own."""
    return object.__new__(_with_role(kind, _SAVED_ROLES[role]))
