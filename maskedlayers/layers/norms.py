"""Norms whose statistics run over time, and so must leave the padding out. Channels are last."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.batch.reading import checked_layout
from maskedlayers.core.batch.sequences import widen
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import refuse_cache, require_whole_sequences
from maskedlayers.core.runtime.internals import is_called_by


class MaskedBatchNorm(MaskedLayer, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, with its arguments and `state_dict`, over the batch's real tokens.

    A training batch of fewer than two real tokens leaves the running statistics alone. With
    `sync=True`, training uses the real tokens of all processes, and with a `process_group`, those
    of that group. In evaluation it takes a `KVCache`.

    >>> x, mask = torch.tensor([[[1.0], [3.0], [9.0]]]), torch.tensor([[1, 1, 0]])
    >>> MaskedBatchNorm(1, affine=False)(x, mask).flatten().round()
    tensor([-1.,  1.,  0.])
    """

    sees_future = True
    _defaults: ClassVar = {"sync": False, "process_group": None}

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        sync: bool = False,
        process_group: Any = None,
    ) -> None:
        if not isinstance(sync, bool):
            raise TypeError(f"sync must be a bool, got {sync!r}. Pass a group as process_group=.")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:  # torch 2.6 has no such argument.
            self.register_parameter("bias", None)
        self.sync, self.process_group = sync or process_group is not None, process_group

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        layout = checked_layout(x, mask, self.num_features)
        tokens = widen(layout.pack(x))
        if self.training or self.running_mean is None or self.running_var is None:
            if cache is not None:
                fix = "Call model.eval(), and keep track_running_stats=True."
                refuse_cache("a MaskedBatchNorm that uses the batch's statistics", fix)
            require_whole_sequences(self)
            count = self._total(layout.lengths.sum())
            mean = self._total(layout.sequences.clear(tokens).sum(0)) / count.clamp(min=1)
            centred = layout.sequences.clear(tokens - mean)
            variance = self._total((centred * centred).sum(0)) / count.clamp(min=1)
            if self.training and self.track_running_stats:
                self._track(mean.detach(), variance.detach(), count)
        else:
            centred, variance = tokens - self.running_mean, self.running_var.to(tokens.dtype)
        scaled = centred * _scale(self, variance)
        return layout.unpack((scaled if self.bias is None else scaled + self.bias).to(x.dtype))

    def _total(self, own: Tensor) -> Tensor:
        if not (self.sync and self.training and dist.is_initialized()):
            return own
        return _SumOverProcesses.apply(own, self.process_group)

    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        enough = count > 1
        self.num_batches_tracked.add_(enough.long())
        batches = self.num_batches_tracked.to(mean.dtype)
        momentum = 1 / batches if self.momentum is None else self.momentum
        unbiased = variance * count / (count - 1)
        for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.copy_(torch.where(enough, running + momentum * (new - running), running))

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # torch offers no way to opt out, and this call is its last before it swaps the layer.
        if is_called_by("convert_sync_batchnorm"):
            raise TypeError(
                "convert_sync_batchnorm would swap a MaskedBatchNorm for a layer without a mask. "
                "Build it with sync=True instead, and convert only the model's other parts."
            )
        return super().named_children()


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(gradient, ctx.group), None


class MaskedGroupNorm(MaskedLayer, nn.GroupNorm):
    """`nn.GroupNorm`, with its arguments and `state_dict`, over each sequence's real tokens.

    With one group for each channel it is instance norm.

    >>> x, mask = torch.tensor([[[1.0], [3.0], [9.0]]]), torch.tensor([[1, 1, 0]])
    >>> MaskedGroupNorm(1, 1, affine=False)(x, mask).flatten().round()
    tensor([-1.,  1.,  0.])
    """

    sees_future = True

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        require_whole_sequences(self)
        layout = checked_layout(x, mask, self.num_channels)
        sequences, tokens = layout.sequences, widen(layout.pack(x))
        _, centred, mean, variance = sequences.moments(tokens, self.num_groups)
        scale = _scale(self, variance)
        shift = -mean * scale if self.bias is None else self.bias - mean * scale
        return layout.unpack(sequences.affine(centred, shift, scale).to(x.dtype))


def _scale(norm: MaskedBatchNorm | MaskedGroupNorm, variance: Tensor) -> Tensor:
    scale = (variance + norm.eps).rsqrt()
    return scale if norm.weight is None else scale * norm.weight
