from functools import partial

import pytest
import torch
from torch import nn

import maskedlayers as ml
from tests.cases import MASKS, alone, close, poison, results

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


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_state_carries_on_and_an_empty_row_keeps_it(kind, gradients, path):
    rnn, x = ml.MaskedRNN(kind(4, 3, 2)), poison(torch.randn(5, 7, 4), HOLES)
    outs, state = [], None
    with torch.set_grad_enabled(gradients):
        for chunk in zip(x.split(2, 1), HOLES.split(2, 1), strict=True):
            out, state = rnn.forward_with_state(*chunk, state)
            outs.append(out)
    close((torch.cat(outs, 1), state), rnn.forward_with_state(x, HOLES), 1e-5)
    with pytest.raises(ValueError, match=r"state must be \(2, 5, 3\)"):
        rnn.forward_with_state(x, HOLES, torch.zeros(5, 3))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, partial(nn.RNN, nonlinearity="relu")])
def test_long_uneven_rows_run_in_several_stretches_and_equal_each_alone(kind):
    rnn, mask = (
        ml.MaskedRNN(kind(4, 3, 2, bidirectional=True)),
        ml.lengths_to_mask([9, 300, 0, 8, 150, 149]),
    )
    x = poison(torch.randn(6, 300, 4), mask)
    close(
        results(lambda x: rnn(x, mask), rnn, x),
        results(lambda x: alone(rnn, x, mask), rnn, x),
        1e-3,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("tool", ["hook", "weight_norm", "parametrization", "quantize"])
def test_torchs_tools_still_reach_the_rnn(tool, bidirectional, path):
    rnn, x = ml.MaskedRNN(nn.LSTM(4, 3, bidirectional=bidirectional)), torch.randn(5, 7, 4)
    before = rnn(x, HOLES)
    if tool == "quantize":
        close(torch.ao.quantization.quantize_dynamic(rnn)(x, HOLES), before, 0.05)
        return
    if tool == "hook":
        rnn.rnn.register_forward_pre_hook(
            lambda module, _: module.weight_ih_l0.data.zero_().sum() or None
        )
    else:
        norm = (
            nn.utils.weight_norm if tool == "weight_norm" else nn.utils.parametrizations.weight_norm
        )
        for name, parameter in norm(rnn.rnn, "weight_ih_l0").named_parameters():
            parameter.data.mul_(2 if name.endswith(("_g", "original0")) else 1)
    after = rnn(x, HOLES)
    assert not torch.allclose(after, before)
    close(after, alone(rnn, x, HOLES))


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("lengths", [[5, 5], [5, 2, 3], [9, 300, 150]], ids=str)
def test_dropout_acts_as_torchs_does_between_layers_in_training(
    lengths, training, bidirectional, path
):
    gru = nn.GRU(4, 3, 2, dropout=1.0, bidirectional=bidirectional)  # So nothing is left to chance.
    rnn, mask = ml.MaskedRNN(gru).train(training), ml.lengths_to_mask(lengths)
    x = poison(torch.randn(*mask.shape, 4), mask)
    out, state = rnn.forward_with_state(x, mask)
    close(rnn(x, mask), out)
    for row, real in enumerate(mask):  # The first layer's state shows what that layer was given.
        close((out[row, real], state[:, row]), gru(x[row, real]))
