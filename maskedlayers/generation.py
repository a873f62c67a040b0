"""Batched generation with a cache, from prompts padded in any way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.cache import KVCache
from maskedlayers.checks import check_sizes, check_tokens, describe
from maskedlayers.layers.positions import LearnedPositions, LengthLimit
from maskedlayers.masks import as_mask
from maskedlayers.runner import Runner
from maskedlayers.sampling import Sampler

EditLogits = Callable[[Tensor, Tensor, Tensor], Tensor]


def generate(
    model: nn.Module,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    eos_token_id: int | Sequence[int] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
    edit_logits: EditLogits | None = None,
    cache: KVCache | None = None,
) -> tuple[Tensor, Tensor]:
    """Continue each prompt. Returns only the new tokens, right-padded with 0, and their mask.

    Decoding is greedy unless a temperature above 0, `top_k` or `top_p` is given, and temperature 0
    is always greedy. Dropout and gradients are off while the model runs.

    Args:
        model: called as `model(tokens, mask, cache=cache)`, for (batch, time, vocab_size) logits.
        eos_token_id: one or several ids that end a row. The end token is real.
        edit_logits: `(logits, tokens, mask) -> logits`, called before each choice with the whole
            batch's (batch, vocab_size) logits, and this call's prompts and new tokens so far.
        cache: continue from this past. It ends up holding the prompts and every new token.

    >>> from maskedlayers import pad_batch
    >>> from maskedlayers.models import GPT
    >>> model = GPT(100, 16, num_heads=2, num_layers=1)
    >>> new_tokens, new_mask = generate(model, *pad_batch([[1, 2, 3], [4]]), max_new_tokens=5)
    >>> new_tokens.shape
    torch.Size([2, 5])
    """
    steps = list(
        stream(
            model,
            tokens,
            mask,
            max_new_tokens=max_new_tokens,
            eos_token_id=eos_token_id,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            generator=generator,
            edit_logits=edit_logits,
            cache=cache,
        )
    )
    if not steps:
        return tokens[:, :0].long(), tokens[:, :0].bool()
    new_tokens, new_mask = zip(*steps, strict=True)
    return torch.stack(new_tokens, dim=1), torch.stack(new_mask, dim=1)


def stream(
    model: nn.Module,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    eos_token_id: int | Sequence[int] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
    edit_logits: EditLogits | None = None,
    cache: KVCache | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """`generate`, a step at a time: yields each row's token and whether it is real, both (batch,).

    Between steps, gradient mode and the model's mode are the caller's, and `cache` holds exactly
    the prompts and the tokens yielded, so the loop may be left at any point.

    >>> from maskedlayers.models import GPT
    >>> model = GPT(100, 16, num_heads=2, num_layers=1)
    >>> [real.item() for token, real in stream(model, torch.tensor([[1]]), max_new_tokens=2)]
    [True, True]
    """
    check_tokens(tokens)
    mask = as_mask(mask, tokens)
    check_sizes(0, max_new_tokens=max_new_tokens)
    _check_room(model, mask, cache, max_new_tokens)
    sampler = Sampler(temperature, top_k, top_p, generator)
    ends = _end_ids(eos_token_id).to(tokens.device)
    return _steps(Runner(model, cache), tokens, mask, max_new_tokens, ends, sampler, edit_logits)


def _steps(
    run: Runner,
    tokens: Tensor,
    mask: Tensor,
    count: int,
    ends: Tensor,
    sampler: Sampler,
    edit_logits: EditLogits | None,
) -> Iterator[tuple[Tensor, Tensor]]:
    alive = mask.any(1)
    if not alive.any() or (count == 0 and not run.shared):
        return
    logits = run(tokens, mask)
    for remaining in reversed(range(count)):
        with torch.no_grad():
            if edit_logits is not None:
                logits = _edited(edit_logits, logits, tokens, mask)
            token = alive.new_zeros(len(alive), dtype=torch.long)
            token[alive] = sampler(logits[alive])
        real, alive = alive, alive & ~torch.isin(token, ends)
        tokens, mask = torch.cat([tokens, token[:, None]], 1), torch.cat([mask, real[:, None]], 1)

        if run.shared:  # The caller's cache takes every token, before the caller can stop us.
            logits = run(token[:, None], real[:, None])
        yield token.clone(), real.clone()
        if not remaining or not alive.any():
            return
        if not run.shared:
            logits = run(token[:, None], alive[:, None])


def _edited(edit_logits: EditLogits, logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    edited = edit_logits(logits, tokens, mask)
    if not isinstance(edited, Tensor) or edited.shape != logits.shape:
        raise TypeError(f"edit_logits must return {describe(logits)}, got {describe(edited)}")
    return edited


def _end_ids(eos_token_id: Any) -> Tensor:
    ids = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
    ends = [] if ids is None else list(ids) if isinstance(ids, Iterable) else [ids]
    for end in ends:
        check_sizes(0, eos_token_id=end)
    return torch.tensor([int(end) for end in ends], dtype=torch.long)


def _check_room(model: nn.Module, mask: Tensor, cache: KVCache | None, count: int) -> None:
    if not isinstance(cache, KVCache | None):
        raise TypeError(f"cache must be a maskedlayers.KVCache, got {describe(cache)}")
    if empty := (~mask.any(1)).nonzero().flatten().tolist():
        raise ValueError(f"the prompts in rows {empty} are empty. Give each at least one token.")
    limits = [
        m.max_length for m in model.modules() if isinstance(m, LearnedPositions | LengthLimit)
    ]
    if isinstance(stated := getattr(model, "max_length", None), int):
        limits.append(stated)
    positions = (KVCache() if cache is None else cache).positions(mask)
    longest = int(positions.max()) + 1 if positions.numel() else 0
    if limits and longest + count > min(limits):
        raise ValueError(
            f"{longest} tokens so far and max_new_tokens={count} make {longest + count}, more than "
            f"the model's max_length={min(limits)}. Shorten the prompt, or ask for fewer tokens."
        )
