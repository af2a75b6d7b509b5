"""Replace every nn.Linear of a PyTorch model in place."""

import torch
from torch import nn

from mxfp4_linear import quantize_model


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(100, 256)  # 100 is not a multiple of 32, so this one stays
        self.body = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
        self.head = nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.stem(x)))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Classifier().to(device, torch.bfloat16)
x = torch.randn(8, 100, device=device, dtype=torch.bfloat16)
exact = model(x).float()

report = quantize_model(model, ignore=["head"])
print(report)
print(model)
print(f"Relative error {(model(x) - exact).norm() / exact.norm():.1%}")
