"""The three rules by which users' code is called, when the caller has a `Layout`.

1. It is given one sequence in each row, and a bool mask.
2. Its first result goes back into the caller's packing, if that is a batch of sequences.
3. Its other inputs are declared, so that they can follow `x`.

None of them looks at a size to decide what to do.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from maskedlayers.calling.forwards import parameters_of
from maskedlayers.core.batch import handouts
from maskedlayers.core.batch.layout import Layout, repack
from maskedlayers.core.batch.pairs import pairs_in_rows
from maskedlayers.core.batch.reading import as_layout, layout_of
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import as_step, refuse_pairs, require_whole_sequences
from maskedlayers.core.checks import check_pairs, describe
from maskedlayers.core.runtime.compiling import with_own_code
from maskedlayers.core.runtime.internals import pytree
from maskedlayers.core.runtime.modes import is_eager
from maskedlayers.core.runtime.views import unviewed

Inputs = dict[str, Literal["per_token", "per_pair", "per_sequence", "context"]]
CONTEXT: Inputs = {"context": "context", "context_mask": "context"}
PAIRS: Inputs = {"pair_mask": "per_pair", "pair_bias": "per_pair"}
OPTIONAL = (*CONTEXT, *PAIRS)
"""For these inputs, None is the same as leaving them out."""


def cache_among(args: tuple, kwargs: dict[str, Any]) -> KVCache | None:
    for value in (kwargs.get("cache"), *args[1:]):
        if isinstance(value, KVCache):
            return value
    return None


def on_rows(
    layer: Any, function: Callable, method: str, names: tuple[str, ...], args: tuple, kwargs: dict
) -> Any:
    """`function(layer, *args, **kwargs)` by the three rules. It runs the `method` of that name."""
    if not _has_layout(layer, method, (*args, *kwargs.values())):
        return function(layer, *args, **kwargs)
    positional = [names[i] if i < len(names) else str(i) for i in range(len(args))]
    given = dict(**dict(zip(positional, args, strict=True)), **kwargs)
    declared = CONTEXT | layer._inputs()
    if "context" not in given or names[:1] == ("context",):  # Then that is what it calls x.
        declared = {name: kind for name, kind in declared.items() if kind != "context"}
    elif isinstance(context := given.get("context_mask"), Layout):
        given["context_mask"] = context.by_row()
        given["context"] = repack(given["context"], context, given["context_mask"])
    layouts = {name: value for name, value in given.items() if isinstance(value, Layout)}
    given.update({name: layout.mask for name, layout in layouts.items()})

    packed = [name for name, each in layouts.items() if each.has_documents and name not in declared]
    if packed and (cache := cache_among(args, kwargs)) is not None:
        cache.ledger.past(None, layouts[packed[0]])  # This refuses documents.
    rows = _move_to_rows(layer, given, declared, packed[0], layouts[packed[0]]) if packed else None
    out = function(layer, *(given[name] for name in positional), **{k: given[k] for k in kwargs})
    goes_back = method in layer._gives_sequences or (method == "forward" and not layer.ends_time)
    if rows is None or not goes_back:
        return out
    return _put_back(layer, out, rows, layouts[packed[0]])


def _has_layout(layer: Any, method: str, arguments: tuple) -> bool:
    """Whether one of them is a `Layout`. Documents inside another argument would go unnoticed."""
    for value in arguments:
        if value is None or isinstance(value, (Tensor, Layout, KVCache)) or callable(value):
            continue
        inside = pytree.tree_leaves([value, getattr(value, "__dict__", None)])
        if any(isinstance(each, Layout) and each.has_documents for each in inside):
            raise TypeError(
                f"{type(layer).__name__}.{method} would mix the documents in this "
                f"{type(value).__name__}. Pass x and its Layout as arguments of their own, or set "
                "takes_layout in the class to be given the documents as they are packed."
            )
    return any(isinstance(value, Layout) for value in arguments)


def _move_to_rows(layer: Any, given: dict, declared: Inputs, mask: str, layout: Layout) -> Layout:
    """Give each document a row: in the `mask`, in x, and in the other inputs with time axes."""
    others = [name for name in given if name != mask and name not in declared]
    tensors = [name for name in others if _has_tensor(given[name])]  # The first of them is x.
    if len(tensors) > 1:
        raise TypeError(
            f"{type(layer).__name__} is given a row for each document, and {tensors[1:]} would "
            "not line up with those. Name each in the layer's per_token, per_pair or "
            "per_sequence, or set takes_layout to be given the documents as they are packed."
        )
    check_inputs(given, declared, layout)
    rows = layout.by_row()

    def move(x: Tensor) -> Tensor:
        return repack(x, as_layout(layout, x), rows)

    def move_pairs(values: Tensor) -> Tensor:
        check_pairs(name, values, layout.shape, layout.device)
        return pairs_in_rows(values, layout)

    for name in [name for name in given if declared.get(name) == "per_pair"]:
        given[name] = pytree.tree_map_only(Tensor, move_pairs, given[name])
    for name in (*tensors, *(name for name in given if declared.get(name) == "per_token")):
        given[name] = pytree.tree_map_only(Tensor, move, given[name])
    given[mask] = rows.mask
    return rows


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.ndim > 0 for leaf in pytree.tree_leaves(value))


def check_inputs(given: dict[str, Any], declared: Inputs, layout: Layout) -> None:
    """Refuse an input that is not what it is declared to be, as it might broadcast."""
    shapes = {"per_token": layout.shape, "per_sequence": (layout.sequences.count,)}
    for name, value in given.items():
        if declared.get(name) == "per_pair" and isinstance(value, Tensor):
            check_pairs(name, value, layout.shape, layout.device)
        shape = shapes.get(declared.get(name, ""))
        if shape and isinstance(value, Tensor) and value.shape[: len(shape)] != shape:
            raise ValueError(
                f"{name} is declared {declared[name]}, so its shape must start with {shape}; got "
                f"{describe(value)}. Batch it as you do x. Each document counts as a sequence."
            )


def is_sequences(result: Any) -> bool:
    """Whether this is a batch of sequences: of vectors, or of ids."""
    return isinstance(result, Tensor) and result.ndim >= (3 if result.is_floating_point() else 2)


def check_output(layer: Any, out: Any, layout: Layout, per_token: bool = True) -> None:
    if not per_token or not isinstance(out, Tensor) or out.shape[:2] != layout.shape:
        raise ValueError(
            f"{type(layer).__name__} returned {describe(out)}, where its mask is {layout.shape}. "
            "If it changes the length, override output_mask; if it ends the time axis, subclass "
            "MaskedPool; if it gives a float for each token, add an axis: (batch, time, 1)."
        )


def _put_back(layer: Any, out: Any, rows: Layout, layout: Layout) -> Any:
    results, structure = pytree.tree_flatten(out)
    if not results or not is_sequences(results[0]):
        return out
    check_output(layer, results[0], after := layer.output_mask(rows))
    if after is not rows:  # The tokens have moved, and have no slots to go back to.
        return out
    return pytree.tree_unflatten([repack(results[0], rows, layout), *results[1:]], structure)


def method_on_rows(name: str, method: Callable) -> Callable:
    """Wrap a user's public method, so that it needs to know only bool masks."""
    names = parameters_of(method)

    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        return on_rows(self, method, name, names, args, kwargs)

    return functools.wraps(method)(with_own_code(wrapped, name))


