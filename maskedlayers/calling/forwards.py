"""What can be known of a `forward` before it runs: whose it is, and what it takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from maskedlayers.core.runtime.hooks import home_of
from maskedlayers.core.runtime.signatures import signature_of

MASK_NAMES = ("mask", "attention_mask")
# These are torch's names for a mask that is True at the padding.
INVERTED_NAMES = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")

# They are listed, because a copy that a user saves beside one of them is the user's code.
_FILES = {
    "calling": "base",
    "convert": "bert llama parts t5",
    "layers": "attention biases blocks causal_buffer containers conv cross_attention embeddings "
    "heads norms pooling positions rnn sequencewise tokenwise window_pools windows",
    "models": "encoder gpt seq2seq",
}
_OURS = {f"maskedlayers.{at}.{name}" for at, names in _FILES.items() for name in names.split()}


def is_ours(code: object) -> bool:
    """Whether this package defines that class of module, or that method."""
    return home_of(code) in _OURS


class Forward(NamedTuple):
    """What was found out about a class's `forward` when the class was made."""

    function: Callable | None = None
    """One that is assigned later, to the class or to an instance, is not this."""
    written: Any = None
    """The function as it stands in the class's source, without our wrappers."""
    names: tuple[str, ...] = ()
    mask_keyword: str | None = None
    takes_layout: bool = False
    takes_context: bool = False
    passes_on: bool = False
    """Whether it has **kwargs, and so also takes what it inherits and what its parts take."""
    is_ours: bool = False
    """False also if a user's `__call__` stands before it."""
    packs: bool = False
    """Whether it belongs to one of our layers, which may be given the packed row."""


def parameters_of(method: Callable) -> tuple[str, ...]:
    """The names after `self`, without *args and **kwargs."""
    every = list(signature_of(method).parameters.values())[1:]
    return tuple(p.name for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def mask_keyword(forward: Callable) -> str | None:
    """The name of a bound `forward`'s mask, unless a stack may simply pass it second."""
    parameters = signature_of(forward).parameters
    masks = [name for name in (*MASK_NAMES, *INVERTED_NAMES) if name in parameters]
    mask = masks[0] if masks else None
    positional = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return None if mask in MASK_NAMES and positional[1:2] == [mask] else mask
