"""PyTorch layers in which a padded batch behaves exactly like its sequences run one at a time."""

from maskedlayers import functional
from maskedlayers.cache import KVCache
from maskedlayers.generation import generate, stream
from maskedlayers.layers.attention import CausalSelfAttention, CrossAttention, SelfAttention
from maskedlayers.layers.base import MaskedLayer, MaskedPool
from maskedlayers.layers.blocks import DecoderBlock, EncoderBlock
from maskedlayers.layers.containers import MaskedSequential, Residual
from maskedlayers.layers.conv import MaskedConv1d
from maskedlayers.layers.embeddings import TokenEmbedding
from maskedlayers.layers.norms import MaskedBatchNorm, MaskedGroupNorm
from maskedlayers.layers.pooling import (
    MaskedAttentionPool,
    MaskedFirstPool,
    MaskedLastPool,
    MaskedMaxPool,
    MaskedMeanPool,
    MaskedStatsPool,
    MaskedSumPool,
)
from maskedlayers.layers.positions import (
    LearnedPositions,
    LengthLimit,
    RotaryEmbedding,
    SinusoidalPositions,
)
from maskedlayers.layers.rnn import MaskedRNN
from maskedlayers.layers.tokenwise import FeedForward, GatedFeedForward, Tokenwise
from maskedlayers.layout import zero_padding
from maskedlayers.masks import (
    as_mask,
    causal_mask,
    lengths_to_mask,
    pad_batch,
    pairwise_mask,
    token_positions,
)

__all__ = [
    "CausalSelfAttention",
    "CrossAttention",
    "DecoderBlock",
    "EncoderBlock",
    "FeedForward",
    "GatedFeedForward",
    "KVCache",
    "LearnedPositions",
    "LengthLimit",
    "MaskedAttentionPool",
    "MaskedBatchNorm",
    "MaskedConv1d",
    "MaskedFirstPool",
    "MaskedGroupNorm",
    "MaskedLastPool",
    "MaskedLayer",
    "MaskedMaxPool",
    "MaskedMeanPool",
    "MaskedPool",
    "MaskedRNN",
    "MaskedSequential",
    "MaskedStatsPool",
    "MaskedSumPool",
    "Residual",
    "RotaryEmbedding",
    "SelfAttention",
    "SinusoidalPositions",
    "TokenEmbedding",
    "Tokenwise",
    "as_mask",
    "causal_mask",
    "functional",
    "generate",
    "lengths_to_mask",
    "pad_batch",
    "pairwise_mask",
    "stream",
    "token_positions",
    "zero_padding",
]
