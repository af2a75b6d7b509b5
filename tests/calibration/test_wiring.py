import pytest
import torch

from mxfp4_linear.calibration.methods import smoothquant
from mxfp4_linear.calibration.tracing import Trace


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (lambda x, y: x + y / 4, ("norm", pytest.approx(0.25))),
        (lambda x, y: x + y.tanh(), None),
        (lambda x, y: y, None),
    ],
)
def test_the_residual_stream_is_found_by_what_it_holds(finish, expected):
    torch.manual_seed(0)
    block, x = Gated(lambda normed, up: (up, 0)).requires_grad_(False), torch.randn(1, 8, 32)
    assert Trace(block, lambda: finish(x, block(x))).residual("down_proj") == expected


class Gated(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.norm, self.between = torch.nn.RMSNorm(32), between
        self.gate_proj, self.up_proj, self.down_proj = (torch.nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        inner, extra = self.between(normed, self.up_proj(normed))
        return self.down_proj(self.gate_proj(normed).relu() * inner) + extra


@pytest.mark.parametrize(
    ("between", "producers"),
    [
        (lambda normed, up: (up, 0), {"norm", "up_proj"}),
        (lambda normed, up: (up.clamp(-20, 20), 0), {"norm"}),
        (lambda normed, up: (up + 1, 0), {"norm"}),
        (lambda normed, up: (up, normed), {"up_proj"}),
        (lambda normed, up: (up, 0 * normed.argmax()), {"up_proj"}),
    ],
    ids=["plain", "clamp never reached", "shift", "residual", "use with no effect on this text"],
)
def test_smoothing_is_only_where_it_cancels(between, producers):
    torch.manual_seed(0)
    block, x = Gated(between).requires_grad_(False), torch.randn(1, 8, 32)
    layers = ["gate_proj", "up_proj", "down_proj"]
    trace = Trace(block, lambda: block(x))
    links = smoothquant.find_links(trace, trace.groups(layers), layers)
    assert {link.producer for link in links} == producers
    assert torch.equal(block(x), trace.result)
