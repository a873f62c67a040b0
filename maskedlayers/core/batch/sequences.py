"""A flat list of tokens, cut into sequences: all that a layer needs to know of a batch."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.runtime.devices import upload
from maskedlayers.core.runtime.modes import is_eager, is_exported, is_readable, is_traced
from maskedlayers.core.runtime.sizes import is_computed
from maskedlayers.core.runtime.views import unviewed

T = TypeVar("T")

# From this many elements on, a CPU adds rows to zeros faster than it copies them there.
_WORTH_ADDING = 50_000


def memoized(method: Callable[[Any], Tensor]) -> Any:
    """A property of `Sequences` that is worked out once for all the layers that see the batch."""
    return property(lambda self: self.memo(method.__name__, lambda: method(self)))


class Sequences:
    """`count` sequences of `width` tokens each, one after another in a list of `size`.

    Two subclasses hold sequences of other lengths: `Ragged` lists only the real tokens, and
    `Static` a fixed number of slots. A layer asks any of them for rows, sums or positions in the
    same way.
    """

    is_even = True
    """Whether every sequence is known to have `width` tokens."""
    has_stand_ins = False
    """Whether the list has entries for the padding, because the lengths may not be read."""
    is_bounded = False
    """Whether those all follow the real tokens, and fill the list up to the user's `max_tokens`."""

    def __init__(self, count: int, width: int, device: torch.device) -> None:
        self.count, self.width, self.size, self.device = count, width, count * width, device
        self._memo: dict[Hashable, tuple[Any, Any]] = {}

    @property
    def lists_all_padding(self) -> bool:
        """Whether the list has a stand-in for each slot of the padding, and so saves no work."""
        return self.has_stand_ins and not self.is_bounded

    def memo(self, name: Hashable, make: Callable[[], T], given: Any = None) -> T:
        """`make()`, worked out once for all the layers that see this batch.

        `given` is what else it depends on. Only the latest is kept, as a `Layout` may live long.
        """
        if not is_eager():
            return make()
        key = name, torch.is_inference_mode_enabled()  # Autograd refuses inference tensors.
        known = self._memo.get(key)
        if known is None or known[0] != given:
            known = self._memo[key] = given, make()
        return known[1]

    def memo_after(self, past: Tensor, name: Hashable, make: Callable[[], T]) -> T:
        """`memo`, for what depends on the lengths of a cached `past`."""
        return self.memo(name, make, past.tolist()) if is_readable(past) else make()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memo": {}}

    def to(self, device: torch.device) -> "Sequences":
        return Sequences(self.count, self.width, device)

    def put(self, values: Tensor) -> Tensor:
        """Move values from the host to the tokens' device, without waiting for it."""
        return values if values.device == self.device else upload(values, self.device)

    @memoized
    def lengths(self) -> Tensor:
        """(count,), on the host wherever they may be read."""
        device = self.device if is_traced() else "cpu"
        return torch.full([self.count], self.width, device=device)

    @memoized
    def device_lengths(self) -> Tensor:
        """(count,), on the tokens' device."""
        if self.is_even:  # The capture of a CUDA graph refuses an upload.
            return torch.full([self.count], self.width, device=self.device)
        return self.put(self.lengths)

    def tolist(self) -> list[int]:
        """The lengths. Not with stand-ins, nor while tracing."""
        return [self.width] * self.count

    def read(self) -> "Sequences":
        """The same sequences without stand-ins, if need be by waiting for the device."""
        return self

    def added_to(self, past: Tensor) -> Tensor:
        """The lengths, with `past` tokens before each sequence. On the host if both are."""
        if self.is_even:
            return past + self.width
        if past.device == self.lengths.device:
            return past + self.lengths
        return self.put(past) + self.device_lengths

    def level(self, past: Tensor) -> int | None:
        """The length of the `past`, if all rows are known to be level both before and after."""
        lengths = set(past.tolist()) if self.is_even and is_readable(past) else ()
        return min(lengths) if len(lengths) == 1 else None

    @memoized
    def owners(self) -> Tensor:
        """Each token's sequence, (size,)."""
        return self._listed(torch.arange(self.count, device=self.device)[:, None])

    @memoized
    def positions(self) -> Tensor:
        """Each token's place in its sequence, (size,); 0 for a stand-in."""
        return self.clear(self._listed(torch.arange(self.width, device=self.device)))

    def _listed(self, values: Tensor) -> Tensor:
        """`values`, broadcast to (count, width) and flattened."""
        # With `expand`, an export from an example of one row would take only one row.
        return (values + values.new_zeros(self.count, self.width)).flatten()

    def continued(self, past: Tensor) -> Tensor:
        """`positions`, after `past` tokens in each sequence. Stand-ins count on, too."""
        return self.memo_after(past, "continued", lambda: self._continued(self.put(past)))

    def _continued(self, past: Tensor) -> Tensor:
        return (past[:, None] + torch.arange(self.width, device=self.device)).flatten()

    @property
    def mask(self) -> Tensor:
        """The mask of `to_rows`, (count, width)."""
        return torch.arange(self.width, device=self.device) < self.device_lengths[:, None]

    def repeat(self, values: Tensor) -> Tensor:
        """(count, ...) to (size, ...): each token gets the value of its sequence."""
        return self.put(values).index_select(0, self.owners)

    def clear(self, tokens: Tensor, fill: float = 0) -> Tensor:
        """`tokens` with `fill` in place of any stand-ins."""
        return tokens

    def fill_in(self, tokens: Tensor) -> Tensor:
        """`tokens` with a harmless value in place of any stand-ins."""
        return tokens

    def to_rows(self, tokens: Tensor, fill: float = 0) -> Tensor:
        """(size, ...) to (count, width, ...), padded on the right with `fill`."""
        return torch.unflatten(self.clear(tokens, fill), 0, (self.count, self.width))

    def from_rows(self, rows: Tensor) -> Tensor:
        """Undo `to_rows`."""
        return self.clear(flatten(rows))

    def convert(self, tokens: Tensor, target: "Sequences") -> Tensor:
        """`tokens`, as `target` lists them: the same sequences, of another kind or width."""
        if is_eager() and not self.has_stand_ins and not target.has_stand_ins:
            return tokens
        sides = (0, 0) * (tokens.ndim - 1) + (0, target.width - self.width)
        return target.from_rows(F.pad(self.to_rows(tokens), sides))

    def is_worth_cutting(self, x: Tensor) -> bool:
        """Whether to take the sequences of `x` one by one, as their padding would cost more."""
        return False

    def sum(self, tokens: Tensor) -> Tensor:
        """(size, dim) to (count, dim), in at least float32."""
        return self.to_rows(tokens).sum(1, dtype=torch.promote_types(tokens.dtype, torch.float32))

    @memoized
    def divisors(self) -> Tensor:
        """What turns a `sum` into a mean, (count, 1)."""
        return self.device_lengths.clamp(min=1)[:, None]

    def max(self, tokens: Tensor) -> Tensor:
        """(size, dim) to (count, dim), with zeros for an empty sequence."""
        return self.unless_empty(amax(self.to_rows(tokens, -torch.inf)))

    def unless_empty(self, values: Tensor) -> Tensor:
        """(count, ...), with zeros for the empty sequences."""
        is_full = self.is_even and not is_exported()  # An export may be run on a width of zero.
        return values if is_full else keep(values, self.device_lengths > 0)

    def end(self, last: bool) -> Tensor:
        """Where in the list each sequence's first or last token is. 0 for an empty sequence."""
        lengths = self.device_lengths
        return (lengths.cumsum(0) - (1 if last else lengths)) * (lengths > 0)

    def affine(self, tokens: Tensor, shift: Tensor, scale: Tensor | None = None) -> Tensor:
        """`tokens * scale + shift`, where each token meets the values of its own sequence."""
        rows = self.to_rows(tokens)
        return self.from_rows((rows if scale is None else rows * scale[:, None]) + shift[:, None])

    def moments(self, tokens: Tensor, groups: int | None = None) -> tuple[Tensor, ...]:
        """A rough mean, the tokens less that, their remaining mean, and their variance.

        A norm magnifies the rounding of a mean, so it is taken twice. With `groups`, the features
        of a group share their statistics.
        """

        def mean(values: Tensor) -> Tensor:
            means = self.sum(values) / self.divisors
            if groups is None:
                return means
            grouped = means.unflatten(1, (groups, -1))
            return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)

        with torch.no_grad():
            rough = mean(tokens.detach())
        centred = self.affine(tokens, -rough)
        rest, squares = mean(centred), mean(centred * centred)
        return rough, centred, rest, torch.addcmul(squares, rest, rest, value=-1).relu()


