"""Which part of the source each of our parameters is. Copying in either direction follows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

Target = TypeVar("Target", bound=nn.Module)
View = Callable[[Tensor], Tensor]
Names = dict[str, str]  # From our name for a part to the source's.


def _whole(weight: Tensor) -> Tensor:
    return weight


def _third(index: int, view: View, fused: Tensor) -> Tensor:
    return view(fused).chunk(3)[index]


class Weights:
    """Links the parameters of a skeleton, which is built on the meta device, to the source's.

    Each is a view of one of the source's parameters, so a link can be read or written through.
    """

    def __init__(self, source: nn.Module) -> None:
        self._source = source
        self._parameters = dict(source.named_parameters(remove_duplicate=False))
        self._left = dict(self._parameters)
        self._names: dict[Tensor, str] = {}
        self._links: dict[Tensor, tuple[Tensor, View]] = {}
        self.dtype: torch.dtype | None = None
        """What the copy is cast to, if it cannot keep the source's dtypes."""
        self.exact_buffers: dict[Tensor, Tensor] = {}
        """Values for the source's buffers that a cast may have rounded, to compare with."""

        on_meta = [name for name, parameter in self._left.items() if parameter.is_meta]
        offloaded = any(hasattr(part, "_hf_hook") for part in source.modules())
        if on_meta and (offloaded or len(on_meta) < len(self._left)):
            raise ValueError(
                f"the source's '{on_meta[0]}' is on the meta device: it was offloaded, or never "
                "loaded. Load the whole source into memory, without a device_map."
            )
        self.is_meta = bool(on_meta)

    def link(self, parameter: Tensor, name: str, view: View = _whole) -> None:
        """Record that our `parameter` is `view` of the source's parameter `name`."""
        if (theirs := self._parameters.get(name)) is None:
            raise ValueError(
                f"the source has no plain parameter '{name}'. Merge its adapters, make any pruning "
                "or parametrization permanent, and load it without quantization."
            )
        if (first := self._names.setdefault(theirs, name)) != name:
            raise ValueError(f"'{first}' and '{name}' are tied, which converting would undo")
        if view(theirs).shape != parameter.shape:
            raise ValueError(
                f"cannot convert '{name}': its shape, {tuple(theirs.shape)}, is not what the "
                "source's own settings give. Pruned or resized layers are not reproduced."
            )
        self._links[parameter] = theirs, view
        self._left.pop(name, None)

    def link_module(self, part: Target, path: str, view: View = _whole) -> Target:
        """Link `part`'s parameters to those of the same names at `path`, and return `part`.

        A dropout has none, and takes the rate that it finds there.
        """
        if isinstance(part, nn.Dropout):
            part.p = self.rate(path)
        for name, parameter in part.named_parameters():
            self.link(parameter, f"{path}.{name}", view)
        return part

    def link_parts(self, whole: Target, prefix: str, names: Names, view: View = _whole) -> Target:
        """Link each part of `whole` that `names` lists to its twin, whose path follows `prefix`."""
        for ours, theirs in names.items():
            self.link_module(whole.get_submodule(ours), prefix + theirs, view)
        return whole

    def link_qkv(self, attention: nn.Module, key: str, name: str, view: View = _whole) -> None:
        """Link each projection's `key`, "weight" or "bias", to its third of the fused `name`."""
        for index, projection in enumerate(("q_proj", "k_proj", "v_proj")):
            parameter = attention.get_parameter(f"{projection}.{key}")
            self.link(parameter, name, partial(_third, index, view))

    def rate(self, path: str) -> float:
        """The dropout at `path`. Trainers turn it off there, and not in the config."""
        return getattr(self._source.get_submodule(path), "p", 0.0)

    def skip(self, prefix: str) -> None:
        """Leave the source's parameters under `prefix` out, in both directions."""
        self._left = {name: p for name, p in self._left.items() if not name.startswith(prefix)}

    def load(self, skeleton: Target) -> Target:
        """Give `skeleton` a copy of the source's weights, and the source's mode."""
        state = {}
        for name, parameter, view in self._of(skeleton):
            skeleton.get_parameter(name).requires_grad_(parameter.requires_grad)
            value = view(parameter.detach()).to(self.dtype or parameter.dtype)
            state[name] = value.clone(memory_format=torch.contiguous_format)
        skeleton.load_state_dict(state, assign=True)
        return skeleton.train(self._source.training)

    def stage(self, skeleton: nn.Module, state: dict[str, Tensor]) -> dict[Tensor, Tensor]:
        """What each of the source's parameters must become for the skeleton's `state`."""
        staged: dict[Tensor, Tensor] = {}
        for name, parameter, view in self._of(skeleton):
            if parameter not in staged:
                # What no view covers keeps its value, as RoBERTa's first two positions do.
                dtype = torch.promote_types(parameter.dtype, state[name].dtype)
                staged[parameter] = parameter.detach().to("cpu", dtype, copy=True)
            view(staged[parameter]).copy_(state[name])
            if not torch.equal(state[name].isinf(), state[name].to(parameter.dtype).isinf()):
                raise ValueError(
                    f"the model's '{name}' overflows the source's {parameter.dtype}. "
                    f"Load the source in {state[name].dtype}."
                )
        return staged

    def _of(self, skeleton: nn.Module) -> Iterator[tuple[str, Tensor, View]]:
        if self._left:
            raise ValueError(f"converting would drop these weights: {', '.join(self._left)}")
        for name, parameter in skeleton.named_parameters():
            yield name, *self._links[parameter]
