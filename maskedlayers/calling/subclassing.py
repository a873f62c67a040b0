"""What happens to a subclass of `MaskedLayer` when it is made."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from maskedlayers.calling import rules
from maskedlayers.calling.forwards import Forward, is_ours, mask_keyword, parameters_of
from maskedlayers.core.runtime.compiling import with_own_code
from maskedlayers.core.runtime.hooks import home_of


def wrap_methods(cls: Any) -> None:
    """Put a user's new public methods under the three rules, and keep ours from giving views."""
    takes_layout = is_ours(cls) or vars(cls).get("takes_layout", False)
    for name, method in inspect.getmembers_static(cls, inspect.isfunction):
        inherited = [inspect.getattr_static(base, name, None) for base in _layer_bases(cls)]
        if name.startswith("_") or method in inherited:
            continue
        if name == "output_mask":
            setattr(cls, name, rules.output_mask_on_rows(method))
        elif is_ours(cls) and name in ("forward", *cls._gives_sequences):
            setattr(cls, name, rules.method_without_views(name, method))
        elif not takes_layout and not home_of(method).startswith("torch."):
            setattr(cls, name, rules.method_on_rows(name, method))
        if name == "forward":
            _adopt_forward(cls, method, takes_layout)


def inherit_inputs(cls: Any) -> None:
    """A `forward` with **kwargs takes whatever those of its bases take.

    Any other is still handed their pairs, so that it refuses them and never ignores them.
    """
    for base in _layer_bases(cls):
        cls.per_pair = tuple(dict.fromkeys((*base.per_pair, *cls.per_pair)))
    for base in _layer_bases(cls) if cls._about_forward.passes_on else ():
        cls.per_token = (*base.per_token, *cls.per_token)
        cls.per_sequence = (*base.per_sequence, *cls.per_sequence)
        if base._about_forward.takes_context:
            cls._about_forward = cls._about_forward._replace(takes_context=True)


def copy_call(cls: Any, call: Callable) -> None:
    """Give the class its own copy of our `call`, as the compiler counts the graphs of each."""
    if is_ours(cls.__call__):
        cls.__call__ = with_own_code(call, cls.__name__)
        cls._own_call = staticmethod(cls.__call__)
    else:  # The user has written one, which sees all that the layer is given.
        cls._about_forward = cls._about_forward._replace(is_ours=False, packs=False)


def _layer_bases(cls: Any) -> list[Any]:
    return [base for base in cls.__bases__ if hasattr(base, "_about_forward")]


def _adopt_forward(cls: Any, written: Callable, takes_layout: bool) -> None:
    """Work out what a class's new `forward` takes, and put a user's under the cache's rule."""
    names, ours = parameters_of(cls.forward), is_ours(cls)
    passes_on = bool(inspect.unwrap(cls.forward).__code__.co_flags & inspect.CO_VARKEYWORDS)
    if "takes_cache" not in vars(cls) and ("cache" in names or not passes_on):
        cls.takes_cache = "cache" in names
    if not ours:
        needs_cache = cls.takes_cache and not cls._treats_tokens_alone
        cls.forward = rules.users_forward(cls.forward, needs_cache, None if passes_on else names)
    cls._about_forward = Forward(
        function=cls.forward,
        written=written,
        names=names,
        mask_keyword=mask_keyword(partial(cls.forward, None)),
        takes_layout=takes_layout,
        takes_context="context" in names,
        passes_on=passes_on,
        is_ours=ours,
        packs=ours and home_of(cls).startswith("maskedlayers.layers."),
    )
