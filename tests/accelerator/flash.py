"""A CPU stand-in for the kernel beneath torch's `varlen_attn`, which refuses what CUDA's does."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from maskedlayers.core.attention import flash


def _check(q, k, v, query_offsets, key_offsets, most_queries, most_keys, dropout):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and dropout == 0
    assert 1 < len(query_offsets) == len(key_offsets) <= 65_536
    for offsets, tokens, most in ((query_offsets, q, most_queries), (key_offsets, k, most_keys)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and type(most) is int
        # Tokens past the last offset would get garbage, and so may an empty sequence.
        assert (offsets[0], offsets[-1]) == (0, len(tokens))
        assert 0 < offsets.diff().min() <= offsets.diff().max() <= most


def _sequences(q, k, v, query_offsets, key_offsets, is_causal, scale, left, right):
    """Each one's slices, its queries, keys and values for each head, and its weights."""
    group, right = q.shape[1] // k.shape[1], 0 if is_causal else right
    edges = pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist())
    for asking, asked in ((slice(*a), slice(*b)) for a, b in zip(*edges, strict=True)):
        queries = q[asking].float().transpose(0, 1)
        keys, values = (
            x[asked].float().repeat_interleave(group, 1).transpose(0, 1) for x in (k, v)
        )
        count, total = queries.shape[1], keys.shape[1]
        ahead = torch.arange(total) - torch.arange(total - count, total)[:, None]  # Bottom right.
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        weights = (scale * queries @ keys.mT).masked_fill(~seen, -torch.inf).softmax(2)
        yield asking, asked, queries, keys, values, weights


def _options(q, scale=None, window_size_left=None, window_size_right=None, **unused):
    assert all(each is None for each in unused.values())
    sides = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return scale or q.shape[2] ** -0.5, *sides


def _forward(calls, q, k, v, *rest, **options):
    _check(q, k, v, *rest[:5])
    calls.append(rest[:2])
    out = torch.full_like(q, torch.nan)
    for asking, *_, values, weights in _sequences(
        q, k, v, *rest[:2], rest[5], *_options(q, **options)
    ):
        out[asking] = (weights @ values).transpose(0, 1)
    unused = torch.zeros(2, dtype=torch.uint64)
    return out, torch.zeros(q.shape[1], len(q)), unused, unused.clone(), q.new_empty(0)


def _backward(gradient, q, k, v, out, _lse, *rest, **options):
    _check(q, k, v, *rest[:5])
    assert gradient.dtype == q.dtype
    options, found = _options(q, **options), [torch.full_like(x, torch.nan) for x in (q, k, v)]
    for asking, asked, queries, keys, values, weights in _sequences(
        q, k, v, *rest[:2], rest[5], *options
    ):
        of_out = gradient[asking].float().transpose(0, 1)
        of_weights = of_out @ values.mT
        of_scores = options[0] * weights * (of_weights - (weights * of_weights).sum(2, True))
        found[0][asking] = (of_scores @ keys).transpose(0, 1)
        for total, each in zip(
            found[1:], (of_scores.mT @ queries, weights.mT @ of_out), strict=True
        ):
            total[asked] = each.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(found)


@contextmanager
def on_the_cpu():
    """The CPU has FlashAttention while the user's switch is on. Gives each call's offsets."""
    calls, library = [], torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", lambda *a, **k: _forward(calls, *a, **k), "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    try:
        with mock.patch.object(flash, "_has_kernel", lambda device: True):
            yield calls
    finally:
        library._destroy()
