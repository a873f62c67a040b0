"""The checks: which probes each one runs, and in which modes."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import KVCache, Layout, MaskedPool, MaskedSequential, as_mask
from maskedlayers.core.cache.steps import ForgottenCache
from maskedlayers.core.checks import describe
from maskedlayers.core.runtime.signatures import signature_of
from maskedlayers.testing import probes
from maskedlayers.testing.batch import Batch, X
from maskedlayers.testing.culprit import Culprit, who_forgot
from maskedlayers.testing.examination import REFUSED, Examination
from maskedlayers.testing.gradients import check_input_gradients, check_parameter_gradients
from maskedlayers.testing.report import leak_error, worst
from maskedlayers.testing.subject import CallBatch, OutputMask, Subject

CallModule = Callable[..., Any]
Inputs = Mapping[str, Tensor] | None
Mask = Tensor | Layout | None

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_padding(
    module: nn.Module,
    x: Tensor,
    mask: Tensor | Layout,
    *,
    per_token: Inputs = None,
    per_pair: Inputs = None,
    per_sequence: Inputs = None,
    call: CallModule | None = None,
    output_mask: OutputMask | None = None,
    strict: bool = False,
    tolerance: float | None = None,
) -> None:
    """Raise `LeakError` if padding affects the module's real outputs or receives a gradient.

    Each row must give what it gives alone, with the kind of padding that `mask` has. The module is
    tried in evaluation and in training, and left as it was. A check that could prove nothing raises
    `ValueError`, and a warning names whatever else could not be checked.

    Args:
        x: floats or token ids, (batch, time, ...). The batch is never made wider than this.
        mask: True or 1 at real tokens. If it has no padding, the rows are shortened on the right.
        per_token: further inputs by name, each (batch, time, ...). They are padded, moved, cut and
            checked along with `x`, and go to the module, or to `call`, as keywords.
        per_pair: the same for inputs with two time axes, (batch, time, time, ...).
        per_sequence: further inputs by name, each (batch, ...), which follow their rows.
        call: `call(module, x, mask)`, in place of `module(x, mask)`. Every tensor in the output is
            checked, whether bare or in tuples, lists, dicts and dataclasses.
        output_mask: a function from a bool mask to the output's. Only a module that changes the
            length and accepts just one width needs it.
        strict: also check left padding, holes, NaN in the padding, empty rows, other rows, zero
            outputs and parameter gradients.
        tolerance: the relative difference to put down to rounding. By default it suits the dtype.

    >>> from maskedlayers import MaskedMeanPool
    >>> x, mask = torch.randn(2, 3, 4), torch.tensor([[1, 1, 1], [1, 0, 0]])
    >>> check_padding(MaskedMeanPool(), x, mask, strict=True)
    """
    batch = probes.with_padding(_batch(x, mask, per_token, per_pair, per_sequence))
    subject = Subject(module, _with_mask(module, call, mask), tolerance, output_mask)
    moves = probes.move_probes(batch) if strict else ()
    with Examination("padding", subject, batch, moves).running() as exam:
        for _ in exam.modes():
            exam.compare(probes.content_probes(batch))
            exam.check_numbers()
            _check_amount(exam, strict)
            check_input_gradients(exam, batch, strict=False)
        for _ in exam.modes() if strict else ():
            pooled = not all(axes.time for axes in exam.outputs.axes.values())
            for probe in exam.compare(probes.strict_probes(batch, pooled)):
                _check_zeros(exam, probe)
                check_input_gradients(exam, probe.after, strict=True)
                if exam.holds(probe):  # Otherwise random numbers differ between the two.
                    check_parameter_gradients(exam, probe)


def check_causal(
    module: nn.Module,
    x: Tensor,
    mask: Mask = None,
    *,
    per_token: Inputs = None,
    per_pair: Inputs = None,
    per_sequence: Inputs = None,
    call: CallModule | None = None,
    output_mask: OutputMask | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise `LeakError` if an output depends on a later token. Arguments as for `check_padding`.

    It runs the module several times for each position, so keep `x` short. Without a mask it calls
    `module(x)` if the signature allows; otherwise, and for `call`, the mask is all True.

    >>> from maskedlayers import DecoderBlock
    >>> check_causal(DecoderBlock(8, 2), torch.randn(2, 5, 8))
    """
    batch = _batch(x, mask, per_token, per_pair, per_sequence)
    if batch.lengths.max() < 2:
        raise ValueError("this check would prove nothing: give a row at least two real tokens.")
    if call is None and mask is None:
        with suppress(TypeError, AttributeError):
            signature_of(module.forward).bind(
                x, **batch.per_pair, **per_token or {}, **per_sequence or {}
            )
            call = lambda module, x, _, **inputs: module(x, **inputs)  # noqa: E731
    subject = Subject(module, _with_mask(module, call, mask), tolerance, output_mask)
    with Examination("future", subject, batch).running() as exam:
        for _ in exam.modes():
            _leave_out_pooled(exam)
            exam.compare(probes.future_probes(batch), "the number of later tokens was not checked")
            exam.check_numbers()


