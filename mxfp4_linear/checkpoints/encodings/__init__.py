"""The ways in which a quantized weight is stored, each of which decodes a few rows at a time.

The converter reads its sources through these, and the loader a mixed checkpoint's other layers.
"""

from typing import Protocol

import torch

from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor

# For activations and KV caches. They mean nothing once the weights are decoded.
RUNTIME_SCALE_NAMES = (
    *("input_scale", "input_scale_ub", "activation_scale", "output_scale", "input_zero_point"),
    *("input_global_scale", "input_scale_2"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
)


class Encoding(Protocol):
    @property
    def label(self) -> str:
        """The format's name, such as fp8 or int4."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def tensors(self) -> list[StoredTensor]: ...

    def decode(self, start: int, stop: int, device: torch.device | str) -> torch.Tensor:
        """Return these rows of the weight in float32."""
