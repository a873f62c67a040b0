"""One call of a stack or a block. The packed row that it makes is seen only by our own layers."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from maskedlayers.calling import rules
from maskedlayers.calling.base import MaskedLayer, inputs_of
from maskedlayers.calling.parts import mask_keyword_of, unwrap
from maskedlayers.calling.per_token import run_per_token
from maskedlayers.core.batch.layout import Layout, Mask, repack
from maskedlayers.core.batch.pairs import SharedPairs, plain
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.steps import refuse_cache
from maskedlayers.core.checks import check_values
from maskedlayers.core.faster import is_idle
from maskedlayers.core.runtime.internals import (
    are_calls_plain,
    inside_compile,
    is_compiled_in_place,
    with_more_graphs,
)
from maskedlayers.core.runtime.modes import is_eager
from maskedlayers.core.runtime.watchers import watchers_of

_KEEP_THE_SHAPE = "Keep the width and the length: use stride 1 and 'same' or 'causal' padding."
_TAKE_A_CACHE = (
    "Run whole sequences without one. A layer of your own needs a `cache=None` parameter, and must "
    "keep what it needs of the past with cache.remember."
)

Result = Literal["sequences", "scores", "other"]
"""Scores are a number for each token from one of our layers, and so still lie in the packed row.
Any other tensor, such as a loss, can only end a stack."""


class Call:
    """Holds the layouts, the cache and the other inputs, and runs the parts of its `owner`."""

    def __init__(
        self, owner: MaskedLayer, x: Tensor, mask: Mask, cache: KVCache | None, inputs: dict
    ) -> None:
        self.owner, self.cache, self.given = owner, cache, as_layout(mask, x)
        self.layout = self.given.packed()
        # A GPU waits for the host, so we spare our layers a call that would find nothing to do.
        needs_a_step = cache is not None and cache.ledger.step is None
        self.may_skip_calls = is_eager() and are_calls_plain() and not needs_a_step
        self.inputs = self._checked(inputs, owner._running_parts()) if inputs else inputs

    def pack(self, x: Tensor) -> Tensor:
        return repack(x, self.given, self.layout)

    def unpack(self, x: Tensor) -> Tensor:
        return repack(x, self.layout, self.given)

    def __call__(self, x: Tensor, *parts: nn.Module) -> Tensor:
        """A branch: the `parts` in turn on a packed `x`, with the result lined up with `x`."""
        out, after = self._chain(x, parts, may_end=False)
        if after is None:
            raise TypeError(f"a pool ends the time axis: put it after {type(self.owner).__name__}")
        if after is not self.layout:
            out = self._lined_up(out, after)
        if out.shape[2:] != x.shape[2:]:  # It might broadcast.
            raise ValueError(
                f"cannot add tokens of shape {tuple(out.shape[2:])} to tokens of shape "
                f"{tuple(x.shape[2:])}: a branch must keep the shape. {_KEEP_THE_SHAPE}"
            )
        return out

    def through(self, x: Tensor, *parts: nn.Module) -> Tensor:
        """A whole stack: from the caller's `x` to what the caller gets."""
        out, after = self._chain(x := self.pack(x), parts, may_end=True)
        if after is None:
            return out
        if after is self.layout:
            return self.unpack(x.clone() if out is x else out)
        if self.cache is not None:
            self.cache.ledger.resize(after)
        return repack(out, after, after.like(self.given))

    def _chain(
        self, x: Tensor, parts: Sequence[nn.Module], may_end: bool
    ) -> tuple[Tensor, Layout | None]:
        """The output and its layout. Once time has ended there is none."""
        layout: Layout | None = self.layout
        for i, part in enumerate(parts):
            layer = unwrap(part)
            try:
                if layout is None:
                    x = part(x, **self._inputs_for(layer, None))
                elif isinstance(layer, MaskedLayer):
                    x, layout = self._run(part, layer, x, layout, may_end and i + 1 == len(parts))
                elif not is_idle(part):
                    x = run_per_token(part, x, layout)
            except (ValueError, RuntimeError) as error:
                self._explain(error, part, layout)
                raise
        return x, layout

    def _run(
        self, part: nn.Module, layer: MaskedLayer, x: Tensor, layout: Layout, may_end: bool
    ) -> tuple[Tensor, Layout | None]:
        """`part` is `layer`, or a wrapper around it."""
        out, shown = self._call_layer(part, layer, x, layout)
        if layer.ends_time:
            return out, None
        kind = _kind_of_result(layer, out)
        if may_end and kind == "scores":
            return repack(out, shown, shown.outer or shown), None
        if may_end and kind == "other":
            return out, None
        return self._packed_again(layer, out, kind, shown, layout)

    def _call_layer(
        self, part: nn.Module, layer: MaskedLayer, x: Tensor, layout: Layout
    ) -> tuple[Any, Layout]:
        """What it returns, and the layout in which it was shown the tokens."""
        keywords = self._keywords_for(layer, layout)
        if self.may_skip_calls and part is layer and layer._is_bare():
            return layer._about_forward.written(layer, x, layout, **keywords), layout
        shown = _layout_to_show(part, layer, layout)
        keywords = {name: plain(value) for name, value in keywords.items()}
        return _call_part(part, layer, x, layout, shown, keywords), shown

    def _packed_again(
        self, layer: MaskedLayer, out: Tensor, kind: Result, shown: Layout, before: Layout
    ) -> tuple[Tensor, Layout]:
        """A layer's output in the packed row, and its layout: `before`, unless tokens moved."""
        after = layer.output_mask(shown)
        if after is not shown and self.cache is not None:
            after = _after_a_past(self.cache, shown, after)
        if after.outer is None:
            rules.check_output(layer, out, after, per_token=kind != "other")
        if after is before:
            return out, before
        packed = before if after is shown else as_layout(after, out).packed()
        return repack(out, after, packed), packed

    def _keywords_for(self, layer: MaskedLayer, layout: Layout) -> dict[str, Any]:
        keywords = self._inputs_for(layer, layout) if self.inputs else {}
        if self.cache is not None:
            if not layer.takes_cache:
                refuse_cache(type(layer).__name__, _TAKE_A_CACHE)
            keywords["cache"], self.cache.ledger.resized = self.cache, None
        return keywords

    def _lined_up(self, branch: Tensor, after: Layout) -> Tensor:
        """A branch whose tokens have moved, back in their slots."""
        was, now = self.layout.sequences, after.sequences
        changes = now.added_to(-was.lengths)
        message = f"cannot add a branch that changes a sequence's length. {_KEEP_THE_SHAPE}"
        # A compiler drops a check whose result is not used, so this zero is added to the output.
        zero = check_values(changes, changes == 0, message, wait=not was.is_bounded).sum()
        return self.layout.unpack(now.convert(after.pack(branch), was)) + zero.to(branch.dtype)

    def _checked(self, inputs: dict[str, Any], parts: Iterable[nn.Module]) -> dict[str, Any]:
        """The inputs, once it is known that one of the `parts` takes each."""
        inputs = {k: v for k, v in inputs.items() if v is not None or k not in rules.OPTIONAL}
        declared, owner = inputs_of(parts), type(self.owner).__name__
        if "context_mask" in inputs and "context" not in inputs:
            raise TypeError("context_mask was given without a context. Pass context= too.")
        if "context" in inputs and "context" not in declared:
            raise TypeError(
                f"nothing in this {owner} reads a context. Leave it out, or build the decoder's "
                "blocks with cross_attention=CrossAttention(...). One assigned later is not run."
            )
        if unknown := [name for name in inputs if name not in declared]:
            raise TypeError(
                f"nothing in this {owner} takes {unknown[0]}=. Its parts take {list(declared)}. A "
                "layer names its further inputs in per_token, per_pair or per_sequence."
            )
        rules.check_inputs(inputs, declared, self.given.outer or self.given)
        for name, value in inputs.items() if self.may_skip_calls else ():
            if declared[name] == "per_pair" and isinstance(value, Tensor):
                inputs[name] = SharedPairs(value)
        if "context_mask" in inputs and self.cache is None:  # A cache looks at it only once.
            mask, context = inputs["context_mask"], inputs["context"]
            inputs["context_mask"] = as_layout(mask, context, name="context_mask")
        return inputs

    def _inputs_for(self, layer: nn.Module, layout: Layout | None) -> dict[str, Any]:
        if not self.inputs or not isinstance(layer, MaskedLayer):
            return {}
        declared = layer._inputs()
        own = {name: value for name, value in self.inputs.items() if name in declared}
        for name, value in own.items():
            has_time = declared[name] in ("per_token", "per_pair") and value is not None
            if has_time and layout is not self.layout:
                raise ValueError(
                    f"{name} is laid out as the input was, but {type(layer).__name__} stands after "
                    "a layer that moved the tokens. Put it before that layer, or end the stack "
                    f"there and give the next one {name} for the new tokens."
                )
        return own

    def _explain(self, error: Exception, part: nn.Module, layout: Layout | None) -> None:
        """Name the part in its error, and show the user's batch in place of the packed row."""
        if len(error.args) != 1 or not isinstance(message := error.args[0], str):
            return
        if layout is not None and layout.outer is not None:
            ours, theirs = ("{}, {}, ".format(*each.shape) for each in (layout, layout.outer))
            message = message.replace(f"({ours}", f"({theirs}").replace(f"[{ours}", f"[{theirs}")
        name = next((key for key, each in self.owner.named_children() if each is part), "")
        kinds = type(unwrap(part)).__name__, type(self.owner).__name__
        error.args = (message + "\nIn part '{}', the {} of this {}.".format(name, *kinds),)


