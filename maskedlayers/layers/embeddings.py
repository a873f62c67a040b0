"""Token ids to vectors, and vectors back to logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.batch.reading import as_layout, checked_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_ids, check_sizes, check_tokens
from maskedlayers.core.faster import linear


class Table(MaskedLayer, nn.Embedding):
    """A learned vector for each index. It is an `nn.Embedding`, so that initialisers find it."""

    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(self, rows: int, dim: int, std: float) -> None:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim, self.dim, self.std = rows, dim, dim, std
        self.weight = nn.Parameter(torch.empty(rows, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in self.parameters(recurse=False):
            nn.init.normal_(table, std=self.std)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "num_embeddings" not in state:  # It was pickled by 0.1.0.
            self.num_embeddings, self.embedding_dim = self.weight.shape

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.dim}"


class TokenEmbedding(Table):
    """Token ids, (batch, time), to vectors, (batch, time, dim). The padding may hold any id.

    `weight` starts normal with deviation `std`, and loads from an `nn.Embedding`.

    >>> embedding = TokenEmbedding(100, 8)
    >>> x = embedding(torch.tensor([[7, -100]]), torch.tensor([[1, 0]]))
    >>> x.shape, embedding.logits(x).shape
    (torch.Size([1, 2, 8]), torch.Size([1, 2, 100]))
    """

    _gives_sequences = ("encode", "logits")  # Our models return what an override of it gives.

    def __init__(self, vocab_size: int, dim: int, *, std: float = 1.0) -> None:
        check_sizes(vocab_size=vocab_size, dim=dim)
        super().__init__(vocab_size, dim, std)
        self.vocab_size = vocab_size

    def forward(self, tokens: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        check_tokens(tokens)
        layout = as_layout(mask, tokens)
        fix = "Mark padding in the mask, or raise vocab_size."
        ids = check_ids(layout.pack(tokens.long()), self.vocab_size, fix)
        return layout.unpack(F.embedding(ids, self.weight))

    def logits(self, x: Tensor, mask: Mask = None) -> Tensor:
        """The tied output head: (batch, time, dim) to (batch, time, vocab_size).

        As a method, it leaves the weight one owner, so torchinfo and safetensors see it once.
        """
        layout = checked_layout(x, mask, self.dim)
        return layout.unpack(linear(layout.pack(x), self._head_weight()))

    def _head_weight(self) -> Tensor:
        return self.weight
