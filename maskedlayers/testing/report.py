"""Putting a leak into words."""

from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import MaskedLayer
from maskedlayers.testing.axes import Axes
from maskedlayers.testing.culprit import Culprit


class LeakError(AssertionError):
    """A module lets padding, the future, another document or its chunking reach its results.

    `culprit` is the dotted name of the first submodule to leak; "" is the checked module itself.
    """

    def __init__(self, message: str, culprit: str = "") -> None:
        super().__init__(message)
        self.culprit = culprit


_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_GROUP_NORMS = (nn.GroupNorm, nn.modules.instancenorm._InstanceNorm)
_NORMS = (_BATCH_NORM, *_GROUP_NORMS, nn.LayerNorm, nn.RMSNorm)
_USE_THE_MASK = (
    "give the mask, the right way round, to whatever mixes time steps: zeros in the "
    "padding still count in a mean, a maximum or a softmax. Pool with masked_mean, "
    "masked_max or masked_last; count positions with token_positions; and clear with "
    "zero_padding, not by multiplying."
)

# The usual fix for each kind of leak: by the culprit's type, ending with one for any other.
_FIXES: dict[str, list[tuple[Any, str]]] = {
    "padding": [
        (MaskedLayer, _USE_THE_MASK),  # Some are subclasses of the torch layers below.
        (nn.Conv1d, "its kernel reaches into the padding. Use MaskedConv1d."),
        (
            (nn.MaxPool1d, nn.AvgPool1d),
            "its window reaches into the padding. Use MaskedMaxPool1d or MaskedAvgPool1d.",
        ),
        (_BATCH_NORM, "its statistics count the padding. Use MaskedBatchNorm."),
        (
            _GROUP_NORMS,
            "its statistics count the padding. Use MaskedGroupNorm; for an instance norm, with a "
            "group for each channel.",
        ),
        (
            nn.RNNBase,
            "its state runs through the padding. Wrap it in MaskedRNN, which takes (batch, time, "
            "dim) and the mask, and take the last state from forward_with_state.",
        ),
        (
            _ATTENTION,
            "pass `mask == 0` as the key padding mask, since torch's is True at padding, and check "
            "batch_first. Or use SelfAttention.",
        ),
        (
            nn.Embedding,
            "if it holds positions, they count the padding. Look up token_positions(mask), which "
            "BERT or GPT-2 takes as position_ids. But a model that finds its padding by id, as "
            "RoBERTa does, only needs x.masked_fill(mask == 0, pad_id), here through call=.",
        ),
        (nn.Module, _USE_THE_MASK),
    ],
    "future": [
        (nn.Conv1d, "pad on the left only: MaskedConv1d(..., padding='causal')."),
        (
            _NORMS,
            "its statistics run over time. Norm each token alone, with nn.LayerNorm(dim) on "
            "(batch, time, dim).",
        ),
        (nn.RNNBase, "a bidirectional RNN reads the future. Make it unidirectional."),
        (
            _ATTENTION,
            "pass ~causal_mask(time) as the attention mask, since this layer's is True where "
            "blocked.",
        ),
        (
            nn.Module,
            "check the causal mask's polarity and diagonal (query i sees keys 0 to i), and that "
            "no softmax, norm or mean runs over time. CausalSelfAttention builds the mask in.",
        ),
    ],
    "cache": [
        (
            nn.Embedding,
            "if it holds positions, they must go on from each row's own past. Look up "
            "cache.positions(mask), taken before any layer has seen the chunk, or use "
            "LearnedPositions and pass it the cache.",
        ),
        (
            nn.Module,
            "pass the mask and `cache=cache` to every layer that looks back or counts positions. A "
            "layer that keeps no past there, or that reads later tokens, cannot be fed in chunks.",
        ),
    ],
    "documents": [
        (
            nn.Embedding,
            "if it holds positions, start them again in each document, as token_positions does "
            "when it is given the Layout.",
        ),
        (
            nn.Module,
            "whatever mixes time steps or counts positions must stop at a document's end: "
            "restarting the positions does not keep attention inside it. Our layers do both if "
            "they get the Layout itself, not a mask made from it.",
        ),
    ],
    "gradient": [
        (
            nn.Module,
            "clear the input with zero_padding before computing anything from it, and leave the "
            "padding out of any step that is undefined at zero, such as a division by a norm.",
        )
    ],
    "zero": [
        (
            nn.Module,
            "end forward with zero_padding, using the output's mask; give an empty row zeros.",
        )
    ],
    "nan": [
        (
            nn.Module,
            "look for a query with no key to attend to, as an inverted mask or left padding under "
            "a causal mask gives, or a division by zero. masked_softmax gives such a query zeros.",
        )
    ],
}


def called(name: str) -> str:
    return f"'{name}'" if name else "the module itself"


def leak_error(module: nn.Module, kind: str, finding: str, culprit: Culprit) -> LeakError:
    part = dict(module.named_modules())[culprit.name]  # TorchScript has no get_submodule.
    who = f"{called(culprit.name)} ({type(part).__name__})"
    if any(name != "parametrizations" for name, _ in part.named_children()):
        who += ", in its own code"
    lines = [finding, f"First to leak: {who}."]
    if culprit.guessed:
        lines.append("Unsure: the module accepts one width only, so its axes were guessed.")
    if culprit.unread:
        first, *rest = map(repr, culprit.unread)
        names = f"{first} to {rest[-1]}" if rest else first
        lines.append(f"Unsure: it may start earlier, since the output of {names} is unreadable.")
    lines.append(
        "Usual fix: " + next(fix for types, fix in _FIXES[kind] if isinstance(part, types))
    )
    return LeakError("\n  ".join(lines), culprit.name)


def worst(gaps: Tensor, key: str, axes: Axes, rows: list[int] | None = None) -> tuple[str, str]:
    """The size and the place of the largest of `gaps`, which are laid out as a `Reading` is."""
    row, *index = map(int, torch.unravel_index(gaps.argmax(), gaps.shape))
    place = f"row {rows[row] if rows else row}"
    if axes.time:
        place += f", position {index[min(axes.time)]}"
    return f"{float(gaps.max()):.3g}", place if key == "output" else f"{place} of {key}"
