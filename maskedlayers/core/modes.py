"""How torch is running us, and so whether Python may read a tensor's values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# Tests turn this off, to run on a CPU what an accelerator runs.
READS_THE_CPU = True

COMPILES_UNKNOWN_SIZES = torch.__version__ >= "2.13"


def is_traced() -> bool:
    """Whether this thread records a graph, so that a branch on a size would be baked into it."""
    if not torch.compiler.is_compiling():
        return torch._C._is_tracing()
    # is_compiling() is true in every thread while any one compiles. The fake mode is our own.
    return torch.compiler.is_dynamo_compiling() or torch._guards.detect_fake_mode() is not None


def is_exported() -> bool:
    """Whether that graph is to run on its own, away from `torch.compile` and this package."""
    return is_traced() and not torch.compiler.is_dynamo_compiling()


def is_eager() -> bool:
    """Whether tensors are what they seem: not traced, and not under `torch.func`."""
    return not is_traced() and not torch._C._are_functorch_transforms_active()


def has_values(x: Tensor) -> bool:
    """Whether Python can read `x` at all."""
    return is_eager() and type(x) is Tensor and not x.is_meta


def is_readable(x: Tensor) -> bool:
    """Whether Python can read `x` without waiting for a device."""
    return x.is_cpu and READS_THE_CPU and has_values(x)


def can_skip(mask: Tensor) -> bool:
    """Whether a tensor mask is to be read, in Python or inside a compiled graph."""
    if not torch.compiler.is_dynamo_compiling():
        return is_readable(mask)
    # A strict export also runs through the compiler, and must not hold our operators.
    plain = COMPILES_UNKNOWN_SIZES and not torch.compiler.is_exporting()
    transformed = torch._C._are_functorch_transforms_active()
    return plain and not transformed and mask.is_cpu and READS_THE_CPU


def is_hooked(module: nn.Module) -> bool:
    """Whether somebody else looks at this module's inputs and outputs."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, behind a graph break if it is being compiled."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function


def eager_operator(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that reads values into an operator, which a compiled graph calls as it is."""
    # A CUDA graph would replay what the function did on the first values that it saw.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    options: dict[str, Any] = {} if unsafe is None else {"tags": (unsafe,)}
    return torch.library.custom_op(f"maskedlayers::{name}", mutates_args=(), **options)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor from the host to `device`, without waiting where that is safe."""
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))
