"""How torch is running us, and so whether Python may read a tensor's values.

This is the only file that uses private names of torch or Python. Each says why no public one will
do. Those that only a compiler needs are looked up when it runs, so eager use does not need them.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

# torch has no public way to map over the tuples, dicts and model outputs that users return.
from torch.utils import _pytree as pytree  # noqa: F401

F = TypeVar("F", bound=Callable[..., Any])

# As a string, the version of a nightly or a release candidate sorts before its release.
COMPILES_UNKNOWN_SIZES = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 13)

# The class that `torch.compile` wraps a module in has no public name, and nor has its package.
COMPILER = "torch._dynamo"

# The batch norms, lazy and synchronised ones included, have no public base class.
BatchNorm = nn.modules.batchnorm._BatchNorm

# These devices record a graph, which reading a value would cut short.
_LAZY_DEVICES = ("xla", "lazy")

# MPS reads the source of an upload later and does not keep it alive, so we keep the latest ones.
_uploaded: deque[Tensor] = deque(maxlen=256)


def is_traced() -> bool:
    """Whether this thread records a graph, so that a branch on a size would be baked into it."""
    if not torch.compiler.is_compiling():
        return torch._C._is_tracing()  # Each layer asks, and torch.jit.is_tracing is slow.
    # is_compiling() is true in every thread while any one compiles. Only the fake mode is our own.
    return torch.compiler.is_dynamo_compiling() or torch._guards.detect_fake_mode() is not None


def is_exported() -> bool:
    """Whether that graph is to run on its own, away from `torch.compile` and this package."""
    return is_traced() and not torch.compiler.is_dynamo_compiling()


def is_transformed() -> bool:
    """Whether we run under `torch.func`, which has no public test."""
    return torch._C._are_functorch_transforms_active()


def is_eager() -> bool:
    """Whether tensors are what they seem: not traced, and not under `torch.func`."""
    return not is_traced() and not is_transformed()


def is_in_backward() -> bool:
    """Whether checkpointing is running a forward pass again, which it does not announce."""
    return not is_traced() and torch._C._current_graph_task_id() != -1


def has_values(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor that holds numbers."""
    return type(x) is Tensor and not x.is_meta and is_eager()


def is_readable(x: Tensor) -> bool:
    """Whether Python can read `x` without waiting for a device."""
    return x.is_cpu and has_values(x)


def can_wait_for(x: Tensor) -> bool:
    """Whether Python may read `x`, if need be by waiting for its device."""
    if not has_values(x) or (kind := x.device.type) in _LAZY_DEVICES:
        return False
    capturing = getattr(torch.get_device_module(kind), "is_current_stream_capturing", None)
    return capturing is None or not capturing()


def can_skip(mask: Tensor) -> bool:
    """Whether a tensor mask is to be read, in Python or inside a graph compiled for the CPU."""
    if not torch.compiler.is_dynamo_compiling():
        return can_wait_for(mask)
    # A strict export also runs through the compiler, and must not hold our operators.
    plain = COMPILES_UNKNOWN_SIZES and not torch.compiler.is_exporting()
    return plain and not is_transformed() and mask.is_cpu


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. From the host this does not wait, so never write to them afterwards."""
    if not values.is_cpu or device.type == "cpu":
        return values.to(device)
    if is_eager():
        _uploaded.append(values)
    return values.to(device, non_blocking=True)


def is_hooked(module: nn.Module) -> bool:
    """Whether somebody else looks at this module's inputs and outputs. torch lists no hooks."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or ("forward" in module.__dict__ and "_orig_mod" not in module._modules)  # Not compile's.
    )


@contextmanager
def beneath_other_modes(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """`with mode:`, but the modes that are already on see each call first."""
    pop, push = torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack
    others = [pop() for _ in range(torch._C._len_torch_function_stack())][::-1]
    for each in (mode, *others):
        push(each)
    try:
        yield
    finally:
        for each in [pop() for _ in (mode, *others)][-2::-1]:
            push(each)


def inference_mode() -> Any:
    """`torch.inference_mode()`, which Ctrl-C cannot leave half entered, as it runs no Python."""
    return torch._C._InferenceMode(True)


def uncompiled(function: F) -> F:
    """`function`, behind a graph break if it is being compiled."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function


def with_own_code(function: Any, name: str) -> Any:
    """A copy of `function`. The compiler allows each code object only a few graphs."""
    code = function.__code__.replace(co_name=name)
    return FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)


def compiled_as_constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def eager_operator(name: str, schema: str | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that reads values into an operator, which a compiled graph calls as it is."""
    # A CUDA graph would replay what the function did on the first values that it saw.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    options: dict[str, Any] = {} if unsafe is None else {"tags": (unsafe,)}
    name = f"maskedlayers::{name}"
    return torch.library.custom_op(name, mutates_args=(), schema=schema, **options)


def unknown_size() -> int:
    """A size that depends on values. The public `new_dynamic_size` needs `fullgraph=True`."""
    from torch._library.fake_impl import allocate_size

    return allocate_size(torch.library.get_ctx()._shape_env)


def with_more_graphs(function: Callable) -> Callable:
    """A compiled `function`, allowed the graphs that a layer needs. No public call sets the limit.

    There is one for training and one for evaluation, of each kind of batch: padded or not, and
    with one or more rows and tokens. That is a fixed number, but more than torch's 8.
    """
    config = torch._dynamo.config
    return config.patch(cache_size_limit=max(config.cache_size_limit, 64))(function)


def assume_equal(one: int, other: int) -> None:
    """Tell the compiler that two sizes are one. It ignores `assert` on sizes it does not know."""
    if torch.compiler.is_dynamo_compiling():
        torch._check(one == other)


def assert_on_device(condition: Tensor, message: str) -> None:
    """The only assertion on a value that needs no wait, and that an exported graph keeps."""
    torch._assert_async(condition, message)


def is_called_by(name: str) -> bool:
    """Whether the function that asks was called by one of this name. `inspect.stack` is slow."""
    return sys._getframe(2).f_code.co_name == name
