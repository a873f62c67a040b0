"""The checks: which probes each one runs, and in which modes."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import KVCache, Layout, MaskedPool, MaskedSequential, as_mask
from maskedlayers.core.checks import describe
from maskedlayers.testing import probes
from maskedlayers.testing.axes import OutputMask
from maskedlayers.testing.batch import Batch
from maskedlayers.testing.culprit import Culprit
from maskedlayers.testing.examination import Examination, examining
from maskedlayers.testing.gradients import check_input_gradient, check_parameter_gradients
from maskedlayers.testing.report import leak_error, worst
from maskedlayers.testing.subject import CallBatch

CallModule = Callable[[Any, Tensor, Any], Any]

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_REFUSED = "the module refuses the smaller batch"


def check_padding(
    module: nn.Module,
    x: Tensor,
    mask: Tensor | Layout,
    *,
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
    batch = probes.with_padding(_batch(x, mask))
    feed, moves = _with_mask(module, call, mask), probes.move_probes(batch) if strict else ()
    with examining(module, feed, batch, tolerance, output_mask, moves) as exam:
        for _ in exam.modes():
            exam.compare(probes.content_probes(batch), "padding")
            exam.check_numbers()
            _check_amount(exam, strict)
            check_input_gradient(exam, batch, strict=False)
        for _ in exam.modes() if strict else ():
            pooled = not all(axes.time for axes in exam.outputs.axes.values())
            for probe in exam.compare(probes.strict_probes(batch, pooled), "padding"):
                _check_zeros(exam, probe.after)
                check_input_gradient(exam, probe.after, strict=True)
                if exam.holds(probe):  # Otherwise random numbers differ between the two.
                    check_parameter_gradients(exam, probe)


def check_causal(
    module: nn.Module,
    x: Tensor,
    mask: Tensor | Layout | None = None,
    *,
    call: CallModule | None = None,
    output_mask: OutputMask | None = None,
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
    batch = _batch(x, mask)
    if batch.lengths.max() < 2:
        raise ValueError("this check would prove nothing: give a row at least two real tokens.")
    with examining(module, _with_mask(module, call, mask), batch, tolerance, output_mask) as exam:
        *changed, shortened = probes.future_probes(batch)
        for _ in exam.modes():
            _leave_out_pooled(exam)
            exam.compare(changed, "future")
            if not exam.subject.training and not exam.compare([shortened], "future"):
                exam.unchecked.append(f"the number of later tokens was not checked: {_REFUSED}")
            exam.check_numbers()


def check_cache(
    model: nn.Module,
    x: Tensor,
    *,
    call: Callable[[Any, Tensor, Tensor, KVCache | None], Any] | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise `LeakError` unless chunks fed through a `KVCache` equal the full pass, in evaluation.

    `x` has no padding. It is fed in chunks of several sizes, on even rows and on uneven ones. The
    model is called as `model(x, mask, cache=cache)`, or through `call(model, x, mask, cache)`. For
    the full pass `cache` is None.

    >>> from maskedlayers.models import GPT
    >>> check_cache(GPT(50, 8, num_heads=2, num_layers=1), torch.randint(50, (2, 9)))
    """
    feed = call or (lambda model, x, mask, cache: model(x, mask, cache=cache))
    batch = _batch(x, None)
    if len(batch.x) == 1:  # It takes two rows to be uneven.
        batch = batch.take([0, 0])

    def call_batch(chunk: Batch, cache: KVCache | None) -> Any:
        return feed(model, chunk.x, chunk.mask, cache)

    with examining(model, call_batch, batch, tolerance) as exam:
        _leave_out_pooled(exam)
        exam.check_numbers()
        exam.compare(probes.cache_probes(batch), "cache")


