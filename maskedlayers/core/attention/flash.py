"""FlashAttention, which takes a list of tokens as it is, with no gathering and no mask."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from maskedlayers.core.attention.scoring import Scoring
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.runtime.internals import compiled_as_constant
from maskedlayers.core.runtime.modes import TORCH_VERSION, has_values

MOST_ROWS = 65_535
"""CUDA's attention kernels take no more sequences in one call."""


def has_flash(x: Tensor) -> bool:
    """Whether the kernel takes heads like these, and the user has not turned it off."""
    if not (_has_kernel(x.device) and _is_switched_on()) or x.shape[-1] % 8 or x.shape[-1] > 256:
        return False
    return _kernel_dtype(x) in (torch.float16, torch.bfloat16)


def suits_flash(v: Tensor, queries: Sequences, keys: Sequences, scoring: Scoring) -> bool:
    if TORCH_VERSION < (2, 11) or scoring.bias is not None or scoring.dropout:
        return False
    if not (has_flash(v) and has_values(v) and queries.size and queries.count <= MOST_ROWS):
        return False
    # Empty sequences are left out, so they must be the same ones on both sides.
    return keys is queries or [*map(bool, queries.tolist())] == [*map(bool, keys.tolist())]


def attend_with_flash(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, scoring: Scoring
) -> Tensor:
    """On (tokens, heads, head_dim), if it `suits_flash`."""
    from torch.nn.attention.varlen import varlen_attn  # This import takes seconds.

    (query_offsets, most_queries), (key_offsets, most_keys) = _offsets(queries), _offsets(keys)
    reach = -1 if scoring.window is None else min(scoring.window, most_keys) - 1
    window = reach, 0 if scoring.causal else reach
    options: dict[str, Any] = {"scale": scoring.scale, "window_size": window}
    if TORCH_VERSION >= (2, 12):  # Before that, it takes grouped heads without being told.
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    q, k, v = (x.to(_kernel_dtype(v)).contiguous() for x in (q, k, v))
    out: Any = varlen_attn(q, k, v, query_offsets, key_offsets, most_queries, most_keys, **options)
    return out


def _offsets(sequences: Sequences) -> tuple[Tensor, int]:
    """Where each sequence that has tokens starts and ends, and the length of the longest."""

    def make() -> tuple[Tensor, int]:
        lengths = [length for length in sequences.tolist() if length]
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        return sequences.put(offsets), max(lengths)

    return sequences.memo("offsets", make)


def _kernel_dtype(x: Tensor) -> torch.dtype:
    """The one that SDPA would compute in. `varlen_attn` knows nothing of autocast."""
    kind = x.device.type
    lowered = x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if lowered else x.dtype


@compiled_as_constant
def _has_kernel(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    built = torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)


@compiled_as_constant
def _is_switched_on() -> bool:
    return torch.backends.cuda.flash_sdp_enabled()
