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
        mask = self._checked(x, mask)
        # Packing is slow on CPU, and its backward pass is quadratic in time. A direction that meets
        # the padding last does without, unless it is a ReLU, whose state could overflow there.
        bounded = self.rnn.mode != "RNN_RELU"
        if bounded and not self.rnn.bidirectional:
            return self._run(x, mask, pack=False)[0]
        trains_one_layer = self.rnn.num_layers == 1 and torch.is_grad_enabled()
        if bounded and trains_one_layer and is_readable(mask) and not mask.all():
            return self._run_twice(x, mask)
        return self._run(x, mask, pack=True)[0]

    def forward_with_state(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        """The output and each row's final state, as torch gives it: `h_n`, or `(h_n, c_n)`.

        An empty row's state is zeros.
        """
        mask = self._checked(x, mask)
        out, state = self._run(x, mask, pack=True)
        real = mask.any(1, keepdim=True)

        def keep(state: Tensor) -> Tensor:
            return torch.where(real, state[:, : len(real)], 0)

        return out, tuple(map(keep, state)) if isinstance(state, tuple) else keep(state)

    def _checked(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if is_exported():
            raise TypeError(
                "MaskedRNN cannot be exported or traced, because torch cannot trace a packed "
                "sequence. Run it in eager mode, or use MaskedConv1d or attention."
            )
        check_features(x, self.rnn.input_size)
        return as_mask(mask, x)

    def _run(self, x: Tensor, mask: Tensor, *, pack: bool) -> tuple[Tensor, Any]:
        batch, time = mask.shape
        # torch refuses empty rows and batches. They run on one token of zeros, which is dropped.
        spare = int(batch == 0)
        rows = F.pad(close_up(x, mask), (0, 0, 0, int(time == 0), 0, spare))
        if not pack or (is_readable(mask) and mask.all()):
            out, state = self._run_dense(rows)
        else:
            lengths = F.pad(mask.sum(1), (0, spare)).clamp(min=1).cpu()
            out, state = self.rnn(pack_padded_sequence(rows, lengths, True, enforce_sorted=False))
            out, _ = pad_packed_sequence(out, batch_first=True, total_length=rows.shape[1])
        return reopen(out[:batch, :time], mask), state

    def _run_twice(self, x: Tensor, mask: Tensor) -> Tensor:
        """Read each direction from a copy of the rows in which it meets the padding last."""
        mirrored = mask.flip(1)
        rows = torch.cat([close_up(x, mask), close_up(x.flip(1), mirrored).flip(1)])
        left, right = self._run_dense(rows)[0].chunk(2)
        forwards, backwards = left.chunk(2, dim=-1)[0], right.chunk(2, dim=-1)[1]
        return torch.cat([reopen(forwards, mask), reopen(backwards.flip(1), mirrored).flip(1)], -1)

    def _run_dense(self, rows: Tensor) -> tuple[Tensor, Any]:
        autocast = rows.is_cpu and rows.dtype == torch.float32 and torch.is_autocast_enabled("cpu")
        if autocast and self.rnn.mode == "LSTM":
            # torch picks its kernel by the dtype before the cast, and many CPUs lack it after.
            rows = rows.to(torch.get_autocast_dtype("cpu"))
        axis = 0 if self.rnn.batch_first else 1
        out, state = self.rnn(rows.movedim(0, axis))
        return out.movedim(axis, 0), state
