"""Checking `skip_padding` on the user's own call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.core.checks import describe
from maskedlayers.core.trials import temporarily
from maskedlayers.skipping import habits, skip_padding
from maskedlayers.skipping.alarm import PaddingWasRead
from maskedlayers.skipping.classes import is_changed
from maskedlayers.skipping.plan import Plan, Trial
from maskedlayers.testing import sandbox
from maskedlayers.testing.report import LeakError
from maskedlayers.testing.subject import differs, rounding, typical_size
from maskedlayers.testing.tracing import leaves

_ADVICE = (
    "`call` must return only what your program uses, such as a loss, pooled vectors or "
    "`hidden[mask == 1]`, since outputs at the padding are expected to change. If it does, your "
    "code reads the padding: give it the mask, or do without skip_padding."
)
_MOST_NOISE = 1e-5  # However large one result is, it excuses no greater change in another.


def check_skipping(model: nn.Module, call: Callable[[], Any]) -> float:
    """Raise `LeakError` if `skip_padding(model)` changes what `call()` returns.

    `call` is your own code. It runs the model on a padded batch, and returns what your program
    uses, such as a loss, pooled vectors or the real tokens. It runs twice, with and without the
    change, with dropout off and one seed. The model may be changed already, and is left as it was.

    Returns the share of the slots that the layers computed, so 1.0 means that nothing was skipped.
    The check packs a batch of any size, although a small one on a GPU is otherwise left alone.

    >>> from transformers import BertConfig, BertModel
    >>> bert = BertModel(BertConfig(hidden_size=12, num_hidden_layers=1))
    >>> mask = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0]])
    >>> check_skipping(bert, lambda: bert(7 * mask, mask).last_hidden_state[mask == 1])
    0.75
    """
    if not isinstance(model, nn.Module) or not callable(call):
        raise TypeError(
            "pass the module and a function without arguments, as in check_skipping(model, lambda: "
            f"model(**batch).loss); got {describe(model)} and {describe(call)}"
        )
    unchanged, changed = Trial(packs=False), Trial(packs=True, warns=True)
    with ExitStack() as undo:
        for each in habits.models_in(model) or [model]:
            if not any(map(is_changed, each.modules())):
                skip_padding(each)
                undo.callback(skip_padding, each, enabled=False)
        snapshot = sandbox.Snapshot(model, on_host=True)
        expected = _run(model, call, unchanged, snapshot)
        if not any(plan.has_padding for plan in unchanged.plans):
            raise ValueError(
                "this check would prove nothing, as `call` never ran this model on padding. Give "
                "it a batch of rows of different lengths, with its 2-D attention_mask."
            )
        try:
            found = _run(model, call, changed, snapshot)
        except PaddingWasRead as error:
            raise LeakError(str(error)) from error
    if not any(plan.has_padding for plan in changed.plans):
        raise ValueError(
            "this check would prove nothing, as `call` ran the model only the first time. If it "
            "caches its results, turn that off."
        )
    dtypes = {each.dtype for each in model.parameters()} | changed.dtypes
    _compare(found, expected, dtypes)
    return _share_computed(changed.plans)


def _run(
    model: nn.Module, call: Callable[[], Any], trial: Trial, snapshot: sandbox.Snapshot
) -> dict[str, Any]:
    """What `call` returns, by name."""
    device = next((each.device for each in model.parameters() if not each.is_meta), None)
    with ExitStack() as undo:
        undo.callback(snapshot.restore)
        for part in model.modules():
            sandbox.switch_off_dropout(part)
        for setting in (
            temporarily(model.modules(), _padding_trial=trial),
            temporarily(model.parameters(), grad=None),
            sandbox.seeded(0, device or torch.device("cpu")),
            sandbox.without_tf32(),
            sandbox.eagerly(),
            sandbox.Steady(hold_noise=False),
        ):
            undo.enter_context(setting)
        found = dict(_results(call(), "call()", {}))
    if not found:
        raise ValueError(f"`call` returned no tensor, array, number or text to compare. {_ADVICE}")
    return found


def _results(value: Any, name: str, seen: dict[int, Any]) -> Iterator[tuple[str, Tensor | str]]:
    """The texts in `value`, and a copy of each tensor, array and number, also inside objects."""
    numpy = sys.modules.get("numpy")
    for path, leaf in leaves(value, name):
        if numpy and isinstance(leaf, numpy.ndarray | numpy.generic):
            is_numbers = leaf.dtype.kind in "biuf"
            plain = torch.as_tensor(leaf.copy()) if is_numbers else leaf.tolist()
            yield from _results(plain, path, seen)
        elif isinstance(leaf, Tensor | int | float):
            yield path, torch.as_tensor(leaf).detach().to("cpu", copy=True).to_dense()
        elif isinstance(leaf, str):
            yield path, leaf
        elif leaf is None or habits.is_cache(leaf) or id(leaf) in seen:  # A cache holds padding.
            continue
        elif getattr(leaf, "__dict__", None) and not callable(leaf):
            seen[id(leaf)] = leaf
            for attribute, item in vars(leaf).items():
                yield from _results(item, f"{path}.{attribute}", seen)
        else:
            raise ValueError(
                f"cannot compare {path}, which is {describe(leaf)}. Let `call` return tensors, "
                "arrays, numbers and texts, in any tuples, lists, dicts or simple objects."
            )


def _compare(found: dict[str, Any], expected: dict[str, Any], dtypes: set) -> None:
    # A result that is zero in theory, as some gradients are, holds only the others' rounding.
    floats = [x for x in expected.values() if isinstance(x, Tensor) and x.is_floating_point()]
    largest = max((typical_size(x, x) for x in floats), default=0)
    noise = min(torch.finfo(torch.float32).eps * largest, _MOST_NOISE)
    for name in expected | found:
        before, after = expected.get(name), found.get(name)
        are_tensors = isinstance(before, Tensor) and isinstance(after, Tensor)
        if are_tensors and before.shape == after.shape:  # type: ignore[union-attr]
            change = _change(before, after, dtypes, noise)  # type: ignore[arg-type]
        elif are_tensors or type(before) is not type(after):
            change = f"from {describe(before)} to {describe(after)}"
        else:
            change = "" if before == after else f"from {before!r} to {after!r}"
        if change:
            raise LeakError(f"skip_padding changes {name} {change}.\n  {_ADVICE}")


def _change(before: Tensor, after: Tensor, dtypes: set, noise: float) -> str:
    """In words, or "" if rounding in these `dtypes` explains it."""
    wrong = differs(before, after, rounding({*dtypes, before.dtype}, moved=True))
    gaps = (after.double() - before.double()).abs()[wrong]
    is_noise = before.is_floating_point() and bool((gaps <= noise).all())
    return "" if is_noise or not wrong.any() else f"by up to {float(gaps.max()):.3g}"


def _share_computed(plans: list[Plan]) -> float:
    slots = skipped = 0
    for plan in plans:
        if plan.shape is not None:
            each = plan.shape[0] * plan.shape[1]
            slots += each * len(habits.own_layers(plan.stack))
            skipped += sum(each - plan.packing.layout.sequences.size for _ in plan.packed)
    return 1 - skipped / slots
