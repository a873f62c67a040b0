"""Following a leak down the module tree to the first submodule that shows it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from maskedlayers.testing.axes import OutputMask, Reading, Survey
from maskedlayers.testing.batch import Batch
from maskedlayers.testing.probes import Probe
from maskedlayers.testing.subject import Run, Subject, differs
from maskedlayers.testing.tracing import Call, Trace


@dataclass(frozen=True)
class Culprit:
    name: str
    unread: tuple[str, ...] = ()
    """Submodules just before it, whose outputs could not be read."""
    guessed: bool = False
    """Whether the axes were guessed from their sizes."""


class Trail:
    """The tensors between the submodules, and the search among them."""

    def __init__(self, subject: Subject, batch: Batch, output_mask: OutputMask | None) -> None:
        self.subject = subject
        self.survey = Survey(subject.traced, batch, output_mask)

    def of_change(self, probe: Probe, output: str) -> Culprit:
        """Who makes `output` differ between the two batches."""
        subject, trace = self.subject, Trace()
        before = subject.traced(probe.before, trace, hold_noise=probe.moves_tokens)
        after = subject.traced(probe.after, hold_noise=probe.moves_tokens)
        # A leak may start smaller than it ends. While tokens stay in their slots, even half
        # precision repeats exactly.
        tolerance = subject.tolerance(moved=True) / 4 if probe.moves_tokens else 1e-5

        def same(a: Tensor, b: Tensor) -> bool:
            return a.shape == b.shape and not differs(a, b, tolerance).any()

        def leaks(key: str) -> bool | None:
            if key not in after.tensors:
                return None
            if not probe.moves_tokens and same(before.tensors[key], after.tensors[key]):
                return False
            pairs = zip(self._readings(before, key), self._readings(after, key), strict=False)
            agree = [same(a.entries, b.entries) for a, b in pairs]
            return not any(agree) if agree else None

        def matters(key: str) -> bool:
            runs = (subject.run(probe.before, Trace(disturb=each)) for each in ("", key))
            return not same(*(run.tensors[output].nan_to_num() for run in runs))

        return self._blame(trace.root, leaks, matters)

    def of_symptom(self, batch: Batch, trace: Trace, shows: Callable[[Reading], Tensor]) -> Culprit:
        """Who first gives a tensor, or a gradient, that `shows` the symptom."""

        def leaks(key: str) -> bool | None:
            readings = self._readings(Run(batch, trace.tensors, {}, None), key)
            return all(shows(reading).any() for reading in readings) if readings else None

        root = _reversed(trace.root) if trace.gradients else trace.root
        return self._blame(root, leaks, lambda _: False)

    def of_statistics(self, batch: Batch) -> Culprit | None:
        """The first batch norm in training that is given padding. No noise can hide this leak."""
        run = self.subject.traced(batch, trace := Trace())
        parts = dict(self.subject.module.named_modules())
        for call in trace.root.walk():
            part = parts[call.name]
            # A subclass with a forward of its own may well know of the mask.
            forward = getattr(part.forward, "__func__", None)
            plain = forward in (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)
            for key in call.inputs if plain and part.training else ():
                readings = self._readings(run, key)
                timed = readings and self.survey.axes[key].time
                if timed and readings[0].real.sum() < run.tensors[key].numel():
                    return Culprit(call.name)
        return None

    def _readings(self, run: Run, key: str) -> list[Reading]:
        variants = self.survey.axes[key].variants() if key in self.survey.axes else []
        return [found for axes in variants if (found := self.survey.read(run, key, axes))]

    def _is_table(self, key: str) -> bool:
        """Whether all rows share this tensor, as they do a table of positions."""
        return key in self.survey.axes and self.survey.axes[key].batch is None

    def _blame(
        self, call: Call, leaks: Callable[[str], bool | None], matters: Callable[[str], bool]
    ) -> Culprit:
        """Within a call that leaks, the first submodule to turn clean input into leaking output.

        If a child is handed a leaking tensor, or no child leaks, the caller's own code did it.
        """
        suspect = None
        unread: list[str] = []
        for child in call.children:
            given = next((leaks(key) for key in child.inputs if not self._is_table(key)), None)
            if given:
                break
            if given is False:  # What came before did no harm: rotary positions may well shift.
                suspect, unread = None, []
            made = [leaks(key) for key in child.outputs]
            # A later output, such as an RNN's last state, is often thrown away.
            wrong = [
                key
                for key, leaking in zip(child.outputs, made, strict=True)
                if leaking and (key == child.outputs[0] or matters(key))
            ]
            if wrong:
                suspect = child
                if not all(map(self._is_table, wrong)):
                    break
            elif made[:1] == [None]:
                unread.append(child.name)
        if suspect is None:
            return Culprit(call.name, tuple(unread), self.survey.one_width)
        inner = self._blame(suspect, leaks, matters)
        return replace(inner, unread=(*unread, *inner.unread))


def _reversed(call: Call) -> Call:
    """The calls as the backward pass meets them."""
    children = [_reversed(child) for child in reversed(call.children)]
    return Call(call.name, call.outputs[:1], call.inputs, children)
