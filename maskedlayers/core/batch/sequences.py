"""A flat list of tokens, cut into sequences: all that a layer needs to know of a batch."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from maskedlayers.core.modes import is_eager, is_exported, is_traced

T = TypeVar("T")


class Sequences:
    """`count` sequences of at most `width` tokens, one after another in a list of `size`.

    There are three kinds:

    - *full*: every sequence has `width` tokens. Give no `lengths`.
    - *ragged*: the list holds only real tokens. Give `lengths`, on the host, and `size`.
    - *static*: the lengths may not be read. Each sequence has `width` slots, its real tokens first
      and then finite stand-ins. Give `lengths` alone.
    """

    def __init__(
        self,
        count: int,
        width: int,
        device: torch.device,
        lengths: Tensor | None = None,
        size: int | None = None,
    ) -> None:
        self.count, self.width, self.device, self._lengths = count, width, device, lengths
        self.full, self.ragged = lengths is None, size is not None
        self.static = not self.full and not self.ragged
        self.size = count * width if size is None else size
        self._list: list[int] | None = None
        self._memo: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, worked out once for all the layers that see this batch."""
        if not is_eager():
            return make()
        key = key, torch.is_inference_mode_enabled()  # Autograd refuses inference tensors.
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memo": {}}

    @property
    def lengths(self) -> Tensor:
        """(count,), on the host unless static or traced."""
        if self._lengths is not None:
            return self._lengths
        device = self.device if is_traced() else "cpu"
        return self.remember(
            "lengths", lambda: torch.full((self.count,), self.width, device=device)
        )

    def tolist(self) -> list[int]:
        """The lengths. Not for static sequences, nor while tracing."""
        if self._list is None:
            self._list = [self.width] * self.count if self.full else self.lengths.tolist()
        return self._list

    def read(self) -> "Sequences":
        """The same sequences without stand-ins. For static ones, that waits for the device."""
        if not self.static:
            return self
        lengths = self.lengths.cpu()
        return Sequences(self.count, self.width, self.device, lengths, int(lengths.sum()))

    def convert(self, tokens: Tensor, target: "Sequences") -> Tensor:
        """`tokens`, as the same sequences of another kind list them."""
        return tokens if target is self else target.from_rows(self.to_rows(tokens))

    def put(self, values: Tensor) -> Tensor:
        """Move values from the host to the tokens' device, without waiting for it."""
        if values.device == self.device:
            return values
        return values.to(self.device, non_blocking=self.device.type != "cpu")

    @property
    def owners(self) -> Tensor:
        """Each token's sequence, (size,)."""

        def make() -> Tensor:
            if self.ragged:
                return torch.repeat_interleave(self.put(self.lengths), output_size=self.size)
            rows = torch.arange(self.count, device=self.device)
            return rows[:, None].expand(self.count, self.width).flatten()

        return self.remember("owners", make)

    @property
    def positions(self) -> Tensor:
        """Each token's place in its sequence, (size,); 0 for a stand-in."""

        def make() -> Tensor:
            if self.ragged:
                starts = self.repeat(self.lengths.cumsum(0) - self.lengths)
                return torch.arange(self.size, device=self.device) - starts
            slots = torch.arange(self.width, device=self.device).expand(self.count, self.width)
            return (slots if self.full else slots * self.mask).flatten()

        return self.remember("positions", make)

    def continued(self, past: Tensor, padding_too: bool = False) -> Tensor:
        """`positions`, in sequences that have `past` tokens before these."""
        if self.full and self.width == 1:  # Autograd may not save an inference tensor.
            return self.put(past.clone() if torch.is_grad_enabled() else past)
        if self.ragged:
            return self.positions + self.repeat(past)
        positions = flatten(self.put(past)[:, None] + torch.arange(self.width, device=self.device))
        return positions if padding_too else self.clear(positions)

    @property
    def mask(self) -> Tensor:
        """The mask of `to_rows`, (count, width)."""
        slots, lengths = torch.arange(self.width, device=self.device), self.put(self.lengths)
        return slots < lengths[:, None]

    def repeat(self, values: Tensor) -> Tensor:
        """(count, ...) to (size, ...): each token gets the value of its sequence."""
        return self.put(values).index_select(0, self.owners)

    def clear(self, tokens: Tensor, fill: float = 0) -> Tensor:
        """`tokens` with `fill` in place of the stand-ins."""
        return keep(tokens, self.mask.flatten(), fill) if self.static else tokens

    def to_rows(self, tokens: Tensor, fill: float = 0) -> Tensor:
        """(size, ...) to (count, width, ...), padded on the right with `fill`."""
        if self.ragged:
            rows = tokens.new_full((self.count * self.width, *tokens.shape[1:]), fill)
            tokens = rows.index_copy(0, self.owners * self.width + self.positions, tokens)
        return torch.unflatten(self.clear(tokens, fill), 0, (self.count, self.width))

    def from_rows(self, rows: Tensor) -> Tensor:
        """Undo `to_rows`."""
        return rows[self.owners, self.positions] if self.ragged else self.clear(flatten(rows))


def flatten(x: Tensor) -> Tensor:
    """(batch, time, ...) to (batch * time, ...)."""
    tokens, exported = x.flatten(0, 1), type(x) is not Tensor and is_exported()
    # Export cannot work out the strides of this view once it is unflattened again.
    return tokens.clone(memory_format=torch.contiguous_format) if exported else tokens


def keep(x: Tensor, mask: Tensor, fill: float = 0) -> Tensor:
    """`x` where `mask`, over its leading axes, is True. Multiplying instead would keep NaN."""
    return torch.where(mask[(...,) + (None,) * (x.ndim - mask.ndim)], x, x.new_full((), fill))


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
