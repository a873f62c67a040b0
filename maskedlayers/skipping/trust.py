"""Which parts of a layer are known to treat each token alone, and so may be given a packed row."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod

from maskedlayers.calling.parts import is_per_token
from maskedlayers.core.runtime.hooks import home_of, is_patched, kind_of, parts_of
from maskedlayers.core.runtime.internals import inside_compile, is_compiled_in_place
from maskedlayers.core.runtime.watchers import split_by, watchers_of
from maskedlayers.skipping.habits import Obstacle

FOREIGN = "foreign part"
"""The kind of obstacle that may mix tokens, and so may read what the layers before it skipped."""

# The files whose modules all treat each token alone.
# Of peft's adapters, these have been tested.
_FILES = {
    "transformers": "activations pytorch_utils",
    "bitsandbytes.nn": "modules",
    "liger_kernel.transformers": "geglu layer_norm rms_norm swiglu",
    "peft.tuners": "adalora.layer boft.layer fourierft.layer hra.layer ia3.layer ln_tuning.layer "
    "loha.layer lokr.layer lora.bnb lora.dora lora.layer oft.layer vera.layer",
    "peft.utils": "other",
}
_PER_TOKEN_FILES = {f"{at}.{name}" for at, names in _FILES.items() for name in names.split()}
# transformers writes these anew in each model's file.
_PER_TOKEN_ENDINGS = ("RMSNorm.forward", "LayerNorm.forward", "MLP.forward")


def own_parts(layer: nn.Module) -> tuple[str, ...]:
    """The names of the model's own code in a layer. The self-check is about to vouch for that."""
    homes = {home_of(kind) for kind in type(layer).__mro__ if kind is not nn.Module}
    forwards = (type(part).forward for part in parts_of(layer))
    own = (f for f in forwards if home_of(f) in homes or home_of(f).startswith("transformers"))
    return tuple(map(_name_of, own))


def own_forwards(layer: nn.Module) -> set[str]:
    """Where each `forward` of the layer's classes was written, which a later patch would change.

    It is a set, since transformers wraps `forward` once more for each subclass, such as FSDP's.
    """
    forwards = (vars(kind).get("forward") for kind in type(layer).__mro__ if kind is not nn.Module)
    places = (_place_of(forward) for forward in forwards if forward is not None)
    return {place for place in places if not place.startswith("maskedlayers.")}


def _place_of(forward: Any) -> str:
    """Unlike its name, a wrapper cannot take this over."""
    if not isinstance(forward, FunctionType):
        return type(forward).__qualname__
    return f"{forward.__globals__.get('__name__')}.{forward.__code__.co_qualname}"


def obstacles_in(layer: Any) -> Iterator[Obstacle]:
    """Those in a changed layer's class, and among its parts."""
    if own_forwards(layer) != layer._checked_forwards:
        fix = "To have the patch checked, undo the change and call skip_padding again."
        yield Obstacle(FOREIGN, "has had its class patched since it was checked", fix, layer)
    checked = list(layer._checked_parts)
    for part in parts_of(layer):
        if is_compiled_in_place(part) or inside_compile(part) is not None:
            yield Obstacle("compiled", "is compiled", part=part, is_quiet=True)
            continue
        if (code := _name_of(type(part).forward)) in checked:
            checked.remove(code)  # So a second attention, which was added later, is not trusted.
        elif _quantizes_by_batch(part):
            cause = "is quantized in a way that depends on all the slots, padding included"
            yield Obstacle("quantized", cause, part=part)
        elif not _is_per_token(part):
            fix = "It might read the padding of the layers before it, so those compute theirs too."
            yield Obstacle(FOREIGN, "is not known to treat each token alone", fix, part)
        yield from (_watched(part, each) for each in watchers_of(part) if not _is_ligers(each))
        if is_patched(part):
            yield _replaced(part)


def split_in(layer: nn.Module) -> Obstacle | None:
    """A part that splits the batch or time, which explains why a layer is given fewer slots."""
    every = (_watched(part, each) for part in parts_of(layer) for each in watchers_of(part))
    return next((obstacle for obstacle in every if obstacle.kind == "split"), None)


def _name_of(forward: Any) -> str:
    """Its full name. A patch does not get transformers' name by wrapping its function."""
    home, writer = home_of(forward), getattr(forward, "__globals__", {}).get("__name__", "")
    if home.startswith("transformers.") and not writer.startswith(("transformers.", "torch.")):
        home = writer
    return f"{home}.{getattr(forward, '__qualname__', '')}"


def _is_per_token(part: nn.Module) -> bool:
    """Of its own `forward`. Each child is asked in turn."""
    kind = kind_of(part)
    if home_of(kind).startswith("torch.nn."):
        return kind in (nn.Module, nn.Sequential) or is_per_token(part)
    variants = vars(part).get("lora_variant", {}).values()  # One of LoRA's averages its input.
    if any(type(variant).__name__ != "DoraLinearVariant" for variant in variants):
        return False
    name = _name_of(kind.forward)
    is_norm_or_mlp = name.startswith("transformers.") and name.endswith(_PER_TOKEN_ENDINGS)
    return is_norm_or_mlp or home_of(kind.forward) in _PER_TOKEN_FILES


def _is_ligers(forward: Any) -> bool:
    return home_of(forward).startswith("liger_kernel.") and home_of(forward) in _PER_TOKEN_FILES


def _quantizes_by_batch(part: nn.Module) -> bool:
    """`quantize_dynamic` takes one scale from the batch, and LLM.int8 its outlier features."""
    if home_of(kind_of(part)).startswith("bitsandbytes."):
        return bool(getattr(getattr(part, "state", None), "threshold", 0))
    return home_of(type(part)).startswith("torch.ao.")


def _replaced(part: nn.Module) -> Obstacle:
    fix = "Offloading and kernelize do that."
    return Obstacle("forward", "has had its forward replaced", fix, part)


def _watched(part: nn.Module, hook: Any) -> Obstacle:
    """For a hook, or for an assigned `forward`."""
    if split_by(hook) == "slots":
        fix = "Split only the features, as the default column-wise and row-wise styles do."
        return Obstacle("split", "splits the batch or time among the ranks", fix, part)
    if hook is vars(part).get("forward"):
        return _replaced(part)
    if isinstance(hook, BasePruningMethod):
        return Obstacle("pruning", "has a hook for pruning", "prune.remove takes it off.", part)
    if "adapter_names" in getattr(hook, "keywords", ()):
        fix = "Give each adapter a batch of its own."
        return Obstacle("adapter_names", "is given adapter_names=, one for each row", fix, part)
    fix = "Remove the hook, or put it on the whole layer."
    return Obstacle("hook", "has a hook, which must see the padded batch", fix, part)
