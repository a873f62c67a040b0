"""Finding out, on a few tokens, whether a model's cache holds all that it needs of the past."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from maskedlayers.calling.forwards import is_ours
from maskedlayers.calling.parts import unwrap
from maskedlayers.core.batch.masks import Side, lengths_to_mask
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.runtime.devices import upload
from maskedlayers.core.runtime.hooks import home_of, is_scripted

# Like ours, these packages' modules cannot forget a past without an error.
_TRUSTED = ("torch.", "peft.")
_LENGTH = 12

# Gives each row's last logits for tokens, their mask on the host, and a cache.
Run = Callable[[Tensor, Tensor, KVCache], Tensor]


def is_trusted(module: nn.Module) -> bool:
    if is_scripted(module) or vars(module).keys() & {"forward", "encode"}:
        return False
    bias = vars(module).get("score_bias")  # Only a function is kept there.
    code = type(module), inspect.getattr_static(type(module), "forward"), bias or nn.Module
    return all(is_ours(each) or home_of(each).startswith(_TRUSTED) for each in code)


def probe(model: nn.Module, run: Run, prompts: Tensor, mask: Tensor, longest: int) -> None:
    """Refuse a model whose logits for a short text differ when it comes in two chunks.

    `mask`, that of the prompts, is on the host.
    """
    # A dilated convolution reads nothing that is nearer than its dilation.
    gap = max((m.dilation[0] for m in model.modules() if isinstance(m, nn.Conv1d)), default=0)
    length, name = min(_LENGTH + gap, longest), type(unwrap(model)).__name__
    if length < 2:
        return
    # A prompt's own id alternates with a neighbour, which is sure to be in the vocabulary.
    own = prompts.cpu().gather(1, mask.int().argmax(1, keepdim=True))
    text = torch.where((length - torch.arange(length)) % 2 == 1, own, (own - 1).abs())
    whole = partial(run, upload(text, prompts.device), torch.ones_like(text, dtype=torch.bool))
    expected, cache = whole(KVCache()), KVCache()
    for chunk, real in _chunks(text, mask):
        chunked = run(upload(chunk, prompts.device), real, cache)

    if _agree(chunked, expected, model):
        return
    if not _agree(whole(KVCache()), expected, model):
        raise ValueError(
            f"{name} is random in evaluation mode. Give F.dropout training=self.training."
        )
    raise ValueError(
        f"{name} forgets the past, or reads the padding: its logits change when a text is fed in "
        "two chunks. Pass the mask and `cache=cache` to every layer that reads earlier tokens, and "
        "take positions from cache.positions(mask). testing.check_cache names the layer."
    )


def _chunks(text: Tensor, prompt_mask: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Two chunks, which are uneven and padded on the prompts' side if those are padded."""
    rows, length = text.shape
    uneven = length > 2 and not prompt_mask.all()
    side: Side = "left" if prompt_mask[:, -1].all() else "right"
    cut = length - 2 + torch.arange(rows) % 2 if uneven else torch.full((rows,), length - 1)
    early = lengths_to_mask(cut, length)
    for part, width in ((early, length - 1), (~early, 2 if uneven else 1)):
        mask = lengths_to_mask(part.sum(1), width, side=side)
        yield text.new_zeros(rows, width).masked_scatter(mask, text[part]), mask


def _agree(found: Tensor, expected: Tensor, model: nn.Module) -> bool:
    """Whether they differ by rounding alone, against the spread of the logits that matter."""
    share = _rounding(expected, model)
    found, expected = found.float(), expected.float()
    usable = expected > expected.amax(1, keepdim=True) - 1000  # The others are bans.
    error = (found - expected).where(usable, torch.nan).square().nanmean(1)
    expected = expected.where(usable, torch.nan)
    spread = (expected - expected.nanmean(1, keepdim=True)).square().nanmean(1)
    return not (error > share**2 * spread + 1e-12).any()


def _rounding(logits: Tensor, model: nn.Module) -> float:
    """How much a model that is right may differ, as a share of its logits' spread."""
    if any(type(part).__module__.startswith("torch.ao.") for part in model.modules()):
        return 0.2  # A dynamic quantizer's scale depends on the chunk.
    dtypes = {torch.float32, logits.dtype}
    dtypes |= {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if torch.is_autocast_enabled(logits.device.type):
        dtypes.add(torch.get_autocast_dtype(logits.device.type))
    least = 0 if logits.is_cpu else 0.01  # An accelerator may multiply float32 more coarsely.
    return max(least, *(torch.finfo(dtype).eps ** 0.5 for dtype in dtypes))
