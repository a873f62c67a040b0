"""Beam search, with the scores and the stopping rule that transformers has by default."""

import copy
import math
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from maskedlayers.core.batch.collating import pad_batch
from maskedlayers.core.batch.sequences import widen
from maskedlayers.core.runtime.devices import upload
from maskedlayers.generation.choosing import Editor, refuse_row
from maskedlayers.generation.decoder import Decoder


class Beam(NamedTuple):
    score: float
    tokens: tuple[int, ...] = ()
    parent: int = 0
    """Its row in the batch of the last step."""


_DEAD = Beam(-math.inf, (0,))


def beam_search(
    decoder: Decoder, editor: Editor, ends: set[int], width: int, penalty: float
) -> tuple[Tensor, Tensor]:
    """The best continuations and their mask. Prompt i has `width` rows, from i * width."""
    if decoder.holds_context:
        raise TypeError("beams must copy each row's context. Pass it to generate as context=.")
    search = copy.copy(decoder)
    search.cache = copy.copy(decoder.cache)  # Beams take tokens back, so they work on a copy.
    rows = range(len(decoder.tokens) * width)
    prompt_of = torch.arange(len(rows), device=decoder.device) // width
    logits = search.start()[prompt_of]
    search.select({row: row // width for row in rows})
    editor.select(prompt_of)
    beams = [_DEAD if row % width else Beam(0.0) for row in rows]
    finished: list[list[Beam]] = [[] for _ in range(len(decoder.tokens))]

    for remaining in reversed(range(decoder.count)):
        so_far = upload(torch.tensor([[beam.score] for beam in beams]), logits.device)
        scores, vocab_size = editor(widen(logits).log_softmax(-1)), logits.shape[1]
        scores = (scores + so_far).where(so_far > -math.inf, -math.inf).reshape(len(finished), -1)
        # Enough candidates that `width` of them go on, however many end here.
        top = scores.topk(min(1 + max(len(ends), 1), vocab_size) * width)
        final_tokens = ends if remaining else range(vocab_size)
        old, beams = beams, []
        for prompt, (values, places) in enumerate(zip(*(t.tolist() for t in top), strict=True)):
            candidates = []
            for score, place in zip(values, places, strict=True):
                parent, token_id = divmod(prompt * width * vocab_size + place, vocab_size)
                if score != -math.inf:
                    candidates.append(Beam(score, (*old[parent].tokens, token_id), parent))
            going = _advance(candidates, finished[prompt], final_tokens, width, penalty)
            if not all(score < math.inf for score in values) or not (going or finished[prompt]):
                refuse_row(prompt)
            beams += going + [_DEAD] * (width - len(going))

        alive = [beam is not _DEAD for beam in beams]
        if not any(alive):
            break
        columns = [[beam.tokens[-1] for beam in beams], [beam.parent for beam in beams], alive]
        token, parents, real = upload(torch.tensor(columns), decoder.device)
        editor.select(parents)
        editor.append(token, real.bool())
        search.select({row: beams[row].parent for row in rows if alive[row]})
        logits = search.step(token, alive)

    tokens, mask = pad_batch([best.tokens for best, *_ in finished])
    tokens = upload(tokens, decoder.device)
    if decoder.shared:  # The caller's cache takes the prompts and the winners.
        decoder.feed(decoder.tokens, decoder.mask)
        decoder.feed(tokens, mask)
    return tokens, upload(mask, decoder.device)


def _advance(
    candidates: list[Beam], finished: list[Beam], ends: Container[int], width: int, penalty: float
) -> list[Beam]:
    """The candidates of one prompt that go on. Those that end join `finished`, best first."""

    def final(beam: Beam) -> float:
        return beam.score / len(beam.tokens) ** penalty

    ended = [beam for beam in candidates[:width] if beam.tokens[-1] in ends]
    finished[:] = sorted(finished + ended, key=final, reverse=True)[:width]
    going = [beam for beam in candidates if beam.tokens[-1] not in ends][:width]
    hopeless = going and len(finished) == width and final(going[0]) <= final(finished[-1])
    return [] if hopeless else going
