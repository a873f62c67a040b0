"""Recurrent layers without packing, sorting or moving lengths by hand."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from maskedlayers.checks import check_features, describe, is_exported
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import close_up, is_readable, reopen
from maskedlayers.masks import as_mask


class MaskedRNN(MaskedLayer):
    """An `nn.RNN`, `nn.GRU` or `nn.LSTM` on each row alone, whatever its `batch_first`.

    (batch, time, input_size) to (batch, time, directions * hidden_size).

    >>> rnn = MaskedRNN(nn.GRU(4, 8, bidirectional=True))
    >>> out, state = rnn.forward_with_state(torch.randn(3, 5, 4))
    >>> out.shape, state.shape
    (torch.Size([3, 5, 16]), torch.Size([2, 3, 8]))
    """

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        if not isinstance(rnn, nn.RNNBase):
            raise TypeError(f"MaskedRNN wraps an nn.RNN, nn.GRU or nn.LSTM, got {describe(rnn)}")
        self.rnn, self.sees_future = rnn, rnn.bidirectional

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._run(x, mask, exact_state=False)[0]

    def forward_with_state(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        """The output and each row's final state, as torch gives it: `h_n`, or `(h_n, c_n)`.

        An empty row's state is zeros.
        """
        out, state = self._run(x, mask, exact_state=True)
        real = as_mask(mask, x).any(1, keepdim=True)

        def keep(state: Tensor) -> Tensor:
            return torch.where(real, state[:, : len(real)], 0)

        return out, tuple(map(keep, state)) if isinstance(state, tuple) else keep(state)

    def _run(self, x: Tensor, mask: Tensor | None, *, exact_state: bool) -> tuple[Tensor, Any]:
        if is_exported():
            raise TypeError(
                "MaskedRNN cannot be exported or traced, because torch cannot trace a packed "
                "sequence. Run it in eager mode, or use MaskedConv1d or attention."
            )
        check_features(x, self.rnn.input_size)
        mask = as_mask(mask, x)
        batch, time = mask.shape
        # torch refuses empty rows and batches. They run on one token of zeros, which is dropped.
        spare = int(batch == 0)
        rows = F.pad(close_up(x, mask), (0, 0, 0, int(time == 0), 0, spare))

        # Packing is several times slower on CPU, and needless where a row's outputs are done
        # before its padding begins. (A ReLU state could overflow there, and spoil the gradients.)
        runs_on = not (exact_state or self.rnn.bidirectional or self.rnn.mode == "RNN_RELU")
        if runs_on or (is_readable(mask) and mask.all()):
            axis = 0 if self.rnn.batch_first else 1
            out, state = self.rnn(rows.movedim(0, axis))
            out = out.movedim(axis, 0)
        else:
            lengths = F.pad(mask.sum(1), (0, spare)).clamp(min=1).cpu()
            out, state = self.rnn(pack_padded_sequence(rows, lengths, True, enforce_sorted=False))
            out, _ = pad_packed_sequence(out, batch_first=True, total_length=rows.shape[1])
        return reopen(out[:batch, :time], mask), state
