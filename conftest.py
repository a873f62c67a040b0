import pytest
import torch


@pytest.fixture(autouse=True)
def _doctests_know_torch(doctest_namespace: dict) -> None:
    doctest_namespace["torch"] = torch
    torch.manual_seed(0)
