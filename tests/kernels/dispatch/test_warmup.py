import torch

from mxfp4_linear import MXFP4Linear, warm_up
from mxfp4_linear.kernels.cuda import programs
from tests import oracle


def test_warming_up_without_an_nvidia_card_needs_no_nvrtc(monkeypatch):
    """The tests' own environment has NVRTC, and a ROCm or CPU build of torch does not."""

    def missing():
        raise OSError("No module named 'cuda'")

    monkeypatch.setattr(programs, "nvrtc", missing)
    packed, scales = oracle.random_weight(96, 64)
    warm_up(layer := MXFP4Linear.from_packed(packed, scales, scheme="w4a16"))
    x = oracle.random_input(3, 64, torch.bfloat16)
    oracle.assert_matches(layer(x), x, packed, scales, scheme="w4a16")
