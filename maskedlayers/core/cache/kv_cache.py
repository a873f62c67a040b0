"""What causal layers remember between the chunks of a sequence."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from maskedlayers.core.batch.layout import Layout, Mask, as_layout
from maskedlayers.core.batch.masks import layout_of
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.cache.ledger import Step
from maskedlayers.core.cache.states import Context, Keys, State, Summary, grown, stamp
from maskedlayers.core.checks import check_tokens, describe
from maskedlayers.core.modes import is_readable, is_traced

T = TypeVar("T")


class Past(NamedTuple):
    """One layer's part of the cache."""

    lengths: Tensor
    """The tokens that it has seen in each row. On the host, unless a mask could not be read."""
    state: Any = None
    turns: int = 0
    """The chunks that it has seen."""


class KVCache:
    """The past of a batch of sequences. It belongs to the caller, and serves one model.

    Pass it as `cache=` with each new chunk, whose mask covers the new tokens only. With `forget`,
    attention with a window keeps only what it can still see, and so cannot be truncated far.

    >>> from maskedlayers import CausalSelfAttention
    >>> attention, cache, x = CausalSelfAttention(8, 2), KVCache(), torch.randn(1, 5, 8)
    >>> chunks = [attention(chunk, cache=cache) for chunk in x.split(3, dim=1)]
    >>> torch.allclose(torch.cat(chunks, dim=1), attention(x), atol=1e-6), cache.lengths
    (True, tensor([5]))
    """

    def __init__(self, forget: bool = False) -> None:
        self.forget = forget
        self._pasts: dict[nn.Module, Past] = {}
        self._contexts: dict[nn.Module, Context] = {}
        self._step: Step | None = None
        self._has_model = False
        self._device = torch.device("cpu")
        self._output: Layout | None = None
        self.resized: Layout | None = None

    @property
    def lengths(self) -> Tensor:
        """The real tokens so far in each row, (batch,). Empty before the first chunk."""
        return self._clock().to(self._device, copy=True)

    @property
    def output_mask(self) -> Tensor:
        """Which outputs of the last chunk are real. After a stride, that depends on the past."""
        if self._output is None:
            raise ValueError("there is no last chunk: read output_mask right after a call")
        return self._output.by_row().mask

    def positions(self, mask: Tensor | Layout) -> Tensor:
        """`token_positions` for a new chunk, counting on from each row's past.

        Outside a `MaskedLayer` or a `step`, call it before any layer has seen the chunk.
        """
        layout = layout_of(mask)
        return layout.unpack(layout.sequences.continued(self._before_this_step(layout)))

    def select(self, rows: Tensor | Sequence[int]) -> None:
        """Keep these rows, in this order: indices, which may repeat, or one bool for each row."""
        batch = len(self._clock())
        try:
            index = torch.arange(batch)[rows.cpu() if isinstance(rows, Tensor) else rows,]
        except IndexError as error:
            raise ValueError(f"cannot select {rows} from the cache's {batch} rows") from error
        if index.ndim != 1:
            raise ValueError(f"rows must be a list or a 1-D tensor, got {describe(rows)}")
        self._pasts = {
            layer: Past(lengths[index], None if state is None else state.select(index), turns)
            for layer, (lengths, state, turns) in self._pasts.items()
        }
        self._contexts = {layer: each.select(index) for layer, each in self._contexts.items()}
        self._output = self.resized = None

    def truncate(self, lengths: Tensor | Sequence[int] | int) -> None:
        """Go back to earlier lengths: one for each row, or one for all. 0 starts a row afresh."""
        now, lengths = self._clock().cpu(), torch.as_tensor(lengths).cpu()
        if lengths.shape == (0,):  # What `lengths` was before the first chunk.
            lengths = torch.zeros_like(now)
        check_tokens(lengths.reshape(1, -1), "lengths")
        if lengths.shape not in ((), now.shape) or ((lengths > now) | (lengths < 0)).any():
            raise ValueError(
                f"cannot truncate rows of lengths {now.tolist()} to {lengths.tolist()}. "
                "Give one length, or one for each row, from 0 to the present ones."
            )
        lengths, pasts = lengths.long().expand_as(now), {}
        for layer, (before, state, turns) in self._pasts.items():
            before = before.cpu()  # After a stride, a layer has seen fewer tokens than the first.
            after = torch.where(lengths == now, before, lengths.minimum(before))
            known = ((before == now) | (lengths == now) | (lengths == 0)).all()
            if not known or (
                state is not None and (state := state.truncate(before, after)) is None
            ):
                raise ValueError(
                    f"a {type(layer).__name__} no longer knows its state at lengths "
                    f"{lengths.tolist()}. Truncate a row to 0 or leave it as it is; to go back to "
                    "a point, keep a copy.copy(cache) from there."
                )
            pasts[layer] = Past(after, state, turns)
        self._pasts = pasts
        if (lengths == 0).any():  # Those rows may get another context.
            self._contexts = {k: Context(None, c.rows, c.mask) for k, c in self._contexts.items()}

    def step(self) -> AbstractContextManager[None]:
        """Mark one call of a whole model. If the `with` block raises, the cache stays as it was.

        Every `MaskedLayer` does this itself. A plain `nn.Module` needs it to hold several stacks.
        """
        return Step(self, whole=True)

    def recall(self, layer: nn.Module, initial: T) -> T:
        """What `layer` last gave to `remember`, or `initial` for the rows that have no past.

        A state is a tensor or a tuple of tensors, each of a fixed shape with the batch first.
        """
        past = self._pasts.get(layer)
        if past is None:
            return initial

        def choose(start: Tensor, kept: Tensor) -> Tensor:
            if not isinstance(start, Tensor) or start.shape != kept.shape:
                raise ValueError(
                    f"the state is {describe(kept)}, but the initial one {describe(start)}. A "
                    "state keeps its shape. For other rows, use a new KVCache or cache.select."
                )
            fresh = past.lengths.to(kept.device) == 0
            return torch.where(fresh[(...,) + (None,) * (kept.ndim - 1)], start, kept)

        return tree_map(choose, initial, past.state.tensors)

    def remember(self, layer: nn.Module, mask: Tensor | Layout, state: Any) -> None:
        """Keep `state` as what `layer` knows after the chunk with this `mask`."""
        layout = layout_of(mask)

        def own(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (layout.sequences.count,):
                raise ValueError(f"a state must have the batch first, got {describe(tensor)}")
            return tensor.clone()  # It may be a view of a buffer that the caller fills again.

        summary = Summary(tree_map_only(Tensor, own, state))
        self.advance(layer, layout, self.past(layer, layout), summary)

    def once(
        self, layer: nn.Module, compute: Callable[[Tensor, Any], T], context: Tensor, mask: Mask
    ) -> T:
        """`compute(context, mask)` for the first chunk, and the same result for the later ones.

        The result is a tensor or a tuple of them, each with the batch first. Another context is
        refused, except in rows that have no past. Each `layer` has one result.
        """
        self._check_once_a_step((layer, "once"), type(layer).__name__)
        old, now = self._contexts.get(layer), stamp(context, mask)
        if old is not None and old.is_from(now):
            return old.result
        layout = as_layout(mask, context, name="context_mask")
        rows = layout.sequences.to_rows(layout.pack(context.detach())).clone()
        new = Context(None, rows, layout.mask.clone(), now)
        past = self._before_this_step(layout)
        if old is not None:
            new = new.after(old, (past == 0) if self._pasts else None)
        result = compute(context, mask) if new.result is None else new.result
        self._contexts[layer] = Context(result, new.rows, new.mask, now)
        return result

    # For the layers of this package.

    def in_step(self, whole: bool | None) -> bool:
        """Whether a step is under way. If that has not said whether it is `whole`, this does."""
        if self._step is not None and self._step.whole is None:
            self._step.whole = whole
        return self._step is not None

    def past(self, layer: nn.Module | None, layout: Layout) -> Past:
        """What `layer` has seen of the rows of this chunk."""
        _refuse_documents(layout)
        sequences = layout.sequences
        self._check_rows(sequences.count)
        if layer is not None and layer in self._pasts:
            return self._pasts[layer]
        return Past(torch.zeros_like(sequences.lengths))

    def extend(
        self, layer: nn.Module, layout: Layout, past: Past, k: Tensor, v: Tensor, window: int | None
    ) -> Keys:
        """Add a chunk's keys and values to the `past` of `layer`, and return them all."""
        new, keys = layout.sequences, past.state
        if keys is None:
            none = new.count, 0
            keys = Keys(k.new_zeros(*none, *k.shape[1:]), v.new_zeros(*none, *v.shape[1:]))
        keys = keys.extend(k, v, new, past.lengths)
        kept = keys.forget(grown(past.lengths, new), window) if self.forget and window else keys
        self.advance(layer, layout, past, kept)
        return keys

    def advance(
        self, layer: nn.Module, layout: Layout, past: Past, state: State | None = None
    ) -> None:
        """Count a chunk after the `past` of `layer`, and keep its new `state`."""
        self._check_turn(layer, layout, past.turns + 1)
        self._pasts[layer] = Past(grown(past.lengths, layout.sequences), state, past.turns + 1)
        self._device, self._output = layout.sequences.device, layout

    def resize(self, layout: Layout) -> None:
        """Record an output's layout that `output_mask(mask)` cannot tell, as it needs the past."""
        self._output = self.resized = layout

    def _clock(self) -> Tensor:
        """The first layer sees the chunks as the caller gives them."""
        for past in self._pasts.values():
            return past.lengths
        rows = max((len(context.rows) for context in self._contexts.values()), default=0)
        return torch.zeros(rows, dtype=torch.long)

    def _before_this_step(self, layout: Layout) -> Tensor:
        """The clock as it stood before any layer saw this chunk."""
        fresh = self.past(None, layout)
        pasts = self._pasts if self._step is None else self._step.pasts_before
        return (next(iter(pasts.values())) if pasts else fresh).lengths

    def _check_rows(self, rows: int) -> None:
        if self._pasts and self._clock().shape[0] != rows:
            raise ValueError(
                f"the cache holds {len(self._clock())} rows but this batch has {rows}. "
                "Use a new KVCache, or cache.select(rows)."
            )

    def _check_once_a_step(self, key: Any, name: str) -> None:
        if self._step is not None:
            if key in self._step.seen:
                raise ValueError(
                    f"one {name} is used twice in this model, but a cache keeps one past for each "
                    "layer. Use two layers (they may share parameters), or no cache."
                )
            self._step.seen[key] = True

    def _check_turn(self, layer: nn.Module, layout: Layout, turns: int) -> None:
        """Every layer must see every chunk once, so each ends level with the first."""
        if not is_traced() and torch._C._current_graph_task_id() != -1:
            raise ValueError(
                "activation checkpointing would feed this chunk to the cache a second time. "
                "Use either checkpointing or a cache."
            )
        name, step, last = type(layer).__name__, self._step, self._output
        self._check_once_a_step(layer, name)
        leader = next(iter(self._pasts)) if self._pasts else layer
        if leader is layer:
            self.resized = None
            return
        stranger = False
        if layer not in self._pasts:
            other_chunk = last is None or last.sequences.width != layout.sequences.width
            stranger = other_chunk if step is None or not step.whole else self._has_model
        if stranger or self._pasts[leader].turns != turns:
            raise ValueError(
                f"this {name} has not seen the same chunks as the cache. Give each model its own "
                "KVCache, and call each layer once per chunk. If one model holds several stacks, "
                "call them inside `with cache.step():`. Pickle a cache together with its model."
            )
        if (
            last is not None
            and last is self.resized
            and _disagree(last.sequences, layout.sequences)
        ):
            raise ValueError(
                f"this {name}'s mask is not that of the strided layer before it. In chunks, "
                "output_mask(mask) cannot know it: use cache.output_mask."
            )

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._pasts

    def __copy__(self) -> "KVCache":
        """A separate cache for the same model."""
        twin = KVCache()
        vars(twin).update(vars(self), _step=None)
        twin.select(range(len(self._clock())))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        """The layers are keys: they are not copied, but follow a model that has just been."""
        twin = self.__copy__()
        twin._pasts = {memo.get(id(layer), layer): past for layer, past in twin._pasts.items()}
        twin._contexts = {memo.get(id(key), key): each for key, each in twin._contexts.items()}
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_output": None, "resized": None}

    def __repr__(self) -> str:
        return f"KVCache(lengths={self.lengths.tolist()})"


def _disagree(one: Sequences, other: Sequences) -> bool:
    comparable = is_readable(one.lengths) and is_readable(other.lengths)
    return comparable and one.width == other.width and not torch.equal(one.lengths, other.lengths)


def _refuse_documents(layout: Layout) -> None:
    if layout.has_documents:
        raise ValueError(
            "a cache continues one sequence in each row, so it cannot take documents. "
            "Give each sequence its own row, with pad_batch."
        )
