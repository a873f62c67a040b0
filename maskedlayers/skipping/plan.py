"""Which layers skip the padding in one call of a model, and the warning for those that do not."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from maskedlayers.core.runtime.devices import compiles_each_shape
from maskedlayers.core.runtime.modes import can_wait_for
from maskedlayers.skipping import habits, trust
from maskedlayers.skipping.habits import Arguments, Obstacle
from maskedlayers.skipping.packing import Packing
from maskedlayers.skipping.threshold import is_worth_packing

# The kinds of obstacle that each model has warned of.
_warned: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class Request(NamedTuple):
    """What a model was asked for. It is looked into only if the batch is large enough to pack."""

    calls: list[tuple[nn.Module, Arguments]]
    """Those of the models around it, from the outermost in, and then its own."""
    mask: Tensor | None
    """None unless it is (batch, time)."""
    obstacle_in_cache: Obstacle | None

    @property
    def model(self) -> nn.Module:
        return self.calls[0][0]


@dataclass
class Trial:
    """Set on a model while it is checked. Its layers then pack a batch of any size, or none."""

    packs: bool
    warns: bool = False
    plans: list["Plan"] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)
    dtypes: set[torch.dtype] = field(default_factory=set)
    """Those of the autocasts under which its layers ran."""


class Plan:
    """One call of a `stack`, which is a model that holds layers.

    It travels in the layers' keywords, which checkpointing keeps. So what was decided in the first
    pass holds in the second, even if a hook has come or gone.
    """

    def __init__(self, stack: Any, request: Request) -> None:
        self.stack, self.request, self.trial = stack, request, stack._padding_trial
        self.shape: tuple[int, ...] | None = None
        """(batch, time), from the first layer's input."""
        self.is_declined = False
        """Whether all layers run as before, for a reason that needs no warning."""
        self._pairs: Tensor | None = None  # A layer's 4-D mask, if the model was given one.
        self.packed: list[nn.Module] = []
        self.obstacles: list[Obstacle] = []

    @cached_property
    def packing(self) -> Packing:
        calls, mask, _ = self.request
        assert mask is not None
        if self._pairs is not None:
            # That mask is of a model around the stack, which may be running another batch.
            mask = (mask != 0) | self._pairs.any(2).any(1)
        scored = [marks for call in calls for marks in habits.scored_slots(*call)]
        classified = [marks for call in calls for marks in habits.classified_slots(*call)]
        return Packing(mask, scored, classified, self._warned)

    @cached_property
    def has_padding(self) -> bool:
        """Among the new tokens. A decoding step has only one, which is not worth a wait to read."""
        if self.shape is None or self.shape[1] == 1:
            return False
        if (mask := self.request.mask) is None:
            return self._pairs is not None and habits.hides_a_token(self._pairs)
        return compiles_each_shape(mask.device) or not mask[:, -self.shape[1] :].all()

    def packs(self, layer: Any, names: tuple[str, ...], given: Arguments) -> bool:
        """Whether `layer` is to run on the packed row. `names` are its parameters."""
        x, pairs, mask = given.get(names[0]), given.get(habits.MASK), self.request.mask
        if not isinstance(x, Tensor):
            return False
        if self.shape is None:
            self._begin(x)
        # transformers gives a layer no mask if nothing is padded.
        if self.is_declined or pairs is None or layer._checked_parts is None:
            return False
        if not can_wait_for(x if mask is None else mask):
            return False
        if self._has_own_mask and isinstance(pairs, Tensor) and pairs.ndim == 4:
            self._pairs = pairs
        if mask is None or mask.device != x.device:
            if (
                mask is None and self._pairs is not None
            ):  # `generate` makes such a mask for a static cache.
                self._warn(self._obstacle_in_request or habits.OWN_MASK)
            return False
        obstacle = (
            self._obstacle_in_request
            or self._obstacles_in_parts.get(layer)
            or habits.obstacle_in_arguments(layer, names, given, mask.shape)
            or self._obstacle_in_labels()
        )
        if obstacle is not None:
            self._warn(obstacle)
        return obstacle is None and self.packing.layout.index is not None

    def _begin(self, x: Tensor) -> None:
        """The first layer's input decides for all."""
        self.shape = x.shape[:2]
        if compiles_each_shape(x.device):
            self._warn(habits.obstacle_in_device(x.device))
        self.is_declined = x.is_meta or compiles_each_shape(x.device) or not self._is_large(x)
        if self.trial is not None and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            self.trial.dtypes.add(torch.get_autocast_dtype(x.device.type))

    def _is_large(self, x: Tensor) -> bool:
        if self.trial is not None:
            return self.trial.packs
        least = self.stack._min_slots
        return is_worth_packing(x) if least is None else x.shape[:2].numel() >= least

    @cached_property
    def _has_own_mask(self) -> bool:
        """Whether the stack was given a mask that is not (batch, time)."""
        given = self.request.calls[-1][1].get(habits.MASK)
        return given is not None and given is not self.request.mask

    @cached_property
    def _obstacle_in_request(self) -> Obstacle | None:
        in_calls = (habits.obstacle_in_call(*call) for call in self.request.calls)
        found = habits.obstacle_in_attention(self.stack), *in_calls, self.request.obstacle_in_cache
        return next(filter(None, found), None)

    @cached_property
    def _obstacles_in_parts(self) -> dict[nn.Module, Obstacle | None]:
        found, later = {}, None
        for layer in reversed(habits.own_layers(self.stack)):
            if getattr(layer, "_checked_parts", None) is not None:
                own = [*trust.obstacles_in(layer)]
                later = next((each for each in own if each.kind == trust.FOREIGN), later)
                found[layer] = own[0] if own else later
        return found

    def _obstacle_in_labels(self) -> Obstacle | None:
        if not self.packing.scores_all_padding:
            return None
        return Obstacle("labels", "the labels score all the padding", "Set them to -100 there.")

    @property
    def _warned(self) -> set[str]:
        model, trial = self.request.model, self.trial
        return _warned.setdefault(model, set()) if trial is None else trial.warned

    def _warn(self, obstacle: Obstacle) -> None:
        self.obstacles.append(obstacle)
        model, trial = self.request.model, self.trial
        is_quiet = obstacle.is_quiet or (trial is not None and not trial.warns)
        if is_quiet or obstacle.kind in self._warned or not self.has_padding:
            return
        self._warned.add(obstacle.kind)
        message = f"skip_padding cannot skip all the padding of this {type(model).__name__}:"
        warnings.warn(f"{message} {obstacle.in_words(model)}", stacklevel=2)
