"""Masked reductions, softmax and losses, as plain functions."""

from maskedlayers.functional.losses import ctc_loss, masked_loss, next_token_loss
from maskedlayers.functional.reductions import (
    masked_first,
    masked_last,
    masked_max,
    masked_mean,
    masked_moments,
    masked_softmax,
    masked_stats,
    masked_sum,
)

__all__ = [
    "ctc_loss",
    "masked_first",
    "masked_last",
    "masked_loss",
    "masked_max",
    "masked_mean",
    "masked_moments",
    "masked_softmax",
    "masked_stats",
    "masked_sum",
    "next_token_loss",
]
