"""`convert --bits`: leave in float the layers that lose most for the bits that they take."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from mxfp4_linear.calibration.blocks import HOST
from mxfp4_linear.calibration.methods.sensitivity import layer_losses, unit_of
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.calibration.whole_models import first_that_fits, float_model, rtn_model
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import MXFP4_BITS
from mxfp4_linear.recipe.architectures import fused_name
from mxfp4_linear.recipe.names import NamePatterns
from mxfp4_linear.recipe.selection import fused_groups

MEASURED_TOKENS = 2048
_FLOAT_BITS = 16  # a layer of a quantized source that is left alone is written in bfloat16


@dataclass(frozen=True)
class Budget:
    """Chooses a conversion's float layers. `bits` is an average over those it would quantize."""

    bits: float
    calibration: Calibration  # its text is what the loss is measured on

    def __post_init__(self) -> None:
        if not MXFP4_BITS <= self.bits < _FLOAT_BITS:
            raise MXFP4Error(
                f"--bits is {self.bits:g}; give at least {MXFP4_BITS:g}, which MXFP4 itself takes "
                f"with its scales, and less than {_FLOAT_BITS}"
            )

    def __call__(self, plan: ConversionPlan, device: torch.device) -> dict[str, str]:
        sequences = self.calibration.sequences(plan, device)

        def measure(device: torch.device) -> dict[str, float]:
            rounded, names = rtn_model(plan, device, plan.output.operations)
            losses = layer_losses(
                float_model(plan.source, device), rounded, sequences, MEASURED_TOKENS
            )
            groups = {unit_of(path): fused_name(name) for path, name in names.items()}
            by_group: dict[str, float] = defaultdict(float)
            for unit, loss in losses.items():
                by_group[groups[unit]] += loss
            return by_group

        losses = first_that_fits(
            lambda: measure(device),
            {"each layer's loss is measured on the CPU": lambda: measure(HOST)},
        )
        if not all(map(math.isfinite, losses.values())):
            raise MXFP4Error("the model gave NaN or Inf; run `mxfp4-linear inspect` on it")
        return dict.fromkeys(
            self._choose(plan, losses), f"loses most, and --bits {self.bits:g} has room"
        )

    def _choose(self, plan: ConversionPlan, losses: Mapping[str, float]) -> Iterator[str]:
        def extra_bits(name: str) -> float:
            layer = plan.quantized[name]
            width = _FLOAT_BITS if layer.encoding else 8 * layer.stored.dtype.itemsize
            return (width - MXFP4_BITS) * math.prod(layer.shape)

        weights = sum(math.prod(layer.shape) for layer in plan.quantized.values())
        room = (self.bits - MXFP4_BITS) * weights
        # A layer that was given a scheme by name stays quantized, as does an opted-in head.
        named = NamePatterns((pattern for pattern, _ in plan.recipe.scheme_for), loose=True)
        groups = {
            group: members
            for group, members in fused_groups(plan.quantized).items()
            if losses.get(group) and not any(map(named.matches, members))
        }
        costs = {group: sum(map(extra_bits, members)) for group, members in groups.items()}
        for group in sorted(groups, key=lambda group: -losses[group] / costs[group]):
            if costs[group] <= room:
                room -= costs[group]
                yield from groups[group]
