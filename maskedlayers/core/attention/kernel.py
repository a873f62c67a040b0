"""The attention kernel: the only caller of `scaled_dot_product_attention`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.attention.buckets import Buckets, attention_groups
from maskedlayers.core.attention.scoring import Scoring, Span, last_position
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.cache.states import Keys, grown
from maskedlayers.core.modes import eager_operator, is_readable, is_traced

# Narrow windows are computed in blocks of this many queries, so that each call is worth making.
MIN_BLOCK = 128

# The positions of the first query and of the first key, unless both are 0.
Starts = tuple[int | Tensor, int | Tensor] | None


def attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, scoring: Scoring
) -> Tensor:
    """Each sequence of `queries` attends to its own of `keys`: (tokens, heads, head_dim)."""
    if (queries.ragged or keys.ragged) and not (queries.static or keys.static):
        if not is_traced():
            return _attend_in_buckets(q, k, v, queries, keys, scoring)
        if q.is_cpu or not scoring.dropout:  # The operator can replay only the CPU's dropout.
            return _attend_in_operator(q, k, v, queries, keys, scoring)
    lengths = None if keys.full else keys.put(keys.lengths)
    rows = queries.to_rows(q), keys.to_rows(k), keys.to_rows(v)
    return queries.from_rows(attend_rows(*rows, scoring, lengths))


def attend_with_past(
    q: Tensor, queries: Sequences, kept: Keys, past: Tensor, scoring: Scoring
) -> Tensor:
    """Causal attention from a chunk that follows `past` tokens. `kept` has its keys too."""
    first_query: int | Tensor = queries.put(past)
    first_key: int | Tensor = 0 if kept.forgotten is None else queries.put(kept.forgotten)
    start, level = 0, False
    if is_readable(past) and queries.count:
        before = past.tolist()
        if kept.forgotten is None and scoring.window is not None:
            first_key = start = max(
                min(before) - scoring.window + 1, 0
            )  # The rest is out of sight.
        if min(before) == max(before) and kept.forgotten is None:
            first_query, level = before[0], queries.full
    k, v = kept.keys[:, start : kept.slots], kept.values[:, start : kept.slots]
    lengths = None if level else queries.put(grown(past, queries))
    rows = _sdpa(queries.to_rows(q), k, v, scoring, lengths, (first_query, first_key))
    return queries.from_rows(rows)


def attend_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    lengths: Tensor | None,
    starts: Starts = None,
) -> Tensor:
    """Attention on (rows, time, heads, head_dim), with finite padding after the keys' `lengths`."""
    size = None if scoring.window is None or is_traced() else max(scoring.window, MIN_BLOCK)
    if starts is not None or size is None or q.shape[1] <= size:
        return _sdpa(q, k, v, scoring, lengths, starts)

    # A block of queries sees only its own block of keys and the next on each side, so the cost
    # is linear in time. So is that of split's backward, where slicing would be quadratic.
    keys, values, out = k.split(size, dim=1), v.split(size, dim=1), []
    for i, block in enumerate(q.split(size, dim=1)):
        near = slice(max(i - 1, 0), i + 1 if scoring.causal else i + 2)
        k, v = torch.cat(keys[near], dim=1), torch.cat(values[near], dim=1)
        out.append(_sdpa(block, k, v, scoring, lengths, (i * size, near.start * size)))
    return torch.cat(out, dim=1)


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    lengths: Tensor | None,
    starts: Starts,
) -> Tensor:
    if q.dtype != v.dtype or k.dtype != v.dtype:  # Under autocast, a norm gives float32.
        q, k = q.to(v.dtype), k.to(v.dtype)
    if q.numel() == 0 or k.numel() == 0:
        # Zeros that stay in the graph: DDP waits for a gradient for every parameter.
        zero = k[:0].sum() + v[:0].sum()
        if scoring.bias is not None:
            first = torch.zeros(1, dtype=torch.long, device=q.device)
            zero = zero + scoring.biases(first, first)[:0].sum()
        return q * 0 + zero.to(q.dtype)

    plain = scoring.window is None and scoring.bias is None
    causal, mask, sees = plain and scoring.causal and starts is None, None, None
    # The only query of a decoding step comes after every key, if the rows are equally long.
    last = scoring.causal and starts is not None and q.shape[1] == 1
    if not causal and not (plain and lengths is None and (last or not scoring.causal)):
        first_query, first_key = starts or (0, 0)
        mask = scoring.mask(Span(first_query, q.shape[1]), Span(first_key, k.shape[1]), lengths, v)
    if mask is not None and not (plain and scoring.causal):
        # Kernels disagree on a query with no key. Let it see all, and then clear its output.
        if scoring.bias is None:
            mask = mask | ~mask.any(-1, keepdim=True)  # It is padding, or its context is empty.
        else:
            sees = (mask != -torch.inf).any(-1, keepdim=True)
            mask = torch.where(sees, mask, 0)
    if mask is not None and is_traced():  # ONNX Runtime does not broadcast over the queries.
        mask = mask.expand(-1, -1, q.shape[1], -1)

    grouped = bool(q.shape[2] != k.shape[2])
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, scoring.dropout, causal, scale=scoring.scale, enable_gqa=grouped
    )
    return (out if sees is None else torch.where(sees, out, 0)).transpose(1, 2)


