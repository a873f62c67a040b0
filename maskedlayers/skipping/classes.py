"""A changed module's class: a subclass with the old one's name, whose `forward` plays a role.

A `forward` set on the instance would lie outside checkpointing, and point at the original module
in `DataParallel`'s replicas.
"""

import functools
from typing import Any

from torch import nn

from maskedlayers.calling.forwards import parameters_of
from maskedlayers.core.runtime.compiling import with_own_code
from maskedlayers.core.runtime.hooks import home_of
from maskedlayers.skipping import roles


def is_changed(module: nn.Module) -> bool:
    return hasattr(type(module), "_padding_role")


def is_stock(kind: Any) -> bool:
    """Whether its `forward` is transformers', whose head reads nothing but the hidden states."""
    return home_of(kind.forward).startswith("transformers.")


@functools.cache
def with_role(kind: Any, role: str) -> type[nn.Module]:
    """The subclass of `kind` that plays the role of that name in `roles`."""
    play, names = getattr(roles, role), parameters_of(kind.forward)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return play(kind.forward, names, self, *args, **kwargs)  # A tool may patch it later.

    def reduce(self: nn.Module, _protocol: int) -> tuple:
        return _blank, (kind, role), self.__getstate__()

    def loss_function(self: nn.Module) -> Any:
        loss = kind.loss_function.fget(self)
        is_plain = getattr(loss, "__name__", None) == "ForCausalLMLoss"
        return functools.partial(roles.language_loss, loss) if is_plain else loss

    # transformers looks a model up by the name and the module of its class, and saves that name.
    body = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    body["forward"] = functools.wraps(kind.forward)(with_own_code(forward, kind.__name__))
    if role in ("model", "stack") and is_stock(kind):
        body["loss_function"] = kind.loss_function.getter(loss_function)
    return type(kind.__name__, (kind,), body | {"__reduce_ex__": reduce, "_padding_role": role})


def _blank(kind: type, role: str) -> nn.Module:
    """Pickles name this function and the role, since the subclass has no name of its own."""
    return object.__new__(with_role(kind, role))
