"""An engine's linear layer on our kernels: create, let the engine shard and fuse, pack, run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mxfp4_linear import ops
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE, NAN_SCALE, check_width
from mxfp4_linear.integrations.serving import METHOD_NAME, EngineLogger
from mxfp4_linear.integrations.serving.load_check import not_loaded
from mxfp4_linear.integrations.serving.settings import warn_of_departure
from mxfp4_linear.kernels.dispatch.warmup import CallSettings, prepare_all
from mxfp4_linear.kernels.hardware import architecture_of
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Plan
from mxfp4_linear.operation import Operation
from mxfp4_linear.weights.packed import PackedWeight

_BYTE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)

Store = Callable[[Any, str, torch.Tensor], None]  # writes a parameter of an engine's layer


@dataclass
class ServedLinear:
    """One layer's settings. Its tensors stay parameters of the engine's layer, as `weight`,
    `weight_scale`, `weight_row_ranges` and `static_scale`, so that the engine can offload and
    reload them."""

    operation: Operation
    name: str = ""
    n: int = 0
    k: int = 0
    spread: int = 0

    @property
    def scheme(self) -> str:
        return self.operation.scheme.name

    @property
    def rotate(self) -> bool:
        return self.operation.rotate

    def pack(self, layer: Any, store: Store, logger: EngineLogger) -> None:
        """Turn the layer's plain codes and scales into the kernels' layout, written by `store`."""
        with naming(self.name):
            weight = PackedWeight.from_plain(_bytes(layer.weight.data), layer.weight_scale.data)
        self.n, self.k, self.spread = weight.n, weight.k, weight.spread
        store(layer, "weight", weight.codes)
        store(layer, "weight_scale", weight.scales)
        store(layer, "weight_row_ranges", weight.row_ranges)
        self.operation = self.operation.with_scale(getattr(layer, "input_scale", None))
        if self.operation.static_scale:
            scales = layer.input_scale.data
            store(layer, "static_scale", largest_input_scale(self.name, scales, logger))

    def unpack(self, layer: Any, store: Store) -> None:
        """Go back to the plain layout, so that more weights can be loaded."""
        codes, scales = self.packed_weight(layer).to_plain()
        store(layer, "weight", codes)
        store(layer, "weight_scale", scales)

    def packed_weight(self, layer: Any) -> PackedWeight:
        tensors = _bytes(layer.weight), layer.weight_scale, layer.weight_row_ranges
        input_scale = layer.static_scale if self.operation.static_scale else None
        return PackedWeight(*tensors, self.n, self.k, self.spread, input_scale)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return ops.linear(x, self.packed_weight(layer), bias, self.operation, self.name)

    def warm_up(
        self, layer: Any, logger: EngineLogger, max_tokens: int = TOKEN_BUCKETS[-1]
    ) -> None:
        """Compile every kernel that serving can ask for, and log which backends those are."""
        weight = self.packed_weight(layer)
        # Engines hold a bias back on most ranks, and wherever they add it themselves.
        biases = [None] if getattr(layer, "bias", None) is None else [None, layer.bias]
        calls = [CallSettings(layer.params_dtype, weight, bias, self.operation) for bias in biases]
        with naming(self.name):
            plans = prepare_all(calls, max_tokens)
        announce_kernels(logger, plans, self.operation, weight.codes.device)


def announce_kernels(
    logger: EngineLogger,
    plans: Iterable[Plan],
    operation: Operation,
    device: torch.device,
    subject: str = "",
) -> None:
    backends = " and ".join(sorted({plan.backend for plan in plans}))
    logger.info_once(
        f"{METHOD_NAME}: {subject}scheme {operation.scheme}{' with rotation' * operation.rotate}"
        f"{' with static input scales' * operation.static_scale}, "
        f"backend {backends}, on {architecture_of(device).name}"
    )


def largest_input_scale(name: str, scales: torch.Tensor, logger: EngineLogger) -> torch.Tensor:
    """Projections that an engine fuses round their input once, by the scale that clips least."""
    if scales.isnan().any():
        raise not_loaded(name, "its static input scale was not loaded")
    if not ((scales > 0) & scales.isfinite()).all():
        raise MXFP4Error(f"{name}: a static input scale is not a positive number; calibrate again")
    largest = scales.amax(-1, keepdim=True)
    if (scales != largest).any():
        warn_of_departure(
            "projections that the engine fuses have different input scales, and all take the "
            "largest",
            logger,
        )
    return largest


def check_shard(name: str, shard_k: int, full_k: int) -> None:
    """Refuse a tensor-parallel split of the inputs that would cut through a block."""
    with naming(name):
        check_width(full_k)
        if shard_k % BLOCK_SIZE:
            blocks = full_k // BLOCK_SIZE
            sizes = [size for size in range(1, 17) if blocks % size == 0]
            raise MXFP4Error(
                f"tensor-parallel size {full_k // shard_k} splits its {full_k} inputs into shards "
                f"of {shard_k}, which cuts through an MXFP4 block of {BLOCK_SIZE}; "
                f"the sizes that fit this layer are {sizes}"
            )


def unloaded_tensors(n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return codes and scales to load into, which `pack` refuses if a row is left unloaded."""
    codes = torch.zeros(n, k // 2, dtype=torch.uint8)
    return codes, torch.full((n, k // BLOCK_SIZE), NAN_SCALE, dtype=torch.uint8)


def checkpoint_bytes(loaded: torch.Tensor) -> torch.Tensor:
    """Check a checkpoint's codes or scales, which an engine would cast from any type at all."""
    if loaded.dtype not in _BYTE_DTYPES:
        raise MXFP4Error(
            "the checkpoint's config says that this layer is MXFP4, but it holds a "
            f"{loaded.dtype} tensor; add the layer to the config's list of excluded layers"
        )
    return loaded.view(torch.uint8)


def frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _bytes(codes: torch.Tensor) -> torch.Tensor:
    return codes if codes.dtype == torch.uint8 else codes.view(torch.uint8)
