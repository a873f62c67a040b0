import os

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would send it by default.


@pytest.fixture(autouse=True)
def _doctests_know_torch(doctest_namespace: dict) -> None:
    doctest_namespace["torch"] = torch
    torch.manual_seed(0)
