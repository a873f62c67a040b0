"""Following a leak down the module tree to the first submodule that shows it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

from torch import Tensor, nn

from maskedlayers import MaskedLayer
from maskedlayers.calling.forwards import is_ours
from maskedlayers.core.runtime.hooks import home_of, kind_of
from maskedlayers.core.runtime.signatures import signature_of
from maskedlayers.testing.axes import Reading, Survey
from maskedlayers.testing.batch import Batch
from maskedlayers.testing.probes import Probe
from maskedlayers.testing.subject import Run, Subject, agree
from maskedlayers.testing.tracing import Trace, Visit


@dataclass(frozen=True)
class Culprit:
    name: str
    unread: tuple[str, ...] = ()
    """Submodules just before it, whose outputs could not be read."""
    guessed: bool = False
    """Whether the axes were guessed from their sizes."""
    withheld: tuple[str, str] | None = None
    """What it did not pass on, and to which submodule."""


def who_forgot(model: nn.Module, layer: nn.Module) -> Culprit:
    """The user's module nearest above a `layer` that got no cache. Ours always pass one on."""
    parts = dict(model.named_modules())
    name = next((name for name, part in parts.items() if part is layer), "")
    while name:
        caller = name.rpartition(".")[0]
        code = kind_of(parts[caller])
        if not is_ours(code) and not home_of(code).startswith("torch."):
            return Culprit(caller, withheld=("cache", name))
        name = caller
    return Culprit("")


class Trail(Survey):
    """The tensors between the submodules, and the search among them."""

    def __init__(self, subject: Subject, batch: Batch) -> None:
        super().__init__(subject.traced, batch, subject.declared)
        self.subject, self._parts = subject, dict(subject.module.named_modules())

    def of_change(self, probe: Probe, output: str, kind: str) -> Culprit:
        """Who makes `output` differ between the two batches."""
        subject, traces = self.subject, (Trace(), Trace())
        before = subject.traced(probe.before, traces[0], hold_noise=probe.moves_tokens)
        after = subject.traced(probe.after, traces[1], hold_noise=probe.moves_tokens)
        # The one with the padding, the documents or the cache.
        batch, trace = (probe.after, traces[1]) if kind == "cache" else (probe.before, traces[0])
        # A leak may start smaller than it ends. While tokens stay in their slots, even half
        # precision repeats exactly.
        tolerance = subject.tolerance(moved=True) / 4 if probe.moves_tokens else 1e-5
        same = partial(agree, tolerance=tolerance)

        def leaks(key: str) -> bool | None:
            if key not in before.tensors or key not in after.tensors:
                return None
            if not probe.moves_tokens and same(before.tensors[key], after.tensors[key]):
                return False
            pairs = zip(self._readings(before, key), self._readings(after, key), strict=False)
            verdicts = [same(a.entries, b.entries) for a, b in pairs]
            return not any(verdicts) if verdicts else None

        def matters(key: str) -> bool:
            runs = (subject.run(probe.before, Trace(disturb=each)) for each in ("", key))
            return not same(*(run.tensors[output].nan_to_num() for run in runs))

        path, unread = self._follow(trace.root, leaks, matters)
        for caller, call in pairwise([trace.root, *path]) if kind != "future" else ():
            if what := self._withheld(call, batch):
                return Culprit(caller.name, unread, self.one_width, (what, call.name))
        return Culprit(path[-1].name, unread, self.one_width)

    def of_symptom(self, batch: Batch, trace: Trace, shows: Callable[[Reading], Tensor]) -> Culprit:
        """Who first gives a tensor, or a gradient, that `shows` the symptom."""

        def leaks(key: str) -> bool | None:
            readings = self._readings(Run(batch, trace.tensors, {}, None), key)
            return all(shows(reading).any() for reading in readings) if readings else None

        root = _reversed(trace.root) if trace.gradients else trace.root
        path, unread = self._follow(root, leaks, lambda _: False)
        return Culprit(path[-1].name, unread, self.one_width)

    def of_statistics(self, batch: Batch) -> Culprit | None:
        """The first batch norm in training that is given padding. No noise can hide this leak."""
        run = self.subject.traced(batch, trace := Trace())
        for call in chain(*trace.calls.values()):
            part = self._parts[call.name]
            # A subclass with a forward of its own may well know of the mask.
            forward = getattr(part.forward, "__func__", None)
            plain = forward in (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)
            for key in call.inputs if plain and part.training else ():
                readings = self._readings(run, key)
                timed = readings and self.axes[key].time
                if timed and readings[0].real.sum() < run.tensors[key].numel():
                    return Culprit(call.name)
        return None

    def _withheld(self, call: Visit, batch: Batch) -> str:
        """What the submodule has a parameter for and needs on this batch, but was not given."""
        if call.arguments is None:
            return ""
        part, (args, kwargs) = self._parts[call.name], call.arguments
        names = signature_of(part.forward).parameters
        given = dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs
        masks = [value for name, value in given.items() if name.endswith("mask")]
        absent = bool(masks) and all(mask is None for mask in masks)
        if batch.past is not None and "cache" in given and given["cache"] is None:
            return "cache"
        if batch.documents is not None and isinstance(part, MaskedLayer):
            whole = (isinstance(mask, Tensor) and batch.mask.equal(mask != 0) for mask in masks)
            return "Layout" if absent or any(whole) else ""
        return "mask" if absent and not batch.mask.all() else ""

    def _readings(self, run: Run, key: str) -> list[Reading]:
        variants = self.axes[key].variants() if key in self.axes else []
        return [found for axes in variants if (found := self.reading(run, key, axes))]

    def _is_table(self, key: str) -> bool:
        """Whether all rows share this tensor, as they do a table of positions."""
        return key in self.axes and self.axes[key].batch is None

    def _follow(
        self, call: Visit, leaks: Callable[[str], bool | None], matters: Callable[[str], bool]
    ) -> tuple[list[Visit], tuple[str, ...]]:
        """The calls from this one, which leaks, down to the first to leak; and those left unread.

        If a child is handed a leaking tensor, or no child leaks, the caller's own code did it.
        """
        suspect = None
        unread: list[str] = []
        for child in call.children:
            inputs = (leaks(key) for key in child.inputs if not self._is_table(key))
            if given := next(inputs, None):
                break
            made = [leaks(key) for key in child.outputs]
            # A later output, such as an RNN's last state, is often thrown away.
            wrong = [
                key
                for key, leaking in zip(child.outputs, made, strict=True)
                if leaking and (key == child.outputs[0] or matters(key))
            ]
            # A later input counts only if it does harm: rotary positions may well shift.
            if wrong and any(inputs):
                break
            if given is False:
                suspect, unread = None, []
            if wrong:
                suspect = child
                if not all(map(self._is_table, wrong)):
                    break
            elif made[:1] == [None]:
                unread.append(child.name)
        path, inner = ([], ()) if suspect is None else self._follow(suspect, leaks, matters)
        return [call, *path], (*unread, *inner)


def _reversed(call: Visit) -> Visit:
    """The calls as the backward pass meets them."""
    children = [_reversed(child) for child in reversed(call.children)]
    return Visit(call.name, call.outputs[:1], call.inputs[:1], children)
