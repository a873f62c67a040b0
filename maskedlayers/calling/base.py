"""The base classes of every layer."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

from torch import nn

from maskedlayers.calling import rules, subclassing
from maskedlayers.calling.forwards import Forward
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.reading import layout_of
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import as_step
from maskedlayers.core.checks import check_mask, describe, refuse_old_exporter
from maskedlayers.core.runtime.hooks import home_of
from maskedlayers.core.runtime.internals import hooks_of, is_compiled_in_place, with_more_graphs
from maskedlayers.core.runtime.modes import is_eager
from maskedlayers.core.runtime.watchers import watchers_of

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
    per_pair: tuple[str, ...] = ()
    """Those with a value for each pair of tokens, (batch, time, time, ...)."""
    per_sequence: tuple[str, ...] = ()
    """The parameters of `forward` with an entry for each sequence, as a pool's output has."""
    takes_layout = False
    """Set it beside a `forward` that starts with `as_layout`, to be given documents as packed."""
    takes_cache = False
    """Whether the layer may be fed in chunks. A `cache` parameter in `forward` sets it."""
    sees_future = False
    """True if the layer's own code is known to read later tokens, so that decoders refuse it."""

    _about_forward: ClassVar[Forward] = Forward()
    _own_call: ClassVar[Any] = None
    """The class's `__call__` from before anybody could patch it."""
    _gives_sequences: ClassVar[tuple[str, ...]] = ("encode",)
    """The methods besides `forward` whose result goes back into the caller's packing."""
    _whole_step: ClassVar[bool | None] = None
    """Whether a call with a cache is that of a whole model. None leaves it to the parts."""
    _treats_tokens_alone: ClassVar[bool] = False
    """If so, a subclass may go without the cache in a step, even though it takes one."""
    _holds_layers: ClassVar[bool] = False
    """If so, its parts' pairs are its own too, and a `forward` that cannot take them is refused."""
    _takes_token_lists: ClassVar[bool] = False
    """Whether our `forward` also takes (tokens, dim) without a mask."""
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

    def _running_parts(self) -> Iterable[nn.Module]:
        """The children that `forward` may call, and so those that its inputs are for."""
        return self.children()

    def _inputs(self) -> rules.Inputs:
        """The keywords that stacks hand to this layer."""
        inputs: rules.Inputs = {}
        if self._about_forward.passes_on:
            inputs = inputs_of(self.children())
        elif self._holds_layers:
            inputs = {k: v for k, v in inputs_of(self.children()).items() if v == "per_pair"}
        inputs |= rules.CONTEXT if self._about_forward.takes_context else {}
        inputs |= {k: v for k, v in rules.PAIRS.items() if k in self._about_forward.names}
        inputs.update((name, "per_token") for name in self.per_token)
        inputs.update((name, "per_pair") for name in self.per_pair)
        inputs.update((name, "per_sequence") for name in self.per_sequence)
        return inputs

    def _knows_layouts(self) -> bool:
        """A `forward` that is assigned later, to the class or to the instance, does not."""
        about = self._about_forward
        unchanged = type(self).forward is about.function and "forward" not in self.__dict__
        return about.takes_layout and unchanged

    def _packs(self) -> bool:
        """Whether its `forward` is that of one of our layers, which may be given the packed row."""
        return self._about_forward.packs and self._knows_layouts()

    def _is_bare(self) -> bool:
        """Whether it `_packs`, and nothing stands between a call and that `forward`."""
        if type(self).__call__ is not self._own_call or is_compiled_in_place(self):
            return False
        return self._packs() and not hooks_of(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for kind in ("per_token", "per_pair", "per_sequence"):
            if isinstance(name := getattr(cls, kind), str):
                raise TypeError(f'{kind} is a tuple of names, as in ("{name}",)')
        subclassing.wrap_methods(cls)
        subclassing.inherit_inputs(cls)
        subclassing.copy_call(cls, MaskedLayer.__call__)

    def __call__(self: _Returning[Result], *args: Any, **kwargs: Any) -> Result:
        cache = rules.cache_among(args, kwargs) if kwargs or len(args) > 2 else None
        if cache is not None:
            return as_step(cache.ledger, self, _call, args, kwargs)
        return _call(self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._admit(name, value)
        elif name == "takes_layout":
            raise TypeError(
                "takes_layout is read when a class is made. Set it in the body of the class, "
                "beside the forward that it describes."
            )
        elif name in self._gives_sequences and callable(value):
            value = partial(rules.call_assigned, self, name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self._admit(name, module)
        super().add_module(name, module)

    def _admit(self, name: str, part: nn.Module) -> None:
        for wrapper in part.modules() if home_of(type(part)).startswith("peft.") else ():
            if isinstance(adapted := wrapper._modules.get("base_layer"), MaskedLayer):
                raise ValueError(
                    f"an adapter on a {type(adapted).__name__} is not supported, as it would "
                    "ignore the mask. Target linear layers, and list this one in modules_to_save."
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


def inputs_of(parts: Iterable[nn.Module]) -> rules.Inputs:
    """What the layers among these take, through any wrappers and lists."""
    inputs: rules.Inputs = {}
    for part in parts:
        inputs |= part._inputs() if isinstance(part, MaskedLayer) else inputs_of(part.children())
    return inputs


def _call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the layer's hooks and `forward`, each with the kind of mask that it knows."""
    run = nn.Module.__call__
    if is_compiled_in_place(layer) and is_eager():
        run = with_more_graphs(run)
    if not layer._knows_layouts():
        return rules.on_rows(layer, run, "forward", layer._about_forward.names, args, kwargs)
    if kwargs.get("cache") is not None and not isinstance(kwargs["cache"], KVCache):
        raise TypeError(f"cache must be a maskedlayers.KVCache, got {describe(kwargs['cache'])}")
    if len(args) > 2:  # That exporter passes even keyword-only arguments by position.
        refuse_old_exporter()
    has_layout = isinstance(args[1] if len(args) > 1 else kwargs.get("mask"), Layout)
    if has_layout and layer._about_forward.is_ours and watchers_of(layer):
        args = tuple(map(_for_hooks, args))
        kwargs = kwargs | ({"mask": _for_hooks(kwargs["mask"])} if "mask" in kwargs else {})
    return run(layer, *args, **kwargs)


def _for_hooks(value: Any) -> Any:
    return value.mask if isinstance(value, Layout) and not value.has_documents else value
