"""The module under test: calling it, and telling a difference in its results from rounding."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import KVCache
from maskedlayers.core.checks import describe
from maskedlayers.testing.batch import Batch, X, is_staircase
from maskedlayers.testing.probes import Probe
from maskedlayers.testing.sandbox import Snapshot, Steady, seeded, switch_off_dropout
from maskedlayers.testing.tracing import Trace, is_dense, leaves

OutputMask = Callable[[Tensor], Tensor]
CallBatch = Callable[[Batch, KVCache | None, dict[str, Tensor]], Any]
"""Runs the module on a batch, given a cache or None, and the keywords that go with `x`."""

# Relative differences that rounding explains: where the tokens stay in their slots, so that the
# same kernels run, and where they move. A float64 model often has float32 steps.
_ROUNDING = {torch.bfloat16: (2**-8, 2**-4), torch.float16: (2**-11, 2**-7)}
_SINGLE = (1e-5, 1e-4)
_FILLER = 9e3  # The smallest usual one is -1e4, to which a score may have been added.


def rounding(dtypes: set[torch.dtype], *, moved: bool) -> float:
    """The relative difference that the coarsest of these explains."""
    return max(_ROUNDING.get(dtype, _SINGLE)[moved] for dtype in dtypes)


def differs(a: Tensor, b: Tensor, tolerance: float) -> Tensor:
    """Where two results differ, relative to their own and to their typical size."""
    if not a.is_floating_point():
        return a != b
    a, b = a.detach().float(), b.detach().float()
    return ~torch.isclose(b, a, tolerance, 3 * tolerance * typical_size(a, b), equal_nan=True)


def typical_size(a: Tensor, b: Tensor) -> float:
    """That of the entries of `a`, without those that were filled in to mask them, as with -1e9."""
    is_filler = (a <= -_FILLER) | ((a >= _FILLER) & (a == b))
    sizes = a[a.isfinite() & (a != 0) & ~is_filler].abs()
    return float(sizes.median()) if len(sizes) else 0.0


def agree(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return a.shape == b.shape and not differs(a, b, tolerance).any()


@dataclass(frozen=True)
class Run:
    batch: Batch
    tensors: dict[str, Tensor]
    """Those in the output."""
    objects: dict[str, Any]
    """What else in the output may hold tensors."""
    cache: KVCache | None

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {key: tensor.shape for key, tensor in self.tensors.items()}


@dataclass
class Subject:
    """Every run starts from the state in which the module was found. End with `restore`."""

    module: nn.Module
    call: CallBatch
    given_tolerance: float | None
    output_mask: OutputMask | None = None

    def __post_init__(self) -> None:
        module, output_mask = self.module, self.output_mask
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, got {describe(module)}")
        if output_mask is not None and not callable(output_mask):
            raise TypeError(
                "output_mask must be a function from a mask to the output's, since the check "
                f"varies the mask, got {describe(output_mask)}"
            )
        own = None if getattr(module, "ends_time", False) else getattr(module, "output_mask", None)
        method = output_mask or own
        self.declared = partial(_output_mask, method) if callable(method) else None
        """Gives the output's mask, if the user or the module says how."""
        self.restore = Snapshot(module).restore
        self.training = False
        self.resting: set[str] = set()
        """Submodules whose own code stays in evaluation mode."""
        self._dtypes = {parameter.dtype for parameter in module.parameters()}

    @property
    def mode(self) -> str:
        return "in training mode" if self.training else "in evaluation mode"

    @property
    def is_coarse(self) -> bool:
        return not self._dtypes.isdisjoint(_ROUNDING)

    def run(
        self,
        batch: Batch,
        trace: Trace | None = None,
        *,
        seed: int = 0,
        hold_noise: bool = False,
        fused: bool = False,
    ) -> Run:
        """Unless `fused`, dropout is off, and so is the fused path of torch's encoder."""
        self.restore()
        self.module.train(self.training)
        for name, part in self.module.named_modules():
            part.training &= name not in self.resting
            switch_off_dropout(part)
        device, cache = batch.x.device, None if batch.past is None else KVCache()
        with seeded(seed, device), nullcontext() if fused else Steady(hold_noise):
            for chunk in batch.past or ():
                self._call(chunk, cache)
            if trace is not None:
                trace.attach(self.module, device)
            found = dict(leaves(self._call(batch, cache), "output"))
            if trace is not None:
                trace.note_draws()
        tensors = {key: _copy(leaf) for key, leaf in found.items() if is_dense(leaf)}
        objects = {k: v for k, v in found.items() if k not in tensors and not isinstance(v, _PLAIN)}
        self._dtypes |= {tensor.dtype for tensor in (batch.x, *tensors.values())}
        if torch.is_autocast_enabled(device.type):
            self._dtypes.add(torch.get_autocast_dtype(device.type))
        return Run(batch, tensors, objects, cache)

    def run_both(self, probe: Probe) -> tuple[Run, Run]:
        """The same seed gives the same noise only while every token keeps its slot."""
        after = self.run(probe.after, hold_noise=probe.moves_tokens)
        return self.run(probe.before, hold_noise=probe.moves_tokens), after

    def traced(self, batch: Batch, trace: Trace | None = None, *, hold_noise: bool = True) -> Run:
        """A run whose tensors are also those between the submodules."""
        run = self.run(batch, trace := trace or Trace(), hold_noise=hold_noise)
        return replace(run, tensors=run.tensors | trace.tensors)

    def random_parts(self, batch: Batch) -> set[str]:
        """The submodules whose own code draws random numbers."""
        self.run(batch, trace := Trace(), hold_noise=True)
        return trace.random

    def tolerance(self, *, moved: bool) -> float:
        if self.given_tolerance is not None:
            return self.given_tolerance
        return rounding(self._dtypes, moved=moved)

    def _call(self, batch: Batch, cache: KVCache | None) -> Any:
        batch = batch.copied()  # The module may write into its inputs.
        inputs = {
            name: each for name, each in batch.per_token.items() if name != X
        } | batch.per_pair
        inputs |= {name: each.clone() for name, each in batch.per_sequence.items()}
        with nullcontext() if cache is None else cache.step():
            return self.call(batch, cache, inputs)


def _output_mask(method: OutputMask, mask: Tensor) -> Tensor:
    return (method(mask.flip(0)).flip(0) if is_staircase(mask) else method(mask)).bool()


def _copy(tensor: Tensor) -> Tensor:
    """The next run resets any state of the module's that an output is a view of."""
    return torch.view_as_real(tensor.clone()) if tensor.is_complex() else tensor.clone()


_PLAIN = (type(None), int, float, str, KVCache)
