"""`generate` and `stream`: the checks of a request, and the loop that picks one token at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.batch.masks import as_mask
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_sizes, check_tokens
from maskedlayers.core.runtime.devices import upload
from maskedlayers.generation.beams import beam_search
from maskedlayers.generation.choosing import EditLogits, Editor, Generators, Sampler, refuse_row
from maskedlayers.generation.decoder import Decoder
from maskedlayers.generation.evaluating import evaluate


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
        max_new_tokens: with the longest prompt and the cache, it must fit the model's `max_length`.
        eos_token_id: one or several ids that end a row. The end token is real.
        pad_token_id: what fills the rows that have ended.
        temperature: divides the logits. `top_k` and then `top_p` narrow the choice after it.
        generator: on the model's device. One for the batch, or a list with one for each row, whose
            sample then ignores the others.
        num_beams: above 1, and up to 4096, the width of a beam search, which does not sample.
        length_penalty: a finished beam's log-probability is divided by its length to this power,
            which lies between -32 and 32.
        repetition_penalty: above 1, makes the real tokens of this call less likely to recur.
        edit_logits: `(logits, tokens, mask) -> logits`, called before each choice with the whole
            batch's (batch, vocab_size) logits, and this call's prompts and new tokens so far.
            With beams, it gets `num_beams` rows of log-probabilities for each prompt.
        cache: continue from this past. It ends up holding the prompts and every new token, or, if
            the call fails or is interrupted, what it held before.
        context: with `context_mask`, what the model attends to: a row for each prompt.

    >>> from maskedlayers import pad_batch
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
    if num_beams > 4096:
        raise ValueError(f"num_beams must be at most 4096, got {num_beams}")
    if num_beams > 1 and not sampler.greedy:
        raise ValueError("beam search does not sample: leave out temperature, top_k and top_p")
    if not -32 <= length_penalty <= 32:  # Further out, a length to this power may overflow.
        raise ValueError(f"length_penalty must be from -32 to 32, got {length_penalty}")
    decoder = Decoder(model, tokens, mask, max_new_tokens, cache, context, context_mask)

    def work() -> tuple[Tensor, Tensor]:
        if num_beams > 1 and max_new_tokens and len(tokens):
            new, real = beam_search(decoder, editor, ends, num_beams, length_penalty)
            return new.where(real, int(pad_token_id)), real
        steps = list(_steps(decoder, editor, sampler, ends, pad_token_id))
        new = torch.column_stack([tokens[:, :0], *(token for token, _ in steps)])
        return new, torch.column_stack([mask[:, :0], *(real for _, real in steps)])

    return evaluate(model, decoder.cache, work)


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
    steps = _steps(decoder, editor, sampler, ends, pad_token_id)
    advance = partial(evaluate, model, decoder.cache, lambda: next(steps, None))
    # No line of ours may run between a step and its yield, or Ctrl-C could lose a token there.
    return (step for step in iter(advance, None))


def _steps(
    decoder: Decoder, editor: Editor, sampler: Sampler, ends: set[int], pad: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each step's tokens, and which of them are real."""
    alive = [True] * len(decoder.tokens)
    if not alive or (decoder.count == 0 and not decoder.shared):
        return
    logits, real = decoder.start(), decoder.tokens.new_ones(len(alive), dtype=torch.bool)
    for remaining in reversed(range(decoder.count)):
        token = sampler(editor(logits), alive)
        ids = token.tolist()  # The step's only read of the device.
        if stuck := [row for row, each in enumerate(ids) if alive[row] and each < 0]:
            refuse_row(stuck[0])
        token = token.where(real, 0)
        editor.append(token, real)
        if decoder.shared:  # The caller's cache takes every token, before the caller can stop us.
            logits = decoder.step(token, alive)
        yield token.where(real, int(pad)), real.clone()

        going = [was and each not in ends for was, each in zip(alive, ids, strict=True)]
        if not remaining or not any(going):
            return
        if going != alive:
            alive, real = going, upload(torch.tensor(going), decoder.device)
            # Rows that the caller or the model keeps track of stay, as padding. Others leave.
            if not (decoder.shared or decoder.holds_context):
                decoder.select({row: row for row, busy in enumerate(alive) if busy})
        if not decoder.shared:
            logits = decoder.step(token, alive)


def _prompts(tokens: Tensor, mask: Mask, count: int, pad_token_id: int) -> tuple[Tensor, Tensor]:
    check_tokens(tokens)
    check_sizes(0, max_new_tokens=count)
    check_sizes(torch.iinfo(torch.long).min, pad_token_id=pad_token_id)
    real = as_mask(mask, tokens)
    if empty := (~real.any(1)).nonzero()[:, 0].tolist():
        raise ValueError(f"the prompts in rows {empty} are empty. Give each at least one token.")
    return tokens.long(), real


def _end_ids(eos_token_id: Any) -> set[int]:
    ids = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
    ends = [] if ids is None else list(ids) if isinstance(ids, Iterable) else [ids]
    for end in ends:
        check_sizes(0, eos_token_id=end)
    return {int(end) for end in ends}
