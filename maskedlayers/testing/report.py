"""Putting a leak into words."""

from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import CrossAttention, MaskedLayer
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
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_GROUP_NORMS = (nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_NORMS = (*_BATCH_NORMS, *_GROUP_NORMS, nn.LayerNorm, nn.RMSNorm)

# The usual fix for each kind of leak.
_FIXES = {
    "padding": "give the mask, the right way round, to whatever mixes time steps: zeros in the "
    "padding still count in a mean, a maximum or a softmax. Pool with masked_mean, masked_max or "
    "masked_last; count positions with token_positions; and clear with zero_padding, not by "
    "multiplying.",
    "future": "check the causal mask's polarity and diagonal (query i sees keys 0 to i), and that "
    "no softmax, norm or mean runs over time. CausalSelfAttention builds the mask in.",
    "cache": "pass the mask and `cache=cache` to every layer that looks back or counts positions. "
    "A layer that keeps no past there, or that reads later tokens, cannot be fed in chunks.",
    "documents": "whatever mixes time steps or counts positions must stop at a document's end: "
    "restarting the positions does not keep attention inside it. Our layers do both if they get "
    "the Layout itself, not a mask made from it.",
    "gradient": "clear the input with zero_padding before computing anything from it, and leave "
    "the padding out of any step that is undefined at zero, such as a division by a norm.",
    "zero": "end forward with zero_padding, using the output's mask; give an empty row zeros.",
    "nan": "look for a query with no key to attend to, as an inverted mask or left padding under "
    "a causal mask gives, or a division by zero. masked_softmax gives such a query zeros.",
}

# A better one, where the culprit's type tells more. The first that fits is taken.
_FIXES_BY_TYPE: dict[tuple[str, Any], str] = {
    ("padding", CrossAttention): "if the context has padding, pass its mask as context_mask=.",
    ("padding", MaskedLayer): _FIXES["padding"],  # Some are subclasses of the torch layers below.
    ("padding", nn.Conv1d): "its kernel reaches into the padding. Use MaskedConv1d.",
    ("padding", nn.MaxPool1d): "its window reaches into the padding. Use MaskedMaxPool1d.",
    ("padding", nn.AvgPool1d): "its window reaches into the padding. Use MaskedAvgPool1d.",
    ("padding", _BATCH_NORMS): "its statistics count the padding. Use MaskedBatchNorm.",
    ("padding", _GROUP_NORMS): "its statistics count the padding. Use MaskedGroupNorm; for an "
    "instance norm, with a group for each channel. In a model with the channels first, such as "
    "wav2vec2, wrap the whole model in Sequencewise instead.",
    ("padding", nn.RNNBase): "its state runs through the padding. Wrap it in MaskedRNN, which "
    "takes (batch, time, dim) and the mask, and take the last state from forward_with_state.",
    ("padding", _ATTENTION): "pass `mask == 0` as the key padding mask, since torch's is True at "
    "padding, and check batch_first. Or use SelfAttention.",
    ("padding", nn.Embedding): "if it holds positions, they count the padding. Look up "
    "token_positions(mask), which BERT or GPT-2 takes as position_ids. But a model that finds its "
    "padding by id, as RoBERTa does, only needs x.masked_fill(mask == 0, pad_id), here through "
    "call=.",
    ("future", nn.Conv1d): "pad on the left only: MaskedConv1d(..., padding='causal').",
    ("future", _NORMS): "its statistics run over time. Norm each token alone, with "
    "nn.LayerNorm(dim) on (batch, time, dim).",
    ("future", nn.RNNBase): "a bidirectional RNN reads the future. Make it unidirectional.",
    ("future", _ATTENTION): "pass ~causal_mask(time) as the attention mask, since this layer's is "
    "True where blocked.",
    ("cache", nn.Embedding): "if it holds positions, they must go on from each row's own past. "
    "Look up cache.positions(mask), taken before any layer has seen the chunk, or use "
    "LearnedPositions and pass it the cache.",
    ("documents", nn.Embedding): "if it holds positions, start them again in each document, as "
    "token_positions does when it is given the Layout.",
}


def called(name: str) -> str:
    return f"'{name}'" if name else "the module itself"


def leak_error(module: nn.Module, kind: str, finding: str, culprit: Culprit) -> LeakError:
    part = dict(module.named_modules())[culprit.name]  # TorchScript has no get_submodule.
    who = f"{called(culprit.name)} ({type(part).__name__})"
    has_parts = any(name != "parametrizations" for name, _ in part.named_children())
    if has_parts and not culprit.withheld:
        who += ", in its own code"
    lines = [finding, f"First to leak: {who}."]
    keys = [key for key in _FIXES_BY_TYPE if key[0] == kind and isinstance(part, key[1])]
    fix = _FIXES_BY_TYPE[keys[0]] if keys else _FIXES[kind]
    if culprit.withheld:
        what, name = culprit.withheld
        lines.append(f"No {what} was passed to {called(name)}.")
        fix = f"pass the {what} on in that call."
    if culprit.guessed:
        lines.append("Unsure: the module accepts one width only, so its axes were guessed.")
    if culprit.unread:
        first, *rest = map(repr, culprit.unread)
        names = f"{first} to {rest[-1]}" if rest else first
        lines.append(f"Unsure: it may start earlier, since the output of {names} is unreadable.")
    return LeakError("\n  ".join([*lines, f"Usual fix: {fix}"]), culprit.name)


def worst(gaps: Tensor, key: str, axes: Axes, rows: list[int] | None = None) -> tuple[str, str]:
    """The size and the place of the largest of `gaps`, which are laid out as a `Reading` is."""
    row, *index = map(int, torch.unravel_index(gaps.argmax(), gaps.shape))
    place = f"row {rows[row] if rows else row}"
    if axes.time:
        place += f", position {index[min(axes.time)]}"
    return f"{float(gaps.max()):.3g}", place if key == "output" else f"{place} of {key}"
