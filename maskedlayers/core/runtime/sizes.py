"""Arithmetic on sizes that leaves a traced graph free to run at other sizes."""

from typing import Any

import torch
from torch import Tensor

from maskedlayers.core.runtime.modes import is_exported, is_traced


def larger(size: Any, other: Any) -> Any:
    if isinstance(size, Tensor) or isinstance(other, Tensor):  # Under torch.jit.trace.
        return torch.maximum(torch.as_tensor(size), torch.as_tensor(other))
    # In torch 2.6 export would fix the size at a plain `max`, and compile cannot trace `sym_max`.
    return torch.sym_max(size, other) if is_exported() else max(size, other)


def smaller(size: Any, other: Any) -> Any:
    if isinstance(size, Tensor) or isinstance(other, Tensor):
        return torch.minimum(torch.as_tensor(size), torch.as_tensor(other))
    return torch.sym_min(size, other) if is_exported() else min(size, other)


def is_computed(size: Any) -> bool:
    """Whether a traced graph works this size out as it runs. Looking at it would then fix it."""
    if not is_traced() or not isinstance(size, (int, torch.SymInt, Tensor)):
        return False
    from torch.fx.experimental import symbolic_shapes  # This import is slow.

    if isinstance(size, Tensor) or not hasattr(symbolic_shapes, "has_static_value"):  # torch 2.6
        return not isinstance(size, int)
    return not symbolic_shapes.has_static_value(size)
