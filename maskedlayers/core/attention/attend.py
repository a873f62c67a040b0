"""Attention as the layers call it, on lists of tokens: (tokens, heads, head_dim) in and out."""

from torch import Tensor

from maskedlayers.core.attention.buckets import attend_in_buckets
from maskedlayers.core.attention.compiled import attend_in_operator
from maskedlayers.core.attention.flash import attend_with_flash, suits_flash
from maskedlayers.core.attention.kernel import attend_rows, block_size
from maskedlayers.core.attention.pairs import Pairs
from maskedlayers.core.attention.scoring import Grid, Scoring
from maskedlayers.core.batch.sequences import Sequences
from maskedlayers.core.cache.states import ROOM_STEP, Keys, recurring_room
from maskedlayers.core.runtime.modes import is_eager, is_readable, is_traced


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequences,
    keys: Sequences,
    scoring: Scoring,
    pairs: Pairs | None = None,
) -> Tensor:
    """Each sequence of `queries` attends to its own of `keys`."""
    are_even = queries.is_even and keys.is_even
    if not are_even and pairs is None and suits_flash(v, queries, keys, scoring):
        return attend_with_flash(q, k, v, queries, keys, scoring)
    in_rows = are_even or queries.has_stand_ins or keys.has_stand_ins
    if not in_rows and not is_traced():
        return attend_in_buckets(q, k, v, queries, keys, scoring, pairs)
    # The operator's dropout builds every score, which an accelerator's fused kernels do not.
    if not in_rows and pairs is None and (q.is_cpu or not scoring.dropout):
        return attend_in_operator(q, k, v, queries, keys, scoring)
    scoring = scoring if pairs is None else pairs.in_rows(scoring)
    grid = keys.memo("grid", lambda: Grid(None if keys.is_even else keys.device_lengths))
    rows = queries.to_rows(q), keys.to_rows(k), keys.to_rows(v)
    return queries.from_rows(attend_rows(*rows, scoring, grid))


def attend_with_past(
    q: Tensor, chunk: Sequences, kept: Keys, past: Tensor, scoring: Scoring
) -> Tensor:
    """Causal attention from a `chunk` that follows `past` tokens. `kept` has its keys too."""
    first, window = 0, scoring.window
    if window is not None and block_size(scoring, chunk.width):
        in_sight = (past - window + 1).clamp(min=0), chunk.added_to(past)
        kept = kept.cut(*in_sight, window + chunk.width)
    elif window is not None and kept.forgotten is None and is_readable(past):
        first = max(min(past.tolist(), default=0) - window + 1, 0)  # The rest is out of sight.

    # On an accelerator the keys run on into the spare room, so that the steps share a few shapes.
    end, spare = kept.slots, not q.is_cpu and is_eager() and kept.keys.shape[1] > kept.slots
    if spare:
        first -= first % ROOM_STEP
        end = first + recurring_room(kept.slots - first)

    def make_grid() -> Grid:
        if kept.forgotten is None and not spare and (level := chunk.level(past)) is not None:
            return Grid(None, level, first)
        first_key = first if kept.forgotten is None else chunk.put(kept.forgotten)
        first_query = chunk.put(past)
        return Grid(chunk.added_to(first_query), first_query, first_key)

    shared = kept.forgotten is None
    grid = chunk.memo_after(past, ("grid", window, spare), make_grid) if shared else make_grid()
    k, v = kept.keys[:, first:end], kept.values[:, first:end]
    return chunk.from_rows(attend_rows(chunk.to_rows(q), k, v, scoring, grid))
