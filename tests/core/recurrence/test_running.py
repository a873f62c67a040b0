"""On a CPU an LSTM runs in stretches of time, whose sizes are rounded up so that they recur."""

import pytest
import torch
from torch import nn

import maskedlayers as ml
from maskedlayers.core.recurrence import running
from tests.cases import alone, close, poison, results


@pytest.mark.parametrize(
    "lengths", [[70, 1, 0, 16, 17, 33, 64, 5, 5], [15, 3], [32, 32, 31], [0, 0, 19]], ids=str
)
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}, {"proj_size": 2}], ids=str
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_each_row_is_torchs_lstm_whatever_it_was_rounded_to(lengths, options):
    layer = ml.MaskedRNN(nn.LSTM(3, 4, **options))
    mask = ml.lengths_to_mask(lengths, side="left")
    x = poison(torch.randn(*mask.shape, 3), mask)

    def each_row(x):
        return torch.cat([layer.rnn(row)[0] for row in x[mask].split(lengths) if len(row)])

    expected = results(each_row, layer, x)
    close(results(lambda x: layer(x, mask)[mask], layer, x), expected)
    with torch.no_grad():
        close(layer(x, mask)[mask], expected["out"])
    longest = lengths.index(max(lengths))
    for row in (longest, len(lengths) - 1):
        states = [state[:, row] for state in layer.forward_with_state(x, mask)[1]]
        close(states, list(layer.rnn(x[row, mask[row]])[1]))


@torch.no_grad()
def test_new_masks_give_the_kernel_shapes_that_recur(monkeypatch):
    layer, kernel, shapes = ml.MaskedRNN(nn.LSTM(1, 1)), torch.lstm, []
    monkeypatch.setattr(torch, "lstm", lambda x, *rest: shapes.append(x.shape) or kernel(x, *rest))
    for _ in range(100):
        lengths = (50 * (0.7 * torch.randn(32)).exp()).clamp(1, 256).long()
        layer(torch.zeros(32, 256, 1), ml.lengths_to_mask(lengths, 256))
    assert 100 <= len(shapes) <= 600
    assert len(set(shapes)) <= len(shapes) / 10


@torch.no_grad()
def test_in_half_precision_a_gru_is_rounded_too(monkeypatch):
    monkeypatch.setattr(running, "_packed", None)  # It would meet each number of tokens.
    layer, mask = ml.MaskedRNN(nn.GRU(3, 4, bidirectional=True)), ml.lengths_to_mask([19, 2, 7])
    x = poison(torch.randn(3, 19, 3), mask)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(x, mask)
    close(found, alone(layer, x, mask), 0.03)
