"""Reference models. Each file uses only public names, so you can copy it and change it."""

from maskedlayers.models.encoder import SequenceEncoder
from maskedlayers.models.gpt import GPT
from maskedlayers.models.seq2seq import Seq2Seq

__all__ = ["GPT", "Seq2Seq", "SequenceEncoder"]
