"""Faster forms of the product, GELU and dropout, for large inputs on a CPU.

A linear layer or a GELU is always called as usual, so whatever watches or patches it still does.
Only the operator that it then asks of torch is swapped. Dropout is swapped only around a single
`nn.Dropout`: a checkpoint beneath a swap would draw other numbers in its second pass. Around a
user's module, only the number of tokens is rounded, which changes no value, and only without
gradients.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from maskedlayers.core.runtime.compiling import eager_operator
from maskedlayers.core.runtime.devices import recurring
from maskedlayers.core.runtime.hooks import is_altered
from maskedlayers.core.runtime.internals import beneath_other_modes
from maskedlayers.core.runtime.modes import is_compiled_for_cpu, is_readable

_FEW_TOKENS = 64
"""Up to this many tokens, as in a decoding step, a product mostly waits for its weights."""
_SLICE = 64
"""The rows of a weight in one slice of such a product."""
_LARGE_WEIGHT = 65_000
"""In elements. With a smaller weight, swapping the product takes longer than it saves."""
_LARGE_PRODUCT = 100_000_000
"""In multiply-adds. A smaller product does not pay for building oneDNN's kernel."""
_LARGE_GELU = 100_000
"""In elements. From here on, an input is large enough to strand memory between oneDNN's kernels."""
_LARGE_DROPOUT = 5_000
"""In elements. With fewer, torch's one operator is faster than our several."""

# torch's functions, from before anybody could patch them.
_TORCHS_LINEAR = F.linear
_TORCHS_GELU = F.gelu
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_PLAIN = {Tensor, nn.Parameter, type(None)}
"""The types of argument that we may swap for. A subclass may have a product of its own."""

_CPU = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
# There, torch's dropout draws one number at a time.
_AMD = "AMD" in _CPU.get("cpu_name", "")
# There, a convolution does a product twice as fast as torch's BLAS, which leaves AVX-512 unused.
_AMD_WITH_AVX512 = _AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"


