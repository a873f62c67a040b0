"""Running someone's module repeatably, and leaving it as it was found."""

import copy
import inspect
import pickle
import random
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from maskedlayers.core.runtime.internals import COMPILER
from maskedlayers.core.trials import temporarily

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)  # A subclass may not let us refill it.


class Snapshot:
    """A module tree's attributes, hooks, modes, parameters and buffers.

    Unlike a deep copy, this also suits modules that hold closures, locks or cached activations.
    The copies lie beside their tensors, or `on_host`, where they take none of a GPU's memory.
    """

    def __init__(self, module: nn.Module, on_host: bool = False) -> None:
        # Quantized weights never train, and bitsandbytes may store them anew as it runs.
        weights = [t for t in module.parameters() if t.is_floating_point() or t.is_complex()]
        tensors = [t for t in (*weights, *module.buffers()) if not t.is_meta]
        if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
            raise ValueError("the module has lazy parameters. Run it once before checking it.")
        self._tensors = [
            (t, t.detach().to("cpu" if on_host else t.device, copy=True), t.requires_grad)
            for t in tensors
        ]
        attributes = [vars(part) for part in module.modules()]
        held = [v for each in attributes for v in each.values() if type(v) in _CONTAINERS]
        self._containers: list[Any] = [(each, copy.copy(each)) for each in attributes + held]

    def restore(self) -> None:
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, value, requires_grad in self._tensors:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if tensor.is_sparse or not torch.equal(tensor.detach().to(value.device), value):
                tensor.data.copy_(value)  # Through .data, so that a pending backward still runs.


def generator(seed: int, device: torch.device) -> torch.Generator:
    """Far from the seeds that people choose, so that its draws are not the input over again."""
    return torch.Generator(device).manual_seed(seed + 0x5EED5EED)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's, Python's and NumPy's global generators, and put them back afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type), ExitStack() as undo:
        torch.set_rng_state(generator(seed, torch.device("cpu")).get_state())
        for each in accelerators:
            torch.get_device_module(each).set_rng_state(generator(seed, each).get_state(), each)
        undo.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed)
        yield


def random_state(device: torch.device) -> list:
    """A value that changes whenever one of the generators that `seeded` seeds is drawn from."""
    states: list = [torch.get_rng_state().tolist(), random.getstate()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device).tolist())
    if numpy := sys.modules.get("numpy"):
        states.append(pickle.dumps(numpy.random.get_state()))
    return states


@contextmanager
def without_tf32() -> Iterator[None]:
    """A tolerance wide enough for TF32's rounding would let small leaks pass."""
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    off: bool | str
    with ExitStack() as undo:
        try:
            if torch.get_float32_matmul_precision() == "medium":  # No switch can restore this.
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, "medium")
            owners = [each for each in (matmul, cudnn) if each.allow_tf32]
            name, off = "allow_tf32", False
        except RuntimeError:  # torch refuses to read these once its newer switches have been used.
            owners = [s for s in (matmul, cudnn.conv, cudnn.rnn) if s.fp32_precision == "tf32"]
            name, off = "fp32_precision", "ieee"
        undo.enter_context(temporarily(owners, **{name: off}))
        yield


def eagerly() -> AbstractContextManager:
    """Compiled code would skip our hooks, and spend the user's recompiles on our shapes."""
    compiled = COMPILER in sys.modules  # It takes seconds to import.
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()


def switch_off_dropout(part: Any) -> None:
    """By attribute, which also reaches an RNN's kernel and checkpointing's second pass."""
    if isinstance(part, _DROPOUT_LAYERS):
        part.p = 0.0
    for name, rate in vars(part).items():
        if name.endswith("dropout") and isinstance(rate, float):
            setattr(part, name, 0.0)
    if isinstance(part, nn.RNNBase):  # cuDNN has no backward in evaluation mode.
        part.training = True


class Steady(TorchFunctionMode):
    """Switches off torch's dropout. `hold_noise` makes its noise the same for every shape."""

    def __init__(self, hold_noise: bool) -> None:
        super().__init__()
        self.hold_noise = hold_noise

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.multi_head_attention_forward or func is F.rrelu:
            kwargs["training"] = False
        elif func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs["dropout_p"] = 0.0
        elif func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        elif func in _NOISES and self.hold_noise:
            noise = func(*args, **kwargs)
            noise.data.fill_(0.5)  # This keeps a layer, whichever way a drop rate is compared.
            return noise
        elif func == _SET_REQUIRES_GRAD and args[0].requires_grad and args[1]:
            return None  # Speech models set it on their input, which torch allows only on a leaf.
        return func(*args, **kwargs)


_DROPOUTS = (
    *(torch.dropout, F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
    *(F.alpha_dropout, F.feature_alpha_dropout),
)
_DROPOUT_LAYERS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
_NOISES = (torch.rand, torch.rand_like, torch.randn, torch.randn_like)
_SET_REQUIRES_GRAD = inspect.getattr_static(torch.Tensor, "requires_grad").__set__
