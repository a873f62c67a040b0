"""Convolution over each sequence's real tokens."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import checked_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import refuse_cache
from maskedlayers.core.checks import check_sizes
from maskedlayers.core.runtime.modes import is_exported
from maskedlayers.layers.windows import SlidingWindow, as_image, single


class MaskedConv1d(SlidingWindow, nn.Conv1d):
    """`nn.Conv1d`, with its arguments and `state_dict`, on each sequence alone. Channels are last.

    `padding` may also be "causal", which pads on the left only. With stride 1 and padding that
    covers the kernel, outputs stay in their tokens' slots. Otherwise rows come out right-padded, as
    `output_mask` tells; a row that is empty, or too short for the kernel, comes out empty. For a
    `padding_mode` other than "zeros", use `Sequencewise`.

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
        size, step, gap = single(kernel_size), single(stride), single(dilation)
        check_sizes(kernel_size=size, stride=step, dilation=gap)
        reach = gap * (size - 1)
        if isinstance(padding, str):
            named = {"same": (reach // 2, reach - reach // 2), "causal": (reach, 0)}
            sides = named.get(padding, (0, 0))
        else:
            sides = single(padding), single(padding)
            check_sizes(0, padding=sides[0])
        if padding == "same" and step != 1:
            raise ValueError("padding='same' cannot be strided. Give a number, or use 'causal'.")

        shape = in_channels, out_channels, size, step, 0, gap, groups
        super().__init__(*shape, bias, "zeros", device, dtype)
        self.padding = padding if isinstance(padding, str) else sides[:1]
        self._set_window(reach, step, *sides)

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        layout = checked_layout(x, mask, self.in_channels)
        if cache is not None:
            return self._continue(x, layout, cache)
        self._require_whole_sequences()
        tokens, after = self._slide(self._convolve, x, layout)
        return after.unpack(tokens)

    def _convolve(self, x: Tensor) -> Tensor:
        if is_exported():  # From an example of one row, the 2-D form would take only one row.
            return F.conv1d(x, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)
        options = (1, *self.stride), 0, (1, *self.dilation), self.groups
        return F.conv2d(as_image(x), self.weight.unsqueeze(2), self.bias, *options).squeeze(2)

    def _continue(self, x: Tensor, layout: Layout, cache: KVCache) -> Tensor:
        """A chunk, with the tokens before it in place of the padding."""
        if self._sides != (self._reach, 0):
            fix = "Use padding='causal', or run whole sequences."
            refuse_cache(f"a MaskedConv1d with padding={self.padding!r}", fix)
        new, stride, past = layout.sequences, self.stride[0], cache.ledger.past(self, layout)
        tail = cache.recall(self, x.new_zeros(new.count, self._reach, x.shape[2])).to(x.dtype)
        chunk = new.to_rows(layout.pack(x))
        rows = F.pad(torch.cat([tail, chunk], dim=1), (0, 0, 0, stride))
        cache.remember(self, layout, _take(rows, new.device_lengths, self._reach))

        after, width = layout, (new.width + stride - 1) // stride
        if stride > 1:  # A window ends at every stride-th token, counted from the first of all.
            wait = -past.lengths % stride
            rows = _take(rows, new.put(wait), self._reach + new.width + 1)
            lengths = (new.added_to(-wait) + stride - 1) // stride
            after = layout.resized(lengths, width, (new.size + new.count * (stride - 1)) // stride)
            cache.ledger.resize(after)
        return after.unpack(after.sequences.from_rows(self._convolve(rows.mT).mT[:, :width]))


def _take(rows: Tensor, starts: Tensor, size: int) -> Tensor:
    """`size` tokens of each row, from its own start."""
    slots = starts[:, None] + torch.arange(size, device=rows.device)
    return rows[torch.arange(len(rows), device=rows.device)[:, None], slots]
