"""Who gets which counters, with mocks for streams and captures. `test_gpu.py` has real ones."""

from types import SimpleNamespace

import pytest
import torch

from mxfp4_linear.kernels.runtime import workspace

DEVICE = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    state = SimpleNamespace(stream=0, capturing=False)
    monkeypatch.setattr(workspace, "_arenas", {})
    monkeypatch.setattr(workspace, "current_stream", lambda _: state.stream)
    monkeypatch.setattr(workspace, "is_capturing", lambda _: state.capturing)
    return state


def claim(count):
    """Take counters and spoil them, so that anyone who shares them finds out."""
    counters = workspace.counters(DEVICE, count)
    assert len(counters) >= count
    assert not counters.any()
    return counters.fill_(1)


def test_eager_calls_share_counters_only_within_a_stream(gpu):
    first = claim(100)
    assert workspace.counters(DEVICE, 7).data_ptr() == first.data_ptr()
    for stream in range(1, 400):  # more than one chunk holds
        gpu.stream = stream
        claim(100)


def test_captured_calls_never_share_even_when_the_arena_runs_out(gpu):
    workspace.reserve(DEVICE)
    eager = claim(100).untyped_storage().data_ptr()
    gpu.capturing = True
    from_arena = [claim(4000).untyped_storage().data_ptr() == eager for _ in range(300)]
    assert from_arena[0]
    assert not from_arena[-1]


def test_a_capture_sets_nothing_aside(gpu):
    """Its memory belongs to the graph, and is cleared only when the graph runs."""
    gpu.capturing = True
    workspace.reserve(DEVICE)
    claim(100)
    assert not workspace._arena(DEVICE).chunks


def test_a_launch_with_very_many_tiles_gets_fresh_counters(gpu):
    claim(100_000)
    claim(100_000)
