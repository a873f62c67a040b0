"""Batched generation with a cache, from prompts padded in any way."""

from maskedlayers.generation.decoding import generate, stream

__all__ = ["generate", "stream"]
