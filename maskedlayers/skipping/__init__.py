"""`skip_padding`: a transformers model that stays what it is, and stops computing its padding."""

from maskedlayers.skipping.changing import skip_padding

__all__ = ["skip_padding"]
