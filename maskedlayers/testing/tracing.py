"""Recording what goes into and comes out of each submodule in one run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from maskedlayers.testing.sandbox import random_state


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What nested tuples, lists, dicts and dataclasses hold, named as Python would reach it."""
    if is_dataclass(value) and not isinstance(value, type):
        for attribute, item in vars(value).items():
            yield from leaves(item, f"{name}.{attribute}")
    elif isinstance(value, Mapping | tuple | list) and not isinstance(value, PackedSequence):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}[{key!r}]")
    else:
        yield name, value


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


@dataclass
class Call:
    """One call of a submodule: the keys of its float tensors, and the calls that it made."""

    name: str
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    children: list["Call"] = field(default_factory=list)

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Trace:
    """Keeps the tensors, or with `gradients` what backward later gives them.

    A key means the same tensor in every run. The one named by `disturb` is passed on changed.
    """

    def __init__(self, *, gradients: bool = False, disturb: str = "") -> None:
        self.root, self.gradients, self.disturb = Call(""), gradients, disturb
        self.tensors: dict[str, Tensor] = {}
        self.random: set[str] = set()
        """The submodules whose own code drew random numbers."""
        self._open = [self.root]
        self._calls: Counter[str] = Counter()

    @property
    def current(self) -> str:
        """The submodule whose own code is running, or raised."""
        return self._open[-1].name

    def attach(self, module: nn.Module, device: torch.device) -> None:
        self._device, self._state = device, random_state(device)
        for name, part in module.named_modules():
            if name and not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                part.register_forward_hook(self._exit)

    def note_draws(self) -> None:
        before, self._state = self._state, random_state(self._device)
        if self._state != before:
            self.random.add(self.current)

    def _enter(self, name: str, _: nn.Module, args: tuple, kwargs: dict) -> None:
        self.note_draws()
        self._calls[name] += 1
        self._open[-1].children.append(call := Call(name))
        self._open.append(call)
        call.inputs = [*self._record((*args, *kwargs.values()), "in", limit=1)]

    def _exit(self, _: nn.Module, args: tuple, output: Any) -> Any:
        self.note_draws()
        found = self._record(output, "out", limit=None)
        self._open.pop().outputs = [*found]
        if self.disturb in found:
            return tree_map(lambda t: 2 * t + 1 if t is found[self.disturb] else t, output)
        return None

    def _record(self, value: Any, side: str, limit: int | None) -> dict[str, Tensor]:
        name = self.current
        floats = [
            (key, leaf)
            for key, leaf in leaves(value, f"{name} {self._calls[name]} {side}")
            if is_dense(leaf) and leaf.is_floating_point()
        ][:limit]
        for key, tensor in floats:
            if not self.gradients:
                self.tensors[key] = tensor.detach().clone()
            elif tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                tensor.register_hook(partial(self.tensors.__setitem__, key))
        return dict(floats)
