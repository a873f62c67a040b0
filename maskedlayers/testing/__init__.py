"""Find masking leaks in any `nn.Module`. Each check is one line for a test suite."""

from maskedlayers.testing.leaks import check_cache, check_causal, check_documents, check_padding
from maskedlayers.testing.report import LeakError
from maskedlayers.testing.skipping import check_skipping

__all__ = [
    "LeakError",
    "check_cache",
    "check_causal",
    "check_documents",
    "check_padding",
    "check_skipping",
]
