"""The checks: run each probe in evaluation and in training, and explain the first that fails."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from maskedlayers.core.checks import describe
from maskedlayers.core.masks import as_mask
from maskedlayers.layers.base import MaskedPool
from maskedlayers.layers.containers import MaskedSequential
from maskedlayers.testing import probes
from maskedlayers.testing.probes import Batch, Probe
from maskedlayers.testing.report import leak_error
from maskedlayers.testing.subject import CallModule, Subject, differs
from maskedlayers.testing.tracing import Trace, blame


def check_padding(
    module: nn.Module,
    x: Tensor,
    mask: Tensor,
    *,
    call: CallModule | None = None,
    strict: bool = False,
    tolerance: float | None = None,
) -> None:
    """Raise `LeakError` if padding affects the module's real outputs or receives a gradient.

    The module is tried in evaluation and in training, and left as it was. A check that could
    prove nothing raises `ValueError`.

    Args:
        x: floats or token ids, (batch, time, ...). The batch is never made wider than this.
        mask: True or 1 at real tokens. If it has no padding, the rows are shortened.
        call: `call(module, x, mask)`, in place of `module(x, mask)`. The output, or the first
            tensor in it, is (batch, time, ...) or pooled.
        strict: also check left padding, holes, NaN in the padding, empty rows, other rows, zero
            outputs and parameter gradients.
        tolerance: the relative difference to put down to rounding. By default it suits the dtype.

    >>> from maskedlayers import MaskedMeanPool
    >>> x, mask = torch.randn(2, 3, 4), torch.tensor([[1, 1, 1], [1, 0, 0]])
    >>> check_padding(MaskedMeanPool(), x, mask, strict=True)
    """
    with _examining(module, x, mask, call, tolerance) as (subject, batch):
        batch = probes.with_padding(batch)
        for subject.training in (False, True):
            _compare(subject, probes.content_probes(batch), "padding")
            judged = _compare(subject, probes.amount_probes(batch), "padding")
            if not judged and not subject.training:
                warnings.warn(
                    "the amount of padding was not checked: the module refuses a narrower batch, "
                    "or is random in evaluation mode",
                    stacklevel=2,
                )
            _check_numbers(subject, batch)
            _check_input_gradient(subject, batch, strict=False)
            # A model that uses batch statistics even in evaluation owes nothing to a row alone.
            if not subject.training and _holds(subject, probes.other_rows_probe(batch)):
                _compare(subject, [probes.alone_probe(batch)], "padding")
        for subject.training in (False, True) if strict else ():
            for probe in _compare(subject, probes.strict_probes(batch, subject.pooled), "padding"):
                _check_zeros(subject, probe.after)
                _check_input_gradient(subject, probe.after, strict=True)
                _check_parameter_gradients(subject, probe)


def check_causal(
    module: nn.Module,
    x: Tensor,
    mask: Tensor | None = None,
    *,
    call: CallModule | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise `LeakError` if an output depends on a later token. Arguments as for `check_padding`.

    It runs the module four times for each position, so keep `x` short. Without a mask it calls
    `module(x)` if the signature allows; otherwise, and for `call`, the mask is all True.

    >>> from maskedlayers import DecoderBlock
    >>> check_causal(DecoderBlock(8, 2), torch.randn(2, 5, 8))
    """
    if call is None and mask is None and _takes_one_argument(module):
        call = lambda module, x, _: module(x)  # noqa: E731
    with _examining(module, x, mask, call, tolerance) as (subject, batch):
        if subject.pooled:
            raise ValueError("cannot check a pooled output for causality. Check the layers before.")
        if batch.mask.sum(1).max() < 2:
            raise ValueError("this check would prove nothing: give a row at least two real tokens.")
        for subject.training in (False, True):
            for probe in probes.future_probes(batch):
                _compare(subject, [probe], "future")
            _check_numbers(subject, batch)


def _takes_one_argument(module: nn.Module) -> bool:
    try:
        inspect.signature(module.forward).bind(None)
    except (TypeError, AttributeError):
        return False
    return True


@contextmanager
def _examining(
    module: nn.Module,
    x: Tensor,
    mask: Tensor | None,
    call: CallModule | None,
    tolerance: float | None,
) -> Iterator[tuple[Subject, Batch]]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {describe(module)}")
    with torch.inference_mode(False), torch.no_grad():
        real = as_mask(mask, x).clone()
        batch = Batch(x.detach().clone(), real)
        if real.shape[1] < 2 or not real.any() or not batch.x[real].isfinite().all():
            raise ValueError(
                f"this check would prove nothing on {int(real.sum())} real tokens in a batch of "
                f"shape {tuple(real.shape)}. It needs two slots or more, and finite real tokens."
            )
        dtype = torch.bool if mask is None else mask.dtype
        subject = Subject(module, call or (lambda m, x, mask: m(x, mask)), dtype, tolerance)
        try:
            subject.survey(batch)
            if not subject.responds(batch):
                raise ValueError(
                    "this check would prove nothing: the real outputs are the same for any input. "
                    "Use longer rows, or weights that are not zero."
                )
            yield subject, batch
        finally:
            subject.restore()


def _compare(subject: Subject, candidates: Iterable[Probe], kind: str) -> list[Probe]:
    """Raise for the first probe that fails. Returns those that could be judged."""
    judged = []
    for probe in candidates:
        if subject.training and not probe.in_training:
            continue
        try:
            before, after = subject.real(probe.before), subject.real(probe.after)
        except Exception as error:
            if probe.narrows:
                continue
            error.add_note(f"Raised while checking whether outputs depend on {probe.cause}.")
            raise
        wrong = differs(before, after, subject.tolerance(moved=probe.moves_tokens))
        if not wrong.any():
            judged.append(probe)
        # The same seed gives the same draws only while every token keeps its slot.
        elif not (probe.moves_tokens and subject.is_random(probe.before)):
            gaps = torch.where(wrong, (before.float() - after.float()).abs(), 0)
            size, place = _worst(gaps, subject.output_mask(probe.before.watched), probe.rows)
            finding = f"Real outputs depend on {probe.cause}, {_mode(subject)}.\n"
            finding += f"  They change by up to {size}, at {place}."
            raise leak_error(subject.module, kind, finding, *_blame_change(subject, probe))
    return judged


