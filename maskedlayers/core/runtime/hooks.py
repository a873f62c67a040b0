"""Whose code runs when a module is called: that of its class, a hook, or a patch."""

from collections.abc import Callable, Iterator

from torch import nn

from maskedlayers.core.runtime.internals import SHARDING, hooks_of, inside_compile

# Each of torch's layers, and its `forward` from before anybody could patch it.
_FORWARDS = {
    kind: kind.forward
    for kind in vars(nn).values()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and "forward" in vars(kind)
}
# transformers leaves its hooks behind once it has been asked for hidden states. They only record.
_RECORDER = "transformers.utils.output_capturing"
_HOLDERS = ("ParameterDict", "ParameterList", "BufferDict")  # The last is peft's.


def kind_of(module: nn.Module) -> type[nn.Module]:
    """The class whose `forward` runs, so that a subclass counts only if it computes the same."""
    kind = type(module)
    if kind in _FORWARDS:
        return kind
    return next(k for k in kind.__mro__ if k is not object and "forward" in k.__dict__)


def home_of(code: object) -> str:
    """The name of the module that defines a class or a function."""
    return getattr(code, "__module__", None) or ""


def additions_to(module: nn.Module) -> list[Callable]:
    """Its hooks, and any `forward` that was assigned to the instance."""
    added = hooks_of(module)
    if "forward" in module.__dict__ and inside_compile(module) is None:  # compile assigns one too.
        added.append(module.forward)
    return added and [code for code in added if home_of(code) != _RECORDER]


def is_patched(module: nn.Module) -> bool:
    """Whether it is one of torch's layers, and its class has been patched."""
    if (kind := kind_of(module)) not in _FORWARDS:
        return False
    return kind.forward is not _FORWARDS[kind] or type(module).__call__ is not nn.Module.__call__


def is_altered(module: nn.Module) -> bool:
    """Whether calling it may do more than its class says, so that the call cannot be left out."""
    return bool(additions_to(module)) or is_patched(module)


def is_scripted(module: nn.Module) -> bool:
    """Whether it is a `ScriptModule`, a class that a newer torch may not have."""
    return any(home_of(kind).startswith("torch.jit") for kind in type(module).__mro__)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP shards it or a part of it. Every rank must then call it equally often."""
    return any(home_of(type(part)).startswith(SHARDING) for part in module.modules())


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """All that lies inside, except what holds or changes only weights, and so sees no tokens."""
    for name, part in module.named_children():
        if name != "parametrizations" and type(part).__name__ not in _HOLDERS:
            yield part
            yield from parts_of(part)
