"""torch's attention, on (rows, heads, time, head_dim), called so that each device can take it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskedlayers.core.attention.flash import MOST_ROWS, has_flash
from maskedlayers.core.batch.sequences import widen
from maskedlayers.core.faster import dropout, has_faster_dropout
from maskedlayers.core.runtime.modes import is_traced


class Options(NamedTuple):
    """SDPA's, and a `generator` for its dropout to draw from in place of the global one."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    generator: torch.Generator | None = None


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """`mask` must let every query see some key. `k` and `v` may have fewer heads than `q`."""
    if not q.is_cpu:
        return _on_an_accelerator(q, k, v, mask, options)
    if options.dropout_p and (options.generator is not None or has_faster_dropout(q)):
        return _written_out(q, k, v, mask, options)
    return _fused(q, k, v, mask, options)


def safe_width(width: int) -> int:
    """With a mask, cuDNN's backward pass can give NaN at a width of 64 modulo 128."""
    return width + 16 if width % 128 == 64 else width


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    rate, is_causal, scale, _ = options
    grouped = bool(q.shape[1] != k.shape[1])
    return F.scaled_dot_product_attention(
        q, k, v, mask, rate, is_causal, scale=scale, enable_gqa=grouped
    )


def _written_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    """With dropout, torch's CPU kernel builds every score too."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (widen(q) * (options.scale or q.shape[3] ** -0.5)) @ widen(k).mT
    if options.is_causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    return dropout(scores.softmax(3), options.dropout_p, options.generator).to(v.dtype) @ v


def _on_an_accelerator(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    if options.dropout_p == 1:  # cuDNN refuses to drop every weight.
        return 0 * sdpa(q, k, v, mask, options._replace(dropout_p=0.0))
    if not is_traced() and len(q) > MOST_ROWS:
        parts = [slice(first, first + MOST_ROWS) for first in range(0, len(q), MOST_ROWS)]
        masks = None if mask is None else mask.expand(len(q), -1, -1, -1)
        outs = [sdpa(q[p], k[p], v[p], None if masks is None else masks[p], options) for p in parts]
        return torch.cat(outs)

    # Of the fused kernels only flash takes grouped heads, and the others would pass them on to the
    # quadratic one.
    if (group := q.shape[1] // k.shape[1]) > 1 and not options.is_causal:
        q, mask = _folded(q, mask, group)
        return sdpa(q, k, v, mask, options).unflatten(2, (group, -1)).flatten(1, 2)
    if group > 1 and not has_flash(q):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)

    if mask is not None and mask.requires_grad and not q.requires_grad:
        q = q + mask[..., :0].sum()  # Or else one kernel would read out of bounds.
    # Dropout counts too, as checkpointing may run the first pass without gradients.
    trains = options.dropout_p or q.requires_grad or k.requires_grad or v.requires_grad
    if mask is not None and trains and not is_traced():
        return _at_safe_widths(q, k, v, mask, options)
    return _fused(q, k, v, mask, options)


def _folded(q: Tensor, mask: Tensor | None, group: int) -> tuple[Tensor, Tensor | None]:
    """Each group of heads becomes one head with more queries, so that no key is repeated."""
    if mask is not None and mask.shape[1:3] != (1, 1):
        mask = mask.expand(-1, max(group, mask.shape[1]), q.shape[2], -1)
        mask = mask.unflatten(1, (-1, group)).flatten(2, 3)
    return q.unflatten(1, (-1, group)).flatten(2, 3), mask


def _at_safe_widths(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options) -> Tensor:
    if spare := safe_width(k.shape[2]) - k.shape[2]:
        k, v = F.pad(k, (0, 0, 0, spare)), F.pad(v, (0, 0, 0, spare))
        mask = F.pad(mask, (0, spare), value=False if mask.dtype == torch.bool else -torch.inf)
    if spare := safe_width(q.shape[2]) - q.shape[2]:
        mask = mask if mask.shape[2] == 1 else F.pad(mask, (0, 0, 0, spare), value=True)
        return _fused(F.pad(q, (0, 0, 0, spare)), k, v, mask, options)[:, :, :-spare]
    return _fused(q, k, v, mask, options)
