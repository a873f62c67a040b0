"""Running one of torch's RNNs over sequences of different lengths.

torch's own way, a packed sequence, has a backward pass on CPU that is quadratic in time, and misses
the fast LSTM kernel. So there the rows are sorted by length, and run densely in a few stretches of
time, with fewer rows in each.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.recurrence.onnx import onnx_rnn
from maskedlayers.core.runtime.devices import recurring
from maskedlayers.core.runtime.hooks import is_altered, kind_of
from maskedlayers.core.runtime.modes import can_wait_for, is_exported, is_onnx_export

States = tuple[Tensor, ...]
"""`(h,)` or `(h, c)`, each (layers * directions, sequences, size)."""
Result = tuple[Tensor, States]
Route = Callable[[Any, Tensor, Sequences, States], Result]

# Steps of padding, summed over the rows, that cost as much as another stretch.
_STRETCH_COST = 1024


def recur(rnn: Any, tokens: Tensor, sequences: Sequences, states: States, final: bool) -> Result:
    """The outputs, (tokens, features), and, if `final` is asked for, the last states."""
    if tokens.is_cpu and tokens.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
        # torch picks its LSTM kernel by the dtype before the cast, and many CPUs lack it after.
        tokens = tokens.to(torch.get_autocast_dtype("cpu"))
    states = tuple(state.to(tokens.dtype) for state in states)
    route = _route_for(rnn, tokens, sequences, final)
    if tokens.is_cuda and torch.is_grad_enabled() and not rnn.training and _is_plain(rnn):
        rnn = copy.copy(rnn)  # cuDNN has a backward pass only in training mode.
        rnn.training, rnn.dropout = True, 0.0
    return route(rnn, tokens, sequences, states)


def _route_for(rnn: Any, tokens: Tensor, sequences: Sequences, final: bool) -> Route:
    if is_onnx_export():
        return _in_onnx
    if not is_exported() and len(tokens) == 0:
        return _on_no_tokens
    # Running on into the padding spoils the last states, and may make a ReLU overflow.
    exact = final or (rnn.mode == "RNN_RELU" and not is_exported())
    ignores_padding = not exact and not rnn.bidirectional
    is_plain, is_static = _is_plain(rnn), sequences.has_stand_ins
    if sequences.is_even or (ignores_padding and (is_static or not is_plain)):
        return _on_rows
    if is_static:
        # Given the weights of one direction, cuDNN would copy them, so that is the last resort.
        must_mirror = not exact and is_plain and not can_wait_for(sequences.lengths)
        return _mirrored if must_mirror else _after_reading
    # oneDNN runs the LSTM, and all products in half precision, and wants shapes that recur.
    rounds = not exact and (rnn.mode == "LSTM" or tokens.element_size() == 2)
    if is_plain and tokens.is_cpu and (torch.is_grad_enabled() or rounds):
        return partial(_in_stretches, exact=not rounds)
    return partial(_packed, final=final)


def _is_plain(rnn: Any) -> bool:
    """Hooks, weight norm, subclasses and quantized RNNs need the module itself to be called."""
    return kind_of(rnn) in (nn.LSTM, nn.GRU, nn.RNN) and not is_altered(rnn)


def _in_onnx(rnn: Any, tokens: Tensor, sequences: Sequences, states: States) -> Result:
    if not _is_plain(rnn) or rnn.proj_size or not hasattr(torch.onnx, "ops"):
        raise TypeError("for ONNX, an RNN needs torch 2.7, and no hooks, subclass or proj_size")
    out, states = onnx_rnn(rnn, sequences.to_rows(tokens), sequences.lengths, states)
    return sequences.from_rows(out), states


def _on_no_tokens(rnn: Any, tokens: Tensor, sequences: Sequences, states: States) -> Result:
    """torch refuses empty input. One token of zeros keeps the weights in the graph."""
    token = F.pad(tokens, (0, 0, 0, 1))[None]
    return _call_dense(rnn, token, None)[0][0, :0], states


def _on_rows(rnn: Any, tokens: Tensor, sequences: Sequences, states: States) -> Result:
    """If the rows have padding, the states start from zeros, and nobody reads the last ones."""
    out, states = _call_dense(rnn, sequences.to_rows(tokens), states if sequences.is_even else None)
    return sequences.from_rows(out), states


def _call_dense(rnn: Any, rows: Tensor, states: States | None) -> Result:
    axis = 0 if rnn.batch_first else 1
    out, states = _call(rnn, rows.movedim(0, axis), states)
    return out.movedim(axis, 0), states


def _call(rnn: Any, x: Any, states: States | None) -> tuple[Any, States]:
    out, last = rnn(x) if states is None else rnn(x, states if len(states) > 1 else states[0])
    return out, last if isinstance(last, tuple) else (last,)


def _one_direction(rnn: Any, index: int, x: Tensor, states: States) -> Result:
    """One direction of one layer, forwards over (time, rows, features)."""
    kernel, start = getattr(torch, rnn.mode.lower()), states if len(states) > 1 else states[0]
    options = rnn.bias, 1, 0.0, rnn.training, False, False
    out, *last = kernel(x, start, rnn.all_weights[index], *options)
    return out, tuple(last)


def _each_layer(rnn: Any, tokens: Tensor, run: Any) -> Tensor:
    """Stack the layers, given `run(index, tokens, backwards)` for one direction of one."""
    directions = 2 if rnn.bidirectional else 1
    for layer in range(rnn.num_layers):
        tokens = F.dropout(tokens, rnn.dropout, rnn.training) if layer else tokens
        outs = [run(layer * directions + way, tokens, way == 1) for way in range(directions)]
        tokens = torch.cat(outs, dim=1) if directions > 1 else outs[0]
    return tokens


def _mirrored(rnn: Any, tokens: Tensor, sequences: Sequences, states: States) -> Result:
    """Each row is reversed within its length, so that both directions meet the padding last."""
    mirror = sequences.repeat(sequences.end(last=True)) - sequences.positions

    def run(index: int, tokens: Tensor, backwards: bool) -> Tensor:
        rows = sequences.to_rows(tokens.index_select(0, mirror) if backwards else tokens)
        start = tuple(state[index : index + 1] for state in states)
        out = _one_direction(rnn, index, rows.transpose(0, 1), start)[0]
        out = sequences.from_rows(out.transpose(0, 1))
        return out.index_select(0, mirror) if backwards else out

    return _each_layer(rnn, tokens, run), states


def _after_reading(rnn: Any, tokens: Tensor, sequences: Sequences, states: States) -> Result:
    if is_exported():
        raise TypeError(
            "with a mask, an RNN's final state exports only to ONNX, with dynamo=True, and a "
            "bidirectional RNN only without hooks."
        )
    read = sequences.read()
    out, states = recur(rnn, sequences.convert(tokens, read), read, states, final=True)
    return read.convert(out, sequences), states


class _Timetable:
    """The tokens in order of time, with the longest sequence first at each step.

    Attributes:
        stretches: `(steps, rows)`. Unless it is `exact`, a row runs on to the end of its stretch,
            so that there are few, and in shapes that recur.
    """

    def __init__(self, sequences: Sequences, exact: bool) -> None:
        lengths, order = sequences.lengths.sort(descending=True, stable=True)
        ends = [length for length in lengths.tolist() if length]
        if not exact:
            shortest = max(_STRETCH_COST // recurring(len(ends), steps=1), 1)
            ends = [min(recurring(end, shortest, 1), recurring(ends[0])) for end in ends]
        rows_at = {end: row + 1 for row, end in enumerate(ends)}  # Those that get so far.
        self.stretches = [
            (end - start, rows_at[end] if exact else min(recurring(rows_at[end], 2, 2), len(order)))
            for start, end in pairwise([0, *sorted(rows_at)])
        ]
        sizes = [rows for steps, rows in self.stretches for _ in range(steps)]
        self.sizes = torch.tensor(sizes, device="cpu")
        self.order, self.rank = sequences.put(order), sequences.put(order.argsort())
        self._firsts = sequences.put(self.sizes.cumsum(0) - self.sizes)
        self._sequences = sequences

    def slots(self, backwards: bool = False) -> Tensor:
        """Each token's place in the timetable."""
        sequences, steps = self._sequences, self._sequences.positions
        if backwards:
            steps = sequences.repeat(sequences.lengths) - 1 - steps
        return self._firsts.index_select(0, steps) + sequences.repeat(self.rank)