def check_documents(
    module: nn.Module,
    x: Tensor,
    documents: Tensor,
    *,
    call: CallModule | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise `LeakError` if a packed document depends on its neighbours or on its place in the row.

    `documents` is (batch, time) integers: 0 marks padding, and a document starts where the id
    changes. The module is called as `module(x, Layout(documents != 0, documents=documents))`, or
    through `call(module, x, documents)`. Its output has the tokens' slots, or else one vector or
    one row for each document, in reading order.

    >>> from maskedlayers import EncoderBlock
    >>> documents = torch.tensor([[1, 1, 2, 2, 2], [1, 2, 2, 0, 0]])
    >>> check_documents(EncoderBlock(8, 2), torch.randn(2, 5, 8), documents)
    """
    if not isinstance(documents, Tensor) or documents.dtype not in _INTEGERS:
        raise TypeError(
            f"documents must be integer ids (batch, time), with 0 at padding, got "
            f"{describe(documents)}. For a mask, use check_padding."
        )
    feed = call or (lambda module, x, ids: module(x, Layout(ids != 0, documents=ids)))

    def call_batch(batch: Batch, _: KVCache | None) -> Any:
        ids = batch.mask if batch.documents is None else batch.documents
        return feed(module, batch.x, ids.to(documents.dtype, copy=True))

    batch = _batch(x, as_mask(documents != 0, x, name="documents"))
    batch = Batch(batch.x, batch.mask, documents=documents)
    apart = batch.apart()
    if len(apart.mask) == batch.mask.any(1).sum():
        raise ValueError("this check would prove nothing: put at least two documents in a row.")
    with examining(module, call_batch, apart, tolerance) as exam:
        candidates = list(probes.document_probes(batch))
        for _ in exam.modes():
            accepted = exam.compare(candidates, "documents")
            if not exam.subject.training and len(accepted) < len(candidates):
                exam.unchecked.append(f"not every document was checked alone: {_REFUSED}")
            exam.check_numbers()


def _batch(x: Tensor, mask: Tensor | Layout | None) -> Batch:
    real = as_mask(mask, x).clone()
    if real.shape[1] < 2 or not real.any() or not x[real].isfinite().all():
        raise ValueError(
            f"this check would prove nothing on {int(real.sum())} real tokens in a batch of "
            f"shape {tuple(real.shape)}. It needs two slots or more, and finite real tokens."
        )
    return Batch(x.detach().clone(), real)


def _with_mask(
    module: nn.Module, call: CallModule | None, mask: Tensor | Layout | None
) -> CallBatch:
    """The module gets its masks in the form and the dtype of the user's."""
    feed = call or (lambda module, x, mask: module(x, mask))
    if isinstance(mask, Layout):
        return lambda batch, _: feed(module, batch.x, Layout(batch.mask))
    dtype = mask.dtype if isinstance(mask, Tensor) else torch.bool
    return lambda batch, _: feed(module, batch.x, batch.mask.to(dtype))


def _takes_one_argument(module: nn.Module) -> bool:
    try:
        inspect.signature(module.forward).bind(None)
    except (TypeError, AttributeError):
        return False
    return True


def _leave_out_pooled(exam: Examination) -> None:
    timed = {key: axes for key, axes in exam.outputs.axes.items() if axes.time}
    if not timed:
        fix = "Check the layers before the pool."
        if exam.outputs.survey.one_width:
            fix += " If it is not pooled, but has a length of its own, pass output_mask=."
        raise ValueError(f"a pooled output has no earlier and later to compare. {fix}")
    pooled = [key for key in exam.outputs.axes if key not in timed]
    exam.unchecked += [f"{key} was not checked: it has no time axis" for key in pooled]
    exam.outputs.axes = timed


def _check_alone(exam: Examination, strict: bool) -> bool:
    """Returns whether the module accepted every row."""
    batch, parts = exam.batch, exam.subject.module.modules()
    rows_mix = False
    with suppress(Exception):  # It may refuse random tokens. Then it gets the stricter probe.
        rows_mix = not all(map(exam.holds, probes.other_rows_probes(batch)))
    if rows_mix:
        # A layer that takes the rows for time steps may meet the padding in one order only.
        rows = batch.rows.flatten().flip(0).tolist()
        turned = probes.content_probes(batch.take(rows))
        exam.compare([replace(probe, rows=rows) for probe in turned], "padding")
    # Batch statistics in evaluation are the one good reason to mix them.
    if rows_mix and not strict and all(getattr(p, "track_running_stats", True) for p in parts):
        exam.unchecked.append(
            "the rows affect each other in evaluation mode, so a row alone was not checked "
            "against its batch. strict=True names the submodule that mixes them"
        )
    alone = list(probes.alone_probes(batch, rows_mix=rows_mix))
    return len(exam.compare(alone, "padding")) == len(alone)


def _check_amount(exam: Examination, strict: bool) -> None:
    alone = exam.subject.training or _check_alone(exam, strict)
    if not exam.compare(probes.amount_probes(exam.batch), "padding"):
        mode = "" if exam.outputs.survey.one_width else f" {exam.subject.mode}"
        exam.unchecked.append(f"the amount of padding was not checked{mode}: {_REFUSED}")
    elif not alone:
        exam.unchecked.append(f"not every row was checked alone: {_REFUSED}")


def _check_zeros(exam: Examination, batch: Batch) -> None:
    subject, axes = exam.subject, exam.outputs.axes[exam.outputs.main]
    reading = exam.outputs.read(subject.run(batch), exam.outputs.main)
    # The contract ends at a pool, and what follows one may add a bias to an empty row.
    stacked = any(isinstance(m, MaskedSequential) and m.ends_time for m in subject.module.modules())
    may_follow = not axes.time and (stacked or not isinstance(subject.module, MaskedPool))
    values = reading.values
    if (wrong := ~reading.real & (~values.isfinite() if may_follow else values != 0)).any():
        gap, place = worst(torch.where(wrong, values.float().abs(), 0), exam.outputs.main, axes)
        finding = f"Padded outputs are not zero, {subject.mode}: up to {gap}, at {place}."
        raise leak_error(subject.module, "zero", finding, Culprit(""))
