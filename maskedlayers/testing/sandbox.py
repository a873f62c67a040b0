"""Running someone's module repeatably, and leaving it as it was found."""

import copy
import random
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)  # A subclass may not let us refill it.


class Snapshot:
    """A module tree's attributes, hooks, modes, parameters and buffers.

    Unlike a deep copy, this also suits modules that hold closures, locks or cached activations.
    """

    def __init__(self, module: nn.Module) -> None:
        tensors = [*module.parameters(), *module.buffers()]
        if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
            raise ValueError("the module has lazy parameters. Run it once before checking it.")
        self._tensors = [(t, t.detach().clone(), t.requires_grad) for t in tensors]
        attributes = [vars(part) for part in module.modules()]
        held = [v for each in attributes for v in each.values() if type(v) in _CONTAINERS]
        self._containers: list[Any] = [(each, copy.copy(each)) for each in attributes + held]

    def restore(self) -> None:
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, value, requires_grad in self._tensors:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if tensor.is_sparse or not torch.equal(tensor, value):
                tensor.data.copy_(value)  # Through .data, so that a pending backward still runs.


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's, Python's and NumPy's global generators, and put them back afterwards."""
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        try:
            torch.default_generator.manual_seed(seed)
            for each in devices:
                state = torch.Generator(each).manual_seed(seed).get_state()
                torch.get_device_module(each).set_rng_state(state, each)
            random.seed(seed)
            if numpy:
                numpy.random.seed(seed)
            yield
        finally:
            random.setstate(python_state)
            if numpy:
                numpy.random.set_state(numpy_state)


class NoDropout(TorchFunctionMode):
    """Switches off torch's dropout, and nothing else that training mode does."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.multi_head_attention_forward or func is F.rrelu:
            kwargs["training"] = False
        elif func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs["dropout_p"] = 0.0
        elif func is torch.dropout or func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        return func(*args, **kwargs)


_DROPOUTS = (
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
    *(F.alpha_dropout, F.feature_alpha_dropout),
)
