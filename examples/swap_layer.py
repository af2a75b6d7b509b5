"""Replace one nn.Linear, and compare its outputs and its size with the original's."""

import torch
from torch import nn

from mxfp4_linear import MXFP4Linear

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
linear = nn.Linear(1024, 2048, device=device, dtype=torch.bfloat16)
x = torch.randn(4, 1024, device=device, dtype=torch.bfloat16)
exact = linear(x).float()

for scheme in ("w4a16", "w4a4"):
    layer = MXFP4Linear.from_linear(linear, scheme=scheme)
    error = (layer(x) - exact).norm() / exact.norm()
    print(f"{layer}: relative error {error:.1%} on the {layer.plan(len(x)).backend} backend")

before, after = (sum(t.nbytes for t in m.state_dict().values()) for m in (linear, layer))
print(f"{before:,} bytes became {after:,}")
