"""`generate` and `stream`: the checks of a request, and the loop that picks one token at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.core.batch.collating import pad_batch
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.batch.masks import as_mask
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.cache.ledger import Undo
from maskedlayers.core.checks import check_sizes, check_tokens, describe
from maskedlayers.generation.beams import beam_search
from maskedlayers.generation.choosing import EditLogits, Editor, Generators, Sampler, refuse_row
from maskedlayers.generation.decoder import Decoder, evaluating


def generate(
    model: nn.Module,
    tokens: Tensor,
    mask: Mask = None,
    *,
    max_new_tokens: int,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int = 0,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: Generators = None,
    num_beams: int = 1,
    length_penalty: float = 1.0,
    repetition_penalty: float = 1.0,
    edit_logits: EditLogits | None = None,
    cache: KVCache | None = None,
    context: Tensor | None = None,
    context_mask: Mask = None,
) -> tuple[Tensor, Tensor]:
    """Continue each prompt. Returns only the new tokens, right-padded, and their mask.

    Decoding is greedy unless a temperature above 0, `top_k`, `top_p` or `num_beams` is given, and
    temperature 0 is always greedy. Dropout and gradients are off while the model runs.

    Args:
        model: called as `model(tokens, mask, cache=cache)`, for (batch, time, vocab_size) logits.
        eos_token_id: one or several ids that end a row. The end token is real.
        generator: one for the batch, or one for each row, whose sample then ignores the others.
        length_penalty: a finished beam's log-probability is divided by its length to this power.
        repetition_penalty: above 1, makes the real tokens of this call less likely to recur.
        edit_logits: `(logits, tokens, mask) -> logits`, called before each choice with the whole
            batch's (batch, vocab_size) logits, and this call's prompts and new tokens so far.
        cache: continue from this past. It ends up holding the prompts and every new token, or, if
            the call fails, what it held before.
        context: with `context_mask`, what the model attends to: a row for each prompt.

    >>> from maskedlayers.models import GPT
    >>> model = GPT(100, 16, num_heads=2, num_layers=1)
    >>> new_tokens, new_mask = generate(model, *pad_batch([[1, 2, 3], [4]]), max_new_tokens=5)
    >>> new_tokens.shape
    torch.Size([2, 5])
    """
    tokens, mask = _prompts(tokens, mask, max_new_tokens, pad_token_id)
    ends, editor = _end_ids(eos_token_id), Editor(tokens, mask, repetition_penalty, edit_logits)
    sampler = Sampler(temperature, top_k, top_p, generator, tokens)
    check_sizes(num_beams=num_beams)
    if num_beams > 1 and not sampler.greedy:
        raise ValueError("beam search does not sample: leave out temperature, top_k and top_p")
    if not -torch.inf < length_penalty < torch.inf:
        raise ValueError(f"length_penalty must be finite, got {length_penalty}")
    decoder = Decoder(model, tokens, mask, max_new_tokens, cache, context, context_mask)

    with evaluating(model), torch.no_grad(), Undo(decoder.cache):
        if num_beams > 1:
            rows = beam_search(decoder, editor, max_new_tokens, ends, num_beams, length_penalty)
        else:
            steps = list(_steps(decoder, editor, sampler, max_new_tokens, ends))
            rows = [[step[i] for step in steps if step[i] is not None] for i in range(len(tokens))]
    new_tokens, new_mask = pad_batch(rows, value=pad_token_id)
    return new_tokens.to(tokens.device), new_mask.to(tokens.device)


def stream(
    model: nn.Module,
    tokens: Tensor,
    mask: Mask = None,
    *,
    max_new_tokens: int,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int = 0,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: Generators = None,
    repetition_penalty: float = 1.0,
    edit_logits: EditLogits | None = None,
    cache: KVCache | None = None,
    context: Tensor | None = None,
    context_mask: Mask = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """`generate`, a step at a time: yields each row's token and whether it is real, both (batch,).

    Between steps, gradient mode and the model's mode are the caller's, and `cache` holds exactly
    the prompts and the tokens yielded, so the loop may be left at any point. It has no beams, as
    those take tokens back.

    >>> from maskedlayers.models import GPT
    >>> model = GPT(100, 16, num_heads=2, num_layers=1)
    >>> [real.item() for token, real in stream(model, torch.tensor([[1]]), max_new_tokens=2)]
    [True, True]
    """
    tokens, mask = _prompts(tokens, mask, max_new_tokens, pad_token_id)
    ends, editor = _end_ids(eos_token_id), Editor(tokens, mask, repetition_penalty, edit_logits)
    sampler = Sampler(temperature, top_k, top_p, generator, tokens)
    decoder = Decoder(model, tokens, mask, max_new_tokens, cache, context, context_mask)

    def yields(steps: Iterator[list]) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            with evaluating(model), torch.no_grad(), Undo(decoder.cache):
                step = next(steps, None)
            if step is None:
                return
            ids = tokens.new_tensor([pad_token_id if each is None else each for each in step])
            yield ids, mask.new_tensor([each is not None for each in step])

    return yields(_steps(decoder, editor, sampler, max_new_tokens, ends))


def _steps(
    decoder: Decoder, editor: Editor, sampler: Sampler, count: int, ends: set[int]
) -> Iterator[list]:
    """Each step's ids, with None for the rows that have ended."""
    alive = [True] * len(decoder.tokens)
    if not alive or (count == 0 and not decoder.shared):
        return
    logits = decoder.start()
    for remaining in reversed(range(count)):
        token = sampler(editor(logits), alive)
        ids, real = token.tolist(), alive  # The step's only read of the device.
        for row, each in enumerate(ids):
            if real[row] and each < 0:
                refuse_row(row)
        alive = [was and each not in ends for was, each in zip(real, ids, strict=True)]
        token = token.clamp(min=0)
        editor.append(token, real)

        if decoder.shared:  # The caller's cache takes every token, before the caller can stop us.
            logits = decoder.step(token, real)
        yield [each if was else None for was, each in zip(real, ids, strict=True)]
        if not remaining or not any(alive):
            return
        if not decoder.shared:
            logits = decoder.step(token, alive)


def _prompts(tokens: Tensor, mask: Mask, count: int, pad_token_id: int) -> tuple[Tensor, Tensor]:
    check_tokens(tokens)
    check_sizes(0, max_new_tokens=count)
    if not hasattr(pad_token_id, "__index__"):
        raise TypeError(f"pad_token_id must be an integer, got {describe(pad_token_id)}")
    return tokens.long(), as_mask(mask, tokens)


def _end_ids(eos_token_id: Any) -> set[int]:
    ids = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
    ends = [] if ids is None else list(ids) if isinstance(ids, Iterable) else [ids]
    for end in ends:
        check_sizes(0, eos_token_id=end)
    return {int(end) for end in ends}