def check_cache(
    model: nn.Module,
    x: Tensor,
    *,
    per_token: Inputs = None,
    per_sequence: Inputs = None,
    call: CallModule | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise `LeakError` unless chunks fed through a `KVCache` equal the full pass, in evaluation.

    `x` has no padding. It is fed in chunks of several sizes, on even rows and on uneven ones. The
    model is called as `model(x, mask, cache=cache)`, or through `call(model, x, mask, cache)`. For
    the full pass `cache` is None. Each chunk gets its part of `per_token`, and all of
    `per_sequence`, as keywords.

    >>> from maskedlayers.models import GPT
    >>> check_cache(GPT(50, 8, num_heads=2, num_layers=1), torch.randint(50, (2, 9)))
    """
    batch = _batch(x, None, per_token, None, per_sequence)
    if len(batch.x) == 1:  # It takes two rows to be uneven.
        batch = batch.take([0, 0])

    def feed(chunk: Batch, cache: KVCache | None, inputs: dict[str, Tensor]) -> Any:
        if call is None:
            return model(chunk.x, chunk.mask, cache=cache, **inputs)
        return call(model, chunk.x, chunk.mask, cache, **inputs)

    with Examination("cache", Subject(model, feed, tolerance), batch).running() as exam:
        _leave_out_pooled(exam)
        exam.check_numbers()
        try:
            exam.compare(probes.cache_probes(batch))
        except ForgottenCache as error:
            finding = f"The rule for a forgotten cache is broken: {error}"
            raise leak_error(model, "cache", finding, who_forgot(model, error.layer)) from error


def check_documents(
    module: nn.Module,
    x: Tensor,
    documents: Tensor,
    *,
    per_token: Inputs = None,
    per_pair: Inputs = None,
    per_sequence: Inputs = None,
    call: CallModule | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise `LeakError` if a packed document depends on its neighbours or on its place in the row.

    `documents` is (batch, time) integers: 0 marks padding, and a document starts where the id
    changes. The module is called as `module(x, Layout(documents != 0, documents=documents))`, or
    through `call(module, x, documents)`. Its output has the tokens' slots, or else one vector or
    one row for each document, in reading order. A `per_sequence` input has one entry for each
    document, in that order too.

    >>> from maskedlayers import EncoderBlock
    >>> documents = torch.tensor([[1, 1, 2, 2, 2], [1, 2, 2, 0, 0]])
    >>> check_documents(EncoderBlock(8, 2), torch.randn(2, 5, 8), documents)
    """
    if not isinstance(documents, Tensor) or documents.dtype not in _INTEGERS:
        raise TypeError(
            f"documents must be integer ids (batch, time), with 0 at padding, got "
            f"{describe(documents)}. For a mask, use check_padding."
        )

    def feed(batch: Batch, _: KVCache | None, inputs: dict[str, Tensor]) -> Any:
        ids = batch.mask if batch.documents is None else batch.documents
        ids = ids.to(documents.dtype, copy=True)
        if call is None:
            return module(batch.x, Layout(ids != 0, documents=ids), **inputs)
        return call(module, batch.x, ids, **inputs)

    batch = _batch(x, Layout(documents != 0), per_token, per_pair, per_sequence, documents)
    apart = batch.apart()
    if len(apart.mask) == len(batch.used_rows):
        raise ValueError("this check would prove nothing: put at least two documents in a row.")
    with Examination("documents", Subject(module, feed, tolerance), apart).running() as exam:
        for _ in exam.modes():
            exam.compare(probes.document_probes(batch), "not every document was checked alone")
            exam.check_numbers()


def _batch(
    x: Tensor,
    mask: Mask,
    per_token: Inputs,
    per_pair: Inputs,
    per_sequence: Inputs,
    documents: Tensor | None = None,
) -> Batch:
    real = as_mask(mask, x, name="mask" if documents is None else "documents").clone()
    tokens = _inputs("per_token", per_token, real.shape) | {X: x.detach().clone()}
    finite = all(each[real].isfinite().all() for each in tokens.values())
    if real.shape[1] < 2 or not real.any() or not finite:
        raise ValueError(
            f"this check would prove nothing on {int(real.sum())} real tokens in a batch of "
            f"shape {tuple(real.shape)}. It needs two slots or more, and finite real tokens."
        )
    pairs = _inputs("per_pair", per_pair, (*real.shape, real.shape[1]))
    batch = Batch(tokens, {}, real, documents, per_pair=pairs)
    count = len(real if documents is None else batch.apart().mask)
    return replace(batch, per_sequence=_inputs("per_sequence", per_sequence, (count,)))


def _inputs(kind: str, inputs: Inputs, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """Copies of the inputs of one `kind`, whose shapes must start with `shape`."""
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"{kind} must be a dict from keywords to tensors, got {describe(inputs)}")
    for name, each in (inputs or {}).items():
        if not isinstance(each, Tensor) or each.shape[: len(shape)] != shape:
            raise ValueError(
                f"{kind}[{name!r}] must have an entry for each {kind.removeprefix('per_')}, so a "
                f"shape that starts with {tuple(shape)}, got {describe(each)}"
            )
    return {name: each.detach().clone() for name, each in (inputs or {}).items()}


def _with_mask(module: nn.Module, call: CallModule | None, mask: Mask) -> CallBatch:
    """The module gets its masks in the form and the dtype of the user's."""
    feed, dtype = call or operator.call, getattr(mask, "dtype", torch.bool)
    form = Layout if isinstance(mask, Layout) else lambda real: real.to(dtype)
    return lambda batch, _, inputs: feed(module, batch.x, form(batch.mask), **inputs)


def _leave_out_pooled(exam: Examination) -> None:
    timed = {key: axes for key, axes in exam.outputs.axes.items() if axes.time}
    if not timed:
        fix = "Check the layers before the pool."
        if exam.outputs.one_width:
            fix += " If it is not pooled, but has a length of its own, pass output_mask=."
        raise ValueError(f"a pooled output has no earlier and later to compare. {fix}")
    pooled = [key for key in exam.outputs.axes if key not in timed]
    exam.unchecked += [f"{key} was not checked: it has no time axis" for key in pooled]
    exam.outputs.axes = timed


def _mixes_rows(exam: Examination, probe: probes.Probe) -> bool:
    """Other rows that change a shape may only decide how much padding the module adds itself."""
    shapes = (exam.subject.traced(batch).shapes for batch in (probe.before, probe.after))
    return not exam.holds(probe) and operator.eq(*shapes)


def _check_alone(exam: Examination, strict: bool) -> bool:
    """Returns whether the module accepted every row."""
    batch, parts = exam.batch, exam.subject.module.modules()
    rows_mix = False
    with suppress(Exception):  # It may refuse random tokens. Then it gets the stricter probe.
        rows_mix = any(_mixes_rows(exam, probe) for probe in probes.other_rows_probes(batch))
    if rows_mix:
        # A layer that takes the rows for time steps may meet the padding in one order only.
        rows = batch.rows.flatten().flip(0).tolist()
        exam.compare(probes.content_probes(batch.take(rows), rows))
    # Batch statistics in evaluation are the one good reason to mix them.
    if rows_mix and not strict and all(getattr(p, "track_running_stats", True) for p in parts):
        exam.unchecked.append(
            "the rows affect each other in evaluation mode, so a row alone was not checked "
            "against its batch. strict=True names the submodule that mixes them"
        )
    alone = list(probes.alone_probes(batch, rows_mix=rows_mix))
    return len(exam.compare(alone)) == len(alone)


def _check_amount(exam: Examination, strict: bool) -> None:
    alone = exam.subject.training or _check_alone(exam, strict)
    if not exam.compare(probes.amount_probes(exam.batch)):
        mode = "" if exam.outputs.one_width else f" {exam.subject.mode}"
        exam.unchecked.append(f"the amount of padding was not checked{mode}: {REFUSED}")
    elif not alone:
        exam.unchecked.append(f"not every row was checked alone: {REFUSED}")


def _check_zeros(exam: Examination, probe: probes.Probe) -> None:
    subject, main, axes = exam.subject, exam.outputs.main, exam.outputs.axes[exam.outputs.main]
    reading = exam.outputs.read(subject.run(probe.after), main)
    # The contract ends at a pool, and what follows one may add a bias to an empty row.
    stacked = any(isinstance(m, MaskedSequential) and m.ends_time for m in subject.module.modules())
    may_follow = not axes.time and (stacked or not isinstance(subject.module, MaskedPool))
    values = reading.values
    if (wrong := ~reading.real & (~values.isfinite() if may_follow else values != 0)).any():
        gap, place = worst(torch.where(wrong, values.float().abs(), 0), main, axes, probe.rows)
        finding = f"Padded outputs are not zero, {subject.mode}: up to {gap}, at {place}."
        raise leak_error(subject.module, "zero", finding, Culprit(""))
