"""Kinds of device, getting values to one, and giving it shapes that it has seen before."""

import torch
from torch import Tensor


def compiles_each_shape(device: torch.device) -> bool:
    """Whether it records a graph for each shape, which reading a value would cut short."""
    return device.type in ("xla", "tpu", "lazy")


def prefers_cudnn(device: torch.device) -> bool:
    """Whether SDPA in half precision goes to cuDNN. AMD's GPUs have such numbers too."""
    is_nvidias = device.type == "cuda" and not torch.version.hip
    return is_nvidias and torch.cuda.get_device_properties(device).major in (9, 10)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. From the host this does not wait, so never write to them afterwards."""
    # MPS would read the source later, and does not keep it alive until then.
    return values.to(device, non_blocking=values.is_cpu and device.type not in ("cpu", "mps"))


def recurring(size: int, least_step: int = 1, steps: int = 4) -> int:
    """`size`, rounded up to one of so many `steps` between two powers of two.

    oneDNN and cuDNN prepare and keep a kernel for each new shape. That can take longer than
    running it, and the memory that lies between the kernels is never given back.
    """
    return size + -size % max(2 ** size.bit_length() // (2 * steps), least_step)
