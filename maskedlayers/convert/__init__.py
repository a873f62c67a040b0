"""Our layers with the weights of torch's or transformers' modules, and the way back."""

from maskedlayers.convert.torch_nn import from_torch
from maskedlayers.convert.transformers_models import from_transformers, to_transformers

__all__ = ["from_torch", "from_transformers", "to_transformers"]
