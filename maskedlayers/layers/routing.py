"""Which modules may stand in a stack or a block, and how each kind is called."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from maskedlayers.cache import KVCache
from maskedlayers.checks import check_features
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import ordinary_token, zero_padding

# Matched by `forward`, so that a subclass counts only if it computes the same thing.
_PER_TOKEN = tuple(
    kind.forward
    for kind in (
        *(nn.Linear, nn.Embedding, nn.Identity, nn.Dropout, nn.AlphaDropout),
        *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU),
        *(nn.Mish, nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Softplus, nn.Softsign, nn.Threshold),
        *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Hardshrink, nn.Softshrink, nn.Tanhshrink),
    )
)
_NORMS = (nn.LayerNorm.forward, nn.RMSNorm.forward)
_ALONG_AN_AXIS = (nn.Softmax.forward, nn.LogSoftmax.forward, nn.Softmin.forward, nn.GLU.forward)

# torch's modules that mix tokens, and what to use instead.
_TWINS: tuple[tuple[Any, str], ...] = (
    (nn.Conv1d, "MaskedConv1d"),
    (nn.modules.batchnorm._BatchNorm, "MaskedBatchNorm"),
    ((nn.GroupNorm, nn.InstanceNorm1d), "MaskedGroupNorm"),
    (nn.RNNBase, "MaskedRNN(rnn)"),
    (nn.MultiheadAttention, "SelfAttention, or convert.from_torch"),
    (nn.TransformerEncoderLayer, "EncoderBlock, or convert.from_torch"),
    ((nn.AvgPool1d, nn.AdaptiveAvgPool1d), "MaskedMeanPool, or a strided MaskedConv1d"),
    ((nn.MaxPool1d, nn.AdaptiveMaxPool1d), "MaskedMaxPool, or a strided MaskedConv1d"),
)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, `checkpoint_wrapper` or a peft adapter."""
    if not isinstance(module, MaskedLayer):
        for name in ("_orig_mod", "_checkpoint_wrapped_module", "base_layer", "original_module"):
            if (inner := module._modules.get(name)) is not None:
                return unwrap(inner)
    return module


def takes_mask(module: nn.Module) -> TypeGuard[MaskedLayer]:
    return isinstance(unwrap(module), MaskedLayer)


def ends_time(module: nn.Module) -> bool:
    layer = unwrap(module)
    return isinstance(layer, MaskedLayer) and layer.ends_time


def output_mask(module: nn.Module, mask: Tensor) -> Tensor:
    layer = unwrap(module)
    return layer.output_mask(mask) if isinstance(layer, MaskedLayer) else mask


def is_per_token(module: nn.Module) -> bool:
    """Whether this is torch's own, treats each token alone, and is harmless on zeros."""
    inner: Any = unwrap(module)
    forward = type(inner).forward
    if forward in _NORMS:
        return len(inner.normalized_shape) == 1 and inner.eps != 0
    if forward in _ALONG_AN_AXIS:
        return inner.dim in (-1, 2)
    if forward is nn.PReLU.forward:
        return inner.num_parameters == 1
    if forward is nn.Sequential.forward:
        return all(is_per_token(child) for child in inner)
    return forward in _PER_TOKEN


def refuse_mixing(module: nn.Module) -> None:
    """Refuse a module in which something is known to need the mask."""
    for part in module.modules():
        name = type(part).__name__
        if isinstance(part, MaskedLayer):
            raise TypeError(
                f"the {name} in here would run without its mask. Stack it with MaskedSequential, "
                "or pass the mask on from a MaskedLayer of your own."
            )
        for kind, twin in _TWINS:
            if isinstance(part, kind):
                raise TypeError(f"{name} mixes tokens and would let the padding in. Use {twin}.")


def check_layer(module: nn.Module) -> None:
    """Refuse a module that neither takes the mask nor is known to do without it."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"a layer must be an nn.Module instance, got {module!r}. "
            "Call a class to build one, and unpack a list with *layers."
        )
    if not takes_mask(module) and not is_per_token(module):
        refuse_mixing(module)
        raise TypeError(
            f"{type(unwrap(module)).__name__} takes no mask, and may mix tokens. If it treats each "
            "token alone, wrap it as Tokenwise(module); otherwise make it a MaskedLayer."
        )


def run_per_token(module: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """Call one of torch's per-token modules on finite padding, which is finite in the result."""
    if x.dtype == torch.float16:
        # On a constant token a norm keeps 1 / sqrt(eps) for backward, which may overflow.
        x = torch.where(mask[..., None], x, ordinary_token(x))
    return module(x)


def run_layer(module: nn.Module, x: Tensor, mask: Tensor, cache: KVCache | None = None) -> Tensor:
    """Call a masked or per-token module so that it keeps the contract."""
    layer = unwrap(module)
    if not isinstance(layer, MaskedLayer):
        check_layer(module)  # Plain assignment can swap a layer without passing any other check.
        if isinstance(layer, nn.Linear):
            check_features(x, layer.in_features or None)  # A lazy layer says 0.
        elif x.is_floating_point():
            check_features(x)
        return zero_padding(run_per_token(module, zero_padding(x, mask), mask), mask)
    if cache is None:
        return module(x, mask)
    if not layer.takes_cache:
        raise TypeError(
            f"{type(layer).__name__} takes no cache: fed in chunks, it would give a wrong answer. "
            "Run whole sequences without one. (A layer of your own that is right in chunks says "
            "so with a `cache=None` parameter in its forward.)"
        )
    return module(x, mask, cache=cache)
