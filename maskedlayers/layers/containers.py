"""Stacks of layers that pass the mask along."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.calling.call import Call
from maskedlayers.calling.parts import check_branch, check_layer, ends_time, unwrap
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_features
from maskedlayers.core.runtime.hooks import kind_of


class MaskedSequential(MaskedLayer, nn.Sequential):
    """An `nn.Sequential` that gives each layer its mask.

    It takes any `MaskedLayer`, torch's per-token modules as they are, and anything after a pool.
    Other modules could let the padding in, and are refused. The real tokens are gathered once, and
    only they pass through the layers. Further keywords of a call go to the layers that declare
    them in `per_token`, `per_pair` or `per_sequence`.

    It slices and appends as `nn.Sequential` does, and a slice that starts after the pool is a plain
    one. `output_mask` gives the mask after the last layer, or the one that the pool sees.

    >>> from maskedlayers import EncoderBlock, MaskedMeanPool
    >>> model = MaskedSequential(nn.Linear(3, 8), EncoderBlock(8, 2), MaskedMeanPool())
    >>> model(torch.randn(2, 5, 3)).shape, model[:2](torch.randn(2, 5, 3)).shape
    (torch.Size([2, 8]), torch.Size([2, 5, 8]))
    """

    _whole_step: ClassVar[bool] = True
    _holds_layers = True

    def __init__(self, *layers: nn.Module | OrderedDict[str, nn.Module]) -> None:
        super().__init__(*layers)  # type: ignore[arg-type]

    def forward(  # type: ignore[override]
        self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None, **inputs: Any
    ) -> Tensor:
        return Call(self, x, mask, cache, inputs).through(x, *self)

    def _output_layout(self, layout: Layout) -> Layout:
        """The layout after the last layer, or the one that the pool sees."""
        after = layout
        for layer in map(unwrap, self):
            after = layer.output_mask(after) if isinstance(layer, MaskedLayer) else after
            if ends_time(layer):
                break
        return layout if after is layout else after.like(layout)

    @property
    def ends_time(self) -> bool:
        return any(ends_time(layer) for layer in self)

    # nn.Sequential's editing methods, with the result checked before anything changes.

    def _check(self, layers: Iterable[Any]) -> None:
        for layer in layers:
            check_layer(layer)
            if ends_time(layer):
                return

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._check({**self._modules, name: module}.values())
        super().add_module(name, module)

    def append(self, module: nn.Module) -> Self:
        key = len(self)
        while str(key) in self._modules:  # A slice keeps its keys; nn.Sequential would overwrite.
            key += 1
        self.add_module(str(key), module)
        return self

    def extend(self, sequential: Iterable[nn.Module]) -> Self:
        layers = list(sequential)
        self._check([*self, *layers])
        return super().extend(layers)

    def insert(self, index: int, module: nn.Module) -> Self:
        layers = list(self)
        layers.insert(index, module)
        self._check(layers)
        self._modules = {str(i): layer for i, layer in enumerate(layers)}
        return self

    def __setitem__(self, index: int, module: nn.Module) -> None:
        self.add_module(list(self._modules)[index], module)

    def __delitem__(self, index: slice | int) -> None:
        layers = list(self)
        del layers[index]
        self._check(layers)
        super().__delitem__(index)

    def __getitem__(self, index: slice | int) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        layers: Any = OrderedDict(list(self._modules.items())[index])
        pooled = any(ends_time(layer) for layer in list(self)[: index.indices(len(self))[0]])
        return nn.Sequential(layers) if pooled else MaskedSequential(layers)

    def __add__(self, other: nn.Sequential) -> "MaskedSequential":
        return MaskedSequential(*_layers_of(self), *_layers_of(other))

    def __radd__(self, other: nn.Sequential) -> "MaskedSequential":
        return MaskedSequential(*_layers_of(other), *_layers_of(self))

    def __iadd__(self, other: nn.Sequential) -> Self:
        return self.extend(_layers_of(other))

    def __mul__(self, times: int) -> "MaskedSequential":
        return MaskedSequential(*_layers_of(self) * times)


class Residual(MaskedSequential):
    """`x + layers(x)`, for layers that keep the width and each sequence's length.

    >>> Residual(nn.ReLU())(torch.tensor([[[1.0], [9.0]]]), torch.tensor([[1, 0]])).flatten()
    tensor([2., 0.])
    """

    _whole_step = False

    def forward(  # type: ignore[override]
        self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None, **inputs: Any
    ) -> Tensor:
        check_features(x)
        call = Call(self, x, mask, cache, inputs)
        x = call.pack(x)
        return call.unpack(x + call(x, *self))

    def _output_layout(self, layout: Layout) -> Layout:
        return layout

    def _check(self, layers: Iterable[Any]) -> None:
        for layer in layers:
            check_branch(layer, "Residual")

    def __iadd__(self, other: nn.Sequential) -> MaskedSequential:  # type: ignore[override]
        return self + other  # Extending in place would put the new layers inside the branch.

    def __imul__(self, times: int) -> MaskedSequential:  # type: ignore[override]
        return self * times


def _layers_of(stack: nn.Sequential) -> list[nn.Module]:
    """What `+` and `*` join. A stack that does more than run its layers stays in one piece."""
    return list(stack) if kind_of(stack) in (MaskedSequential, nn.Sequential) else [stack]
