"""Copying a source's weights into a model built on the meta device, with none left over."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from maskedlayers.layers.attention import Attention

Target = TypeVar("Target", bound=nn.Module)


class Weights:
    """Hands out each of the source's parameters once, by its dotted name."""

    def __init__(self, source: nn.Module) -> None:
        self._source = source
        self._left = dict(source.named_parameters(remove_duplicate=False))
        self._names: dict[Tensor, str] = {}
        self._values: dict[Tensor, Tensor] = {}

    def take(self, name: str) -> Tensor:
        if name not in self._left:
            raise ValueError(
                f"the source has no plain parameter '{name}'. Merge its adapters, and remove any "
                "pruning, parametrization or quantization, before converting it."
            )
        parameter = self._left.pop(name)
        if (first := self._names.setdefault(parameter, name)) != name:
            raise ValueError(f"'{first}' and '{name}' are tied, which converting would undo")
        return parameter

    def drop(self, prefix: str) -> None:
        self._left = {name: p for name, p in self._left.items() if not name.startswith(prefix)}

    def put(self, parameter: Tensor, value: Tensor, trains: bool) -> None:
        if value.shape != parameter.shape:
            raise ValueError(
                f"a weight of shape {tuple(value.shape)} does not match the source's own settings, "
                f"which give {tuple(parameter.shape)}. Convert it before pruning or resizing it."
            )
        parameter.requires_grad_(trains)
        self._values[parameter] = value.detach().clone(memory_format=torch.contiguous_format)

    def fill(self, part: nn.Module, prefix: str, *, transposed: bool = False) -> None:
        """Give `part` the parameters of the same names under `prefix`."""
        for name, parameter in part.named_parameters():
            value = self.take(f"{prefix}.{name}")
            self.put(parameter, value.t() if transposed else value, value.requires_grad)

    def fill_qkv(self, attention: Attention, name: str, key: str, transposed: bool = False) -> None:
        """Split the fused `name` into each projection's `key`: "weight" or "bias"."""
        fused = self.take(name)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        thirds = (fused.t() if transposed else fused).chunk(3)
        for projection, third in zip(projections, thirds, strict=True):
            self.put(getattr(projection, key), third, fused.requires_grad)

    def finish(self, target: Target) -> Target:
        if self._left:
            raise ValueError(f"converting would drop these weights: {', '.join(self._left)}")
        state = {name: self._values[parameter] for name, parameter in target.named_parameters()}
        target.load_state_dict(state, assign=True)
        return target.train(self._source.training)
