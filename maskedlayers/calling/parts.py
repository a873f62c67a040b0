"""Which modules may stand in a stack or a block."""

from typing import Any

from torch import nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.calling.forwards import INVERTED_NAMES, mask_keyword
from maskedlayers.core.checks import refuse_frequency_scaling
from maskedlayers.core.runtime.hooks import kind_of
from maskedlayers.core.runtime.internals import COMPILER, BatchNorm

_PER_TOKEN = (
    *(nn.Linear, nn.Dropout, nn.Identity, nn.AlphaDropout),
    *(nn.GELU, nn.ReLU, nn.LeakyReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU, nn.SiLU),
    *(nn.Mish, nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Softplus, nn.Softsign, nn.Threshold),
    *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Hardshrink, nn.Softshrink, nn.Tanhshrink),
)
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_ALONG_AN_AXIS = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU)

# The packages whose wrappers pass a call on, and the children that they pass it to.
_WRAPPERS = (COMPILER, "torch.distributed.", "peft.")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPED_BY_PEFT = ("base_layer", "original_module", "base_model", "model")

_ON_ITS_OWN = "Sequencewise(module, channels_first=True{})"
# torch's modules that need to know where a sequence ends, and what to use instead.
_TWINS: tuple[tuple[Any, str], ...] = (
    (nn.Conv1d, "MaskedConv1d"),
    (BatchNorm, "MaskedBatchNorm"),
    (nn.GroupNorm, "MaskedGroupNorm"),
    (nn.InstanceNorm1d, "MaskedGroupNorm(dim, dim, affine=False)"),
    (nn.RNNBase, "MaskedRNN(rnn)"),
    (nn.MultiheadAttention, "SelfAttention, or convert.from_torch"),
    (nn.TransformerEncoderLayer, "EncoderBlock, or convert.from_torch"),
    (nn.TransformerDecoderLayer, "DecoderBlock, or convert.from_torch"),
    (nn.MaxPool1d, "MaskedMaxPool1d"),
    (nn.AvgPool1d, "MaskedAvgPool1d"),
    (nn.Dropout1d, _ON_ITS_OWN.format("")),
    (nn.ConvTranspose1d, _ON_ITS_OWN.format(", output_length=...")),
    (nn.AdaptiveAvgPool1d | nn.AdaptiveMaxPool1d, _ON_ITS_OWN.format(", output_length=...")),
)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, `checkpoint_wrapper`, FSDP or peft's wrappers."""
    if isinstance(module, MaskedLayer) or len(module._modules) == 0:
        return module
    # FSDP2 gives a module a class of its own making, with the old one as its last base.
    kind = type(module)
    home = (kind.__bases__[-1] if kind.__name__.startswith("FSDP") else kind).__module__
    if home.startswith(_WRAPPERS):
        for name in _WRAPPED_BY_PEFT if home.startswith("peft.") else _WRAPPED:
            if (inner := module._modules.get(name)) is not None:
                return unwrap(inner)
    return module


def ends_time(module: nn.Module) -> bool:
    layer = unwrap(module)
    return isinstance(layer, MaskedLayer) and layer.ends_time


def takes_context(module: nn.Module) -> bool:
    layer = unwrap(module)
    return isinstance(layer, MaskedLayer) and layer.takes_context


def is_per_token(module: nn.Module) -> bool:
    """Whether this is torch's own, treats each token alone, and is harmless on zeros."""
    inner: Any = unwrap(module)
    kind = kind_of(inner)
    if kind in _NORMS:
        return len(inner.normalized_shape) == 1 and inner.eps != 0
    if kind in _PER_TOKEN:
        return True
    if kind is nn.Embedding:
        return not inner.scale_grad_by_freq
    if kind is nn.PReLU:
        return inner.num_parameters == 1
    if kind is nn.Sequential:
        return all(is_per_token(child) for child in inner)
    if kind in _ALONG_AN_AXIS:
        return inner.dim in (-1, 2)
    quantized = type(inner).__module__.startswith("torch.ao.nn.")
    return quantized and type(inner).__name__ in ("Linear", "LinearReLU", "Embedding")


def mask_keyword_of(layer: MaskedLayer) -> str | None:
    """The name by which a stack passes the mask, or None if it comes second."""
    assigned = layer.__dict__.get("forward")
    name = layer._about_forward.mask_keyword if assigned is None else mask_keyword(assigned)
    if name in INVERTED_NAMES:
        raise TypeError(
            f"{type(layer).__name__} takes a {name}, which is True at the padding, but a stack's "
            f"mask is True at the real tokens. Name the parameter mask, and invert it: "
            f"{name}=~as_mask(mask, x)."
        )
    return name


def refuse_mixing(module: nn.Module) -> None:
    """Refuse a module for (tokens, dim) in which something is known to need the mask."""
    for part in module.modules():
        name = type(part).__name__
        if isinstance(part, MaskedLayer) and not (part._takes_token_lists and part._packs()):
            raise TypeError(
                f"the {name} in here would run without its mask. Stack it with MaskedSequential, "
                "or pass the mask on from a MaskedLayer of your own."
            )
        refuse_frequency_scaling(part)
        for kind, twin in _TWINS:
            if isinstance(part, kind):
                raise TypeError(
                    f"{name} works along time and would let the padding in. Use {twin}."
                )
    _refuse_token_axis(module, 2)


def _refuse_token_axis(module: Any, axes: int | None) -> int | None:
    """Follow the number of `axes` through a module, for as long as it is known."""
    if isinstance(module, _ALONG_AN_AXIS) and module.dim in (0, -(axes or 0)):
        raise TypeError(
            f"{type(module).__name__}(dim={module.dim}) mixes tokens. For the features use dim=-1, "
            f"and for time Sequencewise(nn.{type(module).__name__}(dim=1))."
        )
    if kind_of(module) is nn.Sequential:
        for part in module:
            axes = _refuse_token_axis(part, axes)
        return axes
    for part in module.children():
        _refuse_token_axis(part, None)
    if axes and isinstance(module, nn.Unflatten):
        return axes + len(module.unflattened_size) - 1
    if axes and isinstance(module, nn.Flatten):
        return axes - (module.end_dim % axes - module.start_dim % axes)
    keeps_axes = kind_of(module) in (*_NORMS, *_ALONG_AN_AXIS) or is_per_token(module)
    return axes if keeps_axes else None


def check_branch(module: nn.Module, owner: str) -> None:
    """`check_layer`, for a part whose output is added to its input."""
    check_layer(module)
    if ends_time(module):
        raise TypeError(f"{type(module).__name__} ends the time axis: put it after {owner}")


def check_layer(module: nn.Module) -> None:
    """Refuse a module that neither takes the mask nor is known to do without it."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"a layer must be an nn.Module instance, got {module!r}. "
            "Call a class to build one, and unpack a list with *layers."
        )
    if isinstance(layer := unwrap(module), MaskedLayer):
        mask_keyword_of(layer)
    elif not is_per_token(module):
        refuse_mixing(module)
        raise TypeError(
            f"{type(unwrap(module)).__name__} takes no mask, and may mix tokens. If it takes "
            "(batch, time, dim), wrap it as Sequencewise(module); if (batch, channels, time), add "
            "channels_first=True; and if it never reads later tokens, causal=True. If it treats "
            "each token alone, Tokenwise(module) is faster. Or else make it a MaskedLayer."
        )