def _holds(subject: Subject, probe: Probe) -> bool:
    before, after = subject.real(probe.before), subject.real(probe.after)
    return not differs(before, after, subject.tolerance(moved=probe.moves_tokens)).any()


def _blame_change(subject: Subject, probe: Probe) -> tuple[str, list[str]]:
    first, second = Trace(probe.before.watched), Trace(probe.after.watched)
    subject.run(probe.before, trace=first)
    subject.run(probe.after, trace=second)

    def same(a: Tensor, b: Tensor) -> bool:
        # A leak may start smaller than it ends. While tokens stay in their slots, even half
        # precision repeats exactly.
        tolerance = subject.tolerance(moved=True) / 4 if probe.moves_tokens else 1e-5
        return a.shape == b.shape and not differs(a, b, tolerance).any()

    def judge(a: Tensor, b: Tensor) -> bool | None:
        views, others = first.views(a), second.views(b)
        readings = [same(views[key], others[key]) for key in views.keys() & others.keys()]
        return False if same(a, b) or any(readings) else True if readings else None

    return blame(first.root, second.root, judge)


def _blame_where(
    trace: Trace, shows: Callable[[Tensor], Tensor], *, padding: bool
) -> tuple[str, list[str]]:
    def judge(tensor: Tensor, _: Tensor) -> bool | None:
        views = trace.views(tensor, padding=padding).values()
        return all(shows(view).any() for view in views) if views else None

    return blame(trace.root, trace.root, judge, backward=trace.gradients)


def _check_numbers(subject: Subject, batch: Batch) -> None:
    """NaN compares as unchanged, so it could hide a leak. Fused kernels have NaN of their own."""
    real = subject.run(batch, fused=not subject.training)[subject.output_mask(batch.mask)]
    if real.isnan().any():
        _, place = _worst(real.isnan().float(), subject.output_mask(batch.mask))
        subject.run(batch, trace=(trace := Trace(batch.mask)))
        finding = f"Real outputs are NaN, {_mode(subject)}, first at {place}."
        culprit = _blame_where(trace, torch.isnan, padding=False)
        raise leak_error(subject.module, "nan", finding, *culprit)


def _check_input_gradient(subject: Subject, batch: Batch, *, strict: bool) -> None:
    if not batch.x.is_floating_point():
        return
    trace = Trace(batch.mask, gradients=True)
    if (gradient := subject.gradients(batch, trace).get("")) is None:
        return
    # NaN here can come from padded outputs, which a model is free to leave undefined.
    size = gradient[batch.mask].nan_to_num(0, 0, 0).abs().max() * subject.tolerance(moved=False)

    def shows(values: Tensor) -> Tensor:
        return values != 0 if strict else values.abs() > size

    if (wrong := shows(padded := gradient[~batch.mask])).any():
        gap, place = _worst(torch.where(wrong, padded.abs(), 0), ~batch.mask)
        finding = f"The padding receives a gradient, {_mode(subject)}: up to {gap}, at {place}."
        culprit = _blame_where(trace, shows, padding=True)
        raise leak_error(subject.module, "gradient", finding, *culprit)


def _check_zeros(subject: Subject, batch: Batch) -> None:
    unreal = ~subject.output_mask(batch.mask)
    padded = subject.run(batch)[unreal]
    # The contract ends at a pool, and what follows one may add a bias to an empty row.
    stacked = any(isinstance(m, MaskedSequential) and m.ends_time for m in subject.module.modules())
    may_follow = subject.pooled and (stacked or not isinstance(subject.module, MaskedPool))
    if (wrong := ~padded.isfinite() if may_follow else padded != 0).any():
        gap, place = _worst(torch.where(wrong, padded.abs(), 0), unreal)
        finding = f"Padded outputs are not zero, {_mode(subject)}: up to {gap}, at {place}."
        raise leak_error(subject.module, "zero", finding, "")


def _check_parameter_gradients(subject: Subject, probe: Probe) -> None:
    before, after = subject.gradients(probe.before), subject.gradients(probe.after)
    # One scale for all, as some gradients (a key's bias) are nothing but rounding.
    names = [name for name in before if name and before[name].numel()]
    scale = max((float(before[name].nan_to_num(0, 0, 0).abs().max()) for name in names), default=0)
    for name in reversed(names):
        gap = float((before[name] - after[name]).abs().max())
        if not gap <= scale * subject.tolerance(moved=True):
            finding = f"The gradient of '{name}' depends on {probe.cause}, {_mode(subject)}.\n"
            finding += f"  It changes by up to {gap:.3g}."
            raise leak_error(subject.module, "gradient", finding, name.rpartition(".")[0])


def _worst(gaps: Tensor, where: Tensor, rows: Tensor | None = None) -> tuple[str, str]:
    """The size and place of the largest of `gaps`, which has an entry for each True in `where`."""
    gaps = gaps.reshape(len(gaps), -1).amax(1)
    row, *position = where.nonzero()[gaps.argmax()].tolist()
    place = f"row {row if rows is None else int(rows[row])}"
    return f"{float(gaps.max()):.3g}", place + "".join(f", position {p}" for p in position)


def _mode(subject: Subject) -> str:
    return "in training mode" if subject.training else "in evaluation mode"
