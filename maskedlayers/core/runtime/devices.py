"""Getting values to a device, and giving its libraries shapes that they have seen before."""

import torch
from torch import Tensor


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
