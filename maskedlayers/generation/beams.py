"""Beam search, with the scores and the stopping rule that transformers has by default."""

import copy
import math
from typing import NamedTuple

import torch

from maskedlayers.core.batch.collating import pad_batch
from maskedlayers.core.batch.reductions import widen
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.generation.choosing import Editor, refuse_row
from maskedlayers.generation.decoder import Decoder


class Beam(NamedTuple):
    score: float
    tokens: tuple[int, ...] = ()
    parent: int = 0
    """Its row in the batch of the last step."""


_DEAD = Beam(-math.inf, (0,))


def beam_search(
    decoder: Decoder, editor: Editor, count: int, ends: set[int], width: int, penalty: float
) -> list[list[int]]:
    """Each prompt's best continuation. Prompt i has `width` rows of the batch, from i * width."""
    if decoder.holds_rows:
        raise TypeError(
            "beam search must copy each row's context. Pass it to generate as context=."
        )
    prompts, search = len(decoder.tokens), copy.copy(decoder)
    search.shared, search.cache = (
        False,
        copy.copy(decoder.cache) if decoder.shared else KVCache(True),
    )
    beams = [beam for _ in range(prompts) for beam in (Beam(0.0), *[_DEAD] * (width - 1))]
    finished: list[list[Beam]] = [[] for _ in range(prompts)]

    for length in range(1, count + 1 if prompts else 0):
        if length == 1:
            parents = [row for row in range(prompts) for _ in range(width)]
            logits = search.start()[parents]
            editor.select(parents)
        else:
            alive = [beam is not _DEAD for beam in beams]
            # All the first step's beams continue the one row that their prompt had.
            parents = [beam.parent // width if length == 2 else beam.parent for beam in beams]
            token = decoder.tokens.new_tensor([beam.tokens[-1] for beam in beams])
            logits = search.step(token, alive, parents)
            editor.select([beam.parent for beam in beams])
            editor.append(token, alive)

        so_far = torch.tensor([[beam.score] for beam in beams], device=logits.device)
        scores = editor(widen(logits).log_softmax(-1))
        scores = (scores + so_far).where(so_far > -math.inf, -math.inf).reshape(prompts, -1)
        # Enough candidates that `width` of them go on, however many end here.
        top = scores.topk(min((1 + max(len(ends), 1)) * width, scores.shape[1]))
        old, beams = beams, []
        for row, (values, places) in enumerate(zip(*(t.tolist() for t in top), strict=True)):
            candidates = []
            for score, place in zip(values, places, strict=True):
                parent, token_id = divmod(row * scores.shape[1] + place, logits.shape[1])
                if score != -math.inf:
                    candidates.append(Beam(score, (*old[parent].tokens, token_id), parent))
            if not all(math.isfinite(beam.score) for beam in candidates):
                refuse_row(row)
            going = _advance(candidates, finished[row], ends, width, penalty, length == count)
            if not going and not finished[row]:
                refuse_row(row)
            beams += going + [_DEAD] * (width - len(going))
        if all(beam is _DEAD for beam in beams):
            break

    rows = [list(each[0].tokens) if each else [] for each in finished]
    if decoder.shared and prompts:  # The caller's cache takes the prompts and the winners.
        decoder.feed(decoder.tokens, decoder.mask.cpu())
        if count:
            tokens, mask = pad_batch(rows)
            decoder.feed(tokens.to(decoder.tokens.device), mask)
    return rows


def _advance(
    candidates: list[Beam],
    finished: list[Beam],
    ends: set[int],
    width: int,
    penalty: float,
    last: bool,
) -> list[Beam]:
    """The candidates of one prompt that go on. Those that end join `finished`, best first."""

    def final(beam: Beam) -> Beam:
        return beam._replace(score=beam.score / len(beam.tokens) ** penalty)

    finished += [final(beam) for beam in candidates[:width] if last or beam.tokens[-1] in ends]
    finished[:] = sorted(finished, key=lambda beam: -beam.score)[:width]
    going = [] if last else [beam for beam in candidates if beam.tokens[-1] not in ends][:width]
    hopeless = going and len(finished) == width and final(going[0]).score <= finished[-1].score
    return [] if hopeless else going