def _packed(rnn: Any, tokens: Tensor, sequences: Sequences, states: States, final: bool) -> Result:
    table = _Timetable(sequences, exact=True)
    slots, rows = table.slots(), table.stretches[0][1]
    packed = PackedSequence(torch.zeros_like(tokens).index_add_(0, slots, tokens), table.sizes)
    if not final:
        return _call(rnn, packed, None)[0].data.index_select(0, slots), states
    busy = table.order[:rows]
    out, last = _call(rnn, packed, tuple(state[:, busy] for state in states))
    ends = (old.index_copy(1, busy, new.to(old)) for old, new in zip(states, last, strict=True))
    return out.data.index_select(0, slots), tuple(ends)


def _in_stretches(
    rnn: Any, tokens: Tensor, sequences: Sequences, states: States, exact: bool
) -> Result:
    table, finals = _Timetable(sequences, exact), []
    sizes = [steps * rows for steps, rows in table.stretches]
    places = [table.slots(backwards) for backwards in (False, True)[: 1 + rnn.bidirectional]]

    def run(index: int, tokens: Tensor, backwards: bool) -> Tensor:
        timed = tokens.new_zeros(sum(sizes), tokens.shape[1])
        timed.index_add_(0, places[backwards], tokens)
        now, done, outs = tuple(state[index : index + 1, table.order] for state in states), [], []
        for x, (steps, rows) in zip(timed.split(sizes), table.stretches, strict=True):
            done.append([state[:, rows:] for state in now])
            start = tuple(state[:, :rows] for state in now)
            out, now = _one_direction(rnn, index, x.unflatten(0, (steps, rows)), start)
            outs.append(out.flatten(0, 1))
        finals.append([torch.cat(parts, dim=1) for parts in zip(now, *done[::-1], strict=True)])
        return torch.cat(outs).index_select(0, places[backwards])

    tokens = _each_layer(rnn, tokens, run)
    return tokens, tuple(torch.cat(each)[:, table.rank] for each in zip(*finals, strict=True))
