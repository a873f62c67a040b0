"""A CPU stand-in for torch's FlashAttention operator, which refuses what CUDA's kernel does."""

from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from maskedlayers.core.attention import flash


class Arguments(NamedTuple):
    """What both passes are told, besides the tensors that have gradients."""

    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    dropout: float
    is_causal: bool


def _check(q, k, v, given):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert q.shape[2] <= 192 or (q.shape[2] > 224 and given.dropout == 0)
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and 0 <= given.dropout < 1
    assert 1 < len(given.query_offsets) == len(given.key_offsets) <= 65_536
    for offsets, tokens, most in zip(given[:2], (q, k), given[2:4], strict=True):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and type(most) is int
        assert (offsets[0], offsets[-1]) == (
            0,
            len(tokens),
        )  # Any further tokens would get garbage.
        assert 0 <= offsets.diff().min() <= offsets.diff().max() <= most
    if given.most_queries == 1 and q.shape[1] != k.shape[1]:  # It reshapes q by their count.
        assert given.query_offsets.diff().all()


def _sequences(q, k, v, given, seed, scale, left, right):
    """Each one's slices, its queries, keys and values for each head, its weights and dropout."""
    group, right = q.shape[1] // k.shape[1], 0 if given.is_causal else right
    edges = pairwise(given.query_offsets.tolist()), pairwise(given.key_offsets.tolist())
    generator = torch.Generator().manual_seed(seed)
    for asking, asked in ((slice(*a), slice(*b)) for a, b in zip(*edges, strict=True)):
        queries = q[asking].float().transpose(0, 1)
        keys, values = (
            x[asked].float().repeat_interleave(group, 1).transpose(0, 1) for x in (k, v)
        )
        count, total = queries.shape[1], keys.shape[1]
        ahead = torch.arange(total) - torch.arange(total - count, total)[:, None]  # Bottom right.
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        weights = (scale * queries @ keys.mT).masked_fill(~seen, -torch.inf).softmax(2)
        kept = torch.rand(weights.shape, generator=generator) >= given.dropout
        yield asking, asked, queries, keys, values, weights, kept / (1 - given.dropout)


def _options(q, scale=None, window_size_left=None, window_size_right=None, **unused):
    assert all(each is None for each in unused.values())
    sides = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return scale or q.shape[2] ** -0.5, *sides


class _Kernel:
    def __init__(self):
        self.rates = {0: 0.0}  # That of each random state which the forward pass has handed out.

    def forward(self, q, k, v, *rest, **options):
        given = Arguments(*rest[:6])
        _check(q, k, v, given)
        seed = int(torch.randint(1, 2**62, ())) if given.dropout else 0
        self.rates[seed] = given.dropout
        out = torch.full_like(q, torch.nan)
        sequences = _sequences(q, k, v, given, seed, *_options(q, **options))
        for asking, *_, values, weights, kept in sequences:
            out[asking] = ((weights * kept) @ values).transpose(0, 1)
        state = torch.tensor([seed, 0], dtype=torch.uint64)
        return out, torch.zeros(q.shape[1], len(q)), state, state.new_zeros(()), q.new_empty(0)

    def backward(self, gradient, q, k, v, out, _lse, *rest, **options):
        given, seed = Arguments(*rest[:6]), rest[6].tolist()[0]
        _check(q, k, v, given)
        assert gradient.dtype == q.dtype
        assert self.rates[seed] == given.dropout  # Both passes have one rate and one random state.
        options, found = _options(q, **options), [torch.full_like(x, torch.nan) for x in (q, k, v)]
        sequences = _sequences(q, k, v, given, seed, *options)
        for asking, asked, queries, keys, values, weights, kept in sequences:
            of_out = gradient[asking].float().transpose(0, 1)
            of_weights = (of_out @ values.mT) * kept
            of_scores = options[0] * weights * (of_weights - (weights * of_weights).sum(2, True))
            found[0][asking] = (of_scores @ keys).transpose(0, 1)
            of_keys, of_values = of_scores.mT @ queries, (weights * kept).mT @ of_out
            for total, each in zip(found[1:], (of_keys, of_values), strict=True):
                heads = k.shape[1], q.shape[1] // k.shape[1]
                total[asked] = each.unflatten(0, heads).sum(1).transpose(0, 1)
        return tuple(found)


@contextmanager
def standing_in(dispatch_key="CPU", adapt=lambda kernel: kernel):
    """A device has FlashAttention while the user's switch is on. `adapt` moves it off the CPU."""
    kernel, library = _Kernel(), torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", adapt(kernel.forward), dispatch_key)
    library.impl("_flash_attention_backward", adapt(kernel.backward), dispatch_key)
    try:
        with mock.patch.object(flash, "_has_kernel", _has_kernel):
            yield
    finally:
        library._destroy()


def _has_kernel(device):
    return True