def flatten(x: Tensor) -> Tensor:
    """(batch, time, ...) to (batch * time, ...)."""
    if type(x) is Tensor or not is_exported():
        return x.flatten(0, 1)
    if not is_computed(x.shape[0]) and x.shape[0] == 1:  # Flattening would rule out one token.
        return x.squeeze(0)
    # Export would fix a batch of one row at that size if it could view it, and it cannot work out
    # the strides of such a view once that is unflattened again.
    dense = torch.contiguous_format
    return x.clone(memory_format=dense).flatten(0, 1).clone(memory_format=dense)


def keep(x: Tensor, mask: Tensor, fill: float = 0) -> Tensor:
    """`x` where `mask`, over its leading axes, is True. Multiplying instead would keep NaN."""
    return torch.where(mask[(...,) + (None,) * (x.ndim - mask.ndim)], x, x.new_full((), fill))


def spread(tokens: Tensor, index: Tensor, size: int) -> Tensor:
    """A list of `size` zeros, with the `tokens` in its distinct entries `index`."""
    zeros = tokens.new_zeros(size, *tokens.shape[1:])
    if is_readable(tokens) and tokens.numel() >= _WORTH_ADDING:
        return zeros.index_add_(0, index, tokens)
    return zeros.index_put_((index,), tokens)


def take_slots(x: Tensor, numbers: Tensor, fill: float) -> Tensor:
    """For each of `numbers`, that slot of `x`, (batch, time, ...), from 1 on. 0 gives `fill`."""
    slots = torch.cat([x.new_full((1, *x.shape[2:]), fill), flatten(x)])
    return unviewed(torch.unflatten(slots.index_select(0, flatten(numbers)), 0, numbers.shape))


def widen(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x if x.element_size() >= 4 else x.float()


def amax(x: Tensor) -> Tensor:
    if type(x) is not Tensor and is_exported():  # It may be run on an empty axis, and cannot ask.
        return F.pad(x, (0, 0, 0, 1), value=-torch.inf).amax(-2)
    # amax refuses an empty axis, whose sum is the zeros that we want.
    return x.sum(-2) if x.shape[-2] == 0 else x.amax(-2)


def equal_groups(keys: list) -> list[list[int]]:
    """The indices of each distinct key."""
    groups = defaultdict(list)
    for i, key in enumerate(keys):
        groups[key].append(i)
    return list(groups.values())