def _attend_in_buckets(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, scoring: Scoring
) -> Tensor:
    if not queries.count:
        return _sdpa(q[None], k[None], v[None], scoring, None, None)[0]
    dim = q.shape[1] * q.shape[2]
    reach = keys.width if scoring.window is None else 3 * max(scoring.window, MIN_BLOCK)

    def plan() -> tuple[Buckets, Buckets]:
        groups = attention_groups(queries, keys, dim, reach)
        buckets = Buckets(queries, groups)
        return buckets, buckets if keys is queries else Buckets(keys, groups)

    which = None if keys is queries else tuple(keys.tolist())
    by_query, by_key = queries.remember(("buckets", dim, reach, which), plan)
    parts = zip(by_query.split(q), by_key.split(k), by_key.split(v), by_key.lengths, strict=True)
    return by_query.join([attend_rows(q, k, v, scoring, lengths) for q, k, v, lengths in parts])


# A compiled graph cannot loop over lengths, so it calls the buckets as one operator.


def _attend_in_operator(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, scoring: Scoring
) -> Tensor:
    q, k, table, seed = q.to(v.dtype), k.to(v.dtype), None, None
    if scoring.bias is not None:  # An operator cannot call back, so it gets every pair's bias.
        table = scoring.biases(_every_position(queries), _every_position(keys))
    if scoring.dropout:
        seed = torch.randint(2**62, (), device="cpu")
    options = scoring.causal, scoring.window, scoring.scale, scoring.dropout
    return _operator(q, k, v, table, queries.lengths, keys.lengths, seed, *options)


def _every_position(sequences: Sequences) -> Tensor:
    last = last_position(sequences.put(sequences.lengths))
    return torch.arange(sequences.width + 1, device=sequences.device).minimum(last)


@eager_operator("attend")
def _operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    query_lengths: Tensor,
    key_lengths: Tensor,
    seed: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    run = _eagerly(q, k, query_lengths, key_lengths, causal, window, scale, dropout)
    with _seeded(seed):
        return run(q, k, v, table).contiguous()


@eager_operator("attend_backward")
def _operator_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    query_lengths: Tensor,
    key_lengths: Tensor,
    seed: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    run = _eagerly(q, k, query_lengths, key_lengths, causal, window, scale, dropout)
    inputs = [q, k, v] if table is None else [q, k, v, table]
    with _seeded(seed):
        pull_back = torch.func.vjp(run, *inputs)[1]
    dq, dk, dv, *dtable = (each.contiguous() for each in pull_back(gradient))
    return dq, dk, dv, dtable[0] if dtable else q.new_empty(0)


def _eagerly(
    q: Tensor, k: Tensor, query_lengths: Tensor, key_lengths: Tensor, *options: Any
) -> Callable[..., Tensor]:
    """Attention as a function of q, k, v and the table of biases, with the lengths already read."""
    causal, window, scale, dropout = options

    def read(tokens: Tensor, lengths: Tensor) -> Sequences:
        sequences = Sequences(len(lengths), len(tokens), tokens.device, lengths, len(tokens))
        sequences.tolist()
        return sequences

    queries = read(q, query_lengths)
    keys = queries if key_lengths is query_lengths else read(k, key_lengths)

    def run(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        scoring = Scoring(q.shape[1], causal, window, scale, None, dropout)
        if table is not None:
            last = last_position(queries.put(query_lengths))
            scoring = scoring._replace(bias=lambda i, j: table[:, i[:, None], j], last_query=last)
        return _attend_in_buckets(q, k, v, queries, keys, scoring)

    return run


@contextmanager
def _seeded(seed: Tensor | None) -> Iterator[None]:
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(int(seed))
        yield


@_operator.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


@_operator_backward.register_fake
def _(_: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(inputs[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs[:4])


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    dq, dk, dv, dtable = _operator_backward(gradient, *saved, *ctx.options)
    return dq, dk, dv, None if saved[3] is None else dtable, *[None] * 7


_operator.register_autograd(_backward, setup_context=_save)
