"""Any module at all, run on the sequences themselves."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.batch.sequences import Sequences, equal_groups
from maskedlayers.core.batch.static import ordinary
from maskedlayers.core.cache.steps import require_whole_sequences
from maskedlayers.core.checks import check_features, describe, refuse_frequency_scaling
from maskedlayers.core.runtime.compiling import uncompiled
from maskedlayers.core.runtime.hooks import is_sharded, kind_of
from maskedlayers.core.runtime.internals import BatchNorm
from maskedlayers.core.runtime.modes import has_values, is_exported


class Sequencewise(MaskedLayer):
    """Apply a module to each sequence's real tokens, so that it needs no mask.

    Sequences of equal length go together, as (rows, length, ...), and the module must treat its
    rows apart. That costs a call for each length and reads the mask, so it does not export.

    Args:
        channels_first: the module takes and returns (rows, ..., length), as `nn.Conv1d` does.
        output_length: gives the output's length for an input's, if the module changes it.

    >>> double = Sequencewise(
    ...     nn.Upsample(scale_factor=2), channels_first=True, output_length=lambda n: 2 * n
    ... )
    >>> double(torch.tensor([[[9.0], [1.0]]]), torch.tensor([[0, 1]])).flatten()
    tensor([1., 1., 0., 0.])
    """

    sees_future = True

    def __init__(
        self,
        module: nn.Module,
        *,
        channels_first: bool = False,
        output_length: Callable[[int], int] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"Sequencewise wraps an nn.Module instance, got {module!r}")
        if output_length is not None and not callable(output_length):
            raise TypeError(
                f"output_length must be a function such as `lambda n: 2 * n`, got {output_length!r}"
            )
        self.module, self.channels_first, self.output_length = module, channels_first, output_length

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        require_whole_sequences(self)
        return uncompiled(self._forward)(x, mask)

    def _forward(self, x: Tensor, mask: Mask) -> Tensor:
        layout = as_layout(mask, x)
        if x.is_floating_point() and x.ndim < 3:
            check_features(x)
        _refuse_mixing_rows(self.module)
        if is_sharded(self.module):
            raise TypeError(
                "FSDP shards a part inside this Sequencewise. Each rank calls that part once for "
                "each of its own lengths, so they would hang. Shard the Sequencewise itself."
            )
        before, after = _read(layout.sequences), Sequencewise._output_layout(self, layout)
        tokens, lengths = layout.sequences.convert(layout.pack(x), before), before.tolist()
        pieces = tokens.split(lengths)
        outs: dict[int, Tensor] = {}
        for group in equal_groups(lengths):
            if lengths[group[0]] and self._length(lengths[group[0]]):
                rows = self._call(torch.stack([pieces[i] for i in group]))
                outs.update(zip(group, rows.unbind(), strict=True))
        if not outs:  # A made-up sequence tells the width, and keeps the weights in the graph.
            rows = ordinary(tokens).expand(1, self._a_length(before.width), *tokens.shape[1:])
            outs[0] = self._call(rows + tokens[:0].sum().to(rows.dtype))[0, :0]
        out = torch.cat([outs[i] for i in sorted(outs)])
        return after.unpack(after.sequences.read().convert(out, after.sequences))

    def _call(self, rows: Tensor) -> Tensor:
        count, length = rows.shape[:2]
        out = self.module(rows.movedim(1, -1).contiguous() if self.channels_first else rows)
        if not isinstance(out, Tensor) or out.ndim < 2 or len(out) != count:
            raise ValueError(
                f"Sequencewise gave its module {count} sequences and got back {describe(out)}. "
                "The module must return one tensor, with a row for each and a time axis."
            )
        out = out.movedim(-1, 1) if self.channels_first else out
        if out.shape[1] != self._length(length):
            raise ValueError(
                f"{type(self.module).__name__} turned {length} tokens into {out.shape[1]}, not "
                f"{self._length(length)}. Give Sequencewise an output_length that says so, or "
                "channels_first=True if the module takes (batch, channels, time)."
            )
        return out

    def _length(self, length: int) -> int:
        """As in a convolution, a sequence that is empty or too short comes out empty."""
        if self.output_length is None or length == 0:
            return length
        return max(operator.index(self.output_length(length)), 0)

    def _a_length(self, least: int) -> int:
        return next((n for n in (least * 2**k or 2**k for k in range(24)) if self._length(n)), 1)

    def _output_layout(self, layout: Layout) -> Layout:
        return layout if self.output_length is None else uncompiled(self._resized)(layout)

    def _resized(self, layout: Layout) -> Layout:
        lengths = [self._length(length) for length in _read(layout.sequences).tolist()]
        width = max([self._length(layout.sequences.width), *lengths])
        return layout.resized(torch.tensor(lengths, dtype=torch.long, device="cpu"), width)

    def extra_repr(self) -> str:
        return "channels_first=True" if self.channels_first else ""


def _read(sequences: Sequences) -> Sequences:
    if is_exported() or (sequences.has_stand_ins and not has_values(sequences.lengths)):
        raise TypeError(
            "Sequencewise must read the lengths, so it cannot be exported, traced or given a mask "
            "under torch.func or on the meta device. Pass a Layout built on the CPU, or for export "
            "use a layer such as MaskedConv1d."
        )
    return sequences.read()


def _refuse_mixing_rows(module: nn.Module) -> None:
    for part in module.modules():
        norm = isinstance(part, BatchNorm)
        if norm and (part.training or part.running_mean is None):
            raise TypeError(
                f"in Sequencewise, a {type(part).__name__} would take its statistics from the "
                "sequences of one length. Use MaskedBatchNorm outside it, or put it in evaluation "
                "mode with running statistics."
            )
        refuse_frequency_scaling(part)
    _refuse_time_first(module)


def _refuse_time_first(module: nn.Module) -> None:
    """Only torch's own containers are opened: other code may transpose for its parts."""
    if getattr(module, "batch_first", True) is False:
        raise TypeError(
            f"this {type(module).__name__} takes time first, and would mix the sequences. "
            "Build it with batch_first=True."
        )
    if isinstance(module, nn.Softmax | nn.LogSoftmax) and module.dim == 0:
        raise TypeError("a softmax over dim=0 would mix the sequences. Time is dim=1.")
    if kind_of(module).__module__.startswith("torch.nn."):
        for child in module.children():
            _refuse_time_first(child)
