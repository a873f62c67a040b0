"""The module under test: calling it, finding its real outputs, and comparing them."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.core.checks import describe
from maskedlayers.testing._old import close_up
from maskedlayers.testing.probes import Batch, other_values
from maskedlayers.testing.sandbox import NoDropout, Snapshot, seeded
from maskedlayers.testing.tracing import Trace, first_tensor

CallModule = Callable[[Any, Tensor, Tensor], Any]

# Relative differences that rounding explains: where the tokens stay in their slots, so that the
# same kernels run, and where they move. A float64 model often has float32 steps.
_ROUNDING = {torch.bfloat16: (2**-8, 2**-4), torch.float16: (2**-11, 2**-7)}
_SINGLE = (1e-5, 1e-4)


def differs(a: Tensor, b: Tensor, tolerance: float) -> Tensor:
    """Where two results differ, relative to their own and to their typical size."""
    a, b = a.detach().float(), b.detach().float()
    sizes = a[a.isfinite() & (a != 0)].abs()
    typical = 3 * float(sizes.median()) if len(sizes) else 0.0
    return ~torch.isclose(b, a, tolerance, tolerance * typical, equal_nan=True)


class Subject:
    """Every run starts from the state in which the module was found, and ends with `restore`."""

    def __init__(
        self, module: nn.Module, call: CallModule, mask_dtype: torch.dtype, tolerance: float | None
    ) -> None:
        self.module, self.call, self.mask_dtype = module, call, mask_dtype
        self.restore = Snapshot(module).restore
        self.training, self.pooled, self._per_token = False, False, False
        self._tolerance = tolerance
        self._dtypes = {parameter.dtype for parameter in module.parameters()}

    def run(
        self, batch: Batch, *, trace: Trace | None = None, seed: int = 0, fused: bool = False
    ) -> Tensor:
        """Unless `fused`, dropout is off, and so is the fused path of torch's encoder."""
        self.restore()
        self.module.train(self.training)
        for part in self.module.modules():
            _switch_off_dropout(part)
        if trace is not None:
            trace.attach(self.module)
        x, mask = batch.x.clone(), batch.mask.to(self.mask_dtype, copy=True)
        with seeded(seed, x.device), nullcontext() if fused else NoDropout():
            result = self.call(self.module, x, mask)
        out = first_tensor(result)
        if out is None or out.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"cannot check a module that returns {describe(result if out is None else out)} "
                f"for {len(x)} rows. Use call= to return a tensor with the batch first."
            )
        if self._per_token and (missing := self.output_mask(mask).shape[1] - out.shape[1]) > 0:
            out = torch.cat([out, out.new_zeros(len(out), missing, *out.shape[2:])], dim=1)
        self._dtypes |= {x.dtype, out.dtype}
        if torch.is_autocast_enabled(x.device.type):
            self._dtypes.add(torch.get_autocast_dtype(x.device.type))
        return out

    def output_mask(self, mask: Tensor) -> Tensor:
        """Which outputs are real: (batch, time), or (batch,) if pooled."""
        if self.pooled:
            return mask.any(1)
        method: Any = getattr(self.module, "output_mask", None)
        return mask if method is None else method(mask).bool()

    def real(self, batch: Batch, *, seed: int = 0) -> Tensor:
        """The watched outputs, in order: (outputs, ...)."""
        return self.run(batch, seed=seed)[self.output_mask(batch.watched)]

    def survey(self, batch: Batch) -> None:
        """Learn whether the output is pooled, and make sure that a check can prove something."""
        shapes = [(batch.mask, self.run(batch).shape)]
        time, longest = batch.mask.shape[1], int(batch.mask.sum(1).max())
        closed = Batch(close_up(batch.x, batch.mask), close_up(batch.mask, batch.mask))
        for narrow in (closed.cut(time - 1), closed.cut(max(longest // 2, 1))):
            with suppress(Exception):  # A right model may need its full width.
                shapes.append((narrow.mask, self.run(narrow).shape))
        per_token = all(_spans(shape, self.output_mask(mask)) for mask, shape in shapes)
        constant = all(shape == shapes[0][1] for _, shape in shapes)
        if not per_token and not constant:
            raise ValueError(
                f"cannot check a module that turns {tuple(batch.x.shape)} into "
                f"{tuple(shapes[0][1])}: there is no telling which outputs are real. If it changes "
                "the length, give it an output_mask(mask) method; if its time axis is not the "
                "second, move it there with call=."
            )
        self.pooled = not per_token or getattr(self.module, "ends_time", False)
        self._per_token = not self.pooled

    def responds(self, batch: Batch) -> bool:
        """Whether other input changes the real outputs at all."""
        other = Batch(other_values(batch, 3), batch.mask)
        return not torch.equal(self.real(batch), self.real(other))

    def is_random(self, batch: Batch) -> bool:
        """Whether the outputs vary from seed to seed even with torch's dropout off."""
        first, tolerance = self.real(batch), self.tolerance(moved=False)
        return any(differs(first, self.real(batch, seed=s), tolerance).any() for s in range(1, 16))

    def tolerance(self, *, moved: bool) -> float:
        if self._tolerance is not None:
            return self._tolerance
        return max(_ROUNDING.get(dtype, _SINGLE)[moved] for dtype in self._dtypes)

    def gradients(self, batch: Batch, trace: Trace | None = None) -> dict[str, Tensor]:
        """Those of a fixed mix of the real outputs: for each parameter, and for `x` under ""."""
        with torch.enable_grad():
            x = batch.x.clone().requires_grad_(batch.x.is_floating_point())
            real = self.run(Batch(x, batch.mask), trace=trace)[self.output_mask(batch.watched)]
            leaves = {
                n: t for n, t in [("", x), *self.module.named_parameters()] if t.requires_grad
            }
            if not leaves or not real.requires_grad:
                return {}
            mix = torch.randn(real.shape, generator=torch.Generator().manual_seed(0)).to(real)
            try:
                found = torch.autograd.grad(real, [*leaves.values()], mix, materialize_grads=True)
            except RuntimeError as error:
                if "checkpoint" not in str(error).lower():
                    raise
                warnings.warn("gradients were not checked: turn checkpointing off", stacklevel=1)
                return {}
        return {name: gradient.to_dense() for name, gradient in zip(leaves, found, strict=True)}


def _spans(shape: torch.Size, mask: Tensor) -> bool:
    """Whether a shape is per token. It may end at the last real one, as unpacking an RNN's does."""
    used = int(mask.any(0).flip(0).cumsum(0).count_nonzero())
    return shape[:2] in (mask.shape, (len(mask), used))


def _switch_off_dropout(part: Any) -> None:
    """By attribute, which also reaches an RNN's kernel and checkpointing's second pass."""
    if isinstance(part, nn.modules.dropout._DropoutNd):
        part.p = 0.0
    if isinstance(vars(part).get("dropout"), float):
        part.dropout = 0.0
    if isinstance(part, nn.RNNBase):  # cuDNN has no backward in evaluation mode.
        part.training = True
