"""Recurrent layers without packing, sorting or moving lengths by hand."""

from typing import Any

from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import checked_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import refuse_cache, require_whole_sequences
from maskedlayers.core.checks import describe
from maskedlayers.core.recurrence.running import States, recur
from maskedlayers.core.runtime.compiling import uncompiled
from maskedlayers.core.runtime.views import unviewed


class MaskedRNN(MaskedLayer):
    """An `nn.RNN`, `nn.GRU` or `nn.LSTM` on each sequence alone, whatever its `batch_first`.

    (batch, time, input_size) to (batch, time, directions * hidden_size). A one-way RNN takes a
    `KVCache`.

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

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        layout = checked_layout(x, mask, self.rnn.input_size)
        if cache is None:
            require_whole_sequences(self)
            return self._run(x, layout, None)[0]
        if self.rnn.bidirectional:
            refuse_cache("a bidirectional RNN", "Use a one-way RNN, or run whole sequences.")
        cache.ledger.past(self, layout)
        start = cache.recall(self, _swap(self._zeros(x, layout)))
        out, states = self._run(x, layout, _swap(start))
        cache.remember(self, layout, _swap(states))
        return out

    def forward_with_state(
        self, x: Tensor, mask: Mask = None, state: Any = None
    ) -> tuple[Tensor, Any]:
        """The output and each sequence's final state, as torch gives it: `h_n`, or `(h_n, c_n)`.

        It starts from such a `state`, or from zeros. A row with no tokens keeps its state.
        """
        require_whole_sequences(self)
        layout = checked_layout(x, mask, self.rnn.input_size)
        states = zeros = self._zeros(x, layout)
        if state is not None:
            states = tuple(state) if isinstance(state, tuple | list) else (state,)
            shapes = [tuple(each.shape) for each in zeros]
            if [tuple(getattr(each, "shape", ())) for each in states] != shapes:
                raise ValueError(
                    f"state must be {' and '.join(map(str, shapes))}, as forward_with_state "
                    f"returns it; got {' and '.join(map(describe, states))}"
                )
        out, states = self._run(x, layout, states)
        return unviewed(out), states if len(states) > 1 else states[0]

    def _run(self, x: Tensor, layout: Layout, states: States | None) -> tuple[Tensor, States]:
        """Without `states` it starts from zeros, and does not work out the final ones."""
        run = uncompiled(recur)  # The compiler cannot trace torch's RNNs.
        start = self._zeros(x, layout) if states is None else states
        tokens, states = run(self.rnn, layout.pack(x), layout.sequences, start, states is not None)
        return layout.unpack(tokens), states

    def _zeros(self, x: Tensor, layout: Layout) -> States:
        rnn = self.rnn
        sizes = [getattr(rnn, "proj_size", 0) or rnn.hidden_size]
        if rnn.mode == "LSTM":
            sizes.append(rnn.hidden_size)
        layers = rnn.num_layers * (2 if rnn.bidirectional else 1)
        return tuple(x.new_zeros(layers, layout.sequences.count, size) for size in sizes)


def _swap(states: States) -> States:
    """torch has the layers first, and a cache the batch."""
    return tuple(state.transpose(0, 1).contiguous() for state in states)
