"""Layers that treat each token alone, and so can skip the padding's work."""

import torch
from torch import Tensor, nn

from maskedlayers.calling.base import MaskedLayer
from maskedlayers.calling.parts import refuse_mixing
from maskedlayers.core.batch.layout import Mask
from maskedlayers.core.batch.reading import as_layout, checked_layout
from maskedlayers.core.cache.kv_cache import KVCache
from maskedlayers.core.checks import check_features, check_sizes, check_tokens, describe
from maskedlayers.core.faster import run_faster


class PerToken(MaskedLayer):
    """A layer whose parts are given a flat list of tokens, and so must not mix them."""

    _treats_tokens_alone = True

    def _check_part(self, name: str, part: nn.Module) -> None:
        if self._knows_layouts():  # A subclass's own `forward` may give its parts the mask.
            refuse_mixing(part)


class Tokenwise(PerToken):
    """Apply a module that treats each token alone. It is given (tokens, dim), or ids (tokens,).

    Those are the real tokens. With `max_tokens`, or where the mask cannot be read, copies of a real
    token fill the list up, so a module that counts its tokens would count those too.

    >>> Tokenwise(nn.Sigmoid())(torch.zeros(1, 2, 1), torch.tensor([[1, 0]])).flatten()
    tensor([0.5000, 0.0000])
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"Tokenwise wraps an nn.Module instance, got {module!r}")
        refuse_mixing(module)
        self.module = module

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        layout = as_layout(mask, x)
        if x.is_floating_point():
            check_features(x, getattr(self.module, "in_features", None) or None)
        else:
            check_tokens(x)
        tokens = layout.pack(x)
        if layout.index is None:
            tokens = tokens.clone(memory_format=torch.contiguous_format)  # It may work in place.
        out = run_faster(self.module, tokens)
        if not isinstance(out, Tensor) or out.shape[:1] != tokens.shape[:1]:
            raise ValueError(
                f"Tokenwise gave its module {describe(tokens)} and got back {describe(out)}. "
                "The module must return one tensor, with one entry for each token."
            )
        return layout.unpack(out)


class MLP(PerToken):
    """What the feed-forwards share: they take a batch, or a list of tokens as an expert does."""

    dim: int
    _takes_token_lists = True

    def forward(self, x: Tensor, mask: Mask = None, *, cache: KVCache | None = None) -> Tensor:
        if mask is None and isinstance(x, Tensor) and x.ndim == 2:
            check_features(x[None], self.dim)
            return self._on_tokens(x)
        layout = checked_layout(x, mask, self.dim)
        return layout.unpack(self._on_tokens(layout.pack(x)))

    def _on_tokens(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError


class FeedForward(MLP):
    """`down_proj(activation(up_proj(x)))`, by default with GELU and a hidden size of 4 * dim.

    `dropout` applies to the hidden layer. Without a mask it also takes a list of tokens, (tokens,
    dim), so that it can be one of a mixture's experts inside `Tokenwise`.

    >>> FeedForward(8)(torch.randn(2, 5, 8)).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        dim: int,
        *,
        hidden_dim: int | None = None,
        activation: nn.Module | None = None,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        hidden_dim = 4 * dim if hidden_dim is None else hidden_dim
        check_sizes(dim=dim, hidden_dim=hidden_dim)
        self.dim = dim
        self.up_proj = nn.Linear(dim, hidden_dim, bias=bias)
        self.activation = _checked_activation(activation, nn.GELU())
        self.dropout = nn.Dropout(dropout)
        self.down_proj = nn.Linear(hidden_dim, dim, bias=bias)

    def _on_tokens(self, tokens: Tensor) -> Tensor:
        hidden = run_faster(self.up_proj, tokens)
        hidden = run_faster(self.activation, hidden)
        hidden = run_faster(self.dropout, hidden)
        return run_faster(self.down_proj, hidden)


class GatedFeedForward(MLP):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`: by default Llama's SwiGLU, with no bias.

    The default hidden size, 8 * dim // 3, gives about as many parameters as `FeedForward`. Like
    that one, it also takes (tokens, dim) without a mask.

    >>> GatedFeedForward(6).up_proj
    Linear(in_features=6, out_features=16, bias=False)
    """

    def __init__(
        self,
        dim: int,
        *,
        hidden_dim: int | None = None,
        activation: nn.Module | None = None,
        dropout: float = 0.0,
        bias: bool = False,
    ) -> None:
        super().__init__()
        hidden_dim = 8 * dim // 3 if hidden_dim is None else hidden_dim
        check_sizes(dim=dim, hidden_dim=hidden_dim)
        self.dim = dim
        self.gate_proj = nn.Linear(dim, hidden_dim, bias=bias)
        self.up_proj = nn.Linear(dim, hidden_dim, bias=bias)
        self.activation = _checked_activation(activation, nn.SiLU())
        self.dropout = nn.Dropout(dropout)
        self.down_proj = nn.Linear(hidden_dim, dim, bias=bias)

    def _on_tokens(self, tokens: Tensor) -> Tensor:
        gate = run_faster(self.gate_proj, tokens)
        gate = run_faster(self.activation, gate)
        hidden = gate * run_faster(self.up_proj, tokens)
        hidden = run_faster(self.dropout, hidden)
        return run_faster(self.down_proj, hidden)


def _checked_activation(activation: nn.Module | None, default: nn.Module) -> nn.Module:
    if activation is None:
        return default
    if not isinstance(activation, nn.Module):
        raise TypeError(f"activation must be a module such as nn.ReLU(), got {activation!r}")
    refuse_mixing(activation)
    return activation
