"""FlashAttention, which takes a list of tokens as it is, with no gathering and no mask."""

from array import array
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.attention.scoring import Scoring
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.runtime.internals import (
    compiled_as_constant,
    flash_attention,
    is_transformed,
)
from maskedlayers.core.runtime.modes import TORCH_VERSION, has_values, is_exported

MOST_ROWS = 65_535
"""CUDA's attention kernels take no more sequences in one call."""
_HALF = (torch.float16, torch.bfloat16)
_LEAST_WIDTH = 2  # The kernel takes a width of one for a decoding step, which has no empty rows.
_FIRST_TORCH = (2, 11)  # The oldest release on which the operator has been checked on a GPU.


def has_flash(x: Tensor) -> bool:
    """Whether the kernel takes heads like these, and the user has not turned it off."""
    if not (_has_kernel(x.device) and _is_switched_on()) or x.shape[-1] % 8 or x.shape[-1] > 256:
        return False
    return _kernel_dtype(x) in _HALF


def suits_flash(v: Tensor, queries: Sequences, keys: Sequences, scoring: Scoring) -> bool:
    if not (has_flash(v) and _takes_options(v.shape[-1], scoring)):
        return False
    if queries.has_stand_ins or keys.has_stand_ins:
        return _suits_a_bound(queries) and _suits_a_bound(keys)
    if not has_values(v) or not queries.size or queries.count > MOST_ROWS:
        return False
    # A query without keys is left to the buckets.
    sizes = () if keys is queries else zip(queries.tolist(), keys.tolist(), strict=True)
    return all(asked or not asking for asking, asked in sizes)


def _suits_a_bound(sequences: Sequences) -> bool:
    """Whether `_bounded_offsets` can describe them. An exported graph is to run on any device."""
    if sequences.lists_all_padding or is_exported() or is_transformed():
        return False
    return (
        sequences.width >= _LEAST_WIDTH and sequences.size > 0 and 2 * sequences.count <= MOST_ROWS
    )


def _takes_options(head_dim: int, scoring: Scoring) -> bool:
    if TORCH_VERSION < _FIRST_TORCH or scoring.bias is not None or scoring.dropout == 1:
        return False
    if scoring.dropout and _is_replaced():
        return False
    # Consumer GPUs have no backward pass for heads of 193 to 224, nor for wider ones with dropout.
    return head_dim <= 192 or (head_dim > 224 and not scoring.dropout)


def attend_with_flash(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, scoring: Scoring
) -> Tensor:
    """On (tokens, heads, head_dim), if it `suits_flash`."""
    describe = _bounded_offsets if queries.is_bounded or keys.is_bounded else _offsets
    query_offsets, most_queries = describe(queries)
    key_offsets, most_keys = (query_offsets, most_queries) if keys is queries else describe(keys)
    reach = -1 if scoring.window is None else min(scoring.window, most_keys) - 1
    dtype = _kernel_dtype(v)
    return flash_attention(
        [(x if x.dtype == dtype else x.to(dtype)).contiguous() for x in (q, k, v)],
        (query_offsets, key_offsets),
        (most_queries, most_keys),
        dropout=scoring.dropout,
        scale=scoring.scale,
        window=(reach, 0 if scoring.causal else reach),
    )


def _offsets(sequences: Sequences) -> tuple[Tensor, int]:
    """Where each sequence starts and ends, and a length that none of them exceeds."""

    def make() -> tuple[Tensor, int]:
        lengths = sequences.tolist()
        offsets = torch.frombuffer(array("i", accumulate(lengths, initial=0)), dtype=torch.int32)
        return sequences.put(offsets), max(_LEAST_WIDTH, *lengths)

    return sequences.memo("offsets", make)


def _bounded_offsets(sequences: Sequences) -> tuple[Tensor, int]:
    """`_offsets`, worked out on the device.

    The kernel leaves garbage past the last offset, in the gradients too. So each sequence has a
    spare one, and the spare ones cover the stand-ins.
    """

    def make() -> Tensor:
        own = sequences.device_lengths
        lengths = torch.cat([own, torch.full_like(own, sequences.width)])
        return F.pad(lengths.cumsum(0).clamp(max=sequences.size), (1, 0)).int()

    return sequences.memo("bounded offsets", make), sequences.width


def _kernel_dtype(x: Tensor) -> torch.dtype:
    """Autocast has no rule for the operator, so it is for us to lower float32."""
    if x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


@compiled_as_constant
def _has_kernel(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    built = torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)


@compiled_as_constant
def _is_switched_on() -> bool:
    return torch.backends.cuda.flash_sdp_enabled()


@compiled_as_constant
def _is_replaced() -> bool:
    """Whether the user has activated FlashAttention 3 or 4, which have no dropout."""
    return torch.nn.attention.current_flash_attention_impl() is not None
