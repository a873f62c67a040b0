"""Norms whose statistics run over time, and so must leave the padding out. Channels are last."""

import torch
from einops import repeat
from torch import Tensor, nn

from maskedlayers.checks import check_features
from maskedlayers.functional import masked_mean, masked_moments
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import Layout


# Not an nn.BatchNorm1d, which `convert_sync_batchnorm` would swap for a layer without a mask.
class MaskedBatchNorm(MaskedLayer, nn.modules.batchnorm._NormBase):
    """`nn.BatchNorm1d`, with its arguments and `state_dict`, over the batch's real tokens.

    A training batch of fewer than two real tokens leaves the running statistics alone.

    >>> x, mask = torch.tensor([[[1.0], [3.0], [9.0]]]), torch.tensor([[1, 1, 0]])
    >>> MaskedBatchNorm(1, affine=False)(x, mask).flatten().round()
    tensor([-1.,  1.,  0.])
    """

    sees_future = True

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_features(x, self.num_features)
        layout = Layout(x, mask)
        tokens = layout.pack(x)
        if self.training or self.running_mean is None or self.running_var is None:
            real = None if layout.real is None else layout.real[None]
            mean, variance = masked_moments(tokens[None], real)
            if self.training and self.track_running_stats:
                self._track(mean[0].detach(), variance[0].detach(), layout.mask.sum())
        else:
            wide = torch.promote_types(x.dtype, torch.float32)
            mean, variance = self.running_mean.to(wide), self.running_var.to(wide)
        return layout.unpack(_shift(self, (tokens - mean) * _scale(self, variance)).to(x.dtype))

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


class MaskedGroupNorm(MaskedLayer, nn.GroupNorm):
    """`nn.GroupNorm`, with its arguments and `state_dict`, over each row's real tokens.

    With one group for each channel it is instance norm.

    >>> x, mask = torch.tensor([[[1.0], [3.0], [9.0]]]), torch.tensor([[1, 1, 0]])
    >>> MaskedGroupNorm(1, 1, affine=False)(x, mask).flatten().round()
    tensor([-1.,  1.,  0.])
    """

    sees_future = True

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_features(x, self.num_channels)
        layout = Layout(x, mask)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        centred = layout.pack(wide) - layout.repeat(self._group_means(wide, layout))
        variance = self._group_means(layout.spread(centred.square()), layout)
        return layout.unpack(
            _shift(self, centred * layout.repeat(_scale(self, variance))).to(x.dtype)
        )

    def _group_means(self, x: Tensor, layout: Layout) -> Tensor:
        """For each row and channel, the mean over the real tokens and the channel's group."""
        size = self.num_channels // self.num_groups
        means = masked_mean(x, layout.mask).unflatten(1, (self.num_groups, size)).mean(-1)
        return repeat(means, "batch groups -> batch (groups size)", size=size)


def _scale(norm: MaskedBatchNorm | MaskedGroupNorm, variance: Tensor) -> Tensor:
    scale = (variance + norm.eps).rsqrt()
    return scale if norm.weight is None else scale * norm.weight


def _shift(norm: MaskedBatchNorm | MaskedGroupNorm, x: Tensor) -> Tensor:
    return x if norm.bias is None else x + norm.bias
