"""Convolution over each row's real tokens."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.checks import check_features, check_sizes, is_exported
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import close_up, reopen, slide, zero_padding
from maskedlayers.masks import as_mask, check_mask


# Not an nn.Conv1d, which an adapter such as LoRA would take for channels-first and unmasked.
class MaskedConv1d(MaskedLayer, nn.modules.conv._ConvNd):
    """`nn.Conv1d`, with its arguments and `state_dict`, on each row alone. Channels are last.

    `padding` may also be "causal", which pads on the left only. If the length is kept, outputs stay
    in their tokens' slots. Otherwise rows come out right-padded, as `output_mask` tells; a row that
    is empty, or too short for the kernel, comes out empty.

    >>> conv = MaskedConv1d(4, 8, 3, stride=2)
    >>> mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    >>> conv(torch.randn(2, 5, 4), mask).shape, conv.output_mask(mask).int().tolist()
    (torch.Size([2, 2, 8]), [[1, 1], [1, 0]])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int],
        stride: int | tuple[int] = 1,
        padding: int | tuple[int] | Literal["same", "valid", "causal"] = 0,
        dilation: int | tuple[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros"] = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if padding_mode != "zeros":
            raise ValueError(f"padding_mode={padding_mode!r} is not supported: use 'zeros'")
        if isinstance(padding, str) and padding not in ("same", "valid", "causal"):
            raise ValueError(
                f"padding must be a number, 'same', 'valid' or 'causal', got {padding!r}"
            )
        size, step, gap = _single(kernel_size), _single(stride), _single(dilation)
        check_sizes(kernel_size=size, stride=step, dilation=gap)
        self._reach = reach = gap * (size - 1)
        if isinstance(padding, str):
            sides = {"same": (reach // 2, reach - reach // 2), "causal": (reach, 0)}
            self._sides = sides.get(padding, (0, 0))
        else:
            self._sides = (_single(padding), _single(padding))
            check_sizes(0, padding=self._sides[0])
        self._keeps_length = step == 1 and sum(self._sides) == reach
        if padding == "same" and step != 1:
            raise ValueError("padding='same' cannot be strided. Give a number, or use 'causal'.")

        shape = (in_channels, out_channels, (size,), (step,), (0,), (gap,), False, (0,), groups)
        super().__init__(*shape, bias, "zeros", device, dtype)
        self.padding = padding if isinstance(padding, str) else self._sides[:1]
        self.sees_future = self._sides[0] < reach

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_features(x, self.in_channels)
        mask = as_mask(mask, x)
        left, right = self._sides
        # A batch too narrow for the kernel would make conv1d raise: widen it, and trim the output.
        short = self._reach + 1 - (left + x.shape[1] + right)
        rows = F.pad(close_up(x, mask), (0, 0, left, right + _at_least_zero(short)))
        lengths = left + mask.sum(1) + right
        out = slide(self._convolve, rows, lengths, self._reach + 1, self.stride[0])
        if self._keeps_length:
            return reopen(out[:, : x.shape[1]], mask)
        mask = self.output_mask(mask)
        return zero_padding(out[:, : mask.shape[1]], mask)

    def _convolve(self, x: Tensor) -> Tensor:
        return F.conv1d(x.mT, self.weight, self.bias, self.stride, 0, self.dilation, self.groups).mT

    def output_mask(self, mask: Tensor) -> Tensor:
        mask = check_mask(mask)
        if self._keeps_length:
            return mask
        # An output is real if its window starts early enough to end inside the padded row.
        slack = sum(self._sides) - self._reach
        end = _at_least_zero(mask.shape[1] + slack)
        starts = torch.arange(0, end, self.stride[0], device=mask.device)
        lengths = mask.sum(1, keepdim=True)
        return (starts < lengths + slack) & (lengths > 0)


def _single(size: int | tuple[int]) -> int:
    return size[0] if isinstance(size, tuple | list) and len(size) == 1 else size


def _at_least_zero(size: int) -> int:
    # In torch 2.6 export would fix the size at a plain `max`, and compile cannot trace `sym_max`.
    return torch.sym_max(size, 0) if is_exported() else max(size, 0)
