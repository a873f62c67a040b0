"""The cache as its owner sees it."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import layout_of
from maskedlayers.core.cache.contexts import Context
from maskedlayers.core.cache.ledger import Ledger
from maskedlayers.core.cache.states import Past, Summary
from maskedlayers.core.cache.steps import Scope, Step
from maskedlayers.core.checks import check_tokens, describe
from maskedlayers.core.runtime.devices import upload
from maskedlayers.core.runtime.internals import pytree

T = TypeVar("T")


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
        self.forget, self.ledger = forget, Ledger()

    @property
    def lengths(self) -> Tensor:
        """The real tokens so far in each row, (batch,). Empty before the first chunk."""
        return upload(self.ledger.lengths, self.ledger.device).clone()

    @property
    def output_mask(self) -> Tensor:
        """Which outputs of the last chunk are real. After a stride, that depends on the past."""
        if self.ledger.output is None:
            raise ValueError("there is no last chunk: read output_mask right after a call")
        return self.ledger.output.by_row().mask

    def positions(self, mask: Tensor | Layout) -> Tensor:
        """`token_positions` for a new chunk, counting on from each row's past.

        The past is that of the first layer that keeps one, so a step that changes the length
        between the two is refused. Outside a `step`, call this before any layer has seen the chunk.
        """
        layout = layout_of(mask)
        before = self.ledger.lengths_before(layout)
        if self.ledger.step is not None:
            self.ledger.step.counts.append(layout.sequences.added_to(before))
            self.ledger.check_counts()
        return layout.unpack(layout.sequences.continued(before)).clone()

    def select(self, rows: Tensor | Sequence[int]) -> None:
        """Keep these rows, in this order: indices, which may repeat, or one bool for each row."""
        everyone = torch.arange(len(self.ledger.lengths), device="cpu")
        try:
            index = everyone[rows.cpu() if isinstance(rows, Tensor) else rows,]
        except IndexError as error:
            raise ValueError(
                f"cannot select {rows} from the cache's {len(everyone)} rows"
            ) from error
        if index.ndim != 1:
            raise ValueError(f"rows must be a list or a 1-D tensor, got {describe(rows)}")
        uploaded = upload(index, self.ledger.device)
        self._map(
            lambda each: each.index_select(0, index if each.is_cpu else uploaded.to(each.device))
        )
        self.ledger.output = self.ledger.resized = None

    def detach_(self) -> Self:
        """Keep every state and drop its graph, so that the next backward pass stops here."""
        self._map(Tensor.detach)
        return self

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        """Change every tensor. One that layers share is changed once, and stays shared."""
        ledger = self.ledger
        contexts = {layer: each._replace(given=None) for layer, each in ledger.contexts.items()}
        leaves = pytree.tree_leaves(held := (ledger.pasts, contexts))
        distinct = {id(each): each for each in leaves if isinstance(each, Tensor)}
        changed = {key: change(each) for key, each in distinct.items()}
        ledger.pasts, ledger.contexts = pytree.tree_map(lambda x: changed.get(id(x), x), held)

    def truncate(self, lengths: Tensor | Sequence[int] | int) -> None:
        """Go back to earlier lengths: one for each row, or one for all. 0 starts a row afresh."""
        ledger = self.ledger
        now, lengths = ledger.lengths.cpu(), torch.as_tensor(lengths).cpu()
        if lengths.shape == (0,):  # What `lengths` was before the first chunk.
            lengths = torch.zeros_like(now)
        check_tokens(lengths.reshape(1, -1), "lengths")
        if lengths.shape not in ((), now.shape) or ((lengths > now) | (lengths < 0)).any():
            raise ValueError(
                f"cannot truncate rows of lengths {now.tolist()} to {lengths.tolist()}. "
                "Give one length, or one for each row, from 0 to the present ones."
            )
        lengths = lengths.long().expand_as(now)
        ledger.pasts = {k: _truncated(k, past, now, lengths) for k, past in ledger.pasts.items()}
        if (lengths == 0).any():  # Those rows may get another context.
            ledger.contexts = {k: Context(None, c.rows, c.mask) for k, c in ledger.contexts.items()}

    def step(self) -> AbstractContextManager[None]:
        """Mark one call of a whole model. If the `with` block raises, the cache stays as it was.

        Every `MaskedLayer` does this itself. A plain `nn.Module` needs it to hold several stacks.
        """
        return Step(self.ledger, whole=True)

    @staticmethod
    def paused() -> AbstractContextManager[None]:
        """Within this `with` block, a layer may run without the cache although a step is under way.

        That is otherwise refused. Use it for a layer whose input is not the chunk, as on constants
        or in a hook, or whose past you keep yourself. A call with a cache turns the rule on again.
        """
        return Scope()

    def recall(self, layer: nn.Module, initial: T) -> T:
        """What `layer` last gave to `remember`, or `initial` for the rows that have no past.

        A state is a tensor or a tuple of tensors, each of a fixed shape with the batch first.
        """
        past = self.ledger.pasts.get(layer)
        if past is None:
            return initial

        def choose(start: Tensor, kept: Tensor) -> Tensor:
            if not isinstance(start, Tensor) or start.shape != kept.shape:
                raise ValueError(
                    f"the state is {describe(kept)}, but the initial one {describe(start)}. A "
                    "state keeps its shape. For other rows, use a new KVCache or cache.select."
                )
            fresh = upload(past.lengths == 0, kept.device)
            return torch.where(fresh[(...,) + (None,) * (kept.ndim - 1)], start, kept)

        return pytree.tree_map(choose, initial, past.state.tensors)

    def remember(self, layer: nn.Module, mask: Tensor | Layout, state: Any) -> None:
        """Keep a copy of `state` as what `layer` knows after the chunk with this `mask`."""
        layout = layout_of(mask)

        def own(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (layout.sequences.count,):
                raise ValueError(f"a state must have the batch first, got {describe(tensor)}")
            return tensor.clone()  # It may be a view of a buffer that the caller fills again.

        summary = Summary(pytree.tree_map_only(Tensor, own, state))
        self.ledger.advance(layer, layout, self.ledger.past(layer, layout), summary)

    def once(
        self, layer: nn.Module, compute: Callable[[Tensor, Any], T], context: Tensor, mask: Mask
    ) -> T:
        """`compute(context, mask)` for the first chunk, and the same result for the later ones.

        The result is a tensor or a tuple of them, each with the batch first. Another context is
        refused, except in rows that have no past. Each `layer` has one result.
        """
        return self.ledger.once(layer, compute, context, mask)

    def __copy__(self) -> "KVCache":
        """A separate cache for the same model."""
        twin = KVCache(self.forget)
        twin.ledger = copy.copy(self.ledger)
        twin._map(Tensor.clone)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        """The layers are keys: they are not copied, but follow a model that has just been."""
        ledger = (twin := self.__copy__()).ledger
        ledger.pasts = {memo.get(id(key), key): each for key, each in ledger.pasts.items()}
        ledger.contexts = {memo.get(id(key), key): each for key, each in ledger.contexts.items()}
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "ledger" not in state:  # It was pickled by 0.2.0, and held these itself.
            state["ledger"] = Ledger()
            for name in ("pasts", "contexts", "has_model", "device"):
                setattr(state["ledger"], name, state.pop(f"_{name}"))
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"KVCache(lengths={self.lengths.tolist()})"


def _truncated(layer: nn.Module, past: Past, now: Tensor, wanted: Tensor) -> Past:
    """A layer's past, when the cache's lengths go back from `now` to `wanted`."""
    before = past.lengths.cpu()  # After a stride, a layer has seen fewer tokens than the first.
    after = torch.where(wanted == now, before, wanted.minimum(before))
    in_step = ((before == now) | (wanted == now) | (wanted == 0)).all()
    state = past.state and past.state.truncate(before, after)
    if not in_step or (state is None and past.state is not None):
        raise ValueError(
            f"a {type(layer).__name__} no longer knows its state at lengths {wanted.tolist()}. "
            "Truncate a row to 0 or leave it as it is; to go back to a point, keep a "
            "copy.copy(cache) from there."
        )
    return Past(after, state, past.turns)
