"""Recording what goes into and comes out of each submodule in one run."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from maskedlayers.core.runtime.hooks import is_scripted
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
class Visit:
    """One call of a submodule: the keys of its tensors, and the calls that it made."""

    name: str
    inputs: list[str] = field(default_factory=list)
    """The floats, and if there are any, then the other tensors."""
    outputs: list[str] = field(default_factory=list)
    """The floats."""
    children: list["Visit"] = field(default_factory=list)
    arguments: tuple[tuple, dict[str, Any]] | None = None


class Trace:
    """Keeps the tensors, or with `gradients` what backward later gives them.

    A key means the same tensor in every run. The one named by `disturb` is passed on changed.
    """

    def __init__(self, *, gradients: bool = False, disturb: str = "") -> None:
        self.root, self.gradients, self.disturb = Visit(""), gradients, disturb
        self.tensors: dict[str, Tensor] = {}
        self.random: set[str] = set()
        """The submodules whose own code drew random numbers."""
        self.calls: defaultdict[str, list[Visit]] = defaultdict(list)
        self._open = [self.root]

    @property
    def current(self) -> str:
        """The submodule whose own code is running, or raised."""
        return self._open[-1].name

    def attach(self, module: nn.Module, device: torch.device) -> None:
        self._device, self._state = device, random_state(device)
        for name, part in module.named_modules():
            if is_scripted(part):
                continue
            part.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            if name:
                part.register_forward_hook(self._exit)

    def note_draws(self) -> None:
        before, self._state = self._state, random_state(self._device)
        if self._state != before:
            self.random.add(self.current)

    def _enter(self, name: str, _: nn.Module, args: tuple, kwargs: dict) -> None:
        self.note_draws()
        if name:  # The root also stands for the code in `call=`, so it is open from the start.
            self.calls[name].append(call := Visit(name))
            self._open[-1].children.append(call)
            self._open.append(call)
            found = self._record((args, kwargs), "in")
            if floats := _floats(found):
                call.inputs = floats + [key for key in found if key not in floats]
        self._open[-1].arguments = args, kwargs

    def _exit(self, _: nn.Module, args: tuple, output: Any) -> Any:
        self.note_draws()
        found = self._record(output, "out")
        self._open.pop().outputs = _floats(found)
        if self.disturb not in found:
            return None
        # With every leaf in the memo, only the containers are copied.
        memo = {id(leaf): leaf for _, leaf in leaves(output, "")}
        return copy.deepcopy(output, memo | {id(found[self.disturb]): 2 * found[self.disturb] + 1})

    def _record(self, value: Any, side: str) -> dict[str, Tensor]:
        prefix = f"{self.current} {len(self.calls[self.current])} {side}"
        found = {key: leaf for key, leaf in leaves(value, prefix) if is_dense(leaf)}
        for key, tensor in found.items():
            if not self.gradients:
                self.tensors[key] = tensor.detach().clone()
            elif tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                tensor.register_hook(partial(self.tensors.__setitem__, key))
        return found


def _floats(tensors: dict[str, Tensor]) -> list[str]:
    return [key for key, tensor in tensors.items() if tensor.is_floating_point()]
