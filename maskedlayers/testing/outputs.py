"""Which tensors in a module's output can be checked, and which of their entries are real."""

import torch

from maskedlayers.core.checks import describe
from maskedlayers.testing.axes import Axes, OutputMask, Reading, Survey
from maskedlayers.testing.batch import Batch
from maskedlayers.testing.probes import Probe
from maskedlayers.testing.subject import Run, Subject, differs


class Outputs:
    """`axes` holds those that can be checked, and `left_out` says why the others cannot.

    A right model passes the probes in `evidence`, so they tell what the shapes leave open.
    """

    def __init__(
        self, subject: Subject, batch: Batch, output_mask: OutputMask | None, evidence: list[Probe]
    ) -> None:
        self.survey = survey = Survey(subject.run, batch, output_mask)
        self.axes = {key: a for key, a in survey.axes.items() if _is_plain(a, len(batch.mask))}
        found = survey.given.tensors | survey.given.objects
        # A loss may come before the main output.
        self.main = next((key for key, t in survey.given.tensors.items() if t.ndim), "")
        if self.main not in self.axes:
            fix = "Use call= to return a tensor with the batch first."
            if self.main and survey.one_width:
                fix = (
                    "It refuses narrower input, so pass output_mask=, from a mask to the output's."
                )
            output = found.get(self.main, next(iter(found.values()), None))
            raise ValueError(
                f"cannot tell which outputs are real: for an input of shape {tuple(batch.x.shape)} "
                f"the module returns {describe(output)}. {fix}"
            )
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
        return run.shapes == self.survey.given.shapes

    def fits(self, run: Run, key: str) -> bool:
        return self.survey.read(run, key, self.axes[key]) is not None

    def read(self, run: Run, key: str) -> Reading:
        if (reading := self.survey.read(run, key, self.axes[key])) is None:
            raise ValueError(
                f"cannot tell which entries of {key} are real: for an input of shape "
                f"{tuple(run.batch.x.shape)} it is {describe(run.tensors.get(key))}. "
                "Use call= to return (batch, time, ...), or one vector for each sequence."
            )
        return reading

    def may_count_slots(self, key: str) -> bool:
        """Whether a later output looks like indices, or like keys: (batch, heads, time, dim)."""
        keys = len(self.axes[key].shape) > 3 and len(self.axes[key].time) == 1
        return key != self.main and (keys or not self.survey.given.tensors[key].is_floating_point())

    def _responds(self, subject: Subject, batch: Batch) -> bool:
        try:
            other = subject.run(batch.altered(batch.mask, 3))
        except Exception:  # It reads its input, then: it may need an end token, say.
            return True
        pairs = ((self.read(self.survey.given, key), self.read(other, key)) for key in self.axes)
        return not all(torch.equal(a.entries, b.entries) for a, b in pairs)

    def _settle(self, subject: Subject, evidence: list[Probe]) -> None:
        """Take the reading of each output under which the fewest entries are wrong."""
        variants = {key: axes.variants() for key, axes in self.axes.items()}
        errors = {key: [0.0] * len(each) for key, each in variants.items() if len(each) > 1}
        for probe in evidence if errors else ():
            try:
                runs = subject.run_both(probe)
            except Exception:  # The check meets it again, and reports it.
                continue
            for key, sums in errors.items():
                for index, axes in enumerate(variants[key]):
                    a, b = (self.survey.read(run, key, axes) for run in runs)
                    sums[index] += _share_wrong(a, b, subject.tolerance(moved=True))
        for key, sums in errors.items():
            self.axes[key] = variants[key][sums.index(min(sums))]


def _is_plain(axes: Axes, rows: int) -> bool:
    """Whether nothing is folded into the batch axis, nor time into local attention's blocks."""
    if axes.batch is None or axes.batch in axes.time or axes.shape[axes.batch] != rows:
        return False
    return len(axes.shape) < 5 or axes.per_token or axes.time.keys() == {1}


def _share_wrong(a: Reading | None, b: Reading | None, tolerance: float) -> float:
    if a is None or b is None or a.entries.shape != b.entries.shape:
        return 2.0
    return float(differs(a.entries, b.entries, tolerance).sum()) / max(len(a.entries), 1)
