"""Making and using masks. True means a real token, or that attention is allowed."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from maskedlayers.core.batch import handouts
from maskedlayers.core.batch.layout import Layout, Mask
from maskedlayers.core.batch.reading import as_layout, mask_in_place
from maskedlayers.core.batch.sequences import keep
from maskedlayers.core.checks import (
    check_batch,
    check_mask,
    check_sizes,
    check_values,
    check_wide_mask,
    describe,
)
from maskedlayers.core.runtime.modes import is_traced

Side = Literal["right", "left"]


def as_mask(mask: Mask, x: Tensor, *, name: str = "mask") -> Tensor:
    """Check `mask` against `x`, (batch, time, ...), and return it as bool, (batch, time).

    `None` becomes all True. A `Layout` with several documents in a row is refused, as the mask
    would mix them. `name` is what an error calls the mask.

    >>> as_mask(torch.tensor([[1, 1, 0]]), torch.zeros(1, 3, 8))
    tensor([[ True,  True, False]])
    """
    check_batch(x)
    if mask is not None and not isinstance(mask, Layout):
        return check_mask(mask, x, name)
    layout = as_layout(mask, x, name=name)
    if _shares_rows(layout):
        raise ValueError(
            f"{name} has several sequences in a row, which a bool mask would mix. Pass the Layout "
            "on as it is, or use it in a MaskedLayer that does not set takes_layout: that one is "
            "given a row for each sequence."
        )
    return layout.mask


def _shares_rows(layout: Layout) -> bool:
    if not layout.has_documents:
        return False
    return is_traced() or layout.sequences.count > int((layout.host or layout).real.any(1).sum())


def zero_padding(x: Tensor, mask: Mask) -> Tensor:
    """A copy of `x`, (batch, time, ...), with zeros at the padding, whatever was stored there.

    As for a pool, the mask may have more than two axes, if `x` has at least one more than that.

    >>> zero_padding(torch.tensor([[1.0, float("nan")]]), torch.tensor([[1, 0]]))
    tensor([[1., 0.]])
    """
    check_batch(x)
    if (wide := check_wide_mask(mask, x)) is not None:
        return keep(x, wide.clone())  # The caller may edit its own before the backward pass.
    if (real := mask_in_place(mask, x)) is not None:
        return keep(x, real)
    layout = as_layout(mask, x)
    return x.clone() if layout.sequences.is_even else layout.unpack(layout.gather(x))


def lengths_to_mask(
    lengths: Tensor | Sequence[int], max_length: int | None = None, *, side: Side = "right"
) -> Tensor:
    """The (batch, time) mask of rows of these lengths, with the padding on `side`.

    >>> lengths_to_mask([1, 3]).int().tolist()
    [[1, 0, 0], [1, 1, 1]]
    """
    lengths = torch.as_tensor(lengths)
    if lengths.ndim != 1:
        raise ValueError(f"lengths must be (batch,), one number a row, got {describe(lengths)}")
    if lengths.numel() and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise TypeError(f"lengths must be integers, got {describe(lengths)}. Use lengths.long().")
    lengths = lengths.long()
    lengths = check_values(lengths, lengths >= 0, "lengths must be 0 or more (got {})")
    if max_length is None:
        return padding_mask(lengths, lengths.max().item() if lengths.numel() else 0, side)
    limit = "max_length"
    if not is_traced():  # Printing a symbolic size would fix it.
        check_sizes(0, max_length=max_length)
        limit = f"max_length={max_length}"
    message = f"a length is over {limit} (got {{}}). Raise max_length or leave it out."
    return padding_mask(check_values(lengths, lengths <= max_length, message), max_length, side)


def padding_mask(lengths: Tensor, width: float, side: Side) -> Tensor:
    """`lengths_to_mask`, for lengths that are known to be right."""
    if side not in ("right", "left"):
        raise ValueError(f"side must be 'right' or 'left', got {side!r}")
    slots = torch.arange(width, device=lengths.device)
    return handouts.note((slots if side == "right" else slots.flip(0)) < lengths.unsqueeze(1))


def token_positions(mask: Tensor | Layout) -> Tensor:
    """Each real token's position among the real tokens of its sequence; 0 at padding.

    >>> token_positions(torch.tensor([[0, 1, 1, 0, 1]]))
    tensor([[0, 0, 1, 0, 2]])
    """
    if isinstance(mask, Layout):
        return mask.unpack(mask.sequences.positions).clone()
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


def pairwise_mask(mask: Tensor | Layout, *, causal: bool = False) -> Tensor:
    """(batch, time, time), True where query and key are real, in one sequence, and may attend.

    >>> pairwise_mask(torch.tensor([[1, 1, 0]]), causal=True).int().tolist()
    [[[1, 0, 0], [1, 1, 0], [0, 0, 0]]]
    """
    real = mask.real if isinstance(mask, Layout) else check_mask(mask)
    pairs = real[:, :, None] & real[:, None, :]
    if isinstance(mask, Layout):
        owners = mask.unpack(mask.sequences.owners)
        pairs = pairs & (owners[:, :, None] == owners[:, None, :])
    return pairs & causal_mask(real.shape[1], device=real.device) if causal else pairs
