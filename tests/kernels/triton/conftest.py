import pytest

from mxfp4_linear.kernels.dispatch import guard
from mxfp4_linear.kernels.dispatch.planning import BACKEND_VARIABLE


@pytest.fixture
def triton_backend(monkeypatch):
    """Without the guard, whose own launches would be counted with the test's."""
    monkeypatch.setenv(BACKEND_VARIABLE, "triton")
    monkeypatch.setattr(guard, "GUARDED_BACKENDS", ())
