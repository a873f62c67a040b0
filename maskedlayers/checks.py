"""Refusing bad input, in eager mode and under torch's tracers alike."""

from typing import Any

import torch
from torch import Tensor


def is_traced() -> bool:
    """Whether a graph is being recorded, so that a branch on a size would be baked into it."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_exported() -> bool:
    """Whether that graph is to run on its own, away from `torch.compile` and this package."""
    return is_traced() and not torch.compiler.is_dynamo_compiling()


def has_values(x: Tensor) -> bool:
    """Whether Python can read `x`: not traced, not under `torch.func`, not meta or fake."""
    return (
        not is_traced()
        and not torch._C._are_functorch_transforms_active()
        and type(x) is Tensor
        and not x.is_meta
    )


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def check_sizes(minimum: int = 1, /, **sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"{name} must be an integer, got {size!r}")
        if size < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {size}")


def check_features(x: Tensor, dim: int | None = None, name: str = "x") -> None:
    """Refuse anything but floats of shape (batch, time, dim)."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(
            f"{name} must be a floating-point tensor (batch, time, dim), got {describe(x)}. "
            "Batch a list with pad_batch, and send token ids through a TokenEmbedding first."
        )
    if x.ndim != 3:
        raise ValueError(
            f"{name} must be (batch, time, dim), got shape {tuple(x.shape)}. "
            f"Use {name}[None] for a single sequence, or {name}[..., None] for a single feature."
        )
    if dim is not None and x.shape[-1] != dim:
        raise ValueError(
            f"{name} must be (batch, time, {dim}), got shape {tuple(x.shape)}. "
            f"Put the features last, or build the layer for a width of {x.shape[-1]}."
        )


def check_tokens(tokens: Tensor) -> None:
    """Refuse anything but integers of shape (batch, time)."""
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise TypeError(
            f"tokens must be an integer tensor of ids, got {describe(tokens)}. "
            "Batch lists of ids with pad_batch; give torchinfo dtypes=[torch.long]."
        )
    if tokens.ndim != 2:
        raise ValueError(
            f"tokens must be (batch, time), got shape {tuple(tokens.shape)}. "
            "Use tokens[None] for a single sequence."
        )


def check_ids(ids: Tensor, vocab_size: int, fix: str) -> Tensor:
    """`ids` as int64, once they are known to be in the vocabulary."""
    ids = ids.long()
    if not ids.is_cpu:  # Reading them would wait for the device, whose kernels assert this anyway.
        return ids
    message = f"real token ids must be from 0 to {vocab_size - 1} (got {{}}). {fix}"
    return check_values(ids, (ids >= 0) & (ids < vocab_size), message)


def check_values(values: Tensor, valid: Tensor, message: str) -> Tensor:
    """Raise `message` unless all of `valid` holds; its " (got {})" shows the largest offender.

    Go on with the returned tensor, or a compiler may drop the check as dead code.
    """
    if has_values(valid):
        _raise_unless(values, valid, message)
        return values
    if is_exported():
        torch._assert_async(valid.all(), message.replace(" (got {})", ""))
        return values
    # Under Inductor a failing assertion can abort the process, but an operator raises cleanly.
    return _checked(values, valid, message)


def _raise_unless(values: Tensor, valid: Tensor, message: str) -> None:
    if not valid.all():
        raise ValueError(message.format(max(values[~valid].tolist())))


@torch.library.custom_op("maskedlayers::checked", mutates_args=())
def _checked(values: Tensor, valid: Tensor, message: str) -> Tensor:
    _raise_unless(values, valid, message)
    return values.clone()


@_checked.register_fake
def _(values: Tensor, valid: Tensor, message: str) -> Tensor:
    return torch.empty_like(values)


@_checked.register_vmap
def _(_info: Any, axes: Any, values: Tensor, valid: Tensor, message: str) -> tuple[Tensor, int]:
    return _checked(values, valid.movedim(axes[1], axes[0]), message), axes[0]
