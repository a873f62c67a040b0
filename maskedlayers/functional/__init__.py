"""Masked reductions, softmax, shifts and losses, as plain functions."""

from maskedlayers.functional.losses import ctc_loss, masked_loss, next_token_loss
from maskedlayers.functional.moving import masked_flip, masked_shift
from maskedlayers.functional.reductions import (
    masked_first,
    masked_last,
    masked_max,
    masked_mean,
    masked_moments,
    masked_stats,
    masked_sum,
)
from maskedlayers.functional.softmax import masked_log_softmax, masked_softmax

__all__ = [
    "ctc_loss",
    "masked_first",
    "masked_flip",
    "masked_last",
    "masked_log_softmax",
    "masked_loss",
    "masked_max",
    "masked_mean",
    "masked_moments",
    "masked_shift",
    "masked_softmax",
    "masked_stats",
    "masked_sum",
    "next_token_loss",
]
