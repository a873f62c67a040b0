"""Which tensors in a module's output can be checked, and which of their entries are real."""

from contextlib import suppress
from functools import partial

import torch

from maskedlayers.core.checks import describe
from maskedlayers.testing.axes import Axes, Reading, Survey
from maskedlayers.testing.batch import Batch
from maskedlayers.testing.probes import Probe
from maskedlayers.testing.subject import Run, Subject, differs


class Outputs(Survey):
    """`axes` holds those that can be checked, and `left_out` says why the others cannot.

    A right model passes the probes in `evidence`, so they tell what the shapes leave open.
    """

    def __init__(self, subject: Subject, batch: Batch, evidence: list[Probe]) -> None:
        super().__init__(subject.run, batch, subject.declared)
        self.axes = {key: a for key, a in self.axes.items() if _is_plain(a, len(batch.mask))}
        found = self.given.tensors | self.given.objects
        # A loss may come before the main output.
        self.main = next((key for key, shape in self.given.shapes.items() if shape), "")
        if self.main not in self.axes:
            fix = "Use call= to return a tensor with the batch first."
            if self.main and self.one_width:
                fix = "It refuses narrower input, so pass output_mask=, which gives its mask."
            raise _unreadable(self.given, self.main or next(iter(found), "output"), fix)
        self.left_out = [
            f"{key} was not checked: it is {describe(value)}, whose axes are unknown"
            for key, value in found.items()
            if key not in self.axes
        ]
        self._settle(subject, evidence)
        if not self._responds(subject, batch):
            raise ValueError(
                "this check would prove nothing: the real outputs are the same for any input. "
                "Use longer rows, or weights that are not zero."
            )

    def describes(self, run: Run) -> bool:
        """Whether this run on the user's batch has the same outputs. In training it may not."""
        return run.shapes == self.given.shapes

    def read(self, run: Run, key: str) -> Reading:
        if reading := self.reading(run, key, self.axes[key]):
            return reading
        fix = "Use call= to return (batch, time, ...), or one vector for each sequence."
        raise _unreadable(run, key, fix)

    def may_count_slots(self, key: str) -> bool:
        """Whether a later output looks like indices, or like keys: (batch, heads, time, dim)."""
        keys = len(self.axes[key].shape) > 3 and len(self.axes[key].time) == 1
        return key != self.main and (keys or not self.given.tensors[key].is_floating_point())

    def _responds(self, subject: Subject, batch: Batch) -> bool:
        try:
            other = subject.run(batch.altered(batch.mask, 3))
        except Exception:  # It reads its input, then: it may need an end token, say.
            return True
        pairs = ((self.read(self.given, key), self.read(other, key)) for key in self.axes)
        return not all(torch.equal(a.entries, b.entries) for a, b in pairs)

    def _settle(self, subject: Subject, evidence: list[Probe]) -> None:
        """Take the reading of each output under which the fewest entries are wrong."""
        unsettled = [key for key, axes in self.axes.items() if len(axes.variants()) > 1]
        pairs, tolerance = [], subject.tolerance(moved=True)
        for probe in evidence if unsettled else ():
            with suppress(Exception):  # The check meets it again, and reports it.
                pairs.append(subject.run_both(probe))

        def errors(key: str, axes: Axes) -> float:
            readings = ([self.reading(run, key, axes) for run in pair] for pair in pairs)
            return sum(_share_wrong(a, b, tolerance) for a, b in readings)

        for key in unsettled:
            self.axes[key] = min(self.axes[key].variants(), key=partial(errors, key))


def _unreadable(run: Run, key: str, fix: str) -> ValueError:
    return ValueError(
        f"cannot tell which entries of {key} are real: for an input of shape "
        f"{tuple(run.batch.x.shape)} it is {describe((run.tensors | run.objects).get(key))}. {fix}"
    )


def _is_plain(axes: Axes, rows: int) -> bool:
    """Whether nothing is folded into the batch axis, nor time into local attention's blocks."""
    if axes.batch is None or axes.batch in axes.time or axes.shape[axes.batch] != rows:
        return False
    return len(axes.shape) < 5 or axes.per_token or axes.time.keys() == {1}


def _share_wrong(a: Reading | None, b: Reading | None, tolerance: float) -> float:
    if a is None or b is None or a.entries.shape != b.entries.shape:
        return 2.0
    return float(differs(a.entries, b.entries, tolerance).sum()) / max(len(a.entries), 1)
