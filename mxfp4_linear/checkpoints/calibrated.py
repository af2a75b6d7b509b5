"""What calibration gives to those who store it."""

from typing import NamedTuple

import torch


class CalibratedLayer(NamedTuple):
    name: str
    packed: torch.Tensor
    scales: torch.Tensor
    error: float  # of its outputs on the calibration text, relative to their size


class Rescaled(NamedTuple):
    """A norm's weight or a bias that smoothing changed."""

    name: str
    values: torch.Tensor


class SmoothingFactors(NamedTuple):
    key: str
    values: torch.Tensor


Calibrated = CalibratedLayer | Rescaled | SmoothingFactors
