"""The base classes of every layer, and the adapter for code that knows only (x, mask)."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from maskedlayers.core.cache import KVCache, Step
from maskedlayers.core.checks import check_mask, describe
from maskedlayers.core.layout import Layout, as_layout, mask_for_hooks, repack
from maskedlayers.core.masks import layout_of
from maskedlayers.core.modes import is_hooked


class MaskedLayer(nn.Module):
    """A module called as `layer(x, mask=None)`, which treats each sequence as if it were alone.

    Subclass it and write `forward`. Stacks and blocks then hand it a padded batch with one sequence
    in each row, and a bool mask, however the caller has laid the batch out.

    >>> from maskedlayers import zero_padding
    >>> class RunningSum(MaskedLayer):
    ...     def forward(self, x, mask=None):
    ...         return zero_padding(zero_padding(x, mask).cumsum(1), mask)
    >>> RunningSum()(torch.ones(1, 3, 1), torch.tensor([[1, 0, 1]])).flatten()
    tensor([1., 0., 2.])
    """

    takes_layout = False
    """Set it beside a `forward` that starts with `as_layout`, to be spared the padded batch."""
    takes_cache = False
    """Whether the layer may be fed in chunks. A `cache` parameter in `forward` sets it."""
    takes_context = False
    """Whether stacks hand it their context. A `context` parameter in `forward` sets it."""
    sees_future = False
    """True if the layer's own code is known to read later tokens, so that decoders refuse it."""

    _whole_step: ClassVar[bool | None] = None
    _remembers = False
    """Whether a call with a cache must leave something in it."""
    _defaults: ClassVar[dict[str, Any]] = {}
    """Values for the attributes that a layer pickled by an earlier release lacks."""

    @property
    def ends_time(self) -> bool:
        """Whether the output has no time axis."""
        return False

    def output_mask(self, mask: Any) -> Any:
        """The mask of the output, given that of the input. Override it if the length changes.

        A `Layout` gives a `Layout`. An override is always given a bool mask, and returns one.
        """
        if isinstance(mask, Layout):
            return self._output_layout(mask)
        return self._output_layout(layout_of(mask)).mask

    def _output_layout(self, layout: Layout) -> Layout:
        return layout

    def _check_part(self, name: str, part: nn.Module) -> None:
        """Refuse a child that would break the contract, before it is put in."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        parent = next(base for base in cls.__mro__[1:] if issubclass(base, MaskedLayer))
        declared = vars(cls).get("takes_layout", False)
        if cls.forward is not parent.forward:
            cls.takes_layout = declared
            parameters = inspect.signature(cls.forward).parameters
            passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
            for flag, name in (("takes_cache", "cache"), ("takes_context", "context")):
                if flag not in vars(cls) and (name in parameters or not passes_on):
                    setattr(cls, flag, name in parameters)

        for name, old in inspect.getmembers_static(parent, inspect.isfunction):
            new = inspect.getattr_static(cls, name)
            if new is old or name == "forward" or name.startswith("_") or not callable(new):
                continue
            if name == "output_mask":
                setattr(cls, name, _output_mask_for_layouts(new))
            elif not declared and "mask" in inspect.signature(old).parameters:
                setattr(cls, name, _method_for_layouts(new))

        if getattr(cls.__call__, "__module__", None) == __name__:
            # The compiler allows each code object only a few graphs, so classes must not share one.
            code = MaskedLayer.__call__.__code__.replace(co_name=f"call_{cls.__name__}")
            cls.__call__ = FunctionType(code, globals(), "__call__")  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if not isinstance(cache, KVCache):
            if cache is not None and self.takes_layout:
                raise TypeError(f"cache must be a maskedlayers.KVCache, got {describe(cache)}")
            return _call(self, args, kwargs)
        if cache.in_step(self._whole_step):
            return _call(self, args, kwargs, cache)
        with Step(cache, self._whole_step):
            return _call(self, args, kwargs, cache)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._admit(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self._admit(name, module)
        super().add_module(name, module)

    def _admit(self, name: str, part: nn.Module) -> None:
        adapted = getattr(part, "_modules", {}).get("base_layer")
        if isinstance(adapted, MaskedLayer) and type(part).__module__.startswith("peft."):
            raise ValueError(
                f"an adapter on a {type(adapted).__name__} is not supported, as it would ignore "
                "the mask. Target linear layers, and list this one in modules_to_save."
            )
        self._check_part(name, part)

    def __setstate__(self, state: dict[str, Any]) -> None:
        lacking = {
            name: old for name, old in self._defaults.items() if name not in state["_modules"]
        }
        super().__setstate__(lacking | state)


class MaskedPool(MaskedLayer):
    """A layer that ends the time axis: (batch, time, dim) to (batch, features).

    In a stack, whatever follows a pool gets ordinary vectors and no mask.
    """

    @property
    def ends_time(self) -> bool:
        return True


def output_layout(layer: MaskedLayer, layout: Layout, cache: KVCache | None) -> Layout:
    """The layout of what `layer` has just returned. Clear `cache.resized` before the call."""
    after = layer.output_mask(layout)
    if after is layout or cache is None:
        return after
    if cache.resized is not None:
        after = cache.resized.like(layout)
    cache.resize(after)
    return after


def _call(layer: MaskedLayer, args: tuple, kwargs: dict, cache: KVCache | None = None) -> Any:
    if len(args) > 2 and torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise TypeError("export these layers to ONNX with torch.onnx.export(..., dynamo=True)")
    if layer.takes_layout and not is_hooked(layer):
        out = nn.Module.__call__(layer, *args, **kwargs)
    else:
        knows_layouts = layer.takes_layout and "forward" not in layer.__dict__
        out = _call_padded(layer, None, args, kwargs, knows_layouts)
    if cache is not None and layer._remembers and layer not in cache:
        raise TypeError(
            f"{type(layer).__name__}.forward did not pass the cache on, and would forget the past. "
            "Hand it to super().forward."
        )
    return out


def _call_padded(
    layer: MaskedLayer, method: Callable | None, args: tuple, kwargs: dict, knows_layouts: bool
) -> Any:
    """Call a layer, or a method of it, on the batch as the user gave it, or a row a document."""
    call = nn.Module.__call__ if method is None else method
    layout = args[1] if len(args) > 1 else kwargs.get("mask")
    documents = isinstance(layout, Layout) and layout.has_documents
    if not knows_layouts:
        kwargs = _without_layouts(layer, args, kwargs, layout if documents else None)
    if not isinstance(layout, Layout):
        return call(layer, *args, **kwargs)

    if not args:
        first = list(inspect.signature(method or type(layer).forward).parameters)[1]
        args = (kwargs.pop(first),)
    given = (layout.outer or layout) if knows_layouts else layout.by_row()
    x = repack(args[0], as_layout(layout, args[0]), given)
    mask: Layout | Tensor = given
    if not given.has_documents:
        mask = mask_for_hooks(given) if knows_layouts else given.mask
    cache = kwargs.get("cache") if isinstance(kwargs.get("cache"), KVCache) else None
    if cache is not None:
        cache.past(None, layout)  # It refuses documents, which the layer will not see.
        cache.resized = None
    if "mask" in kwargs:
        out = call(layer, x, **{**kwargs, "mask": mask})
    else:
        out = call(layer, x, mask, *args[2:], **kwargs)
    if given is layout or (method is None and layer.ends_time):
        return out

    after = given if method is not None else output_layout(layer, given, cache)
    wanted = layout if after is given else after.like(layout)

    def put_back(y: Tensor) -> Tensor:
        if layout.outer is not None:
            check_output(layer, y, after)
        return repack(y, after, wanted) if y.shape[:2] == after.shape else y

    return put_back(out) if isinstance(out, Tensor) else tree_map_only(Tensor, put_back, out)


def check_output(layer: nn.Module, out: Any, layout: Layout) -> None:
    if not isinstance(out, Tensor) or (layout.outer is None and out.shape[:2] != layout.shape):
        raise ValueError(
            f"{type(layer).__name__} returned {describe(out)}, where its mask is {layout.shape}. "
            "If it changes the length, override output_mask; if it ends the time axis, subclass "
            "MaskedPool."
        )


def _without_layouts(layer: nn.Module, args: tuple, kwargs: dict, documents: Layout | None) -> dict:
    """The further arguments, for a call that has one sequence in each row and bool masks."""
    kwargs, context_mask = dict(kwargs), kwargs.get("context_mask")
    if isinstance(context_mask, Layout):
        rows, context = context_mask.by_row(), kwargs["context"]
        kwargs.update(context=repack(context, context_mask, rows), context_mask=rows.mask)
    if isinstance(kwargs.get("target_mask"), Layout):
        kwargs["target_mask"] = kwargs["target_mask"].mask
    if documents is None:
        return kwargs
    if kwargs.get("target_mask") is not None:
        kwargs["target_mask"] = repack(kwargs["target_mask"], documents, documents.by_row())
    known = ("mask", "context", "context_mask", "target_mask")
    others = [*args[2:], *(value for name, value in kwargs.items() if name not in known)]
    if sum(isinstance(other, Tensor) and other.ndim > 0 for other in others) > int(len(args) == 0):
        raise TypeError(
            f"{type(layer).__name__} is given a row for each document, and its other tensors would "
            "not line up with those. Join them to x, or have the layer set takes_layout."
        )
    return kwargs


def _method_for_layouts(method: Callable) -> Callable:
    """Wrap an override, such as of `encode`, so that it needs to know only bool masks."""

    @functools.wraps(method)
    def wrapped(self: MaskedLayer, *args: Any, **kwargs: Any) -> Any:
        return _call_padded(self, method, args, kwargs, knows_layouts=False)

    return wrapped


def _output_mask_for_layouts(method: Callable) -> Callable:
    @functools.wraps(method)
    def output_mask(self: MaskedLayer, mask: Any) -> Any:
        if not isinstance(mask, Layout):
            return method(self, mask)
        before = mask.by_row().mask
        if (after := method(self, before)) is before:
            return mask
        layout = layout_of(check_mask(after, name=f"{type(self).__name__}.output_mask"))
        return layout.like(mask)

    return output_mask
