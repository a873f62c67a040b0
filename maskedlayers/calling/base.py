"""The base classes of every layer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import nn

from maskedlayers.calling import rules
from maskedlayers.calling.chunks import call_with_cache, note_uncached
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.reading import layout_of
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_mask, describe
from maskedlayers.core.runtime.compiling import with_own_code
from maskedlayers.core.runtime.hooks import is_hooked
from maskedlayers.core.runtime.internals import is_compiled_in_place, with_more_graphs
from maskedlayers.core.runtime.modes import is_eager

Result = TypeVar("Result", covariant=True)


class _Returning(Protocol[Result]):
    """Lets a type checker see that calling a layer gives what its `forward` gives."""

    @property
    def forward(self) -> Callable[..., Result]: ...


class MaskedLayer(nn.Module):
    """A module called as `layer(x, mask=None)`, which treats each sequence as if it were alone.

    Subclass it and write `forward`. That and your other public methods are given one sequence in
    each row and a bool mask, however the caller has laid the batch out.

    >>> from maskedlayers import zero_padding
    >>> class RunningSum(MaskedLayer):
    ...     def forward(self, x, mask=None):
    ...         return zero_padding(zero_padding(x, mask).cumsum(1), mask)
    >>> RunningSum()(torch.ones(1, 3, 1), torch.tensor([[1, 0, 1]])).flatten()
    tensor([1., 0., 2.])
    """

    per_token: tuple[str, ...] = ()
    """The parameters of `forward` that are laid out as `x` is, (batch, time, ...)."""
    per_sequence: tuple[str, ...] = ()
    """The parameters of `forward` with an entry for each sequence, as a pool's output has."""
    takes_layout = False
    """Set it beside a `forward` that starts with `as_layout`, to be given documents as packed."""
    takes_cache = False
    """Whether the layer may be fed in chunks. A `cache` parameter in `forward` sets it."""
    sees_future = False
    """True if the layer's own code is known to read later tokens, so that decoders refuse it."""

    # What `_read_forward` finds out.
    _takes_layout: ClassVar[tuple[Callable, ...]] = ()  # The function, if it may be given a Layout.
    _home: ClassVar[str] = ""  # The module of this package that defines it, if one does.
    _names: ClassVar[tuple[str, ...]] = ()
    _mask_keyword: str | None = None  # The mask's name, unless the mask comes second.
    _passes_on = _own_context = _keeps_state = False

    _gives_sequences: ClassVar[tuple[str, ...]] = ("encode",)
    """The methods besides `forward` whose result goes back into the caller's packing."""
    _whole_step: ClassVar[bool | None] = None
    _remembers = False
    """Whether a call with a cache must leave something in it."""
    _defaults: ClassVar[dict[str, Any]] = {}
    """Values for the attributes that a layer pickled by an earlier release lacks."""

    @property
    def ends_time(self) -> bool:
        """Whether the output has no time axis."""
        return False

    @property
    def takes_context(self) -> bool:
        """Whether stacks hand it their context. A `context` parameter in `forward` sets it."""
        return "context" in self._inputs()

    def output_mask(self, mask: Any) -> Any:
        """The mask of the output, given that of the input. Override it if the length changes.

        A `Layout` gives a `Layout`. An override is always given a bool mask, and returns one.
        """
        if isinstance(mask, Layout):
            return self._output_layout(mask)
        after = self._output_layout(layout := layout_of(mask, wait=False))
        return check_mask(mask) if after is layout else after.mask

    def _output_layout(self, layout: Layout) -> Layout:
        return layout

    def _check_part(self, name: str, part: nn.Module) -> None:
        """Refuse a child that would break the contract, before it is put in."""

    @property
    def _needs_past(self) -> bool:
        """Whether the layer is known to give other results in chunks, if it has no cache."""
        return self.sees_future or self._remembers or self._keeps_state

    def _inputs(self) -> rules.Inputs:
        """The keywords that stacks hand to this layer."""
        inputs = inputs_of_parts(self) if self._passes_on else {}
        inputs |= rules.CONTEXT if self._own_context else {}
        inputs.update((name, "per_token") for name in self.per_token)
        inputs.update((name, "per_sequence") for name in self.per_sequence)
        return inputs

    def _knows_layouts(self) -> bool:
        """A `forward` that is assigned later, to the class or to the instance, does not."""
        return type(self).forward in self._takes_layout and "forward" not in self.__dict__

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls.per_token, str) or isinstance(cls.per_sequence, str):
            raise TypeError('per_token and per_sequence are tuples of names, as in ("times",)')
        home = cls.__module__ if cls.__module__.startswith("maskedlayers.") else ""
        knows_layouts = bool(home) or vars(cls).get("takes_layout", False)
        bases = [base for base in cls.__bases__ if issubclass(base, MaskedLayer)]

        for name, method in inspect.getmembers_static(cls, inspect.isfunction):
            inherited = [inspect.getattr_static(base, name, None) for base in bases]
            if name.startswith("_") or method in inherited:
                continue
            if name == "forward":
                _read_forward(cls, home, knows_layouts)
            if name == "output_mask":
                setattr(cls, name, rules.output_mask_on_rows(method))
            elif not knows_layouts and not (method.__module__ or "").startswith("torch."):
                setattr(cls, name, rules.method_on_rows(name, method))

        for base in bases if cls._passes_on else ():
            cls.per_token = (*base.per_token, *cls.per_token)
            cls.per_sequence = (*base.per_sequence, *cls.per_sequence)
        if getattr(cls.__call__, "__module__", None) == __name__:
            cls.__call__ = with_own_code(MaskedLayer.__call__, cls.__name__)  # type: ignore[method-assign]
        else:  # Then the user's code sees all that the layer is given.
            cls._home = ""

    def __call__(self: _Returning[Result], *args: Any, **kwargs: Any) -> Result:
        for cache in (kwargs.get("cache"), *args[2:]):
            if isinstance(cache, KVCache):
                return call_with_cache(self, _call, cache, args, kwargs)
        note_uncached(self, args, kwargs)
        return _call(self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._admit(name, value)
        elif name == "forward":
            self._mask_keyword = _mask_keyword(value)
        elif name in self._gives_sequences and callable(value):
            value = partial(rules.call_assigned, self, name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self._admit(name, module)
        super().add_module(name, module)

    def _admit(self, name: str, part: nn.Module) -> None:
        peft = type(part).__module__.startswith("peft.")
        if peft and isinstance(adapted := part._modules.get("base_layer"), MaskedLayer):
            raise ValueError(
                f"an adapter on a {type(adapted).__name__} is not supported, as it would ignore "
                "the mask. Target linear layers, and list this one in modules_to_save."
            )
        self._check_part(name, part)

    def __setstate__(self, state: dict[str, Any]) -> None:
        present = {*state["_modules"], *state["_parameters"], *state["_buffers"]}
        lacking = {name: old for name, old in self._defaults.items() if name not in present}
        super().__setstate__(lacking | state)


class MaskedPool(MaskedLayer):
    """A layer that ends the time axis: (batch, time, dim) to (batch, features).

    In a stack, whatever follows a pool gets ordinary vectors and no mask.
    """

    @property
    def ends_time(self) -> bool:
        return True


def _read_forward(cls: type[MaskedLayer], home: str, knows_layouts: bool) -> None:
    """Work out what a new `forward` takes. With **kwargs, it also takes what it inherits."""
    cls._home, cls._takes_layout = home, (cls.forward,) if knows_layouts else ()
    cls._names = names = rules.parameters_of(cls.forward)
    code = inspect.unwrap(cls.forward).__code__
    cls._passes_on = bool(code.co_flags & inspect.CO_VARKEYWORDS)
    # Only a mention of `cache.remember` tells a layer with a past from one that accepts a cache.
    cls._keeps_state = cls._keeps_state or "remember" in code.co_names
    for flag, name in (("takes_cache", "cache"), ("_own_context", "context")):
        if flag not in vars(cls) and (name in names or not cls._passes_on):
            setattr(cls, flag, name in names)
    cls._mask_keyword = _mask_keyword(partial(cls.forward, None))


def _mask_keyword(forward: Callable) -> str | None:
    """The name by which a stack passes the mask, unless it may simply come second."""
    parameters = inspect.signature(forward).parameters
    mask = next((name for name in parameters if name in rules.MASK_NAMES), None)
    positional = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return None if positional[1:2] == [mask] else mask


def inputs_of_parts(module: nn.Module) -> rules.Inputs:
    """What the layers inside take, through any wrappers and lists."""
    inputs: rules.Inputs = {}
    for part in module.children():
        inputs |= part._inputs() if isinstance(part, MaskedLayer) else inputs_of_parts(part)
    return inputs


def _call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the layer's hooks and `forward`, each with the kind of mask that it knows."""
    run = nn.Module.__call__
    if is_compiled_in_place(layer) and is_eager():
        run = with_more_graphs(run)
    if not layer._knows_layouts():
        return rules.on_rows(layer, run, "forward", layer._names, args, kwargs)
    if kwargs.get("cache") is not None and not isinstance(kwargs["cache"], KVCache):
        raise TypeError(f"cache must be a maskedlayers.KVCache, got {describe(kwargs['cache'])}")
    if len(args) > 2 and torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise TypeError("export these layers to ONNX with torch.onnx.export(..., dynamo=True)")
    if layer._home and is_hooked(layer):
        args = tuple(map(_for_hooks, args))
        kwargs = kwargs | ({"mask": _for_hooks(kwargs["mask"])} if "mask" in kwargs else {})
    return run(layer, *args, **kwargs)


def _for_hooks(value: Any) -> Any:
    return value.mask if isinstance(value, Layout) and not value.has_documents else value
