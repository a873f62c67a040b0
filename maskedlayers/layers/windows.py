"""What convolutions and pools share: a window that slides over each sequence's real tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.ragged import count_from
from maskedlayers.core.batch.reductions import split
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.cache.steps import require_whole_sequences
from maskedlayers.core.runtime.devices import recurring
from maskedlayers.core.runtime.modes import is_traced
from maskedlayers.core.runtime.sizes import larger


class SlidingWindow(MaskedLayer):
    """A window that spans `_reach + 1` tokens, over a sequence padded by `_sides`."""

    stride: tuple[int, ...]

    def _set_window(self, reach: int, stride: int, left: int, right: int) -> None:
        self._reach, self._sides = reach, (left, right)
        self._keeps_length = stride == 1 and left + right == reach
        self.sees_future = left < reach

    def _output_layout(self, layout: Layout) -> Layout:
        if self._keeps_length:
            return layout
        # An output is real if its window starts early enough to end inside the padded sequence.
        slack, stride, sequences = sum(self._sides) - self._reach, self.stride[0], layout.sequences
        width = (larger(sequences.width + slack, 0) + stride - 1) // stride
        if not is_traced() and sequences.width == 0:
            width = 0
        if sequences.is_even:
            return layout.resized(None, width)
        lengths = ((sequences.lengths + slack).clamp(min=0) + stride - 1) // stride
        most_tokens = (sequences.size + sequences.count * max(slack + stride - 1, 0)) // stride
        return layout.resized(lengths * (sequences.lengths > 0), width, most_tokens)

    def _require_whole_sequences(self) -> None:
        if self._reach > 0 or not self._keeps_length:
            require_whole_sequences(self)

    def _slide(
        self, window: Callable[[Tensor], Tensor], x: Tensor, layout: Layout, fill: float = 0
    ) -> tuple[Tensor, Layout]:
        """The output's tokens and layout. `window` takes (rows, channels, time), unpadded."""
        before, after = layout.sequences, SlidingWindow._output_layout(self, layout)
        if before.is_worth_cutting(x):
            return self._slide_along_a_line(window, split(x, layout), after.sequences, fill), after
        left, right = self._sides
        # A batch too narrow for the window would raise: widen it, and trim the output.
        short = larger(self._reach + 1 - (left + before.width + right), 0)
        rows = before.to_rows(layout.pack(x), fill)
        sides = [rows.new_full((before.count, n, x.shape[2]), fill) for n in (left, right + short)]
        rows = torch.cat([sides[0], rows, sides[1]], dim=1)
        out = window(rows.mT).mT[:, : after.sequences.width]
        return after.sequences.from_rows(out), after

    def _slide_along_a_line(
        self,
        window: Callable[[Tensor], Tensor],
        pieces: tuple[Tensor, ...],
        after: Sequences,
        fill: float,
    ) -> Tensor:
        """Lay the sequences end to end, each with its padding, and pass over them once."""
        (left, right), stride = self._sides, self.stride[0]
        gap = pieces[0].new_full((left + right + self._reach + stride, pieces[0].shape[1]), fill)
        line, firsts, start = [gap[:left]], [], 0
        for piece in pieces:
            # Whole strides, so that each sequence starts a window.
            steps = -(-(left + piece.shape[0] + right) // stride)
            line += [piece, gap[: steps * stride - piece.shape[0]]]
            firsts.append(start)
            start += steps
        spare = gap.new_zeros((recurring(start, 16, 8) - start) * stride, gap.shape[1])
        out = window(torch.cat([*line, gap, spare])[None].mT).mT.squeeze(0)
        places = count_from(torch.tensor(firsts, device="cpu"), after.lengths, after.size)
        return out.index_select(0, after.put(places))


def as_image(x: Tensor) -> Tensor:
    """(rows, channels, 1, time). The 2-D kernels have a fast form for channels that lie last."""
    return x.mT.unsqueeze(1).permute(0, 3, 1, 2)


def single(size: int | tuple[int]) -> int:
    return size[0] if isinstance(size, tuple | list) and len(size) == 1 else size
