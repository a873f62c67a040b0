"""The parts that several converters have in common."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from maskedlayers import MaskedSequential, TokenEmbedding
from maskedlayers.convert.proof import Outputs
from maskedlayers.convert.weights import Weights
from maskedlayers.models import GPT

_TANH_GELU = partial(nn.GELU, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


class UntiedEmbedding(TokenEmbedding):
    """A `TokenEmbedding` whose `logits` come from a matrix of their own."""

    def __init__(self, vocab_size: int, dim: int) -> None:
        super().__init__(vocab_size, dim)
        self.head = nn.Parameter(self.weight.detach().clone())

    def _head_weight(self) -> Tensor:
        return self.head


def embedding_and_head(source: Any, weights: Weights, name: str, ties: bool) -> TokenEmbedding:
    """The source's embedding at `name`, and its `lm_head`, which may be the same matrix.

    `ties` is what the config says. It decides on the meta device, where ties are often lost.
    """
    table = source.get_submodule(name).weight
    if source.lm_head.weight is table or (weights.is_meta and ties):
        embedding = TokenEmbedding(*table.shape, std=0.02)
        weights.skip("lm_head.weight")
    else:
        embedding = UntiedEmbedding(*table.shape)
        weights.link(embedding.head, "lm_head.weight")
    embedding.padding_idx = source.get_submodule(name).padding_idx
    weights.link(embedding.weight, f"{name}.weight")
    return embedding


def language_model(source: Any, weights: Weights, name: str, layers: MaskedSequential) -> GPT:
    """A `GPT` of `layers` between the source's embedding at `name` and its head."""
    embedding = embedding_and_head(source, weights, name, source.config.tie_word_embeddings)
    model = GPT(*embedding.weight.shape, num_heads=1, num_layers=0, max_length=layers[0].max_length)
    model.embedding, model.layers = embedding, layers
    return model


def language_outputs(model: GPT, source: Any, tokens: Tensor, mask: Tensor) -> Outputs:
    return model(tokens), source(tokens, attention_mask=mask, use_cache=False).logits


def paths(source: Any, path: str) -> list[str]:
    """The path of each layer in the list at `path`, which may have been cut since it was built."""
    return [f"{path}.{index}" for index in range(len(source.get_submodule(path)))]


def require(config: Any, **supported: object) -> None:
    """Refuse each of these options that `config` has with another value."""
    for option, value in supported.items():
        if (found := getattr(config, option, value)) != value:
            raise ValueError(f"cannot convert {option}={found!r}: only {value!r} is reproduced")


def activation(name: str, source: nn.Module, path: str) -> nn.Module:
    """torch's module for the activation that the config names and the source has at `path`."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"cannot convert the activation {name!r}: only {', '.join(_ACTIVATIONS)}")
    module, x = _ACTIVATIONS[name](), torch.linspace(-4, 4, 17, dtype=torch.float64, device="cpu")
    if not torch.allclose(module(x), attrgetter(path)(source)(x), 0, 1e-5):
        raise ValueError(f"cannot convert '{path}': it is not the {name!r} that the config names")
    return module
