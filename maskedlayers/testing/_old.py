"""Moving real tokens to the left of their rows, and back."""

from torch import Tensor

from maskedlayers import Layout, zero_padding

__all__ = ["close_up", "reopen", "zero_padding"]


def close_up(x: Tensor, mask: Tensor) -> Tensor:
    return Layout(mask.sort(dim=1, descending=True).values).unpack(x[mask])


def reopen(x: Tensor, mask: Tensor) -> Tensor:
    return Layout(mask).unpack(x[mask.sort(dim=1, descending=True).values])
