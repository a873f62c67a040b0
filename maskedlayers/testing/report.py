"""Putting a leak into words."""

from collections.abc import Sequence
from typing import Any

from torch import nn


class LeakError(AssertionError):
    """A module lets padding, or the future, reach its results.

    `culprit` is the dotted name of the first submodule to leak; "" is the checked module itself.
    """

    def __init__(self, message: str, culprit: str = "") -> None:
        super().__init__(message)
        self.culprit = culprit


_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)

# The usual fix for each kind of leak: by the culprit's type, ending with one for any other.
_FIXES: dict[str, list[tuple[Any, str]]] = {
    "padding": [
        (nn.Conv1d, "its kernel reaches into the padding. Use MaskedConv1d."),
        (nn.modules.batchnorm._BatchNorm, "its statistics count the padding. Use MaskedBatchNorm."),
        (
            _NORMS,
            "its statistics count the padding. Use MaskedGroupNorm, or norm each token alone.",
        ),
        (nn.RNNBase, "its state runs through the padding. Wrap it in MaskedRNN."),
        (_ATTENTION, "torch's masks are True at padding, so pass ~mask. Or use SelfAttention."),
        (
            nn.Module,
            "select the real tokens before anything that mixes time steps. Pool with masked_mean, "
            "masked_max or masked_last; count positions with token_positions; clear with "
            "zero_padding, not by multiplying; and check which way round the mask is.",
        ),
    ],
    "future": [
        (nn.Conv1d, "pad on the left only: MaskedConv1d(..., padding='causal')."),
        (_NORMS, "its statistics run over time. Norm each token alone, with nn.LayerNorm(dim)."),
        (nn.RNNBase, "a bidirectional RNN reads the future. Make it unidirectional."),
        (_ATTENTION, "torch's mask is True where blocked: pass ~causal_mask(time)."),
        (
            nn.Module,
            "check the causal mask's polarity and diagonal (query i sees keys 0 to i), and that "
            "no softmax, norm or mean runs over time. CausalSelfAttention builds the mask in.",
        ),
    ],
    "gradient": [
        (nn.Module, "clear the input with zero_padding before computing anything from it.")
    ],
    "zero": [(nn.Module, "end forward with zero_padding(out, mask); give an empty row zeros.")],
    "nan": [
        (
            nn.Module,
            "look for a query with no key to attend to, as an inverted mask or left padding under "
            "a causal mask gives, or a division by zero. masked_softmax gives zeros there.",
        )
    ],
}


def leak_error(
    module: nn.Module, kind: str, finding: str, culprit: str, unread: Sequence[str] = ()
) -> LeakError:
    part = module.get_submodule(culprit)
    name = type(part).__name__
    who = f"'{culprit}' ({name})" if culprit else f"the module itself ({name})"
    if next(part.children(), None) is not None:
        who += ", in its own code"
    if unread:
        who += f"; or {', '.join(map(repr, unread))}, whose output has an unknown layout"
    fix = next(fix for types, fix in _FIXES[kind] if isinstance(part, types))
    return LeakError(f"{finding}\n  First to leak: {who}.\n  Usual fix: {fix}", culprit)
