import pytest
import torch

from maskedlayers import layout

torch.set_num_threads(1)  # The tensors are tiny, and the tests run in parallel.


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["packed", "static"])
def path(request, monkeypatch):
    """Force one path, whatever the size. Static is what accelerators and tracers get."""
    if request.param == "packed":
        monkeypatch.setattr(layout, "MIN_WORK", 0)
    else:
        for module in ("layout", "kernel", "functional", "layers.rnn"):
            monkeypatch.setattr(f"maskedlayers.{module}.is_readable", lambda mask: False)
    return request.param


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param
