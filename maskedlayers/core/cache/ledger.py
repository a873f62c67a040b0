"""The cache as our layers see it: who has seen which chunks."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import as_layout_now
from maskedlayers.core.cache.contexts import Context, copy_of, stamp
from maskedlayers.core.cache.states import Keys, Past
from maskedlayers.core.cache.steps import Scope, Step
from maskedlayers.core.checks import check_values
from maskedlayers.core.runtime.modes import is_any_export, is_in_backward, is_readable

T = TypeVar("T")

_MISCOUNTED = (
    "cache.positions counts the tokens of the first layer with a past, and was given others, as "
    "after a stride. Use one of our position layers, or keep a count with recall and remember."
)


class Ledger:
    """Each layer's past. Every layer must see every chunk once, and so keep up with the first."""

    is_part_of_a_graph = False
    """Whether it was made during an export, and so begins and ends inside the graph."""

    def __init__(self) -> None:
        self.is_part_of_a_graph = is_any_export()
        self.pasts: dict[nn.Module, Past] = {}
        self.contexts: dict[nn.Module, Context] = {}
        self.device = torch.device("cpu")
        # Whether a whole model has been through, so that any layer that comes later is a stranger.
        self.has_model = False
        self.step: Step | None = None
        # The layout of the last chunk's output.
        self.output: Layout | None = None
        # The same layout after a stride, where it depends on the past and only the layer knows it.
        self.resized: Layout | None = None

    @property
    def lengths(self) -> Tensor:
        """Those of the first layer, which sees the chunks as the caller gives them."""
        for past in self.pasts.values():
            return past.lengths
        rows = max((len(context.rows) for context in self.contexts.values()), default=0)
        return torch.zeros(rows, dtype=torch.long, device="cpu")

    def refuse_export(self) -> None:
        if not self.is_part_of_a_graph and is_any_export():
            raise TypeError(
                "a KVCache cannot be exported or traced: the graph would keep this past, and "
                "never move on. Export the model without a cache, or use torch.compile."
            )

    def lengths_before(self, layout: Layout) -> Tensor:
        """`lengths` as they stood before any layer saw this chunk."""
        fresh = self.past(None, layout)
        pasts = self.pasts if self.step is None else self.step.undo.pasts
        return (next(iter(pasts.values())) if pasts else fresh).lengths

    def past(self, layer: nn.Module | None, layout: Layout) -> Past:
        """What `layer` has seen of the rows of this chunk."""
        self.refuse_export()
        if layout.has_documents:
            raise ValueError(
                "a cache continues one sequence in each row, so it cannot take documents. "
                "Give each sequence its own row, with pad_batch."
            )
        if self.pasts and self.lengths.shape[0] != layout.sequences.count:
            raise ValueError(
                f"the cache holds {len(self.lengths)} rows but this batch has "
                f"{layout.sequences.count}. Use a new KVCache, or cache.select(rows)."
            )
        if layer is not None and layer in self.pasts:
            return self.pasts[layer]
        return Past(torch.zeros_like(layout.sequences.lengths))

    def advance(self, layer: nn.Module, layout: Layout, past: Past, state: Any = None) -> None:
        """Count a chunk after the `past` of `layer`, and keep its new `Keys` or `Summary`."""
        if is_in_backward():
            raise ValueError(
                "activation checkpointing would feed this chunk to the cache a second time. "
                "Use either checkpointing or a cache."
            )
        self._check_once_a_step(layer, layer)
        first = next(iter(self.pasts)) if self.pasts else layer
        if layer is first:
            self.resized = None
        else:
            self._check_follows(layer, layout, past, self.pasts[first])
        self.pasts[layer] = Past(layout.sequences.added_to(past.lengths), state, past.turns + 1)
        self.device, self.output = layout.device, layout
        self.check_counts()

    def add_keys(
        self, layer: nn.Module, layout: Layout, past: Past, k: Tensor, v: Tensor, window: int | None
    ) -> Keys:
        """The keys and values of the layer's `past`, with a chunk's added.

        With a `window`, what later chunks cannot see is returned, but not kept.
        """
        chunk = layout.sequences
        keys = (past.state or Keys.empty(chunk.count, k, v)).extend(k, v, chunk, past.lengths)
        kept = keys if window is None else keys.forget(chunk.added_to(past.lengths), window)
        self.advance(layer, layout, past, kept)
        return keys

    def check_counts(self) -> None:
        """Once `lengths` include this chunk, `KVCache.positions` must have counted as far."""
        while self.step and self.step.counts and any(key in self.pasts for key in self.step.seen):
            first = next(iter(self.pasts))
            lengths, state, turns = self.pasts[first]
            fits = lengths == self.step.counts.pop().to(lengths.device)
            self.pasts[first] = Past(check_values(lengths, fits, _MISCOUNTED), state, turns)

    def resize(self, layout: Layout) -> None:
        """Record an output's layout that `output_mask(mask)` cannot tell, as it needs the past."""
        self.output = self.resized = layout

    def once(
        self, layer: nn.Module, compute: Callable[[Tensor, Any], T], context: Tensor, mask: Mask
    ) -> T:
        """See `KVCache.once`."""
        self.refuse_export()
        self._check_once_a_step((layer, "once"), layer)
        old, given = self.contexts.get(layer), stamp(context, mask)
        if old is not None and old.is_from(given):
            return old.result
        new, reusable = self._compare(old, context, mask)
        with Scope():  # The context is no chunk, so the step is paused.
            result = old.result if old is not None and reusable else compute(context, mask)
        self.contexts[layer] = Context(result, new.rows, new.mask, given)
        return result

    def _compare(self, old: Context | None, context: Tensor, mask: Mask) -> tuple[Context, bool]:
        """Once a step for all the layers that read one context, as it waits for the device."""
        question = context, mask, None if old is None else old.rows
        asked = [] if self.step is None else self.step.comparisons
        for earlier, answer in asked:
            if all(one is other for one, other in zip(earlier, question, strict=True)):
                return answer
        layout = as_layout_now(mask, context, "context_mask")
        new, fresh = copy_of(context, layout), self.lengths_before(layout) == 0
        answer = (
            (new, False) if old is None else old.followed_by(new, fresh & (len(self.pasts) > 0))
        )
        asked.append((question, answer))
        return answer

    def _check_once_a_step(self, key: Any, layer: nn.Module) -> None:
        if self.step is not None:
            if key in self.step.seen:
                raise ValueError(
                    f"one {type(layer).__name__} is used twice in this model, but a cache keeps "
                    "one past for each. Use two layers (they may share parameters), or no cache."
                )
            self.step.seen[key] = True

    def _check_follows(self, layer: nn.Module, layout: Layout, past: Past, first: Past) -> None:
        """Refuse a layer that is not given the chunk that the layers before it have just seen."""
        if first.turns != past.turns + 1 or (past.turns == 0 and self._is_another_model(layout)):
            raise ValueError(
                f"this {type(layer).__name__} has not seen the same chunks as the cache. Give each "
                "model its own KVCache, and call each layer once per chunk. If one model holds "
                "several stacks, call them inside `with cache.step():`. Pickle a cache together "
                "with its model."
            )
        if self.output is not None and self.output is self.resized and _differ(self.output, layout):
            raise ValueError(
                f"this {type(layer).__name__}'s mask is not that of the strided layer before it. "
                "In chunks, output_mask(mask) cannot know it: use cache.output_mask."
            )

    def _is_another_model(self, layout: Layout) -> bool:
        """Whether a layer that is new to the cache cannot belong with those that it knows."""
        if self.step is not None and self.step.whole:
            return self.has_model
        return self.output is None or self.output.sequences.width != layout.sequences.width

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "step": None, "output": None, "resized": None}


def _differ(first: Layout, second: Layout) -> bool:
    one, other = first.sequences, second.sequences
    comparable = is_readable(one.lengths) and is_readable(other.lengths)
    return comparable and one.width == other.width and not torch.equal(one.lengths, other.lengths)
