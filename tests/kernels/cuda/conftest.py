import pytest
import torch

from mxfp4_linear.kernels.hardware import H100, architecture_of


@pytest.fixture
def hopper(poisoned_memory):
    if architecture_of(torch.device("cuda", 0)).name != H100.name:
        pytest.skip("these plans are Hopper's")


@pytest.fixture
def adjacent_calls(hopper, monkeypatch):
    """Poisoning an output takes a kernel, which would come between two calls."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
