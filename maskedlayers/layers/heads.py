"""What self-attention and cross-attention share."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.attention.attend import attend
from maskedlayers.core.attention.pairs import Pairs
from maskedlayers.core.attention.scoring import ScoreBias, Scoring
from maskedlayers.core.attention.weights import attention_weights
from maskedlayers.core.batch.layout import Layout
from maskedlayers.core.checks import check_sizes
from maskedlayers.core.faster import run_faster
from maskedlayers.core.runtime.hooks import is_sharded
from maskedlayers.core.runtime.modes import is_distributed
from maskedlayers.layers.causal_buffer import CausalBuffer


class Attention(MaskedLayer):
    """Four projections, the heads, and the options of the scores."""

    window: int | None = None
    _defaults: ClassVar = {"_scale": None, "score_bias": None}
    _observer: Callable[[Tensor], None] | None = None
    """Is shown the weights of each call, while `record_attention` runs."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        context_dim: int | None = None,
        dropout: float = 0.0,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = True,
        scale: float | None = None,
        score_bias: ScoreBias | None = None,
    ) -> None:
        super().__init__()
        context_dim = dim if context_dim is None else context_dim
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_sizes(dim=dim, context_dim=context_dim, num_heads=num_heads)
        if head_dim is None and dim % num_heads:
            raise ValueError(
                f"dim={dim} is not divisible by num_heads={num_heads}. Change one, or set head_dim."
            )
        head_dim = dim // num_heads if head_dim is None else head_dim
        check_sizes(num_kv_heads=num_kv_heads, head_dim=head_dim)
        if num_heads % num_kv_heads:
            raise ValueError(f"num_kv_heads={num_kv_heads} must divide num_heads={num_heads}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, got {dropout}")
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < torch.inf):
            raise ValueError(
                f"scale must be a positive number, got {scale!r}. "
                "For a learned one, multiply the queries in `project`."
            )
        if score_bias is not None and (not callable(score_bias) or isinstance(score_bias, type)):
            raise TypeError(f"pass a module such as ALiBi({num_heads}), not {score_bias!r}")
        self.dim, self.context_dim, self.dropout = dim, context_dim, dropout
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.q_proj = nn.Linear(dim, num_heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(context_dim, num_kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(context_dim, num_kv_heads * head_dim, bias=bias)
        self.out_proj = nn.Linear(num_heads * head_dim, dim, bias=bias)
        self._scale, self.score_bias = scale, score_bias

    def _heads(self, projection: nn.Module, tokens: Tensor) -> Tensor:
        """(tokens, dim) to (tokens, heads, head_dim)."""
        return torch.unflatten(run_faster(projection, tokens), 1, (-1, self.head_dim))

    def _merge(self, heads: Tensor) -> Tensor:
        """(tokens, heads, head_dim) to (tokens, dim)."""
        return run_faster(self.out_proj, heads.flatten(1))

    def _attend(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        queries: Layout,
        keys: Layout,
        scoring: Scoring,
        pairs: Pairs | None = None,
    ) -> Tensor:
        """Each head's weighted sum of the values, (tokens, heads, head_dim)."""
        if qkv[0].shape[1] != self.num_heads and any(map(is_distributed, self.parameters())):
            self._refuse_learned_bias(pairs)
        if self._observer is not None:
            with torch.no_grad():
                self._observer(attention_weights(qkv[0], qkv[1], queries, keys, scoring, pairs))
        return attend(*qkv, queries.sequences, keys.sequences, scoring, pairs)

    def _refuse_learned_bias(self, pairs: Pairs | None) -> None:
        """For a layer whose heads are split among the ranks."""
        learned = [] if pairs is None else pairs.tensors()
        if isinstance(self.score_bias, nn.Module):
            learned += self.score_bias.parameters()
        if torch.is_grad_enabled() and any(each.requires_grad for each in learned):
            raise TypeError(
                "tensor parallelism splits these heads, so a learned score_bias or pair_bias would "
                "get only its own heads' share of the gradient on each rank. Leave this attention "
                "out of the plan."
            )

    def _scoring(self, last_query: Tensor | None = None) -> Scoring:
        if isinstance(self.score_bias, nn.Module) and is_sharded(self.score_bias):
            raise TypeError(
                "FSDP shards this score_bias on its own. Each rank calls it as often as its "
                "lengths need, so they would hang. Shard the attention or a module around it."
            )
        causal_mask = self._intact_mask if isinstance(self, CausalBuffer) else None
        return Scoring(
            self.num_heads,
            causal=causal_mask is not None,
            window=self.window and min(self.window, 2**60),  # It is compared with int64 positions.
            scale=self._scale,
            bias=self.score_bias,
            dropout=self.dropout if self.training else 0.0,
            causal_mask=causal_mask,
            last_query=last_query,
        )

    def extra_repr(self) -> str:
        grouped = self.num_kv_heads if self.num_kv_heads != self.num_heads else None
        options = {
            "dim": self.dim,
            "num_heads": self.num_heads,
            "num_kv_heads": grouped,
            "dropout": self.dropout,
            "window": self.window,
            "scale": self._scale,
        }
        return ", ".join(f"{name}={value}" for name, value in options.items() if value is not None)
