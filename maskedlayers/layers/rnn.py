"""Recurrent layers without packing, sorting or moving lengths by hand."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from maskedlayers.checks import check_features, describe, is_exported
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import close_up, reopen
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
        self.rnn = rnn

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.forward_with_state(x, mask)[0]

    def forward_with_state(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        """The output and each row's final state, as torch gives it: `h_n`, or `(h_n, c_n)`.

        An empty row's state is zeros.
        """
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
        lengths = F.pad(mask.sum(1), (0, spare)).clamp(min=1).cpu()
        packed, state = self.rnn(pack_padded_sequence(rows, lengths, True, enforce_sorted=False))
        out, _ = pad_packed_sequence(packed, batch_first=True, total_length=rows.shape[1])

        def keep(state: Tensor) -> Tensor:
            return torch.where(mask.any(1)[:, None], state[:, :batch], 0)

        state = tuple(map(keep, state)) if isinstance(state, tuple) else keep(state)
        return reopen(out[:batch, :time], mask), state
