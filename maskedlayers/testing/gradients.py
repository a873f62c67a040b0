"""The checks on the backward pass."""

from collections.abc import Mapping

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


def check_input_gradients(exam: Examination, batch: Batch, *, strict: bool) -> None:
    subject = exam.subject
    batch = batch.copied(lambda each: each.clone().requires_grad_(each.is_floating_point()))
    inputs = batch.per_token | batch.per_pair

    def shows(values: Tensor) -> Tensor:
        return values != 0 if strict else values.abs() > scale * subject.tolerance(moved=False)

    for name, gradient in _gradients(exam, batch, inputs).items():
        real = batch.real_pairs if name in batch.per_pair else batch.mask
        scale = _largest(gradient[real])
        wrong = shows(gradient)
        wrong[real] = False
        if wrong.any():
            gaps = torch.where(wrong, gradient.abs(), 0)[:, None]
            gap, place = worst(gaps, name or "output", Axes(gradient.shape, 0, {1: "tokens"}))
            _gradients(exam, batch, inputs, trace := Trace(gradients=True))
            culprit = exam.trail().of_symptom(batch, trace, lambda r: shows(r.values[~r.real]))
            finding = f"The padding receives a gradient, {subject.mode}: up to {gap}, at {place}."
            raise leak_error(subject.module, "gradient", finding, culprit)


def check_parameter_gradients(exam: Examination, probe: Probe) -> None:
    subject = exam.subject
    parameters = {name: each for name, each in subject.module.named_parameters() if each.numel()}
    before, after = (_gradients(exam, each, parameters) for each in (probe.before, probe.after))
    # One scale for all, as some gradients (a key's bias) are nothing but rounding.
    scale = max(map(_largest, before.values()), default=0)
    for name in reversed([name for name in before if name in after]):
        gap = float((before[name] - after[name]).abs().max())
        if not gap <= scale * subject.tolerance(moved=True):
            finding = f"The gradient of '{name}' depends on {probe.cause}, {subject.mode}.\n"
            finding += f"  It changes by up to {gap:.3g}."
            raise leak_error(subject.module, "gradient", finding, Culprit(name.rpartition(".")[0]))


def _largest(gradient: Tensor) -> float:
    """NaN can come from padded outputs, which a model is free to leave undefined."""
    return float(gradient.nan_to_num(0, 0, 0).abs().max())


@torch.enable_grad()
def _gradients(
    exam: Examination, batch: Batch, tensors: Mapping[str, Tensor], trace: Trace | None = None
) -> dict[str, Tensor]:
    """Those of a fixed mix of the real outputs, for each of `tensors` that takes one."""
    if not any(tensor.is_floating_point() for tensor in tensors.values()):
        return {}
    device = batch.mask.device
    try:
        run = exam.subject.run(batch, trace, hold_noise=True)
        keys = [key for key in exam.outputs.axes if not exam.outputs.may_count_slots(key)]
        real = torch.cat([exam.outputs.read(run, key).entries.float().to(device) for key in keys])
        leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        if not leaves or not real.requires_grad:
            return {}
        mix = torch.randn(real.shape, generator=generator(-1, device), device=device)
        found = torch.autograd.grad(real, [*leaves.values()], mix, materialize_grads=True)
    except RuntimeError as error:  # Reentrant checkpointing, or a step that has no backward.
        exam.unchecked.append(f"gradients were not checked: {error}")
        return {}
    return {name: gradient.to_dense() for name, gradient in zip(leaves, found, strict=True)}
