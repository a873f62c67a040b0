"""The base classes of every layer."""

import inspect
from types import FunctionType
from typing import Any, ClassVar

from torch import nn

from maskedlayers.calling.rules import call_layer, method_for_layouts, output_mask_for_layouts
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.masks import layout_of
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.ledger import Step
from maskedlayers.core.checks import describe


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
    _must_pass_cache_on = False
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
            cls._must_pass_cache_on = parent.takes_cache and not declared

        for name, method in inspect.getmembers_static(cls, inspect.isfunction):
            if (
                name[0] == "_"
                or name == "forward"
                or method is inspect.getattr_static(parent, name, None)
            ):
                continue
            if name == "output_mask":
                setattr(cls, name, output_mask_for_layouts(method))
            elif not declared and list(inspect.signature(method).parameters)[2:3] == ["mask"]:
                setattr(cls, name, method_for_layouts(method))

        if getattr(cls.__call__, "__module__", None) == __name__:
            # The compiler allows each code object only a few graphs, so classes must not share one.
            code = MaskedLayer.__call__.__code__.replace(co_name=f"call_{cls.__name__}")
            cls.__call__ = FunctionType(code, globals(), "__call__")  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if not isinstance(cache, KVCache):
            if cache is not None and self.takes_layout:
                raise TypeError(f"cache must be a maskedlayers.KVCache, got {describe(cache)}")
            return call_layer(self, args, kwargs)
        if cache.in_step(self._whole_step):
            return call_layer(self, args, kwargs, cache)
        with Step(cache, self._whole_step):
            return call_layer(self, args, kwargs, cache)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._admit(name, value)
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