def method_without_views(name: str, method: Callable) -> Callable:
    """Wrap a method of ours, so that neither its caller nor a hook is given a view."""

    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        return unviewed(method(self, *args, **kwargs))

    return functools.wraps(method)(with_own_code(wrapped, name))


def users_forward(forward: Callable, needs_cache: bool, names: tuple[str, ...] | None) -> Callable:
    """Wrap it in the rules for the cache and for pairs, which then hold however it is called.

    `names` are the keywords that it takes, or None if it takes any.
    """

    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if names is not None and any(name not in names for name in kwargs):
            _refuse_dropped_pairs(self, [name for name in kwargs if name not in names])
        if (cache := cache_among(args, kwargs)) is not None:
            if pairs := [name for name in self.per_pair if kwargs.get(name) is not None]:
                refuse_pairs(pairs[0])
            return as_step(cache.ledger, self, forward, args, kwargs)
        if needs_cache or self.sees_future:
            require_whole_sequences(self)
        return forward(self, *args, **kwargs)

    return functools.wraps(forward)(with_own_code(wrapped, "forward"))


def _refuse_dropped_pairs(layer: Any, unknown: list[str]) -> None:
    for name in unknown:
        if layer._inputs().get(name) == "per_pair":
            raise TypeError(
                f"{type(layer).__name__}.forward cannot take {name}, so its attention would ignore "
                "those pairs. Give it **kwargs, and pass them on to super().forward."
            )


def call_assigned(layer: Any, name: str, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that was assigned to a layer in place of its method `name`."""
    return on_rows(layer, lambda _, *a, **k: function(*a, **k), name, (), args, kwargs)


def output_mask_on_rows(method: Callable) -> Callable:
    """Wrap a user's `output_mask`, so that a `Layout` gives a `Layout`."""

    @functools.wraps(method)
    def output_mask(self: Any, mask: Any) -> Any:
        if not isinstance(mask, Layout):
            return method(self, mask)
        after = method(self, before := mask.by_row().mask)
        if after is before and (not is_eager() or handouts.layout_behind(before) is not None):
            return mask
        return layout_of(after, f"{type(self).__name__}.output_mask").like(mask)

    return output_mask
