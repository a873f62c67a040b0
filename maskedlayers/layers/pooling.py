"""Pools: one vector for each sequence, from its real tokens. An empty one gives zeros.

Like the functions that they call, they take inputs and masks with further axes.
"""

from torch import Tensor, nn

from maskedlayers import functional
from maskedlayers.calling.base import MaskedPool
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.batch.reading import as_layout_now
from maskedlayers.core.batch.sequences import widen
from maskedlayers.core.cache.steps import require_whole_sequences
from maskedlayers.core.checks import check_features, check_sizes
from maskedlayers.core.faster import run_faster
from maskedlayers.functional.reductions import in_two_axes


class MaskedMeanPool(MaskedPool):
    """The mean of the real tokens: (batch, time, dim) to (batch, dim).

    >>> MaskedMeanPool()(torch.tensor([[[2.0], [4.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[3.]])
    """

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        require_whole_sequences(self)
        return functional.masked_mean(x, mask)


class MaskedMaxPool(MaskedPool):
    """Each feature's maximum over the real tokens: (batch, time, dim) to (batch, dim).

    >>> MaskedMaxPool()(torch.tensor([[[-3.0], [-1.0], [0.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[-1.]])
    """

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        require_whole_sequences(self)
        return functional.masked_max(x, mask)


class MaskedSumPool(MaskedPool):
    """The sum of the real tokens: (batch, time, dim) to (batch, dim).

    >>> MaskedSumPool()(torch.ones(1, 3, 1), torch.tensor([[1, 1, 0]]))
    tensor([[2.]])
    """

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        require_whole_sequences(self)
        return functional.masked_sum(x, mask)


class MaskedFirstPool(MaskedPool):
    """The first real token, such as BERT's [CLS]: (batch, time, dim) to (batch, dim).

    >>> MaskedFirstPool()(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[0, 1, 1]]))
    tensor([[8.]])
    """

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        require_whole_sequences(self)
        return functional.masked_first(x, mask)


class MaskedLastPool(MaskedPool):
    """The last real token, for causal models: (batch, time, dim) to (batch, dim).

    >>> MaskedLastPool()(torch.tensor([[[7.0], [8.0], [9.0]]]), torch.tensor([[1, 1, 0]]))
    tensor([[8.]])
    """

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        return functional.masked_last(x, mask)


class MaskedStatsPool(MaskedPool):
    """The mean and the population deviation, joined: (batch, time, dim) to (batch, 2 * dim).

    >>> MaskedStatsPool()(torch.tensor([[[5.0], [9.0]]]), torch.tensor([[1, 0]]))
    tensor([[5., 0.]])
    """

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        require_whole_sequences(self)
        return functional.masked_stats(x, mask)


class MaskedAttentionPool(MaskedPool):
    """A learned weighted mean: (batch, time, dim) to (batch, dim).

    The weights are the softmax, over the real tokens, of `score(tanh(proj(x)))`. `hidden_dim`,
    the width of `proj`, defaults to `dim`.

    >>> MaskedAttentionPool(8)(torch.randn(2, 5, 8)).shape
    torch.Size([2, 8])
    """

    def __init__(self, dim: int, *, hidden_dim: int | None = None) -> None:
        super().__init__()
        hidden_dim = dim if hidden_dim is None else hidden_dim
        check_sizes(dim=dim, hidden_dim=hidden_dim)
        self.dim = dim
        self.proj = nn.Linear(dim, hidden_dim)
        self.score = nn.Linear(hidden_dim, 1, bias=False)  # Softmax would cancel a bias.

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        require_whole_sequences(self)
        x, mask, rows = in_two_axes(x, mask)
        if x.shape[-1] != self.dim or x.ndim == 2:
            check_features(x, self.dim)
        given = as_layout_now(mask, x)
        layout, tokens = given.packed(), given.pack(x)
        hidden = run_faster(self.proj, tokens).tanh()
        scores = layout.unpack(widen(run_faster(self.score, hidden)))
        values = layout.unpack(layout.sequences.clear(tokens))
        weighted = functional.masked_softmax(scores, layout, dim=1) * values
        return rows(functional.masked_sum(weighted, layout).to(x.dtype))
