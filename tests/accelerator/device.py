"""A second device that needs no hardware. It computes on the CPU, and counts as a GPU would pay.

Its tensors are plain `torch.Tensor`s on torch's PrivateUse1 backend. Installing a backend changes
the whole process for good, so only `pytest --accelerator` does it. There, the `device` and
`accelerator` fixtures give this device's name:

    def test_a_layer_never_waits(accelerator):
        layer, x = ml.FeedForward(8).to(accelerator), torch.ones(1, 2, 8, device=accelerator)
        with counting() as counts:
            layer(x)
        assert counts.waits == 0, counts

A count is not a time.
"""

import traceback
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils import backend_registration

NAME = "simulated"
SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten = torch.ops.aten


class AttentionCall(NamedTuple):
    query: tuple[int, ...]
    key: tuple[int, ...]
    mask: tuple[int, ...] | None
    """The mask's shape, or None if there was no mask."""
    last_stride: int | None
    enable_gqa: bool
    strides: tuple = ()
    """Those of the queries, keys and values."""
    gradients: tuple[bool, ...] = ()
    """Whether the queries, keys, values and mask need one."""


@dataclass
class Counts:
    launches: int = 0
    uploads: int = 0
    waits: int = 0
    """Reads of a value, and uploads that block."""
    places: Counter = field(default_factory=Counter)
    """The uploads and waits, by the line of the package that caused them."""
    sdpa: list[AttentionCall] = field(default_factory=list, repr=False)


class _State:
    counts = None
    capturing = False
    has_float64 = True


def counting():
    """A `with` block that gives the `Counts` of its own work."""
    return mock.patch.object(_State, "counts", Counts())


def capturing():
    """A `with` block like the capture of a CUDA graph: a wait or an upload raises."""
    return mock.patch.object(_State, "capturing", True)


def without_float64():
    """A `with` block in which making a float64 tensor on the device raises, as on MPS."""
    return mock.patch.object(_State, "has_float64", False)


def _count(kind, cause):
    if kind != "launches" and _State.capturing:
        raise RuntimeError(f"{cause} is an upload or a wait, which a capture does not allow")
    if (counts := _State.counts) is None:
        return
    setattr(counts, kind, getattr(counts, kind) + 1)
    if kind != "launches":
        counts.places[f"{kind}: {cause} at {_line_of_the_package()}"] += 1


def _line_of_the_package():
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("maskedlayers."):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "the caller"


# Memory. Each storage of the device is a label on a storage of the CPU, its `memory`.


def _is_here(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _with_cpu_kernel(op, *args, **kwargs):
    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


def _point(tensor, storage, like):
    geometry = like.storage_offset(), like.shape, like.stride()
    return _with_cpu_kernel(aten.set_.source_Storage_storage_offset, tensor, storage, *geometry)


def _host_view(tensor):
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:  # Torch made this one itself, with no elements.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), memory, tensor)


def _device_view(host, tensor=None):
    """`tensor`, or else a new tensor of the device, showing the memory of `host`."""
    if host.dtype == torch.float64 and not _State.has_float64:
        raise TypeError("this device has no float64")
    memory, device = host.untyped_storage(), torch.device(NAME, 0)
    label = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    label.memory = memory
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, label, host)


# Operators.

_VIEWS = {"_reshape_alias", "as_strided", "is_set_to", "set_", "unfold", "view"}
_VIEWS |= {"view_as_complex", "view_as_real"}
_NO_KERNEL = {"_local_scalar_dense", "empty", "empty_strided", "resize_"}
# Their result, or its size, has to reach the host.
_READS = {"_local_scalar_dense", "_unique2", "bincount", "equal", "masked_select", "nonzero"}
_READS |= {"unique_consecutive"}
# Their second argument is a list of indices.
_INDEXING = {"_index_put_impl_", "index", "index_put_"}
# Like every pointwise operator, they take a CPU tensor without axes as a number.
_TAKE_NUMBERS = {"_index_put_impl_", "fill_", "index_fill_", "masked_fill_", "where"}


def _mapped(kinds, function, value):
    """As `tree_map_only`, whose generality would take most of an operator's time."""
    if isinstance(value, kinds):
        return function(value)
    if isinstance(value, tuple | list):
        return type(value)([_mapped(kinds, function, each) for each in value])
    if isinstance(value, dict):
        return {key: _mapped(kinds, function, each) for key, each in value.items()}
    return value


def _refuse_cpu_tensors(op, name, args, kwargs):
    if name == "_pack_padded_sequence":  # Its lengths belong on the host.
        return
    operands = [args[0], args[2:]] if name in _INDEXING else [args, kwargs]
    takes_numbers = name in _TAKE_NUMBERS or torch.Tag.pointwise in op.tags
    tensors = []
    _mapped(Tensor, tensors.append, operands)
    for each in tensors:
        if _is_here(each):
            continue
        is_target = each is args[0] and (op._schema.is_mutable or name in _INDEXING)
        is_number = takes_numbers and each.ndim == 0 and not is_target
        if not is_number and not (name == "cat" and each.shape == (0,)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} got {NAME} and "
                f"{each.device}"
            )


def _count_operator(name, args, kwargs):
    for index in args[1] if name in _INDEXING else ():
        if index is not None and not _is_here(index):
            _count("uploads", "a CPU index")
            _count("waits", "a CPU index")
        elif index is not None and index.dtype == torch.bool:
            _count("waits", "a bool index")
    if name in _READS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _count("waits", name)
    if name not in _NO_KERNEL:
        _count("launches", name)


