"""Which modules may stand in a stack or a block, and how each kind is called."""

from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.calling.rules import check_output, output_layout
from maskedlayers.core.batch.layout import Layout, as_layout, repack
from maskedlayers.core.batch.sequences import with_stand_ins
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_features, check_values, describe
from maskedlayers.core.modes import is_hooked

# Matched by `forward`, so that a subclass counts only if it computes the same thing.
_PER_TOKEN = tuple(
    kind.forward
    for kind in (
        *(nn.Linear, nn.Dropout, nn.Identity, nn.AlphaDropout),
        *(nn.GELU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU, nn.SiLU),
        *(nn.Mish, nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Softplus, nn.Softsign, nn.Threshold),
        *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Hardshrink, nn.Softshrink, nn.Tanhshrink),
    )
)
_NORMS = (nn.LayerNorm.forward, nn.RMSNorm.forward)
_ALONG_AN_AXIS = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU)

# The packages whose wrappers pass a call on, and the children that they pass it to.
_WRAPPERS = ("torch._dynamo.", "torch.distributed.", "peft.")
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPED_BY_PEFT = ("base_layer", "original_module", "base_model", "model")

_ON_ITS_OWN = "Sequencewise(module, channels_first=True{})"
# torch's modules that need to know where a sequence ends, and what to use instead.
_TWINS: tuple[tuple[Any, str], ...] = (
    (nn.Conv1d, "MaskedConv1d"),
    (nn.modules.batchnorm._BatchNorm, "MaskedBatchNorm"),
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


def layout_after(module: nn.Module, layout: Layout) -> Layout:
    layer = unwrap(module)
    return layer.output_mask(layout) if isinstance(layer, MaskedLayer) else layout


def is_per_token(module: nn.Module) -> bool:
    """Whether this is torch's own, treats each token alone, and is harmless on zeros."""
    inner: Any = unwrap(module)
    forward = type(inner).forward
    if forward in _NORMS:
        return len(inner.normalized_shape) == 1 and inner.eps != 0
    if forward in _PER_TOKEN:
        return True
    if forward is nn.Embedding.forward:
        return not inner.scale_grad_by_freq
    if forward is nn.PReLU.forward:
        return inner.num_parameters == 1
    if forward is nn.Sequential.forward:
        return all(is_per_token(child) for child in inner)
    if any(forward is kind.forward for kind in _ALONG_AN_AXIS):
        return inner.dim in (-1, 2)
    quantized = type(inner).__module__.startswith("torch.ao.nn.")
    return quantized and type(inner).__name__ in ("Linear", "LinearReLU", "Embedding")


def is_idle(module: nn.Module) -> bool:
    """Whether this is a dropout that would do nothing, and so need not be called."""
    return type(module) is nn.Dropout and not ((module.training and module.p) or is_hooked(module))


def refuse_mixing(module: nn.Module) -> None:
    """Refuse a module in which something is known to need the mask."""
    for part in module.modules():
        name = type(part).__name__
        if isinstance(part, MaskedLayer):
            raise TypeError(
                f"the {name} in here would run without its mask. Stack it with MaskedSequential, "
                "or pass the mask on from a MaskedLayer of your own."
            )
        if getattr(part, "scale_grad_by_freq", False):
            raise TypeError(
                f"with scale_grad_by_freq=True, an {name}'s gradient depends on the other "
                "sequences and on the padding. Turn it off."
            )
        if isinstance(part, _ALONG_AN_AXIS) and part.dim in ((0, -2) if part is module else (0,)):
            raise TypeError(
                f"{name}(dim={part.dim}) mixes tokens. For the features use dim=-1, and for time "
                f"Sequencewise(nn.{name}(dim=1))."
            )
        for kind, twin in _TWINS:
            if isinstance(part, kind):
                raise TypeError(
                    f"{name} works along time and would let the padding in. Use {twin}."
                )


def check_layer(module: nn.Module) -> None:
    """Refuse a module that neither takes the mask nor is known to do without it."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"a layer must be an nn.Module instance, got {module!r}. "
            "Call a class to build one, and unpack a list with *layers."
        )
    if not isinstance(unwrap(module), MaskedLayer) and not is_per_token(module):
        refuse_mixing(module)
        raise TypeError(
            f"{type(unwrap(module)).__name__} takes no mask, and may mix tokens. If it takes "
            "(batch, time, dim), wrap it as Sequencewise(module); if (batch, channels, time), add "
            "channels_first=True. If it treats each token alone, Tokenwise(module) is faster. Or "
            "else make it a MaskedLayer."
        )


def check_context(layer: MaskedLayer, context: Tensor | None, context_mask: Any) -> None:
    """Refuse a context that no part of `layer` would read."""
    if context is None and context_mask is not None:
        raise TypeError("context_mask was given without a context. Pass context= too.")
    if context is not None and not layer.takes_context:
        raise TypeError(
            f"nothing in this {type(layer).__name__} reads a context. Leave it out, or build the "
            "decoder's blocks with cross_attention=CrossAttention(...)."
        )


def run(
    module: nn.Module,
    x: Tensor,
    layout: Layout,
    cache: KVCache | None = None,
    context: Tensor | None = None,
    context_mask: Any = None,
) -> tuple[Tensor, Layout]:
    """Call a part of a stack or a block on packed tokens. Returns its output and that's layout."""
    if is_idle(module):
        return x, layout
    layer = unwrap(module)
    if not isinstance(layer, MaskedLayer):
        return _run_per_token(module, x, layout), layout
    if (outer := layout.outer) is not None and _needs_outer(module, layer, layout):
        out, after = run(module, repack(x, layout, outer), outer, cache, context, context_mask)
        if after is not outer:
            return out, after
        return out if layer.ends_time else repack(out, outer, layout), layout
    options: dict[str, Any] = {}
    if cache is not None:
        if not layer.takes_cache:
            raise TypeError(
                f"{type(layer).__name__} takes no cache: fed in chunks, it would give a wrong "
                "answer. Run whole sequences without one. A layer of your own needs a `cache=None` "
                "parameter, and must keep what it needs of the past with cache.remember."
            )
        options["cache"], cache.resized = cache, None
    if context is not None and layer.takes_context:
        options["context"] = context
        if context_mask is not None:
            options["context_mask"] = context_mask
    out = module(x, layout, **options)
    if layer.ends_time:
        return out, layout
    after = output_layout(layer, layout, cache)
    check_output(layer, out, after)
    if after is layout:
        return out, layout
    as_layout(after, out)  # This tells a compiler that the two have as many tokens.
    return repack(out, after, packed := after.packed()), packed


def _needs_outer(module: nn.Module, layer: MaskedLayer, layout: Layout) -> bool:
    """Whether a wrapped or compiled layer must be given the batch in the user's shape."""
    if module is layer and layer._compiled_call_impl is None:
        return False
    # A wrapper's hooks expect that shape, and a graph may pack a new length in another way than we.
    hooked = len(module._forward_hooks) + len(module._forward_pre_hooks) > 0
    return hooked or layer.output_mask(layout) is not layout


def _run_per_token(module: nn.Module, x: Tensor, layout: Layout) -> Tensor:
    if not is_per_token(module):  # Tools swap layers without passing any other check.
        check_layer(module)
    if isinstance(module, nn.Linear):
        check_features(x, module.in_features or None)  # A lazy layer says 0.
    elif x.ndim != 3 and x.is_floating_point():
        check_features(x)
    nested = len(module._modules) > 0
    if nested or module.__dict__.get("inplace"):
        x = x.clone()

    hooked = any(is_hooked(part) for part in module.modules()) if nested else is_hooked(module)
    given = layout.outer if hooked and layout.outer is not None else layout
    x = repack(x, layout, given)
    # In float16, the backward pass of a norm overflows on a token of zeros.
    if x.dtype == torch.float16 and (given is not layout or layout.sequences.static):
        x = with_stand_ins(x.flatten(0, 1), given.mask.flatten()).reshape(x.shape)
    return repack(module(x), given, layout)


def add_branch(x: Tensor, layout: Layout, branch: Tensor, after: Layout) -> Tensor:
    """`x + branch`, once the branch is known to have kept the width and every sequence's length."""
    fix = "Keep the width and the length: use stride 1 and 'same' or 'causal' padding."
    if after is not layout:
        if after.sequences.width != layout.sequences.width:
            raise ValueError(f"cannot add a branch that changes the length. {fix}")
        message = f"cannot add a branch that changes a sequence's length. {fix}"
        lengths = check_values(after.lengths, after.lengths == layout.lengths, message)
        tokens = after.sequences.convert(after.pack(branch), layout.sequences)
        branch = layout.unpack(tokens) + (0 * lengths.sum()).to(x.dtype)  # Keeps the check.
    if branch.shape[-1] != x.shape[-1] or branch.ndim != x.ndim:  # It might broadcast.
        raise ValueError(
            f"cannot add {describe(branch)} to {describe(x)}: a branch must keep the shape. {fix}"
        )
    return x + branch
