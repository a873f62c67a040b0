from functools import partial

import pytest
import torch
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, close, poison

HOLES = MASKS["holes"]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM, partial(nn.LSTM, proj_size=2)])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("mask", [HOLES, torch.ones_like(HOLES)], ids=["holes", "full"])
def test_outputs_and_states_are_torchs_on_each_row(kind, bidirectional, batch_first, layers, mask):
    rnn = kind(4, 3, num_layers=layers, bidirectional=bidirectional, batch_first=batch_first)
    x = poison(torch.randn(5, 7, 4), mask)
    out, state = ml.MaskedRNN(rnn).forward_with_state(x, mask)
    close(ml.MaskedRNN(rnn)(x, mask), out, 1e-5)
    for row, real in enumerate(mask):
        own = tuple(s[:, row] for s in state) if isinstance(state, tuple) else state[:, row]
        if real.any():
            close((out[row, real], own), rnn(x[row, real]), 1e-5)
        else:
            assert not any(part.any() for part in own)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mask", [HOLES, None], ids=["holes", "none"])
@pytest.mark.parametrize("training", [False, True])
def test_an_lstm_runs_under_autocast_on_any_cpu(dtype, mask, training):
    rnn, x = ml.MaskedRNN(nn.LSTM(4, 3)), torch.randn(5, 7, 4)
    with torch.autocast("cpu", dtype), torch.set_grad_enabled(training):
        out = rnn(x, mask)
    close(out, rnn(x, mask), 8 * torch.finfo(dtype).eps)


def test_only_an_rnn_can_be_wrapped():
    with pytest.raises(TypeError, match="got a GRUCell"):
        ml.MaskedRNN(nn.GRUCell(4, 4))
