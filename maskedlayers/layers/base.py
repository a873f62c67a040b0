"""The base classes of every layer."""

import inspect
from typing import Any

from torch import Tensor, nn

from maskedlayers.masks import check_mask


class MaskedLayer(nn.Module):
    """A module called as `layer(x, mask=None)`, which treats each row as if it were alone.

    Subclass it and write `forward`; stacks and blocks then hand it the mask. If `forward` also has
    a `cache` parameter, the layer declares that it may be fed in chunks.

    >>> import torch
    >>> from maskedlayers import zero_padding
    >>> class RunningSum(MaskedLayer):
    ...     def forward(self, x, mask=None):
    ...         return zero_padding(zero_padding(x, mask).cumsum(1), mask)
    >>> RunningSum()(torch.ones(1, 3, 1), torch.tensor([[1, 0, 1]])).flatten()
    tensor([1., 0., 2.])
    """

    takes_cache = False
    sees_future = False
    """True if the layer's own code is known to read later tokens, so that decoders refuse it."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.takes_cache = "cache" in inspect.signature(cls.forward).parameters

    @property
    def ends_time(self) -> bool:
        """Whether the output has no time axis."""
        return False

    def output_mask(self, mask: Tensor) -> Tensor:
        """The mask of the output, given that of the input. Override it if the length changes."""
        return check_mask(mask)


class MaskedPool(MaskedLayer):
    """A layer that ends the time axis: (batch, time, dim) to (batch, features).

    In a stack, whatever follows a pool gets ordinary vectors and no mask.
    """

    @property
    def ends_time(self) -> bool:
        return True
