"""Finding a tensor's batch and time axes, and from them its real entries.

A size proves nothing, since a width may equal the length. So the module is run on one more row, and
on rows of other lengths, and the axes that follow are the ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.testing.batch import Batch
from maskedlayers.testing.subject import OutputMask, Run

Shapes = dict[str, torch.Size]

# Where the real entries of a time axis are: in the tokens' own slots ("tokens"), where
# `output_mask` says ("declared"), or in one of these places.
_INFERRED = (
    "aligned",  # As many as the row has alone, on the side where its tokens are.
    "start",  # As many, at the start.
    "prepended",  # The tokens' slots, after entries such as a [CLS] token.
    "appended",  # The tokens' slots, and entries after the last slot.
)


@dataclass(frozen=True)
class Axes:
    shape: torch.Size
    """On the user's batch."""
    batch: int | None
    time: dict[int, str] = field(default_factory=dict)
    """Each time axis, and where its real entries are."""
    per_token: bool = False
    """Whether every time axis has one entry for each token."""

    def variants(self) -> list["Axes"]:
        """The readings that the shapes leave open, the most likely first."""
        unknown = [axis for axis, rule in self.time.items() if rule in _INFERRED]
        rules = _INFERRED if unknown else _INFERRED[:1]
        return [replace(self, time=self.time | dict.fromkeys(unknown, rule)) for rule in rules]


@dataclass(frozen=True)
class Reading:
    """A tensor with an axis of rows in front, and two masks of its shape."""

    values: Tensor
    real: Tensor
    watched: Tensor

    @property
    def entries(self) -> Tensor:
        return self.values[self.watched]


