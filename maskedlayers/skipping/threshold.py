"""From which size on a batch is worth packing.

A GPU that waits for its launches is only slowed down by packing. So a layer packs only if its
padded batch would take the device longer than a packed one takes the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# These figures are fitted to BERT and Qwen3 on an H100.
_HOST_SECONDS = 2e-3  # To launch one packed layer.
_HALF_FLOPS = 650e12  # The rate of matrix products in half precision. TF32 has half of it.
_FLOAT32_FLOPS = 40e12
_SECONDS_PER_FEATURE = 45e-12  # For all else that a layer does with one number of its input.
_H100_MULTIPROCESSORS = 132
_OTHER_DEVICE_SHARE = 0.05  # Of an H100's speed, for an accelerator without CUDA. It is a guess.


class _Speed(NamedTuple):
    """That of one multiprocessor, as a share of an H100's. It follows from published rates."""

    half: float
    """In half precision or TF32."""
    float32: float


_ROCM = _Speed(0.5, 1)
_BEFORE_AMPERE = _Speed(0.25, 0.5)
_A100 = _Speed(0.5, 0.5)
_BY_GENERATION = {9: _Speed(1, 1), 10: _Speed(2, 1)}
_CONSUMER = _Speed(0.25, 1)  # An RTX card, and its relatives such as the A10 and the L4.


def is_worth_packing(x: Tensor) -> bool:
    """Whether layers with this input, (batch, time, dim), keep their device busy."""
    if x.is_cpu:
        return True
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    if x.is_cuda:
        rate, share = _on_cuda(x.device, dtype)
    else:
        rate, share = _HALF_FLOPS if dtype.itemsize <= 2 else _FLOAT32_FLOPS, _OTHER_DEVICE_SHARE
    weights = 12 * x.shape[-1] ** 2  # As in BERT's layer. Real ones may be sharded or quantized.
    seconds = 2 * weights * x.shape[:-1].numel() / rate + x.shape.numel() * _SECONDS_PER_FEATURE
    return seconds / share >= _HOST_SECONDS


def _on_cuda(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """An H100's rate for such products, and this GPU's share of its speed."""
    gpu = torch.cuda.get_device_properties(device)
    size, speed = gpu.multi_processor_count / _H100_MULTIPROCESSORS, _speed_of(gpu.major, gpu.minor)
    has_new_formats = speed is not _BEFORE_AMPERE  # Those are bfloat16 and TF32.
    if dtype == torch.float16 or (dtype == torch.bfloat16 and has_new_formats):
        return _HALF_FLOPS, size * speed.half
    if has_new_formats and getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32":
        return _HALF_FLOPS / 2, size * speed.half
    return _FLOAT32_FLOPS, size * speed.float32


def _speed_of(major: int, minor: int) -> _Speed:
    """From the compute capability. ROCm comes first, as an MI300 says 9.4."""
    if torch.version.hip:
        return _ROCM
    if major < 8:
        return _BEFORE_AMPERE
    return _A100 if (major, minor) == (8, 0) else _BY_GENERATION.get(major, _CONSUMER)
