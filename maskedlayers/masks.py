"""Making and checking masks. True means a real token, or that attention is allowed."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from maskedlayers.checks import check_sizes, check_values, describe, is_traced

Side = Literal["right", "left"]


def as_bool(mask: Tensor, name: str = "mask") -> Tensor:
    """A 0/1 tensor of any shape and dtype as bool."""
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"{name} must be a tensor, got {describe(mask)}. "
            "Make one with torch.as_tensor, pad_batch or lengths_to_mask."
        )
    if mask.dtype == torch.bool:
        return mask
    message = (
        f"{name} must hold only 1 for real and 0 for padding (got {{}}). "
        "For an additive mask pass `mask == 0`; for token ids, `tokens != pad_id`."
    )
    return check_values(mask.detach(), (mask == 0) | (mask == 1), message) == 1


def check_mask(mask: Tensor) -> Tensor:
    """A (batch, time) mask as bool, where there is no input to hold it against."""
    mask = as_bool(mask)
    if mask.ndim != 2:
        raise ValueError(
            f"mask must be (batch, time), got shape {tuple(mask.shape)}. "
            "Use mask[None] for a single sequence."
        )
    return mask


def as_mask(mask: Tensor | None, x: Tensor, *, name: str = "mask") -> Tensor:
    """Check `mask` against `x`, (batch, time, ...), and return it as bool, (batch, time).

    `None` becomes all True. `name` is what an error calls the mask.

    >>> as_mask(torch.tensor([[1, 1, 0]]), torch.zeros(1, 3, 8))
    tensor([[ True,  True, False]])
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, got {describe(x)}. Batch it with pad_batch.")
    if x.ndim < 2:
        raise ValueError(
            f"the input must be (batch, time, ...), got shape {tuple(x.shape)}. "
            "Use x[None] for a single sequence."
        )
    batch, time = x.shape[:2]
    if mask is None:
        return torch.ones(batch, time, dtype=torch.bool, device=x.device)
    if isinstance(mask, Tensor) and mask.shape != (batch, time):
        fix = "Give one entry per token, with the batch first; lengths_to_mask converts lengths."
        if mask.ndim == 2 and mask.shape[0] == batch and mask.shape[1] > time:
            fix = "Give one entry per token. With a cache, the mask covers only the new tokens."
        elif time > 1 and mask.shape[-2:] == (time, time):
            fix = (
                "A mask only marks padding. If this is a causal mask, leave it out: "
                "causality is built in to CausalSelfAttention, DecoderBlock and GPT."
            )
        raise ValueError(
            f"{name} must be (batch, time) = {(batch, time)}, got shape {tuple(mask.shape)}. {fix}"
        )
    mask = as_bool(mask, name)
    if mask.device != x.device:
        raise ValueError(
            f"{name} is on {mask.device} but the input is on {x.device}. "
            f"Move it with {name}.to('{x.device}')."
        )
    return mask


def lengths_to_mask(
    lengths: Tensor | Sequence[int], max_length: int | None = None, *, side: Side = "right"
) -> Tensor:
    """The (batch, time) mask of rows of these lengths, with the padding on `side`.

    >>> lengths_to_mask([1, 3]).int().tolist()
    [[1, 0, 0], [1, 1, 1]]
    """
    if side not in ("right", "left"):
        raise ValueError(f"side must be 'right' or 'left', got {side!r}")
    lengths = torch.as_tensor(lengths)
    if lengths.ndim != 1:
        raise ValueError(f"lengths must be (batch,), one number a row, got {describe(lengths)}")
    if lengths.numel() and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise TypeError(f"lengths must be integers, got {describe(lengths)}. Use lengths.long().")
    lengths = lengths.long()
    lengths = check_values(lengths, lengths >= 0, "lengths must be 0 or more (got {})")
    if max_length is None:
        slots = torch.arange(lengths.max().item() if lengths.numel() else 0, device=lengths.device)
    else:
        limit = "max_length"
        if not is_traced():  # Printing a symbolic size would fix it.
            check_sizes(0, max_length=max_length)
            limit = f"max_length={max_length}"
        message = f"a length is over {limit} (got {{}}). Raise max_length or leave it out."
        lengths = check_values(lengths, lengths <= max_length, message)
        slots = torch.arange(max_length, device=lengths.device)
    return (slots if side == "right" else slots.flip(0)) < lengths[:, None]


def pad_batch(
    sequences: Iterable[Tensor | Sequence], *, value: float = 0, side: Side = "right"
) -> tuple[Tensor, Tensor]:
    """Pad tensors, each (time, ...), or lists of ids into one batch. Returns it and its mask.

    >>> tokens, mask = pad_batch([[5], [6, 7]])
    >>> tokens.tolist(), mask.tolist()
    ([[5, 0], [6, 7]], [[True, False], [True, True]])
    """
    if not isinstance(value, Real):
        raise TypeError(f"value must be a number, got {value!r}. Any will do: the mask hides it.")
    rows = [torch.as_tensor(sequence) for sequence in sequences]
    if any(row.ndim == 0 for row in rows):
        raise ValueError("sequences holds a single number. For one sequence pass [sequence].")
    # An empty list has no dtype or width of its own: torch would call it float32.
    known = [row for row in rows if row.shape != (0,)] or [torch.zeros(0, dtype=torch.long)]
    for row in known:
        if row.shape[1:] != known[0].shape[1:] or row.device != known[0].device:
            raise ValueError(
                f"sequences may differ only in length, their first axis; got {describe(known[0])} "
                f"on {known[0].device} and {describe(row)} on {row.device}"
            )
    real = torch.cat(known)
    if real.dtype in (torch.uint16, torch.uint32):  # Common for stored ids; torch barely has them.
        real = real.long()
    mask = lengths_to_mask([len(row) for row in rows], side=side).to(real.device)
    batch = real.new_full((*mask.shape, *real.shape[1:]), value)
    batch[mask] = real
    return batch, mask


def token_positions(mask: Tensor) -> Tensor:
    """Each real token's position among its row's real tokens, (batch, time); 0 at padding.

    >>> token_positions(torch.tensor([[0, 1, 1, 0, 1]]))
    tensor([[0, 0, 1, 0, 2]])
    """
    real = check_mask(mask).long()
    return (real.cumsum(1) - 1) * real


def causal_mask(length: int, *, device: torch.device | str | None = None) -> Tensor:
    """(length, length), True where a query (row) may attend to a key (column).

    >>> causal_mask(2)
    tensor([[ True, False],
            [ True,  True]])
    """
    if not is_traced():
        check_sizes(0, length=length)
    slots = torch.arange(length, device=device)
    return slots[:, None] >= slots


def pairwise_mask(mask: Tensor, *, causal: bool = False) -> Tensor:
    """(batch, time, time), True where query and key are both real and the query may attend.

    >>> pairwise_mask(torch.tensor([[1, 1, 0]]), causal=True).int().tolist()
    [[[1, 0, 0], [1, 1, 0], [0, 0, 0]]]
    """
    mask = check_mask(mask)
    pairs = mask[:, :, None] & mask[:, None, :]
    return pairs & causal_mask(mask.shape[1], device=mask.device) if causal else pairs
