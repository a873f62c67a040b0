"""Any module at all, run on the sequences themselves."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.batch.rectangles import Rectangles
from maskedlayers.core.batch.sequences import Sequences, equal_groups
from maskedlayers.core.batch.static import ordinary
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import refuse_cache, require_whole_sequences
from maskedlayers.core.checks import check_features, describe, refuse_frequency_scaling
from maskedlayers.core.faster import rounding_inside
from maskedlayers.core.runtime.compiling import uncompiled
from maskedlayers.core.runtime.hooks import is_sharded, kind_of
from maskedlayers.core.runtime.internals import BatchNorm
from maskedlayers.core.runtime.modes import has_values, is_exported, is_traced


class Sequencewise(MaskedLayer):
    """Apply a module to each sequence's real tokens, so that it needs no mask.

    Sequences of equal length go together, as (rows, length, ...), and the module must treat its
    rows apart. That costs a call for each length and reads the mask, so it does not export.

    Args:
        channels_first: the module takes and returns (rows, ..., length), as `nn.Conv1d` does.
        output_length: gives the output's length for an input's, if the module changes it.
        causal: the module never reads later tokens, as Mamba or a causal convolution does not.
            Padding on the right then does no harm, so it runs on a few groups of similar lengths,
            or on whole rows where the mask cannot be read. The layer can then stand in a
            `DecoderBlock`, compile and export. It takes no cache.

    >>> double = Sequencewise(
    ...     nn.Upsample(scale_factor=2), channels_first=True, output_length=lambda n: 2 * n
    ... )
    >>> double(torch.tensor([[[9.0], [1.0]]]), torch.tensor([[0, 1]])).flatten()
    tensor([1., 1., 0., 0.])
    """

    sees_future, takes_cache, causal = True, False, False

    def __init__(
        self,
        module: nn.Module,
        *,
        channels_first: bool = False,
        output_length: Callable[[int], int] | None = None,
        causal: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"Sequencewise wraps an nn.Module instance, got {module!r}")
        if output_length is not None and not callable(output_length):
            raise TypeError(
                f"output_length must be a function such as `lambda n: 2 * n`, got {output_length!r}"
            )
        if causal and output_length is not None:
            raise ValueError(
                "causal=True cannot go with output_length: if the length changes, an output may "
                "read the padding that follows its sequence. Leave causal out."
            )
        self.module, self.channels_first, self.output_length = module, channels_first, output_length
        self.causal, self.sees_future = causal, not causal

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        if cache is not None:
            refuse_cache("Sequencewise", "Its module keeps no past, so run whole sequences.")
        require_whole_sequences(self)
        _refuse_mixing_rows(self.module)
        return self._causally(x, mask) if self.causal else uncompiled(self._by_length)(x, mask)

    def _by_length(self, x: Tensor, mask: Mask) -> Tensor:
        layout = _checked_layout(x, mask)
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
        out = torch.cat([outs[i] for i in sorted(outs)] or [self._nothing(tokens, before.width)])
        return after.unpack(after.sequences.read().convert(out, after.sequences))

    def _causally(self, x: Tensor, mask: Mask) -> Tensor:
        layout = _checked_layout(x, mask)
        sequences, tokens = layout.sequences, layout.pack(x)
        if not is_traced() and sequences.size == 0:
            return layout.unpack(self._nothing(tokens, sequences.width))
        # Ranks that share a sharded module must call it equally often.
        if is_traced() or sequences.has_stand_ins or is_sharded(self.module):
            return layout.unpack(sequences.from_rows(self._call(_whole_rows(tokens, sequences))))
        buckets = sequences.memo("halving", lambda: _halving(sequences))
        # Each is copied, as the module may work in place.
        outs = [self._call(rows.clone()) for rows in buckets.split(tokens)]
        return layout.unpack(buckets.join(outs))

    def _nothing(self, tokens: Tensor, width: int) -> Tensor:
        """No tokens. A made-up sequence tells their shape, and keeps the weights in the graph."""
        rows = ordinary(tokens).expand(1, self._a_length(width), *tokens.shape[1:])
        return self._call(rows + tokens[:0].sum().to(rows.dtype))[0, :0]

    def _call(self, rows: Tensor) -> Tensor:
        count, length = rows.shape[:2]
        with rounding_inside(rows):
            out = self.module(rows.movedim(1, -1).contiguous() if self.channels_first else rows)
        if not isinstance(out, Tensor) or out.ndim < 2 or out.shape[0] != count:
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
        options = {"channels_first": self.channels_first, "causal": self.causal}
        return ", ".join(f"{name}=True" for name, is_on in options.items() if is_on)


def _checked_layout(x: Tensor, mask: Mask) -> Layout:
    layout = as_layout(mask, x)
    if x.is_floating_point() and x.ndim < 3:
        check_features(x)
    return layout


def _halving(sequences: Sequences) -> Rectangles:
    """Longest first, a new bucket opens at half of the current one's longest sequence.

    That needs few calls, and fewer slots than twice the real tokens, whatever the module costs.
    """
    lengths = sequences.tolist()
    groups: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if groups and 2 * lengths[i] > lengths[groups[-1][0]]:
            groups[-1].append(i)
        elif lengths[i]:
            groups.append([i])
    return Rectangles(sequences, groups, [lengths[group[0]] for group in groups])


def _whole_rows(tokens: Tensor, sequences: Sequences) -> Tensor:
    """`to_rows`, with each row's last token as its padding, since zeros can make NaN."""
    rows, lengths = sequences.to_rows(tokens), sequences.device_lengths
    last = rows[torch.arange(sequences.count, device=rows.device), (lengths - 1).clamp(min=0)]
    axes = (..., *(None,) * (tokens.ndim - 1))
    filler = torch.where((lengths > 0)[axes], last.detach(), ordinary(tokens))
    return torch.where(sequences.mask[axes], rows, filler[:, None])


def _read(sequences: Sequences) -> Sequences:
    if is_exported() or (sequences.has_stand_ins and not has_values(sequences.lengths)):
        raise TypeError(
            "Sequencewise must read the lengths, so it cannot be exported, traced or given a mask "
            "under torch.func or on the meta device. Pass a Layout built on the CPU, or for export "
            "use a layer such as MaskedConv1d. If the module is causal, pass causal=True."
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
    if isinstance(module, (nn.Softmax, nn.LogSoftmax)) and module.dim == 0:
        raise TypeError("a softmax over dim=0 would mix the sequences. Time is dim=1.")
    if kind_of(module).__module__.startswith("torch.nn."):
        for child in module.children():
            _refuse_time_first(child)
