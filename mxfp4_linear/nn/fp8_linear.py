"""`FP8Linear`: a layer of a mixed model that keeps 8 bits, as the engines' FP8 methods run it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import round_tokens
from mxfp4_linear.kernels.dispatch.warmup import CallSettings
from mxfp4_linear.nn.base import PackedModule
from mxfp4_linear.operation import FP8, Operation
from mxfp4_linear.weights.placeholder import WeightPlaceholder

_PLAIN_KEYS = ("weight", "weight_scale")


class FP8Linear(PackedModule, nn.Linear):
    """Frozen E4M3 weights with a scale for each row, and inputs rounded to E4M3 by token.

    It has no kernel of its own, and decodes its weights at each call.
    """

    codes: Tensor
    scales: Tensor

    _PACKED = ("codes", "scales")
    _STATE_ONLY = _PLAIN_KEYS
    weight_scale = input_scale = None

    def __init__(
        self, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype, name: str
    ) -> None:
        """Take the `[N, K]` bytes of the values, and float32 scales `[N, 1]`."""
        nn.Module.__init__(self)  # nn.Linear's own would allocate the float weight
        self.out_features, self.in_features = codes.shape
        self.name, self.operation = name, Operation(FP8)
        self.register_buffer("codes", codes.contiguous(), persistent=False)
        self.register_buffer("scales", scales.contiguous(), persistent=False)
        self._mark(dtype, codes.device)
        frozen = None if bias is None else nn.Parameter(bias.detach().clone(), False)
        self.register_parameter("bias", frozen)

    def forward(self, input: Tensor) -> Tensor:
        rounded = round_tokens(input.detach()).to(input.dtype)
        if input.requires_grad:  # straight through, as in an MXFP4 layer
            rounded = rounded + (input - input.detach())
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return nn.functional.linear(rounded, self.dequantize(input.dtype), bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape = (self.out_features, self.in_features)
        return WeightPlaceholder(shape, self.dtype_marker.dtype, self.codes.device, self.label)

    @property
    def label(self) -> str:
        return self.name

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.codes.view(torch.float8_e4m3fn).float() * self.scales).to(dtype)

    def _calls(self, dtype: torch.dtype | None) -> list[CallSettings]:
        return []

    def _plain_state(self) -> dict[str, Tensor]:
        return {"weight": self.codes.view(torch.float8_e4m3fn), "weight_scale": self.scales}

    def _plain_keys(self) -> tuple[Sequence[str], Sequence[str]]:
        return _PLAIN_KEYS, ()

    def _load_plain(self, state: Mapping[str, Tensor], replace_storage: bool) -> None:
        for key, held in self._plain_state().items():
            given = state[key]
            if (given.dtype, given.shape) != (held.dtype, held.shape):
                raise MXFP4Error(
                    f"its {key} is {given.dtype} {list(given.shape)}, where this FP8 layer needs "
                    f"{held.dtype} {list(held.shape)}"
                )
            if not (given.is_meta or given.float().isfinite().all()):
                raise MXFP4Error(f"its {key} holds NaN or Inf; repair the source weights")
        codes, scales = state["weight"].view(torch.uint8), state["weight_scale"]
        if replace_storage:
            self.codes, self.scales = codes, scales
            self._mark(self.dtype_marker.dtype, codes.device)
        else:
            self.codes.copy_(codes)
            self.scales.copy_(scales)
