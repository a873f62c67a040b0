"""Sequences whose lengths may not be read, so that every shape must be fixed in advance."""

import torch
from torch import Tensor

from maskedlayers.core.batch.ragged import Ragged
from maskedlayers.core.batch.sequences import Sequences, keep, memoized


class Static(Sequences):
    """The list has every slot of `mask`, (count, width), and stand-ins where that is False.

    Each row's real tokens come first.
    """

    is_even, has_stand_ins = False, True

    def __init__(self, mask: Tensor) -> None:
        super().__init__(mask.shape[0], mask.shape[1], mask.device)
        self._mask = mask

    @memoized
    def lengths(self) -> Tensor:
        return self._mask.sum(1)

    @property
    def mask(self) -> Tensor:
        return self._mask

    def read(self) -> Sequences:
        lengths = self.lengths.cpu()
        return Ragged(lengths, int(lengths.sum()), self.width, self.device)

    def clear(self, tokens: Tensor, fill: float = 0) -> Tensor:
        return keep(tokens, self._mask.flatten(), fill)

    def fill_in(self, tokens: Tensor) -> Tensor:
        return with_stand_ins(tokens, self._mask.flatten())

    def end(self, last: bool) -> Tensor:
        firsts = self.width * torch.arange(self.count, device=self.device)
        return (firsts + self.lengths - 1 if last else firsts) * (self.lengths > 0)


def with_stand_ins(tokens: Tensor, real: Tensor) -> Tensor:
    """A list of tokens in which the first real one has taken the place of all padding.

    Zeros will not do, as code such as `x / x.norm()` is not finite there.
    """
    if tokens.numel() == 0:
        return tokens
    real = real[(...,) + (None,) * (tokens.ndim - 1)]
    first = real.flatten().int().argmax(0, keepdim=True)
    stand_in = torch.where(
        real.index_select(0, first), tokens.detach().index_select(0, first), ordinary(tokens)
    )
    return torch.where(real, tokens, stand_in)


def ordinary(x: Tensor) -> Tensor:
    """Features for when there is no real token to copy: positive and not constant, or id 0."""
    if x.ndim == 1 or not x.is_floating_point():
        return x.new_zeros(())
    return torch.linspace(0.25, 0.75, x.shape[-1], device=x.device).to(x.dtype)
