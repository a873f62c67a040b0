"""Refusing bad input, in eager mode and under torch's tracers alike."""

from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from maskedlayers.core.runtime.compiling import eager_operator
from maskedlayers.core.runtime.internals import assert_on_device, is_jit_tracing, is_transformed
from maskedlayers.core.runtime.modes import can_wait_for, is_exported, is_readable


def describe(value: object) -> str:
    if isinstance(value, Tensor) and not value.is_nested:
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def check_sizes(minimum: int = 1, /, **sizes: int) -> None:
    for name, size in sizes.items():
        is_float = isinstance(size, Tensor) and size.is_floating_point()
        if isinstance(size, bool) or is_float or not hasattr(size, "__index__"):
            raise TypeError(f"{name} must be an integer, got {size!r}")
        if size < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {size}")


def check_fill(value: Any, x: Tensor | None) -> None:
    """Refuse a `value` that cannot stand in the padding of `x`."""
    if not isinstance(value, Real):
        raise TypeError(f"value must be a number, got {value!r}. Any will do: the mask hides it.")
    if x is not None and x.dtype == torch.uint8 and value < 0:  # torch would make -100 into 156.
        raise ValueError(f"value={value} does not fit in uint8. Convert the ids with .long().")


def check_batch(x: Tensor, name: str = "the input") -> None:
    """Refuse anything but an ordinary tensor of shape (batch, time, ...)."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(x)}. Batch it with pad_batch.")
    if x.is_nested or x.ndim < 2:
        _refuse_shape(x, name, "(batch, time, ...)", "Use x[None] for a single sequence.")


def _refuse_shape(x: Tensor, name: str, axes: str, fix: str) -> NoReturn:
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor. Use `x, mask = pad_batch(x.unbind())`.")
    raise ValueError(f"{name} must be {axes}, got shape {tuple(x.shape)}. {fix}")


def check_features(x: Tensor, dim: int | None = None, name: str = "x") -> None:
    """Refuse anything but floats of shape (batch, time, dim)."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(
            f"{name} must be a floating-point tensor (batch, time, dim), got {describe(x)}. "
            "Batch a list with pad_batch, and send token ids through a TokenEmbedding first."
        )
    if x.is_nested or x.ndim != 3:
        fix = f"Use {name}[None] for a single sequence, or {name}[..., None] for a single feature."
        _refuse_shape(x, name, "(batch, time, dim)", fix)
    if dim is not None and x.shape[-1] != dim:
        fix = f"Put the features last, or build the layer for a width of {x.shape[-1]}."
        _refuse_shape(x, name, f"(batch, time, {dim})", fix)


def check_tokens(tokens: Tensor, name: str = "tokens") -> None:
    """Refuse anything but integers of shape (batch, time)."""
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise TypeError(
            f"{name} must be an integer tensor of ids, got {describe(tokens)}. "
            "Batch lists of ids with pad_batch; give torchinfo dtypes=[torch.long]."
        )
    if tokens.is_nested or tokens.ndim != 2:
        _refuse_shape(tokens, name, "(batch, time)", f"Use {name}[None] for a single sequence.")


def check_tensor(mask: Any, name: str) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"{name} must be a tensor, got {describe(mask)}. "
            "Make one with torch.as_tensor, pad_batch or lengths_to_mask."
        )
    return mask


def as_bool(mask: Any, name: str = "mask", wait: bool = True) -> Tensor:
    """A 0/1 tensor of any shape and dtype as bool."""
    if check_tensor(mask, name).dtype == torch.bool:
        return mask
    message = (
        f"{name} must hold only 1 for real and 0 for padding (got {{}}). "
        "For an additive mask pass `mask == 0`; for token ids, `tokens != pad_id`; "
        "for document ids, `Layout(ids != 0, documents=ids)`."
    )
    return check_values(mask.detach(), (mask == 0) | (mask == 1), message, wait) == 1


def check_mask(mask: Any, x: Tensor | None = None, name: str = "mask", wait: bool = True) -> Tensor:
    """A tensor mask as bool, once it is known to be (batch, time), and to suit `x` if given."""
    if x is not None and isinstance(mask, Tensor):
        check_fit(mask.shape, mask.device, x, name)
    mask = as_bool(mask, name, wait)
    if mask.ndim != 2:
        _refuse_shape(mask, name, "(batch, time)", f"Use {name}[None] for a single sequence.")
    return mask


def check_wide_mask(mask: Any, x: Tensor) -> Tensor | None:
    """A mask of more than two axes, and of fewer than `x`, as bool. None for any other mask."""
    if not isinstance(mask, Tensor) or not 2 < mask.ndim < x.ndim:
        return None
    if x.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"the shape of x, {tuple(x.shape)}, must start with that of its mask; got shape "
            f"{tuple(mask.shape)}. The mask's last axis is that of time."
        )
    return as_bool(mask)


