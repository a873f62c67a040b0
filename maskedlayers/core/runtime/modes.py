"""How torch is running us, and so whether Python may read a tensor's values."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from maskedlayers.core.runtime.devices import compiles_each_shape
from maskedlayers.core.runtime.internals import (
    has_fake_mode,
    has_graph_task,
    is_jit_tracing,
    is_transformed,
)

# As a string, the version of a nightly or a release candidate sorts before its release.
TORCH_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
COMPILES_UNKNOWN_SIZES = TORCH_VERSION >= (2, 13)


def is_traced() -> bool:
    """Whether this thread records a graph, so that a branch on a size would be baked into it."""
    return (is_dynamo_compiling() or has_fake_mode()) if is_compiling() else is_jit_tracing()


def is_exported() -> bool:
    """Whether that graph is to run on its own, away from `torch.compile` and this package."""
    return is_traced() and not is_dynamo_compiling()


def is_any_export() -> bool:
    """`is_exported`, or a strict export, which runs through the compiler."""
    is_strict = COMPILES_UNKNOWN_SIZES and is_dynamo_compiling() and torch.compiler.is_exporting()
    return is_strict or is_exported()


def is_onnx_export() -> bool:
    """Whether the graph is for ONNX, by the exporter that we support."""
    return is_exported() and torch.onnx.is_in_onnx_export() and not is_jit_tracing()


def is_compiled_for_cpu(x: Tensor) -> bool:
    """Whether `torch.compile` records a graph that may hold our operators and unknown sizes."""
    if not (is_dynamo_compiling() and COMPILES_UNKNOWN_SIZES):
        return False
    return x.is_cpu and not is_any_export() and not is_transformed()


def is_eager() -> bool:
    """Whether tensors are what they seem: not traced, and not under `torch.func`."""
    return not is_traced() and not is_transformed()


def is_in_backward() -> bool:
    """Whether checkpointing is running a forward pass for the second time."""
    return not is_traced() and has_graph_task()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, which allows neither a wait nor an upload."""
    ask = getattr(torch.get_device_module(device.type), "is_current_stream_capturing", None)
    return ask is not None and ask()


def has_values(x: Tensor) -> bool:
    """Whether `x` is an ordinary tensor that holds numbers."""
    return type(x) is Tensor and not x.is_meta and is_eager()


def is_distributed(x: object) -> bool:
    """Whether `x` is a `DTensor`, whose module is slow to import."""
    return isinstance(x, Tensor) and type(x) is not Tensor and hasattr(x, "placements")


def is_readable(x: Tensor) -> bool:
    """Whether Python can read `x` without waiting for a device."""
    return x.is_cpu and type(x) is Tensor and is_eager()


def can_wait_for(x: Tensor) -> bool:
    """Whether Python may read `x`, if need be by waiting for its device."""
    return has_values(x) and not compiles_each_shape(x.device) and not is_capturing(x.device)


def can_skip(mask: Tensor) -> bool:
    """Whether a tensor mask is to be read, in Python or inside a graph compiled for the CPU."""
    return can_wait_for(mask) or is_compiled_for_cpu(mask)