def _run(op, name, /, *args, **kwargs):
    """Run an operator of the device on the CPU."""
    _refuse_cpu_tensors(op, name, args, kwargs)
    _count_operator(name, args, kwargs)
    views = []

    def to_host(value):
        if not _is_here(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        views.append((value, _host_view(value)))
        return views[-1][1]

    args, kwargs = _mapped((Tensor, torch.device), to_host, (args, kwargs))
    # A number that stood for a tensor arrives as a number, which only another overload may take.
    pairs = zip(args, op._schema.arguments, strict=False)
    unwrapped = any(
        isinstance(a, int | float) and p.type == torch.TensorType.get() for a, p in pairs
    )
    result = (op.overloadpacket if unwrapped else op)(*args, **kwargs)

    written = {}
    for tensor, view in views if op._schema.is_mutable else ():
        written[id(view)] = tensor
        if (view.shape, view.data_ptr()) != (tensor.shape, tensor.data_ptr()):  # It was resized.
            _device_view(view, tensor)
    return _mapped(
        Tensor,
        lambda host: written[id(host)] if id(host) in written else _device_view(host),
        result,
    )


def on_the_host(kernel):
    """A function of CPU tensors, as a kernel of this device."""

    def run(*args, **kwargs):
        return _mapped(Tensor, _device_view, kernel(*_mapped(Tensor, _host_view, args), **kwargs))

    return run


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if _is_here(target) and _is_here(source):
        _count("launches", "copy_")
    elif source.numel() and _is_here(source):
        _count("waits", "a download")
    elif source.numel():
        _count("uploads", "a copy")
        if not non_blocking:
            _count("waits", "a blocking upload")
    Tensor.copy_(*(_host_view(each) if _is_here(each) else each for each in (target, source)))
    return target


def _attention(
    query, key, value, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """One fused kernel, where torch would give an unknown device the steps of the formula."""
    if _State.counts is not None:
        of_mask = (None, None) if mask is None else (tuple(mask.shape), mask.stride(-1))
        strides = tuple(each.stride() for each in (query, key, value))
        needs = tuple(x is not None and x.requires_grad for x in (query, key, value, mask))
        shapes = tuple(query.shape), tuple(key.shape)
        call = AttentionCall(*shapes, *of_mask, enable_gqa, strides, needs)
        _State.counts.sdpa.append(call)
    if mask is not None and mask.dtype == torch.bool:  # Torch converts it for each call, too.
        never = torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=query.device)
        mask = torch.where(mask, 0.0, never)
    inputs = query, key, value
    if dropout_p == 0 and (mask is None or not mask.requires_grad):
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(*inputs, is_causal=is_causal, attn_mask=mask, scale=scale)[0]
    formula = aten._scaled_dot_product_attention_math
    return formula(*inputs, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _autocast(op, /, *args, **kwargs):
    def lower(x):
        eligible = x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype(NAME)) if eligible else x

    with torch.autocast(NAME, enabled=False):
        return op(*_mapped(Tensor, lower, args), **kwargs)


# Torch's RNNs expect these two of every accelerator. The last result is a workspace, unused here.


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    write, keep, candidate, show = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x = _biased(from_input, input_bias).chunk(3, dim=1)
    h = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + keep * (hidden - candidate), from_input


class Generator(torch.Generator):
    """A generator of this device."""

    @property
    def device(self):
        return torch.device(NAME, 0)


def _cpu_operators():
    """Those that have a kernel of their own. Torch builds the others out of them."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::") and has_kernel(qualified, "CPU"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            if not has_kernel(qualified, "CompositeImplicitAutograd"):
                yield name, getattr(getattr(aten, name), overload or "default")
    yield "convolution", aten.convolution.default
    yield "convolution_backward", aten.convolution_backward.default


def install():
    """Add the device to this process. It cannot be taken out again."""

    class DeviceModule(backend_registration._DummyBackendModule):
        def is_current_stream_capturing(self):
            return _State.capturing

        def get_amp_supported_dtype(self):
            return [torch.bfloat16, torch.float16]

        def get_rng_state(self, device=None):
            return torch.get_rng_state()

        def set_rng_state(self, state, device=None):
            torch.set_rng_state(state)

    backend_registration._setup_privateuseone_for_python_backend(NAME, DeviceModule())
    torch.autograd.set_multithreading_enabled(False)  # The device has no thread for backward.
    torch.__future__.set_swap_module_params_on_conversion(True)  # Tied weights then stay tied.

    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _State.libraries = library, fallbacks  # Their kernels last only as long as they do.
    register = partial(library.impl, dispatch_key="PrivateUse1")
    for name, op in _cpu_operators():
        register(op, partial(_with_cpu_kernel, op) if name in _VIEWS else partial(_run, op, name))
    register("copy_", _copy)
    register("_copy_from", lambda source, target, *options: _copy(target, source, *options))
    for name, composite in [
        ("scaled_dot_product_attention", _attention),
        ("_thnn_fused_lstm_cell", _lstm_cell),
        ("_thnn_fused_gru_cell", _gru_cell),
    ]:
        register(name, composite)
        register(name, composite, dispatch_key="AutogradPrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("conv1d", "conv2d", "linear", "matmul", "scaled_dot_product_attention"):
        register(name, partial(_autocast, getattr(aten, name)), dispatch_key="AutocastPrivateUse1")
