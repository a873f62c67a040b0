"""Following a leak down the module tree to the first submodule that shows it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

# Whether a tensor shows the leak, given its twin from the other run. None: its layout is unknown.
Judge = Callable[[Tensor, Tensor], bool | None]


@dataclass
class Call:
    """One call of a submodule: the first tensor in, the first one out, and the calls it made."""

    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    children: list["Call"] = field(default_factory=list)


def first_tensor(value: Any) -> Tensor | None:
    """The main result of a call, whether it is bare or in a tuple, a dict or a dataclass."""
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "__dataclass_fields__"):
        value = vars(value)
    items = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, Mapping | tuple | list):
        return next((t for item in items if (t := first_tensor(item)) is not None), None)
    return None


class Trace:
    """Records one run's calls: the tensors, or with `gradients` what backward later gives them."""

    def __init__(self, watched: Tensor, *, gradients: bool = False) -> None:
        self.root, self.gradients = Call(""), gradients
        self.masks = [watched]
        self._open = [self.root]

    def attach(self, module: nn.Module) -> None:
        for name, part in module.named_modules():
            if name and not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                part.register_forward_hook(self._exit)

    def views(self, tensor: Tensor, *, padding: bool = False) -> dict[Any, Tensor]:
        """The real (or padded) entries of a tensor, for each way of reading its axes."""
        views: dict[Any, Tensor] = {}
        for index, mask in enumerate(self.masks):
            flat = tensor.shape[:1] == (mask.numel(),)
            for shaped in [tensor, *([tensor.unflatten(0, mask.shape)] if flat else [])]:
                for axes, real in _readings(shaped, mask):
                    views[index, axes] = shaped.masked_select(~real if padding else real)
        rows = self.masks[0].any(1)
        if tensor.shape[:1] == rows.shape and sum(size > 1 for size in tensor.shape[1:]) <= 1:
            views["pooled"] = tensor[~rows if padding else rows]
        return views

    def _enter(self, name: str, _: nn.Module, args: tuple, kwargs: dict) -> None:
        self._open[-1].children.append(Call(name))
        self._open.append(self._open[-1].children[-1])
        self._record("in", (args, kwargs))

    def _exit(self, part: Any, args: tuple, output: Any) -> None:
        self._record("out", output)
        self._open.pop()
        x, y = first_tensor(args), first_tensor(output)
        if hasattr(part, "output_mask") and x is not None and y is not None:
            known = {mask.shape: mask for mask in self.masks}
            if x.shape[:2] in known and y.shape[:2] not in known and y.ndim > 2:
                self.masks.append(part.output_mask(known[x.shape[:2]]).bool())

    def _record(self, side: str, value: Any) -> None:
        tensor, tensors = first_tensor(value), self._open[-1].tensors
        if tensor is None or tensor.is_nested or not tensor.is_floating_point():
            return
        if not self.gradients:
            tensors[side] = tensor.detach().clone()
        elif tensor.requires_grad:
            tensor.register_hook(partial(tensors.__setitem__, side))


def _readings(tensor: Tensor, mask: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Each choice of a batch axis and one or two time axes, with `mask` laid along them."""

    def lay(batch: int, time: int) -> Tensor:
        shape = [1] * tensor.ndim
        shape[batch], shape[time] = mask.shape
        return (mask if batch < time else mask.T).reshape(shape)

    for batch in (axis for axis, size in enumerate(tensor.shape) if size == mask.shape[0]):
        times = [a for a, size in enumerate(tensor.shape) if size == mask.shape[1] and a != batch]
        for time in times:
            yield (batch, time), lay(batch, time)
        if tensor.ndim > 3:  # Attention scores.
            for query, key in combinations(times, 2):
                yield (batch, query, key), lay(batch, query) & lay(batch, key)


def blame(call: Call, twin: Call, judge: Judge, *, backward: bool = False) -> tuple[str, list[str]]:
    """Within a call that leaks, the first submodule that turns a clean tensor into a leaking one.

    If a child is handed a leaking tensor, or no child leaks, the caller's own code did it. Also
    returns the children passed over because their output could not be read.
    """
    pairs = [(a, b) for a, b in zip(call.children, twin.children, strict=False) if a.name == b.name]
    unread = []
    for child, other in reversed(pairs) if backward else pairs:
        given, made = (
            judge(child.tensors[side], other.tensors[side])
            if side in child.tensors and side in other.tensors
            else False
            for side in (("out", "in") if backward else ("in", "out"))
        )
        if given:
            break
        if made:
            return blame(child, other, judge, backward=backward)
        if made is None and given is False:
            unread.append(child.name)
    return call.name, unread
