"""Token ids to vectors, and vectors back to logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.cache import KVCache
from maskedlayers.checks import check_features, check_ids, check_sizes, check_tokens, has_values
from maskedlayers.layers.base import MaskedLayer
from maskedlayers.layout import Layout

_FEW_TOKENS, _SLICE = 64, 256


class TokenEmbedding(MaskedLayer):
    """Token ids, (batch, time), to vectors, (batch, time, dim). The padding may hold any id.

    `weight` starts normal with deviation `std`, and loads from an `nn.Embedding`.

    >>> embedding = TokenEmbedding(100, 8)
    >>> x = embedding(torch.tensor([[7, -100]]), torch.tensor([[1, 0]]))
    >>> x.shape, embedding.logits(x).shape
    (torch.Size([1, 2, 8]), torch.Size([1, 2, 100]))
    """

    def __init__(self, vocab_size: int, dim: int, *, std: float = 1.0) -> None:
        super().__init__()
        check_sizes(vocab_size=vocab_size, dim=dim)
        self.vocab_size, self.dim, self.std = vocab_size, dim, std
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)

    def forward(
        self, tokens: Tensor, mask: Tensor | None = None, *, cache: KVCache | None = None
    ) -> Tensor:
        check_tokens(tokens)
        layout = Layout(tokens, mask, width=self.dim)
        fix = "Mark padding in the mask, or raise vocab_size."
        ids = check_ids(layout.pack(tokens), self.vocab_size, fix)
        return layout.unpack(F.embedding(ids, self.weight))

    def logits(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The tied output head: (batch, time, dim) to (batch, time, vocab_size).

        As a method, it leaves the weight one owner, so torchinfo and safetensors see it once.
        """
        check_features(x, self.dim)
        layout = Layout(x, mask, width=self.vocab_size)
        return layout.unpack(_head(layout.pack(x), self._head_weight()))

    def _head_weight(self) -> Tensor:
        return self.weight

    def extra_repr(self) -> str:
        return f"{self.vocab_size}, {self.dim}"


def _head(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`. For the few tokens of a decoding step, a CPU does slices about twice as fast."""
    few = has_values(x) and x.is_cpu and not torch.is_grad_enabled() and len(x) <= _FEW_TOKENS
    if not few or x.dtype != torch.float32 or len(weight) < 8 * _SLICE:
        return F.linear(x, weight)
    even = len(weight) - len(weight) % _SLICE
    slices = weight[:even].unflatten(0, (-1, _SLICE))
    rows = x.expand(len(slices), -1, -1)
    parts = torch.bmm(slices, rows.mT).mT if len(x) <= 2 else torch.bmm(rows, slices.mT)
    return torch.cat([parts.transpose(0, 1).flatten(1), F.linear(x, weight[even:])], dim=1)