def check_fit(shape: tuple[int, ...], device: torch.device, x: Tensor, name: str) -> None:
    """Refuse a mask or a layout of another shape or device than `x`."""
    if x.shape[:2] != shape:
        batch, time = x.shape[:2]
        fix = "Give one entry per token, with the batch first; lengths_to_mask converts lengths."
        if time > 1 and tuple(shape[-2:]) == (time, time):
            fix = (
                "A mask only marks padding. For a block-diagonal one, pass "
                "`Layout(mask, documents=ids)`. Do not pass a causal one: causality is built in "
                "to CausalSelfAttention, DecoderBlock and GPT. Other patterns go in pair_mask=."
            )
        elif len(shape) == 2 and shape[0] > batch and shape[1] == time:
            fix += " DataParallel and accelerate cannot split or join a Layout: give them a tensor."
        elif len(shape) == 2 and shape[0] == batch:
            fix = (
                "Give one entry per token. With a cache, the mask covers only the new tokens. "
                "After a layer that changes the length, use its output_mask(mask)."
            )
        raise ValueError(
            f"{name} must be (batch, time) = {(batch, time)}, got shape {tuple(shape)}. {fix}"
        )
    if device != x.device:
        raise ValueError(
            f"{name} is on {device} but the input is on {x.device}. "
            f"Move it with {name}.to('{x.device}')."
        )


def check_pair(name: str, x: Tensor, other: str, y: Tensor, fix: str) -> None:
    """Refuse two inputs that differ in batch, time or device."""
    if x.shape[:2] != y.shape[:2] or x.device != y.device:
        raise ValueError(
            f"{name} {tuple(x.shape)} on {x.device} do not match {other} {tuple(y.shape)} on "
            f"{y.device}. {fix}"
        )


def check_pairs(name: str, values: Any, shape: tuple[int, int], device: torch.device) -> None:
    """Refuse anything but a value for each pair of slots in a row, for a batch of this `shape`."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor (batch, time, time, ...), got {describe(values)}")
    if values.shape[:3] != (*shape, shape[1]):
        raise ValueError(
            f"the shape of {name} must start with (batch, time, time) = {(*shape, shape[1])}; got "
            f"{describe(values)}. Pad both time axes as you do x. If the heads come first, put "
            "them last with permute(0, 2, 3, 1). Give one matrix to all rows with expand."
        )
    if values.device != device:
        raise ValueError(f"{name} is on {values.device}; move it to {device}, with x")


def check_ids(ids: Tensor, vocab_size: int, fix: str) -> Tensor:
    """`ids` as int64, such that one outside the vocabulary cannot go unnoticed."""
    ids = ids.long()
    if not ids.is_cpu:
        # Reading would wait for the device. Its kernels catch an id past the end, but not -100.
        return ids.masked_fill(ids < 0, vocab_size)
    message = f"real token ids must be from 0 to {vocab_size - 1} (got {{}}). {fix}"
    if is_readable(ids) and torch.equal(ids, ids.clamp(0, vocab_size - 1)):
        return ids
    return check_values(ids, (ids >= 0) & (ids < vocab_size), message)


def refuse_frequency_scaling(part: object) -> None:
    if getattr(part, "scale_grad_by_freq", False):
        raise TypeError("scale_grad_by_freq=True mixes the sequences' gradients. Turn it off.")


def refuse_old_exporter() -> None:
    """It fixes some sizes without a word, and so writes files that fail at other ones."""
    if is_exported() and is_jit_tracing() and torch.onnx.is_in_onnx_export():
        raise TypeError("export these layers to ONNX with torch.onnx.export(..., dynamo=True)")


def check_values(values: Tensor, valid: Tensor, message: str, wait: bool = True) -> Tensor:
    """Raise `message` unless all of `valid` holds; its " (got {})" shows the largest offender.

    Go on with the returned tensor, or a compiler may drop the check as dead code. Unless it may
    `wait`, an accelerator fails an assertion instead.
    """
    if is_readable(valid) or (wait and can_wait_for(valid)):
        _raise_unless(values, valid, message)
        return values
    if is_exported() or not (valid.is_cpu or is_transformed()):
        assert_on_device(valid.all(), message.replace(" (got {})", ""))
        # ONNX drops assertions, but fails on an index that is out of range.
        offenders = (~valid).long().sum().reshape(1)
        return values + values.new_zeros(1).index_select(0, offenders)[0]
    # Under Inductor a failing assertion can abort the process, but an operator raises cleanly.
    return _checked(values, valid, message)


def _raise_unless(values: Tensor, valid: Tensor, message: str) -> None:
    if not valid.all():
        raise ValueError(message.format(max(values[~valid].tolist())))


@eager_operator("checked")
def _checked(values: Tensor, valid: Tensor, message: str) -> Tensor:
    _raise_unless(values, valid, message)
    return values.clone()


_checked.register_fake(lambda values, valid, message: torch.empty_like(values))


@_checked.register_vmap
def _(_info: Any, axes: Any, values: Tensor, valid: Tensor, message: str) -> tuple[Tensor, int]:
    return _checked(values, valid.movedim(axes[1], axes[0]), message), axes[0]
