"""Pools over a sliding window, which shorten each sequence. Channels are last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import checked_layout
from maskedlayers.core.batch.sequences import flatten, widen
from maskedlayers.core.checks import check_sizes
from maskedlayers.core.runtime.modes import is_readable
from maskedlayers.layers.windows import SlidingWindow, as_image, single

Size = int | tuple[int]


class WindowPool(SlidingWindow):
    _pool: Any
    _fill = 0.0

    def __init__(
        self, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool
    ) -> None:
        super().__init__()
        size, gap, side = single(kernel_size), single(dilation), single(padding)
        step = size if stride is None else single(stride)
        check_sizes(kernel_size=size, stride=step, dilation=gap)
        check_sizes(0, padding=side)
        if 2 * side > size:
            raise ValueError(f"padding must be at most half of kernel_size={size}, got {side}")
        self.kernel_size, self.stride, self.padding = size, (step,), side
        self.dilation, self.ceil_mode, reach = gap, ceil_mode, gap * (size - 1)
        # With ceil_mode, a last window may hang over the end, if it starts before the padding.
        self._set_window(reach, step, side, min(side + step - 1, reach) if ceil_mode else side)

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        self._require_whole_sequences()
        layout = checked_layout(x, mask)
        if self._sides == (0, 0) and _is_right_padded(layout) and x.shape[1] > self._reach:
            # No real window touches the padding. Pooling that too is about 1.6 times as fast.
            return _cleared(self._pool(x.mT).mT, SlidingWindow._output_layout(self, layout))
        tokens, after = self._slide(self._pool, x, layout, self._fill)
        return after.unpack(self._corrected(tokens, layout, after))

    def _corrected(self, tokens: Tensor, before: Layout, after: Layout) -> Tensor:
        return tokens

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride[0]}, padding={self.padding}"


def _is_right_padded(layout: Layout) -> bool:
    """Whether it is known to have one sequence in each row, followed by its padding."""
    if layout.index is None or layout.has_documents or not is_readable(layout.index):
        return False
    return torch.equal(layout.real, layout.sequences.mask)


def _cleared(x: Tensor, layout: Layout) -> Tensor:
    """`zero_padding` in fewer passes, for an `x` that is ours to edit."""
    if x.requires_grad:  # Autograd would copy what is edited.
        return layout.unpack(layout.gather(x))
    padding = (~layout.real).flatten().nonzero()[:, 0]
    return flatten(x).index_fill_(0, padding, 0).view(x.shape)


class MaskedMaxPool1d(WindowPool):
    """`nn.MaxPool1d`, with its arguments but for `return_indices`, on each sequence alone.

    Rows come out as from a `MaskedConv1d`: `output_mask` tells which outputs are real.

    >>> x, mask = torch.tensor([[[1.0], [3.0], [2.0], [9.0]]]), torch.tensor([[1, 1, 1, 0]])
    >>> MaskedMaxPool1d(2, ceil_mode=True)(x, mask).flatten()
    tensor([3., 2.])
    """

    _fill = -torch.inf

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise ValueError("return_indices=True is not supported: a layer returns one tensor")
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def _pool(self, x: Tensor) -> Tensor:
        size, stride, gap = (1, self.kernel_size), (1, self.stride[0]), (1, self.dilation)
        return F.max_pool2d(as_image(x), size, stride, 0, gap).squeeze(2)


class MaskedAvgPool1d(WindowPool):
    """`nn.AvgPool1d`, with its arguments, on each sequence alone.

    Rows come out as from a `MaskedConv1d`: `output_mask` tells which outputs are real.

    >>> x, mask = torch.tensor([[[1.0], [3.0], [5.0], [9.0]]]), torch.tensor([[1, 1, 1, 0]])
    >>> MaskedAvgPool1d(2, ceil_mode=True)(x, mask).flatten()
    tensor([2., 5.])
    """

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = count_include_pad

    def _corrected(self, tokens: Tensor, before: Layout, after: Layout) -> Tensor:
        counted = self.padding if self.count_include_pad else 0
        if self._sides != (counted, counted):  # Some windows reach past what counts.
            start = after.sequences.positions * self.stride[0] - self.padding
            limit = after.sequences.repeat(before.sequences.device_lengths) + counted
            count = (start + self.kernel_size).minimum(limit) - start.clamp(min=-counted)
            tokens = (widen(tokens) * self.kernel_size / count.clamp(min=1)[:, None]).to(tokens)
        return tokens

    def _pool(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(as_image(x), (1, self.kernel_size), (1, self.stride[0])).squeeze(2)
