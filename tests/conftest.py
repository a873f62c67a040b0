import pytest
import torch

from maskedlayers.core import modes
from maskedlayers.core.attention import buckets
from maskedlayers.core.batch import reductions
from maskedlayers.layers import windows

torch.set_num_threads(1)  # The tensors are tiny, and the tests run in parallel.
collect_ignore_glob = ["released/[0-9]*/*"]  # Programs, which test_released.py runs.
PATHS = ["small", "large", "static"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def force(path, patch):
    """Run tiny inputs as they are, as large ones run, or as accelerators and exporters do."""
    if path == "large":
        patch.setitem(buckets.CALL_COST, "cpu", 0)
        patch.setattr(reductions, "_LONG", 0)
        patch.setattr(reductions, "_MAX_BAG", 2)
        patch.setattr(windows, "_MIN_ELEMENTS", 0)
    elif path == "static":
        patch.setattr(modes, "READS_THE_CPU", False)


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    force(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param
