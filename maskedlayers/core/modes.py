"""How torch is running us, and so whether Python may read a tensor's values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Reading a value anywhere else waits for the device to finish its queue.
FREE_TO_READ: tuple[str, ...] = ("cpu",)

COMPILES_UNKNOWN_SIZES = torch.__version__ >= "2.13"


def is_exported() -> bool:
    """Whether this thread records a graph that is to run away from `torch.compile`."""
    if torch.compiler.is_dynamo_compiling():
        return False
    # is_compiling() is true in every thread while any one compiles. The fake mode is our own.
    exporting = torch.compiler.is_compiling() and torch._guards.detect_fake_mode() is not None
    return exporting or torch._C._is_tracing()


def is_traced() -> bool:
    """Whether a graph is being recorded, so that a branch on a size would be baked into it."""
    return torch.compiler.is_dynamo_compiling() or is_exported()


def is_eager() -> bool:
    """Whether tensors are what they seem: not traced, and not under `torch.func`."""
    return not is_traced() and not torch._C._are_functorch_transforms_active()


def has_values(x: Tensor) -> bool:
    """Whether Python can read `x` at all."""
    return is_eager() and type(x) is Tensor and not x.is_meta


def is_readable(x: Tensor) -> bool:
    """Whether Python can read `x` without waiting for a device."""
    return has_values(x) and x.device.type in FREE_TO_READ


def can_skip(mask: Tensor) -> bool:
    """Whether a tensor mask is to be read, in Python or inside a compiled graph."""
    if not torch.compiler.is_dynamo_compiling():
        return is_readable(mask)
    # A strict export also runs through the compiler, and must not hold our operators.
    plain = COMPILES_UNKNOWN_SIZES and not torch.compiler.is_exporting()
    transformed = torch._C._are_functorch_transforms_active()
    return plain and not transformed and mask.device.type in FREE_TO_READ


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, behind a graph break if it is being compiled."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function


def eager_operator(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that reads values into an operator, which a compiled graph calls as it is."""
    # A CUDA graph would replay what the function did on the first values that it saw.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    options: dict[str, Any] = {} if unsafe is None else {"tags": (unsafe,)}
    return torch.library.custom_op(f"maskedlayers::{name}", mutates_args=(), **options)
