"""An RNN as ONNX's own operator, which takes lengths. torch's translation fixes the time axis."""

from typing import Any

import torch
from torch import Tensor

# For each of torch's modes: the operator, the order in which it wants the gates, and its options.
_OPERATORS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "RNN_TANH": ("RNN", [0], {}),
    "RNN_RELU": ("RNN", [0], {}),
}


def onnx_rnn(
    rnn: Any, rows: Tensor, lengths: Tensor, states: tuple[Tensor, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`rows` are (batch, time, features), padded on the right. Returns outputs and last states."""
    name, gates, options = _OPERATORS[rnn.mode]
    ways, size = 2 if rnn.bidirectional else 1, rnn.hidden_size
    options = {"hidden_size": size, "direction": ("forward", "bidirectional")[ways - 1], **options}
    if rnn.mode == "RNN_RELU":
        options["activations"] = ["Relu"] * ways

    def reordered(weight: Tensor) -> Tensor:
        return torch.cat([weight[gate * size : (gate + 1) * size] for gate in gates])

    x, finals = rows.transpose(0, 1), []
    for layer in range(rnn.num_layers):
        own = slice(layer * ways, (layer + 1) * ways)
        kinds = zip(*rnn.all_weights[own], strict=True)
        w, r, *biases = (torch.stack([reordered(weight) for weight in kind]) for kind in kinds)
        start = [state[own] for state in states]
        x, *last = torch.onnx.ops.symbolic_multi_out(
            name,
            [x, w, r, torch.cat(biases, 1) if biases else None, lengths.clamp(min=1).int(), *start],
            options,
            dtypes=[x.dtype] * (1 + len(start)),
            shapes=[(x.shape[0], ways, x.shape[1], size), *(state.shape for state in start)],
        )
        x = torch.cat(x.unbind(1), dim=2)  # The directions, side by side.
        finals.append(
            [new.where(lengths[:, None] > 0, old) for new, old in zip(last, start, strict=True)]
        )
    return x.transpose(0, 1), tuple(torch.cat(each) for each in zip(*finals, strict=True))
