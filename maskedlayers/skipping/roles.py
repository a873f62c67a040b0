"""What each changed module does in place of its own `forward`, which it is handed and still calls.

A `model` notes what it was asked for. A `stack`, which is a model that holds layers, also gives
them a `Packing`. Each `layer` then runs on one row of tokens, and so does the vocabulary's `head`.
Whatever cannot be made cheaper runs as before.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.core.faster import faster_forms, has_faster_product
from maskedlayers.core.runtime.hooks import home_of, is_hooked
from maskedlayers.core.runtime.internals import pytree
from maskedlayers.core.runtime.modes import can_wait_for, is_eager
from maskedlayers.skipping.packing import PackedCache, PackedMask, Packing

Names = tuple[str, ...]
"""Those of a `forward`'s parameters."""

# A packing travels in the layers' keywords, which checkpointing keeps for its second pass.
_KEYWORD = "maskedlayers_packing"
_POSITIONS = ("position_ids", "position_embeddings")


@dataclass
class Request:
    """What a model was asked for, together with the models around it."""

    may_skip: bool = True
    mask: Tensor | None = None
    marked: list[Tensor] = field(default_factory=list)
    packings: list[Packing] = field(default_factory=list)
    """Those of the stacks that have run for it."""


_request: ContextVar[Request | None] = ContextVar("request", default=None)


@contextmanager
def serving(request: Request) -> Iterator[Request]:
    outer, token = _request.get(), _request.set(request)
    try:
        yield request
    finally:
        _request.reset(token)
    if outer is not None:
        outer.packings += request.packings


def model(forward: Callable, names: Names, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_eager():
        return forward(module, *args, **kwargs)
    given = dict(zip(names, args, strict=False)) | kwargs
    with serving(_read_request(module, given)) as request:
        packs = module._padding_role == "stack" and module.config._attn_implementation == "sdpa"
        if packs and (mask := request.mask) is not None and can_wait_for(mask):
            # Labels for whole sequences mark no slot. If they happen to fit, a few more are kept.
            marked = [marks for marks in request.marked if marks.numel() == mask.numel()]
            kwargs[_KEYWORD] = packing = Packing(mask, marked)
            request.packings.append(packing)
        return forward(module, *args, **kwargs)


stack = model


def layer(forward: Callable, names: Names, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    packing = kwargs.pop(_KEYWORD, None)
    given = dict(zip(names, args, strict=False)) | kwargs
    if packing is None or not is_eager() or not _can_pack(module, names, given, packing):
        return forward(module, *args, **kwargs)

    x = given[names[0]]
    given = {name: _packed(name, value, packing) for name, value in given.items()}
    given[names[0]] = row = packing.gather(x)
    with faster_forms(has_faster_product(row)):
        out = forward(module, **given)
    packing.layers.append(module)
    if isinstance(out, Tensor):
        return packing.scatter(out, x)
    if _has_tensor(out[1:]):
        raise TypeError(f"a {type(module).__name__} returns more than its hidden states")
    return packing.scatter(out[0], x), *out[1:]


def head(forward: Callable, names: Names, module: Any, /, input: Tensor) -> Tensor:
    if (packing := _packing_behind(input)) is None:
        return forward(module, input)
    with faster_forms(has_faster_product(input)):
        return packing.layout.unpack(forward(module, packing.layout.pack(input)))


def language_loss(own: Callable, logits: Tensor, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
    """transformers' `own` next-token loss, without its softmax over the slots that were skipped."""
    if (packing := _packing_behind(logits)) is not None:
        if (shifted := kwargs.get("shift_labels")) is None:
            shifted = F.pad(labels[..., 1:], (0, 1), value=kwargs.get("ignore_index", -100))
        shifted = shifted.to(logits.device).reshape(logits.shape[:2])
        logits, kwargs["shift_labels"] = packing.gather(logits), packing.gather(shifted)
    return own(logits, labels, *args, **kwargs)


def _packing_behind(x: Tensor) -> Packing | None:
    """That of the one stack which this thread's request has run, if it packed all of `x`."""
    request = _request.get() if is_eager() else None
    if request is None or len(request.packings) != 1:
        return None
    (packing,) = request.packings
    return packing if packing.layers and packing.fits(x) else None


def _read_request(module: Any, given: dict[str, Any]) -> Request:
    outer = _request.get() or Request()
    labels = [given.get("labels"), given.get("shift_labels")]
    marked = [each != -100 for each in labels if isinstance(each, Tensor)]
    keep = given.get("logits_to_keep")  # With it, labels no longer line up with the slots.
    chooses_logits = isinstance(keep, Tensor) or (keep and marked)
    if not outer.may_skip or chooses_logits or _needs_every_slot(module.config, given):
        return Request(may_skip=False)
    # A decoder's classifier finds each row's last token by its id, whatever the mask says.
    ids, pad = given.get("input_ids"), getattr(module.config, "pad_token_id", None)
    if hasattr(module, "score") and isinstance(ids, Tensor) and pad is not None:
        marked.append((ids != pad).flip(-1).cumsum(-1).flip(-1) * (ids != pad) == 1)
    mask = given.get("attention_mask")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        mask = outer.mask  # A multimodal model builds its text model's 4-D masks itself.
    return Request(mask=mask, marked=outer.marked + marked)


def _needs_every_slot(config: Any, given: dict[str, Any]) -> bool:
    for name in ("output_attentions", "output_router_logits"):
        if getattr(config, name, False) if given.get(name) is None else given[name]:
            return True
    caches = filter(_is_cache, given.values())
    return any(not _is_plain_cache(cache) or cache.get_seq_length() for cache in caches)


def _can_pack(module: nn.Module, names: Names, given: dict[str, Any], packing: Packing) -> bool:
    x, mask = given.get(names[0]), given.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.dtype != torch.bool:
        return False
    if not isinstance(x, Tensor) or not packing.fits(x) or mask.shape[3] != x.shape[1]:
        return False
    others = [given.get(name) for name in names[1:] if name not in ("attention_mask", *_POSITIONS)]
    if _has_tensor(others) or not all(map(_is_plain_cache, filter(_is_cache, given.values()))):
        return False
    if getattr(module, "chunk_size_feed_forward", 0):  # It must divide the number of tokens.
        return False
    parts = (part for part in module.modules() if part is not module)
    return all(_is_known(part, module) for part in parts) and packing.layout.index is not None


def _is_known(part: nn.Module, module: nn.Module) -> bool:
    """Whether this part of a layer treats each token alone, or was there for the check."""
    home = home_of(type(part))
    is_adapter = home.startswith("peft.") and ("base_layer" in part._modules or not part._modules)
    checked = home.startswith(("torch.nn.", "transformers")) or home == home_of(type(module))
    return (checked or is_adapter or isinstance(part, nn.Linear)) and not is_hooked(part)


def _packed(name: str, value: Any, packing: Packing) -> Any:
    if name == "attention_mask":
        return PackedMask(packing, value)
    if name in _POSITIONS:
        return pytree.tree_map_only(Tensor, packing.gather, value)
    return PackedCache(packing, value) if _is_cache(value) else value


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(value, _is_cache))


def _is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def _is_plain_cache(cache: Any) -> bool:
    from transformers import DynamicCache

    return type(cache) is DynamicCache
