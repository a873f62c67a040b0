"""A compiled graph cannot loop over lengths, so it calls the buckets as one operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maskedlayers.core.attention.buckets import attend_in_buckets
from maskedlayers.core.attention.scoring import Scoring, last_position
from maskedlayers.core.batch.ragged import Ragged
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.runtime.compiling import eager_operator

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? table, Tensor query_lengths, Tensor key_lengths, "
    "Tensor? seed, bool causal, SymInt? window, float? scale, float dropout"
)


def attend_in_operator(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, scoring: Scoring
) -> Tensor:
    """`attend_in_buckets`. The backward pass computes it again, with the same dropout."""
    q, k, table, seed = q.to(v.dtype), k.to(v.dtype), None, None
    if scoring.bias is not None:  # An operator cannot call back, so it gets every pair's bias.
        table = scoring.biases(_every_position(queries), _every_position(keys))
    if scoring.dropout:
        seed = torch.randint(2**62, (), device="cpu")
    options = scoring.causal, scoring.window, scoring.scale, scoring.dropout
    return _operator(q, k, v, table, queries.lengths, keys.lengths, seed, *options)


def _every_position(sequences: Sequences) -> Tensor:
    last = last_position(sequences.device_lengths)
    return torch.arange(sequences.width + 1, device=sequences.device).minimum(last)


@eager_operator("attend", f"({_ARGUMENTS}) -> Tensor")
def _operator(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, *rest: Any) -> Tensor:
    return _eagerly(q, k, *rest)(q, k, v, table).contiguous()


@eager_operator("attend_backward", f"(Tensor gradient, {_ARGUMENTS}) -> Tensor[]")
def _operator_backward(gradient: Tensor, *inputs: Any) -> list[Tensor]:
    """The gradients of q, k and v, and of the table if there is one."""
    run = _eagerly(*inputs[:2], *inputs[4:])
    pull_back = torch.func.vjp(run, *(x for x in inputs[:4] if x is not None))[1]
    return [each.contiguous() for each in pull_back(gradient)]


def _eagerly(q: Tensor, k: Tensor, *rest: Any) -> Callable[..., Tensor]:
    """Attention as a function of q, k, v and the table of biases, with the lengths already read."""
    query_lengths, key_lengths, seed, causal, window, scale, dropout = rest
    generator = None if seed is None else torch.Generator(q.device).manual_seed(int(seed))
    scoring = Scoring(
        q.shape[1], causal=causal, window=window, scale=scale, dropout=dropout, generator=generator
    )
    queries = Ragged(query_lengths.cpu(), len(q), len(q), q.device)
    keys = Ragged(key_lengths.cpu(), len(k), len(k), k.device)
    keys = queries if keys.tolist() == queries.tolist() else keys

    def run(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        if table is None:
            return attend_in_buckets(q, k, v, queries, keys, scoring)
        last = last_position(queries.device_lengths)
        biased = scoring._replace(bias=lambda i, j: table[:, i[:, None], j], last_query=last)
        return attend_in_buckets(q, k, v, queries, keys, biased)

    return run


@_operator_backward.register_fake
def _(_: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[:4] if x is not None]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _operator_backward(gradient, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_operator.register_fake(lambda q, *_: q.new_empty(q.shape))
_operator.register_autograd(_backward, setup_context=_save)
