"""Running probes on a module: raising for the first that fails, and noting what goes unchecked."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import torch

from maskedlayers.testing.batch import Batch
from maskedlayers.testing.culprit import Culprit, Trail
from maskedlayers.testing.outputs import Outputs
from maskedlayers.testing.probes import Probe, alone_probes
from maskedlayers.testing.report import called, leak_error, worst
from maskedlayers.testing.sandbox import eagerly, without_tf32
from maskedlayers.testing.subject import Run, Subject, agree, differs
from maskedlayers.testing.tracing import Trace

_COARSE = "Unsure: half precision can flip a choice, such as a router's. Confirm it in float32."
REFUSED = "the module refuses the smaller batch"
_OWN_INPUTS = (
    "If call= brings tensors of its own, pass them as per_token=, per_pair= or per_sequence=."
)


class Examination:
    """One check of one module. `kind` names the leak, and `batch` has one sequence a row.

    A right model also passes the probes in `evidence`, which help to tell its real outputs.
    """

    def __init__(
        self, kind: str, subject: Subject, batch: Batch, evidence: Iterable[Probe] = ()
    ) -> None:
        self.kind, self.subject, self.batch = kind, subject, batch
        self._evidence = [*alone_probes(batch), *evidence]
        self.unchecked: list[str] = []

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Leaves the module as it was, and after a pass warns of what went unchecked."""
        with torch.inference_mode(False), torch.no_grad(), without_tf32(), eagerly():
            try:
                self._find_outputs()
                self._check_declared()
                self._check_one_row()
                yield self
            finally:
                self.subject.restore()
        for message in dict.fromkeys(self.unchecked):
            warnings.warn(message, stacklevel=4)

    def trail(self) -> Trail:
        return Trail(self.subject, self.batch)

    def modes(self) -> Iterator[None]:
        """Evaluation, training, and training with any submodules that are random at rest."""
        subject = self.subject
        for training in (False, True):
            subject.training, subject.resting = training, set()
            if not self.outputs.describes(self._first_run()):
                self._find_outputs()
            yield
        if random := subject.random_parts(self.batch):
            subject.resting |= random
            if self.outputs.describes(subject.run(self.batch)):
                yield

    def holds(self, probe: Probe) -> bool:
        return not any(self._changes(probe))

    def compare(self, probes: Iterable[Probe], if_refused: str = "") -> list[Probe]:
        """Raise for the first probe that fails. Returns those that the module accepted.

        `if_refused` is the warning to give if the module refuses a smaller batch.
        """
        subject, accepted = self.subject, []
        for probe in probes:
            if subject.training and not probe.in_training:
                continue
            try:
                changes = list(self._changes(probe))
            except Exception as error:
                if probe.narrows:
                    self.unchecked += [f"{if_refused}: {REFUSED}"] if if_refused else []
                    continue
                error.add_note(f"Raised while checking whether outputs depend on {probe.cause}.")
                raise
            accepted.append(probe)
            for key, change in changes:
                if culprit := self._culprit(probe, key):
                    finding = f"Real outputs depend on {probe.cause}, {subject.mode}.\n  {change}"
                    if probe.moves_tokens and subject.is_coarse:
                        finding += f"\n  {_COARSE}"
                    raise leak_error(subject.module, self.kind, finding, culprit)
        return accepted

    def check_numbers(self) -> None:
        """NaN compares as unchanged, so it could hide a leak. Fused kernels have their own NaN."""
        subject = self.subject
        run = subject.run(self.batch, fused=not subject.training)
        for key, axes in self.outputs.axes.items():
            reading = self.outputs.read(run, key)
            if (wrong := reading.watched & reading.values.isnan()).any():
                _, place = worst(wrong.float(), key, axes)
                subject.run(self.batch, trace := Trace())
                culprit = self.trail().of_symptom(self.batch, trace, lambda r: r.entries.isnan())
                finding = f"Real outputs are NaN, {subject.mode}, first at {place}."
                raise leak_error(subject.module, "nan", finding, culprit)

    def _find_outputs(self) -> None:
        self.outputs = Outputs(self.subject, self.batch, self._evidence)
        self.unchecked += self.outputs.left_out

    def _check_declared(self) -> None:
        declared = self.subject.declared
        placed, main = self.outputs.axes.values(), self.outputs.axes[self.outputs.main]
        if declared is None or any("declared" in axes.time.values() for axes in placed):
            return
        shape = tuple(declared(self.batch.mask).shape)
        problem = f"output_mask gives shape {shape}, which fits no time axis of {tuple(main.shape)}"
        if self.subject.output_mask is not None:
            raise ValueError(f"{problem}. Correct it, or leave it out if the output is pooled.")
        if main.time:
            self.unchecked.append(f"the module's {problem}. Correct it, unless call= resizes it")

    def _check_one_row(self) -> None:
        """An input that the checks do not know of keeps its rows, and is never varied."""
        shapes = self.outputs.shapes(self.batch.take([int(self.batch.lengths.argmax())])) or {}
        if not shapes:
            self.unchecked.append(f"a single row was not checked: {REFUSED}. {_OWN_INPUTS}")
        for key, axes in self.outputs.axes.items():
            shape = tuple(shapes.get(key, ()))
            if len(shape) == len(axes.shape) and shape[axes.batch or 0] > 1:
                raise ValueError(f"one row alone gives several: {key} is {shape}. {_OWN_INPUTS}")

    def _first_run(self) -> Run:
        """A submodule that refuses this batch in training, as SpecAugment may, is put at rest."""
        subject, trace = self.subject, Trace()
        try:
            return subject.run(self.batch, trace)
        except Exception as error:
            if not subject.training or trace.current in subject.resting:
                raise
            subject.resting.add(trace.current)
            self.unchecked.append(
                f"the code of {called(trace.current)} was not checked in training mode, where it "
                f"raises {error!r}"
            )
        return self._first_run()

    def _changes(self, probe: Probe) -> Iterator[tuple[str, str]]:
        """Each output that differs between the two batches, and a sentence on how."""
        outputs, runs = self.outputs, self.subject.run_both(probe)
        tolerance = self.subject.tolerance(moved=probe.moves_tokens)
        for key, axes in outputs.axes.items():
            if key != outputs.main and not all(outputs.reading(run, key, axes) for run in runs):
                self.unchecked.append(f"{key} was not fully checked: its shape is irregular")
                continue
            before, after = (outputs.read(run, key) for run in runs)
            a, b = before.entries, after.entries
            if a.shape != b.shape:
                yield key, f"Their number changes from {len(a)} to {len(b)}, in {key}."
            elif not (wrong := differs(a, b, tolerance)).any():
                continue
            elif outputs.may_count_slots(key) and probe.shifts_tokens:
                self.unchecked.append(
                    f"{key} was not fully checked: it changes when tokens move to other slots, as "
                    "indices and a cache of rotated keys rightly do"
                )
            else:
                gaps = torch.zeros_like(before.values, dtype=torch.float32)
                gaps[before.watched] = torch.where(wrong, (a.float() - b.float()).abs(), 0)
                size, place = worst(gaps, key, axes, probe.rows)
                yield key, f"They change by up to {size}, at {place}."

    def _culprit(self, probe: Probe, key: str) -> Culprit | None:
        """Who changed this output. None if the module's own random numbers may have."""
        subject = self.subject
        if not self.holds(replace(probe, after=probe.before)):
            raise ValueError(
                f"cannot check a module that gives other outputs each time, {subject.mode}, even "
                "from the same global seed. Reset its own generator or state in call=."
            )
        if not (probe.moves_tokens and self._is_random(probe.before, key)):
            return self.trail().of_change(probe, key, self.kind)
        names = " and ".join(map(called, sorted(subject.random_parts(probe.before))))
        self.unchecked.append(
            f"the random code of {names} was checked only with every token in its slot, "
            f"{subject.mode}: it may depend on the amount of padding or on a token's place"
        )
        return self.trail().of_statistics(probe.before) if self.kind == "padding" else None

    def _is_random(self, batch: Batch, key: str) -> bool:
        runs = (self.subject.run(batch, seed=seed, hold_noise=True) for seed in range(16))
        entries = (self.outputs.read(run, key).entries for run in runs)
        first, tolerance = next(entries), self.subject.tolerance(moved=False)
        return not all(agree(first, other, tolerance) for other in entries)
