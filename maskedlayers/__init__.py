"""PyTorch layers in which a padded batch behaves exactly like its sequences run one at a time."""

from maskedlayers import functional, migrations
from maskedlayers.calling.base import MaskedLayer, MaskedPool
from maskedlayers.core.batch.collating import join_batches, pack_batch, pad_batch, unpad_batch
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.batch.masks import (
    as_mask,
    causal_mask,
    lengths_to_mask,
    pairwise_mask,
    token_positions,
    zero_padding,
)
from maskedlayers.core.batch.reading import as_layout
from maskedlayers.core.batch.sampling import BalancedSampler
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.generation import generate, stream
from maskedlayers.layers.attention import CausalSelfAttention, SelfAttention
from maskedlayers.layers.biases import ALiBi, RelativePositionBias
from maskedlayers.layers.blocks import DecoderBlock, EncoderBlock
from maskedlayers.layers.containers import MaskedSequential, Residual
from maskedlayers.layers.conv import MaskedConv1d
from maskedlayers.layers.cross_attention import CrossAttention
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
from maskedlayers.layers.sequencewise import Sequencewise
from maskedlayers.layers.tokenwise import FeedForward, GatedFeedForward, Tokenwise
from maskedlayers.layers.window_pools import MaskedAvgPool1d, MaskedMaxPool1d
from maskedlayers.skipping import skip_padding

__version__ = "0.6.0"

migrations.install()

__all__ = [
    "ALiBi",
    "BalancedSampler",
    "CausalSelfAttention",
    "CrossAttention",
    "DecoderBlock",
    "EncoderBlock",
    "FeedForward",
    "GatedFeedForward",
    "KVCache",
    "Layout",
    "LearnedPositions",
    "LengthLimit",
    "MaskedAttentionPool",
    "MaskedAvgPool1d",
    "MaskedBatchNorm",
    "MaskedConv1d",
    "MaskedFirstPool",
    "MaskedGroupNorm",
    "MaskedLastPool",
    "MaskedLayer",
    "MaskedMaxPool",
    "MaskedMaxPool1d",
    "MaskedMeanPool",
    "MaskedPool",
    "MaskedRNN",
    "MaskedSequential",
    "MaskedStatsPool",
    "MaskedSumPool",
    "RelativePositionBias",
    "Residual",
    "RotaryEmbedding",
    "SelfAttention",
    "Sequencewise",
    "SinusoidalPositions",
    "TokenEmbedding",
    "Tokenwise",
    "as_layout",
    "as_mask",
    "causal_mask",
    "functional",
    "generate",
    "join_batches",
    "lengths_to_mask",
    "pack_batch",
    "pad_batch",
    "pairwise_mask",
    "skip_padding",
    "stream",
    "token_positions",
    "unpad_batch",
    "zero_padding",
]
