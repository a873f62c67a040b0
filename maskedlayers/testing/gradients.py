"""The checks on the backward pass."""

from dataclasses import replace

import torch
from torch import Tensor

from maskedlayers.testing.axes import Axes
from maskedlayers.testing.batch import Batch
from maskedlayers.testing.culprit import Culprit
from maskedlayers.testing.examination import Examination
from maskedlayers.testing.probes import Probe
from maskedlayers.testing.report import leak_error, worst
from maskedlayers.testing.sandbox import generator
from maskedlayers.testing.tracing import Trace


def check_input_gradient(exam: Examination, batch: Batch, *, strict: bool) -> None:
    subject = exam.subject
    if not batch.x.is_floating_point() or (gradient := _gradients(exam, batch).get("")) is None:
        return
    # NaN here can come from padded outputs, which a model is free to leave undefined.
    size = gradient[batch.mask].nan_to_num(0, 0, 0).abs().max() * subject.tolerance(moved=False)

    def shows(values: Tensor) -> Tensor:
        return values != 0 if strict else values.abs() > size

    wrong = shows(gradient)
    wrong[batch.mask] = False
    if wrong.any():
        gaps = torch.where(wrong, gradient.abs(), 0)[:, None]
        gap, place = worst(gaps, "output", Axes(gradient.shape, 0, {1: "tokens"}))
        _gradients(exam, batch, trace := Trace(gradients=True))
        run = subject.run(batch)
        culprit = exam.trail().of_symptom(run, trace, lambda r: shows(r.values[~r.real]))
        finding = f"The padding receives a gradient, {subject.mode}: up to {gap}, at {place}."
        raise leak_error(subject.module, "gradient", finding, culprit)


def check_parameter_gradients(exam: Examination, probe: Probe) -> None:
    subject = exam.subject
    before, after = _gradients(exam, probe.before), _gradients(exam, probe.after)
    # One scale for all, as some gradients (a key's bias) are nothing but rounding.
    names = [name for name in before if name and name in after and before[name].numel()]
    scale = max((float(before[name].nan_to_num(0, 0, 0).abs().max()) for name in names), default=0)
    for name in reversed(names):
        gap = float((before[name] - after[name]).abs().max())
        if not gap <= scale * subject.tolerance(moved=True):
            finding = f"The gradient of '{name}' depends on {probe.cause}, {subject.mode}.\n"
            finding += f"  It changes by up to {gap:.3g}."
            raise leak_error(subject.module, "gradient", finding, Culprit(name.rpartition(".")[0]))


@torch.enable_grad()
def _gradients(exam: Examination, batch: Batch, trace: Trace | None = None) -> dict[str, Tensor]:
    """Those of a fixed mix of the real outputs: for each parameter, and for `x` under ""."""
    x = batch.x.clone().requires_grad_(batch.x.is_floating_point())
    try:
        run = exam.subject.run(replace(batch, x=x), trace, hold_noise=True)
        keys = [key for key in exam.outputs.axes if not exam.outputs.may_count_slots(key)]
        real = torch.cat([exam.outputs.read(run, key).entries.float().to(x.device) for key in keys])
        named = [("", x), *exam.subject.module.named_parameters()]
        leaves = {name: tensor for name, tensor in named if tensor.requires_grad}
        if not leaves or not real.requires_grad:
            return {}
        mix = torch.randn(real.shape, generator=generator(-1, x.device), device=x.device)
        found = torch.autograd.grad(real, [*leaves.values()], mix, materialize_grads=True)
    except RuntimeError as error:  # Reentrant checkpointing, or a step that has no backward.
        exam.unchecked.append(f"gradients were not checked: {error}")
        return {}
    return {name: gradient.to_dense() for name, gradient in zip(leaves, found, strict=True)}
