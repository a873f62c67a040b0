"""Reading a function's parameters."""

import inspect
import sys
from collections.abc import Callable


def signature_of(function: Callable) -> inspect.Signature:
    """`inspect.signature`, although an annotation may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