def _kind_of_result(layer: MaskedLayer, out: Any) -> Result:
    if not isinstance(out, Tensor) or rules.is_sequences(out):
        return "sequences"  # Or else it is no tensor, and is about to be refused.
    return "scores" if layer._packs() and not layer._about_forward.passes_on else "other"


def _layout_to_show(part: nn.Module, layer: MaskedLayer, layout: Layout) -> Layout:
    """The packed row if nobody but one of our layers would see it, and otherwise the batch."""
    if layout.outer is None:
        return layout
    if not layer._packs() or watchers_of(layer):
        return layout.outer
    for wrapper in part.modules():
        if wrapper is layer:
            break
        if watchers_of(wrapper):
            return layout.outer
    if part is layer and not is_compiled_in_place(layer):
        return layout
    # Compiled code that changes the length may pack its output in another way than we would.
    return layout if layer.output_mask(layout) is layout else layout.outer


def _call_part(
    part: nn.Module, layer: MaskedLayer, x: Tensor, layout: Layout, shown: Layout, keywords: dict
) -> Any:
    """Call `part` on `x`, once that has been moved from `layout` to the one that it is `shown`."""
    x = repack(x, layout, shown)
    if shown is layout and not layer._packs():
        x = x.clone()  # A user's code may work in place, and with padding it gets a copy too.
    compiled = inside_compile(part) is not None and is_eager()
    run = with_more_graphs(part.__call__) if compiled else part
    if (keyword := mask_keyword_of(layer)) is None:
        return run(x, shown, **keywords)
    return run(x, **{keyword: shown}, **keywords)


def _after_a_past(cache: KVCache, before: Layout, after: Layout) -> Layout:
    """The layout of a chunk whose length has changed. After a stride, only the cache knows it."""
    if cache.ledger.resized is not None:
        after = cache.ledger.resized.like(before)
    cache.ledger.resize(after)
    return after
