"""Reference models. Each file uses only public names, so you can copy it and change it."""

from maskedlayers.models.encoder import SequenceEncoder
from maskedlayers.models.gpt import GPT

__all__ = ["GPT", "SequenceEncoder"]
