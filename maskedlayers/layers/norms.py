"""Norms whose statistics run over time, and so must leave the padding out. Channels are last."""

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from maskedlayers.checks import check_features
from maskedlayers.functional import masked_moments
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import Layout, zero_padding


# Not an nn.BatchNorm1d, which `convert_sync_batchnorm` would swap for a layer without a mask.
class MaskedBatchNorm(MaskedLayer, nn.modules.batchnorm._NormBase):
    """`nn.BatchNorm1d`, with its arguments and `state_dict`, over the batch's real tokens.

    A training batch of fewer than two real tokens leaves the running statistics alone.

    >>> x, mask = torch.tensor([[[1.0], [3.0], [9.0]]]), torch.tensor([[1, 1, 0]])
    >>> MaskedBatchNorm(1, affine=False)(x, mask).flatten().round()
    tensor([-1.,  1.,  0.])
    """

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
            mean, variance = self.running_mean, self.running_var
        return layout.unpack(_normalize(self, tokens, mean, variance))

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

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        check_features(x, self.num_channels)
        mean, variance = masked_moments(x, mask)
        # A group's variance is that within its channels plus that between them.
        group_mean = self._over_groups(mean)
        variance = self._over_groups(variance + (mean - group_mean).square())
        out = _normalize(self, zero_padding(x, mask), group_mean[:, None], variance[:, None])
        return zero_padding(out, mask)

    def _over_groups(self, values: Tensor) -> Tensor:
        """Replace each channel's value by the mean of its group."""
        size = self.num_channels // self.num_groups
        means = rearrange(values, "batch (groups size) -> batch groups size", size=size).mean(-1)
        return repeat(means, "batch groups -> batch (groups size)", size=size)


def _normalize(
    norm: MaskedBatchNorm | MaskedGroupNorm, x: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    scale = (variance.to(dtype) + norm.eps).rsqrt()
    out = (x - mean.to(dtype)) * (scale if norm.weight is None else scale * norm.weight)
    return (out if norm.bias is None else out + norm.bias).to(x.dtype)