class Survey:
    """The axes of each tensor that `run` gives. One that cannot be placed is not in `axes`."""

    def __init__(
        self, run: Callable[[Batch], Run], batch: Batch, output_mask: OutputMask | None
    ) -> None:
        self._run, self._batch, self._output_mask = run, batch, output_mask
        self._declared = _widths(output_mask(batch.mask)) if output_mask else ()
        self._measured: dict[tuple, Shapes | None] = {}
        self.given, longest = run(batch), int(batch.lengths.argmax())
        more = self.shapes(batch.take([*range(len(batch.mask)), longest]))
        rows, length = [batch.alone(row) for row in batch.used_rows], int(batch.lengths.max())
        rows += [batch.alone(longest).cut(0, n) for n in (length - 1, length // 2) if n]
        alone = [(len(row.slots), found) for row in rows if (found := self._alone(row)) is not None]
        self.one_width = all(length == len(batch.slots) for length, _ in alone)
        refilled = run(batch.altered(~batch.mask, 0)).tensors if self.one_width else {}
        self.axes: dict[str, Axes] = {}
        for key, tensor in self.given.tensors.items():
            shapes = [(length, found[key]) for length, found in alone if key in found]
            axes = self._place(tensor.shape, (more or {}).get(key), shapes)
            if axes and self.one_width:
                axes = self._guess(axes, tensor, refilled.get(key))
            if axes:
                self.axes[key] = axes

    def reading(self, run: Run, key: str, axes: Axes) -> Reading | None:
        """None if this run's tensor does not fit the axes."""
        batch, tensor = run.batch, run.tensors.get(key)
        if tensor is None or tensor.ndim != len(axes.shape):
            return None
        if batch.documents is not None and axes.batch is not None and axes.batch not in axes.time:
            in_place = axes.per_token and tensor.shape[axes.batch] == len(batch.mask)
            batch = batch if in_place else batch.apart()  # Otherwise each document has a row.
        if (values := self._by_row(tensor, axes, batch)) is None:
            return None
        column = (-1,) + (1,) * tensor.ndim
        # With a time axis even an empty row may have real entries, such as a [CLS] token.
        real = (batch.mask.any(1) | bool(axes.time)).view(column)
        watched = batch.watched.any(1).view(column)
        for axis, rule in axes.time.items():
            size = values.shape[axis + 1]
            if run.cache is None or not len(run.cache.lengths):
                slots, seen = self._watched_slots(key, axis, rule, batch, size)
            else:
                slots = seen = batch.mask if axes.per_token else run.cache.output_mask
                if slots.shape[1] != size:
                    return None
            shape = [len(slots), *(size if each == axis else 1 for each in range(tensor.ndim))]
            real, watched = real & slots.reshape(shape), watched & seen.reshape(shape)
        real, watched = (mask.to(values.device).expand_as(values) for mask in (real, watched))
        return Reading(values, real, watched)

    def shapes(self, batch: Batch) -> Shapes | None:
        """Those of the tensors on another batch, or None if the module refuses it."""
        try:
            return self._run(batch).shapes
        except Exception:  # A right model may refuse this shape. The probes say so if it matters.
            return None

    def _alone(self, row: Batch) -> Shapes | None:
        """The shapes for a `Batch.alone`. They may depend on its values, not only on its length."""
        inputs = row.per_token | row.per_pair | row.per_sequence
        values = tuple(tuple(each[0].flatten().tolist()) for each in inputs.values())
        if values not in self._measured:
            self._measured[values] = self.shapes(row)
        return self._measured[values]

    def _place(
        self, shape: torch.Size, more: torch.Size | None, alone: list[tuple[int, torch.Size]]
    ) -> Axes | None:
        """From the shapes on the user's batch, on one more row, and at each length alone."""
        if (batch := self._batch_axes(shape, more)) is None or len(batch) > 1:
            return None
        alone = [(length, other) for length, other in alone if len(other) == len(shape)]
        time, per_token = {}, []
        for axis, size in enumerate(shape):
            follows_the_length = any(other[axis] != size for _, other in alone)
            if not (follows_the_length or self._has_a_declared_width(shape, axis)):
                continue
            folded_rows = len(self._batch.mask) if axis in batch else 1
            has_one_for_each = all(other[axis] == folded_rows * n for n, other in alone)
            per_token.append(follows_the_length and has_one_for_each)
            is_declared = not follows_the_length or (axis not in batch and size in self._declared)
            time[axis] = "declared" if is_declared else "tokens" if per_token[-1] else "aligned"
        return Axes(shape, next(iter(batch), None), time, bool(time) and all(per_token))

    def _batch_axes(self, shape: torch.Size, more: torch.Size | None) -> list[int] | None:
        """Those that grow with one `more` row. If the module refuses that, the first that fits."""
        if more is None:
            return [axis for axis, size in enumerate(shape) if size == len(self._batch.mask)][:1]
        if len(more) != len(shape):
            return None
        return [axis for axis, size in enumerate(shape) if size != more[axis]]

    def _has_a_declared_width(self, shape: torch.Size, axis: int) -> bool:
        """Whether it is where time usually is, and as wide as `output_mask` but not the input."""
        is_usual_axis = axis == 1 and len(shape) > 2
        is_resized = shape[axis] != len(self._batch.slots)
        return is_usual_axis and is_resized and shape[axis] in self._declared[:1]

    def _guess(self, axes: Axes, tensor: Tensor, refilled: Tensor | None) -> Axes | None:
        """Go by the sizes, and by which entries change when the padding does."""
        if refilled is None or refilled.shape != tensor.shape:
            return None
        before, after = (self._by_row(each, axes, self._batch) for each in (tensor, refilled))
        if before is None or after is None:
            return None
        used = self._batch.mask.any(1).to(before.device)
        changed, kept = (before != after)[used], ((before == after) & (before != 0))[used]
        rules = {len(self._batch.slots): "tokens"} | dict.fromkeys(self._declared[:1], "declared")
        fits = [a for a, size in enumerate(axes.shape) if size in rules and a != axes.batch]
        if changed.any():
            telling = [axis for axis in fits if _changes_partly_along(axis, changed, kept)]
            likely = [axis for axis in fits if axis == 1 or rules[axes.shape[axis]] == "declared"]
            fits = telling or likely
            if not fits and tensor.ndim > 2 and not _changes_a_whole_row(changed, kept):
                return None
        time = {axis: rules[axes.shape[axis]] for axis in fits[:1]}
        per_token = [axes.shape[axis] for axis in time] == [len(self._batch.slots)]
        return replace(axes, time=time, per_token=per_token)

    def _by_row(self, tensor: Tensor, axes: Axes, batch: Batch) -> Tensor | None:
        """With a new axis of rows in front. The batch axis keeps what was folded into it."""
        rows, axis = len(batch.mask), axes.batch
        fixed = [each for each in range(tensor.ndim) if each != axis and each not in axes.time]
        if any(tensor.shape[each] != axes.shape[each] for each in fixed):
            return None
        if axis is None:
            return tensor.expand(rows, *tensor.shape)
        if axis not in axes.time:
            fits = tensor.shape[axis] * len(self._batch.mask) == axes.shape[axis] * rows
        elif axes.per_token and tensor.shape[axis] == batch.mask.sum():
            # The real tokens are packed along this axis.
            index = (batch.mask.flatten().cumsum(0) - 1).clamp(min=0)
            tensor, fits = tensor.index_select(axis, index), True
        else:
            fits = axes.per_token and tensor.shape[axis] == batch.mask.numel()
        if not fits or tensor.shape[axis] % rows:
            return None
        return tensor.unflatten(axis, (rows, tensor.shape[axis] // rows)).movedim(axis, 0)

    def _watched_slots(
        self, key: str, axis: int, rule: str, batch: Batch, size: int
    ) -> tuple[Tensor, Tensor]:
        """The real slots of a time axis, and those of them that the watched tokens add."""

        def count(mask: Tensor) -> Tensor:
            slots = self._slots(key, axis, rule, batch.within(mask), size)
            return slots.sum(1, True) * mask.any(1, True)

        real = self._slots(key, axis, rule, batch, size)
        if batch.only is None:
            return real, real
        earlier, rank = batch.mask & (batch.watched.cumsum(1) == 0), real.cumsum(1)
        return real, real & (rank > count(earlier)) & (rank <= count(earlier | batch.watched))

    def _slots(self, key: str, axis: int, rule: str, batch: Batch, size: int) -> Tensor:
        mask = batch.mask
        if rule == "declared" and self._output_mask:
            mask = self._output_mask(mask)
        elif rule in ("prepended", "appended") and (added := size - mask.shape[1]) > 0:
            mask = F.pad(mask, (added, 0) if rule == "prepended" else (0, added), value=True)
        elif rule in _INFERRED:
            lengths = [[self._length(key, axis, batch.alone(row))] for row in range(len(mask))]
            slots = torch.arange(size, device=mask.device)
            start = slots < slots.new_tensor(lengths)
            mask = torch.where(mask[:, :1], start, start.flip(1)) if rule == "aligned" else start
        # An output may end at the last real token, as unpacking an RNN's does.
        return F.pad(mask, (0, size - mask.shape[1]))

    def _length(self, key: str, axis: int, row: Batch) -> int:
        """That of a row alone, or of a slightly shorter one if the module refuses it."""
        for accepted in range(len(row.slots), 0, -1)[:32]:
            if (shapes := self._alone(row.cut(0, accepted))) is not None:
                return shapes[key][axis] if len(shapes.get(key, ())) > axis else 0
        return 0


def _changes_partly_along(axis: int, changed: Tensor, kept: Tensor) -> bool:
    """As along time, where the padding's entries change and the real ones stay."""
    return bool((changed.any(axis + 1) & kept.any(axis + 1)).any())


def _changes_a_whole_row(changed: Tensor, kept: Tensor) -> bool:
    """Such a tensor leaks however it is read."""
    some_change, some_stay = (each.reshape(len(each), -1).any(1) for each in (changed, kept))
    return bool((some_change & ~some_stay).any())


def _widths(mask: Tensor) -> tuple[int, int]:
    """Those of an output with this mask: in full, and ending at the last real entry."""
    return mask.shape[1], int(mask.any(0).flip(0).cumsum(0).count_nonzero())
