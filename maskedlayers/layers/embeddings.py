"""Token ids to vectors, and vectors back to logits."""

from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.batch.reading import as_layout, checked_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_ids, check_sizes, check_tokens, refuse_frequency_scaling
from maskedlayers.core.faster import linear


class Table(MaskedLayer, nn.Embedding):
    """A learned vector for each index. It is an `nn.Embedding`, so that initialisers find it."""

    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(self, rows: int, dim: int, std: float) -> None:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim, self.dim, self.std = rows, dim, dim, std
        self.weight = nn.Parameter(torch.empty(rows, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in self.parameters(recurse=False):
            nn.init.normal_(table, std=self.std)
        if self.padding_idx is not None:
            nn.init.zeros_(self.weight[self.padding_idx])

    def _look_up(self, ids: Tensor) -> Tensor:
        refuse_frequency_scaling(self)
        return nn.Embedding.forward(self, ids)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "num_embeddings" not in state:  # It was pickled by 0.1.0.
            self.num_embeddings, self.embedding_dim = self.weight.shape


class TokenEmbedding(Table):
    """Token ids, (batch, time), to vectors, (batch, time, dim). The padding may hold any id.

    `weight` starts normal with deviation `std`, and loads from an `nn.Embedding`. As there, the row
    `padding_idx` starts at zero and gets no gradient from a lookup, and `sparse` makes the
    lookups' gradient sparse. Only the mask says which tokens are padding.

    >>> embedding = TokenEmbedding(100, 8)
    >>> x = embedding(torch.tensor([[7, -100]]), torch.tensor([[1, 0]]))
    >>> x.shape, embedding.logits(x).shape
    (torch.Size([1, 2, 8]), torch.Size([1, 2, 100]))
    """

    _gives_sequences = ("encode", "logits")  # Our models return what an override of it gives.
    _treats_tokens_alone = True

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        *,
        std: float = 1.0,
        padding_idx: int | None = None,
        sparse: bool = False,
    ) -> None:
        check_sizes(vocab_size=vocab_size, dim=dim)
        if padding_idx is not None:
            check_sizes(-vocab_size, padding_idx=padding_idx)
            if padding_idx >= vocab_size:
                raise ValueError(f"padding_idx={padding_idx} is no id below {vocab_size}")
            self.padding_idx = padding_idx % vocab_size
        super().__init__(vocab_size, dim, std)
        self.vocab_size, self.sparse = vocab_size, sparse

    def forward(self, tokens: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        check_tokens(tokens)
        layout = as_layout(mask, tokens)
        fix = "Mark padding in the mask, or raise vocab_size."
        ids = check_ids(layout.pack(tokens.long()), self.vocab_size, fix)
        return layout.unpack(self._look_up(ids))

    def logits(self, x: Tensor, mask: Mask = None) -> Tensor:
        """The tied output head: (batch, time, dim) to (batch, time, vocab_size).

        As a method, it leaves the weight one owner, so torchinfo and safetensors see it once.
        """
        layout, weight = checked_layout(x, mask, self.dim), self._head_weight()
        if weight.is_meta and not x.is_meta:  # torch would return uninitialised memory.
            raise ValueError(
                "the head's weight is on the meta device, as it is outside the embedding's own "
                "call if that is offloaded. Keep the embedding on a real device, and offload only "
                "the layers, as in cpu_offload(model.layers)."
            )
        return layout.unpack(linear(layout.pack(x), weight))

    def _head_weight(self) -> Tensor:
        return self.weight
