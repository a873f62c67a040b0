"""Ways round what `torch.compile` cannot trace."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """`function`, behind a graph break if it is being compiled."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function


def with_own_code(function: Any, name: str) -> Any:
    """A copy of `function`. The compiler allows each code object only a few graphs."""
    code, defaults = function.__code__.replace(co_name=name), function.__defaults__
    return FunctionType(code, function.__globals__, None, defaults, function.__closure__)


def eager_operator(name: str, schema: str | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that reads values into an operator, which a compiled graph calls as it is."""
    # A CUDA graph would replay what the function did on the first values that it saw.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    options: dict[str, Any] = {} if unsafe is None else {"tags": (unsafe,)}
    name = f"maskedlayers::{name}"
    return torch.library.custom_op(name, mutates_args=(), schema=schema, **options)
