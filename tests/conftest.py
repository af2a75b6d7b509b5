import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Tests must neither depend on a timing nor add to the developer's tuning file.
os.environ["MXFP4_LINEAR_AUTOTUNE"] = "off"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def poisoned_memory():
    """Make `torch.empty` return NaN and 0xFF, so that anything a kernel leaves unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
