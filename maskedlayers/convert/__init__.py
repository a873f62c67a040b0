"""Our layers with the weights, dtype, device and mode of torch's or transformers' modules."""

from maskedlayers.convert.torch_nn import from_torch
from maskedlayers.convert.transformers_models import from_transformers

__all__ = ["from_torch", "from_transformers"]