def run_faster(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, in a faster form if it is a linear layer, a GELU or a dropout."""
    kind, sizes = type(module), module.__dict__
    if kind is nn.Dropout:
        return _run_dropout(module, x)
    if kind is nn.GELU and _is_large_gelu(x):
        with faster_forms(True):
            return module(x)
    outputs, inputs = sizes.get("out_features", 0), sizes.get("in_features", 0)
    if not x.is_cpu or (outputs * inputs < _LARGE_WEIGHT and not _is_worth_rounding(x)):
        return module(x)
    if not outputs:
        with rounding_inside(x):
            return module(x)
    if kind is nn.Linear and _compiles_faster(x, module.weight, module.bias):
        return (
            module(x) if is_altered(module) else _product_in_a_graph(x, module.weight, module.bias)
        )
    with faster_forms(_product_form(x, outputs, inputs) is not None):
        return module(x)


def _run_dropout(module: Any, x: Tensor) -> Tensor:
    if is_idle(module):
        return x
    if not has_faster_dropout(x):
        return module(x)
    if not is_altered(module):
        return dropout(x, module.p)
    # A hook must not change the draws, as it may be gone by a checkpoint's second pass.
    with beneath_other_modes(_FasterDropout()):
        return module(x)


def is_idle(module: nn.Module) -> bool:
    """Whether this is a dropout that would do nothing. Calling those slows a small GPT by 10%."""
    if type(module) is not nn.Dropout or (module.training and module.p):
        return False
    return not is_altered(module)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`, for a weight that has no module."""
    if _compiles_faster(x, weight, None):
        return _product_in_a_graph(x, weight, None)
    with faster_forms(_product_form(x, *weight.shape) is not None):
        return F.linear(x, weight)


def dropout(x: Tensor, rate: float, generator: torch.Generator | None = None) -> Tensor:
    """`F.dropout` in training. With a `generator`, the same draws can be made again."""
    if rate == 1 or (generator is None and not has_faster_dropout(x)):
        return F.dropout(x, rate)
    # Each draw of 64 bits serves two elements.
    draws = torch.empty((x.numel() + 1) // 2, dtype=torch.long, device=x.device)
    draws = draws.random_(-(2**63), None, generator=generator).view(torch.int32)[: x.numel()]
    kept = draws.view(x.shape) >= int(rate * 2**32) - 2**31
    return x * kept.to(x.dtype).div_(1 - rate)


def has_faster_dropout(x: Tensor) -> bool:
    return _AMD and _is_plain_float32(x) and x.numel() >= _LARGE_DROPOUT


def has_faster_product(x: Tensor) -> bool:
    return _AMD_WITH_AVX512 and _is_plain_float32(x)


def faster_forms(pays: bool) -> AbstractContextManager[None]:
    """If that `pays`, the product and GELU are swapped in this block. It may hold no checkpoint."""
    return beneath_other_modes(_FasterForms()) if pays else nullcontext()


def rounding_inside(x: Tensor) -> AbstractContextManager[None]:
    """For anybody's code on `x`. Without gradients, its half-precision products are rounded."""
    pays = not torch.is_grad_enabled() and _is_worth_rounding(x)
    return beneath_other_modes(_FasterForms(only_rounds=True)) if pays else nullcontext()


def recurring_tokens(count: int) -> int:
    """`count`, rounded up by about 2%, so that oneDNN meets few shapes and memory stays level."""
    return recurring(count, steps=16)


class _FasterForms(TorchFunctionMode):
    def __init__(self, only_rounds: bool = False) -> None:
        super().__init__()
        self._only_rounds = only_rounds

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        form: Callable | None = None
        if func is _TORCHS_GELU and args and kwargs in (None, {}, {"approximate": "none"}):
            form = _gelu if _is_large_gelu(args[0]) else None
        elif func is _TORCHS_LINEAR and not kwargs and _is_plain_product(*args):
            form = _product_form(args[0], *args[1].shape)
            form = None if self._only_rounds and form is not _rounded else form
        elif func in _MATMULS and self._only_rounds and not kwargs and _is_plain_product(*args):
            form = (
                _rounded_matmul
                if _product_form(args[0], *args[1].shape[::-1]) is _rounded
                else None
            )
        if form is None:
            return func(*args, **kwargs or {})
        x = args[0]
        return form(x.flatten(0, -2), *args[1:]).unflatten(0, x.shape[:-1])


class _FasterDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            return dropout(args[0], kwargs["p"])
        return func(*args, **kwargs or {})


def _is_plain_product(x: Any, weight: Any, bias: Any = None) -> bool:
    """Whether it is a dense matrix and a bias for each output. torch's takes more than that."""
    if any(type(each) not in _PLAIN for each in (x, weight, bias)):
        return False
    has_plain_bias = bias is None or (_is_dense(bias) and bias.shape == weight.shape[:1])
    return _is_dense(x) and _is_dense(weight) and weight.ndim == 2 and has_plain_bias


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _gelu(x: Tensor) -> Tensor:
    return _TORCHS_GELU(_with_spare_rows(x))[: len(x)]


def _is_large_gelu(x: Tensor) -> bool:
    """torch gives those to oneDNN."""
    return is_readable(x) and x.numel() >= _LARGE_GELU and x.ndim > 1 and _is_dense(x)


def _product_form(x: Tensor, outputs: int, inputs: int) -> Callable | None:
    if not is_readable(x) or x.ndim < 2 or x.size(-1) != inputs:
        return None  # If the sizes do not fit, torch has the better message.
    if _is_worth_rounding(x):
        return _rounded
    size = outputs * inputs
    if size < _LARGE_WEIGHT or not _is_plain_float32(x):
        return None
    if x.numel() <= _FEW_TOKENS * inputs:
        return _in_slices if size >= 2 * _LARGE_WEIGHT and not torch.is_grad_enabled() else None
    return _by_convolution if _AMD_WITH_AVX512 and x.numel() * outputs >= _LARGE_PRODUCT else None


def _is_worth_rounding(x: Tensor) -> bool:
    """oneDNN keeps a kernel for each shape of such a product, however small its weight."""
    if is_dynamo_compiling() or not _is_multiplied_in_half(x):  # The quickest tests go first.
        return False
    return is_readable(x) and x.ndim > 1 and x.numel() > _FEW_TOKENS * x.size(-1)


def _is_multiplied_in_half(x: Tensor) -> bool:
    """torch gives such a product to oneDNN, on a processor that has the instructions."""
    is_lowered = x.dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    is_half = is_lowered or x.dtype in (torch.bfloat16, torch.float16)
    return is_half and bool(torch.backends.mkldnn.enabled)


def _is_plain_float32(x: Tensor) -> bool:
    if not is_readable(x) or x.dtype != torch.float32 or not _is_dense(x):
        return False
    return bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")


def _with_spare_rows(x: Tensor) -> Tensor:
    spare = recurring_tokens(len(x)) - len(x)
    return torch.cat([x, x.new_zeros(spare, x.shape[1])]) if spare else x


def _rounded(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _TORCHS_LINEAR(_with_spare_rows(x), weight, bias)[: len(x)]


def _rounded_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return (_with_spare_rows(x) @ weight)[: len(x)]


def _by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # A dilation changes nothing here, but without one, torch skips oneDNN on a single thread.
    out = F.conv2d(_as_image(x), weight[:, :, None, None], bias, dilation=2)
    return out.permute(0, 2, 3, 1).flatten(0, 2).contiguous()[: len(x)]


def _as_image(rows: Tensor) -> Tensor:
    return _with_spare_rows(rows)[None, None].permute(0, 3, 1, 2)  # Channels stay last in memory.


def _in_slices(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For the few tokens of a decoding step, this is up to three times as fast."""
    even = len(weight) - len(weight) % _SLICE
    slices = weight[:even].unflatten(0, (even // _SLICE, _SLICE))
    rows = x.expand(len(slices), -1, -1)
    parts = torch.bmm(slices, rows.mT).mT if len(x) <= 4 else torch.bmm(rows, slices.mT)
    out = parts.transpose(0, 1).flatten(1).contiguous()
    if even < len(weight):
        out = torch.cat([out, _TORCHS_LINEAR(x, weight[even:])], dim=1)
    return out if bias is None else out.add_(bias)


# A compiled graph does not know the number of tokens, so it leaves the choice to an operator.


def _compiles_faster(x: Tensor, weight: Any, bias: Any) -> bool:
    if not (_AMD_WITH_AVX512 and is_compiled_for_cpu(x) and _is_plain_product(x, weight, bias)):
        return False
    plain = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and weight.numel() >= _LARGE_WEIGHT and x.shape[-1] == weight.shape[1]


def _product_in_a_graph(x: Tensor, weight: Any, bias: Any) -> Tensor:
    return _product(x.reshape(-1, x.shape[-1]), weight, bias).reshape(*x.shape[:-1], len(weight))


@eager_operator("product")
def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (_product_form(x, *weight.shape) or F.linear)(x, weight, bias)


@eager_operator("weight_gradient")
def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    shape = gradient.shape[1], x.shape[1]
    if _product_form(x, *shape) is not _by_convolution:
        return gradient.T @ x
    found = conv2d_weight(_as_image(x), (*shape, 1, 1), _as_image(gradient), dilation=2)
    return found.flatten(1).contiguous()


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _product(gradient, weight.T, None) if wanted[0] else None,
        _weight_gradient(gradient, x) if wanted[1] else None,
        gradient.sum(0) if wanted[2] else None,
    )


_product.register_fake(lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]))
_weight_gradient.register_fake(lambda gradient, x: x.new_empty(gradient.shape[1], x.shape[1]))
_product.register_autograd(_backward, setup_context=_save)
