"""Our calls into the private parts of torch and Python, each with why no public one will do.

Those that only a compiler needs are looked up when it runs, so eager use does not need them.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

# torch has no public way to map over the tuples, dicts and model outputs that users return.
from torch.utils import _pytree as pytree  # noqa: F401

F = TypeVar("F", bound=Callable[..., Any])

# The class that `torch.compile` wraps a module in has no public name, and nor has its package.
COMPILER = "torch._dynamo"

# FSDP, and the hooks of `replicate` and of the checkpointing that goes with it.
SHARDING = "torch.distributed.fsdp"
COMPOSABLE = "torch.distributed._composable"

# The batch norms, lazy and synchronised ones included, have no public base class.
BatchNorm = nn.modules.batchnorm._BatchNorm

# The two steps of a module's call, from before anybody could patch them.
_TORCHS_CALL = nn.Module.__call__, nn.Module._call_impl

# Every layer asks this, and `torch.jit.is_tracing` is slow. Both will go with TorchScript.
is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)

# Whether we run under `torch.func`, which has no public test.
is_transformed = torch._C._are_functorch_transforms_active


def has_fake_mode() -> bool:
    """Whether this thread is the one that traces. `is_compiling()` is true in all threads."""
    return torch._guards.detect_fake_mode() is not None


def has_graph_task() -> bool:
    """Whether a backward pass is under way, which autograd does not announce."""
    return torch._C._current_graph_task_id() != -1


# Calls a function when the backward pass that is under way has ended. It is public from torch 2.16.
after_backward = getattr(
    torch.autograd.graph, "queue_callback", torch.autograd.Variable._execution_engine.queue_callback
)


def is_batched(gradient: Tensor) -> bool:
    """Whether it stands for many, as under `is_grads_batched`, which `is_transformed` misses."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def hooks_of(module: nn.Module) -> list[Callable]:
    """The module's own hooks, forward and backward. torch has no call that lists them."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    if not (before or after or module._backward_pre_hooks or module._backward_hooks):
        return []  # As nearly always, and each call of a stack asks this of every part.
    every = before, after, module._backward_pre_hooks, module._backward_hooks
    return [hook for hooks in every for hook in hooks.values()]


def forward_hooks_without(module: nn.Module, unwanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The attributes that would leave some hooks out. Only their owner has handles to them."""
    return {
        name: OrderedDict((key, hook) for key, hook in hooks.items() if not unwanted(hook))
        for name, hooks in vars(module).items()
        if name in ("_forward_pre_hooks", "_forward_hooks")
    }


def are_calls_plain() -> bool:
    """Whether calling a module without hooks only runs its `forward`, and nobody would notice."""
    everyones = nn.modules.module
    return (nn.Module.__call__, nn.Module._call_impl) == _TORCHS_CALL and not (
        everyones._global_forward_pre_hooks
        or everyones._global_forward_hooks
        or everyones._global_backward_pre_hooks
        or everyones._global_backward_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called, which leaves no public trace."""
    return module._compiled_call_impl is not None


def inside_compile(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` has wrapped in this one, if that is what this is."""
    return module._orig_mod if "_orig_mod" in module._modules else None  # type: ignore[return-value]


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


def compiled_as_constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def unknown_size() -> int:
    """A size that depends on values. The public `new_dynamic_size` needs `fullgraph=True`."""
    from torch._library.fake_impl import allocate_size

    return allocate_size(torch.library.get_ctx()._shape_env)


def with_more_graphs(function: Callable) -> Callable:
    """A compiled `function`, allowed the graphs that a layer needs.

    There is one for training and one for evaluation, of each kind of batch: padded or not, and
    with one or more rows and tokens. That is a fixed number, but more than torch's 8.
    """
    config: Any = torch.compiler.config
    name = "recompile_limit"
    if not hasattr(config, name):  # An older torch has only the private setting.
        config, name = torch._dynamo.config, "cache_size_limit"
    return config.patch(name, max(getattr(config, name), 64))(function)


def assume_equal(one: int, other: int) -> None:
    """Tell the compiler that two sizes are one. It ignores `assert` on sizes it does not know."""
    if torch.compiler.is_dynamo_compiling():
        torch._check(one == other)


def assert_on_device(condition: Tensor, message: str) -> None:
    """The only assertion on a value that needs no wait, and that an exported graph keeps."""
    torch._assert_async(condition, message)


def flash_attention(
    qkv: list[Tensor],
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    *,
    dropout: float,
    scale: float | None,
    window: tuple[int, int],
) -> Tensor:
    """FlashAttention on lists of tokens. Each pair is for the queries and for the keys.

    `window` is how far a query sees to the left and to the right, where -1 is no limit. The public
    `varlen_attn` has no dropout, and runs Python in both passes. From torch 2.14 on, it may also
    choose cuDNN, which builds a plan for each number of tokens.
    """
    return torch.ops.aten._flash_attention_forward.default(
        *qkv,
        *offsets,
        *longest,
        dropout,
        window == (-1, 0),  # is_causal
        False,  # return_debug_mask
        scale=scale,
        window_size_left=window[0],
        window_size_right=window[1],
    )[0]


def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x` in that shape, without a copy and without being a view.

    Autograd will not notice an edit, so `x` must be new, and nothing may have saved it.
    """
    return torch.ops.aten._unsafe_view.default(x, shape)


def views_a_result(x: Tensor) -> bool:
    """Whether `x` is a view of something that autograd has computed. No public name tells."""
    return x.grad_fn is not None and x._base is not None and not x._base.is_leaf


def is_called_by(name: str) -> bool:
    """Whether the function that asks was called by one of this name. `inspect.stack` is slow."""
    return sys._getframe(2).f_code.co_name == name
