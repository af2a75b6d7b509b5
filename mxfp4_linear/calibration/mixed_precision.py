"""`convert --bits`: keep in FP8 the layers that lose most for the bits that they take."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

from mxfp4_linear.calibration.backward import NoGradientsError
from mxfp4_linear.calibration.blocks import ModelError, advising, within
from mxfp4_linear.calibration.job import Job
from mxfp4_linear.calibration.methods.fisher import measure_fisher, stored_fisher
from mxfp4_linear.calibration.methods.products import fast_products
from mxfp4_linear.calibration.methods.sensitivity import layer_losses, unit_of
from mxfp4_linear.calibration.simulation import Simulation
from mxfp4_linear.calibration.streamed import Calibration, operations_by_path
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import MXFP4_BITS
from mxfp4_linear.operation import FP8, W4A16, Operation
from mxfp4_linear.recipe.architectures import can_be_fp8, fused_name
from mxfp4_linear.recipe.names import NamePatterns
from mxfp4_linear.recipe.selection import Reasons, fused_groups

MEASURED_TOKENS = 2048
_SCALE_BITS = 32  # for each row of an FP8 layer
_FLOAT_BITS = 16
_KEY, _REMEDY = "losses", "leave out --bits, and name the layers with --scheme-for"


@dataclass(frozen=True)
class Budget:
    """Chooses the layers that get more than MXFP4. `bits` averages over all that would."""

    bits: float
    calibration: Calibration  # its text is what the loss is measured on
    is_fitted: bool = False  # whether it goes on to fit the weights

    def __post_init__(self) -> None:
        if not MXFP4_BITS <= self.bits < _FLOAT_BITS:
            raise MXFP4Error(
                f"--bits is {self.bits:g}; give at least {MXFP4_BITS:g}, which MXFP4 itself takes "
                f"with its scales, and less than {_FLOAT_BITS}"
            )
        self.calibration.settings |= {"--bits": self.bits, "--calibrate": self.is_fitted}

    def __call__(self, plan: ConversionPlan, device: torch.device) -> Reasons:
        sequences, store = self.calibration.text(plan, device).fitted, self.calibration.store
        if (stored := store.get(_KEY)) is None:
            losses = self._measure(plan, device, sequences)
            store.put(_KEY, stored := {name: torch.tensor(loss) for name, loss in losses.items()})
        return self._choose(plan, {name: float(loss) for name, loss in stored.items()})

    def _measure(
        self, plan: ConversionPlan, device: torch.device, sequences: list[torch.Tensor]
    ) -> dict[str, float]:
        """By the groups that engines fuse."""
        source = self.calibration.source(plan, device)
        job, layers = self.calibration.job(plan, source), operations_by_path(plan, source)
        # FP8 layers round their inputs too, so what that loses cannot be won back.
        operations = {
            path: each if each.scheme.rounds_to_mxfp4 else each._replace(scheme=W4A16)
            for path, each in layers.items()
            if each.scheme is not FP8
        }
        losses: dict[str, float] = {}
        with advising(_REMEDY):
            if self.is_fitted:  # with the gradients that fitting needs in any case
                measure_fisher(job, layers, sequences, self.calibration.smooth, operations)
                losses = _fitted_losses(job)
            if operations.keys() - losses.keys():
                losses = _completed(losses, _rtn_losses(job, operations, sequences))
        if not all(map(math.isfinite, losses.values())):
            raise MXFP4Error("the model gave NaN or Inf; run `mxfp4-linear inspect` on it")
        groups = {unit_of(path): fused_name(source.layers[path].name) for path in operations}
        by_group: dict[str, float] = defaultdict(float)
        for unit, loss in losses.items():
            by_group[groups.get(unit, unit)] += loss
        return by_group

    def _choose(self, plan: ConversionPlan, losses: Mapping[str, float]) -> Reasons:
        """Float is for what engines take in no FP8, and for a budget that outlasts all the rest."""
        in_float = f"loses most, and --bits {self.bits:g} has room"
        config = plan.source.checkpoint.text_config

        def bits(name: str, form: str | None) -> float:
            layer = plan.quantized[name]
            n, k = layer.shape
            if form == in_float:
                return n * k * 8 * layer.float_dtype.itemsize
            return n * (8 * k + _SCALE_BITS) if form else n * k * MXFP4_BITS

        def cost(group: str, form: str) -> float:
            return sum(bits(name, form) - bits(name, chosen.get(name)) for name in groups[group])

        # A layer that was given a scheme by name stays quantized, as does an opted-in head.
        named = NamePatterns((pattern for pattern, _ in plan.recipe.scheme_for), loose=True)
        groups = {
            group: members
            for group, members in fused_groups(plan.quantized).items()
            if losses.get(group) and not any(map(named.matches, members))
        }
        weights = sum(math.prod(layer.shape) for layer in plan.quantized.values())
        room = (self.bits - MXFP4_BITS) * weights
        chosen: Reasons = {}
        forms = {
            group: FP8.name if can_be_fp8(names[0], config) else in_float
            for group, names in groups.items()
        }
        order = sorted(groups, key=lambda group: -losses[group] / cost(group, forms[group]))
        if sum(map(len, groups.values())) == len(plan.quantized):
            order.pop()  # or it might not be an MXFP4 checkpoint
        for upgrades in (forms, dict.fromkeys(forms, in_float)):
            for group in order:
                if (extra := cost(group, upgrades[group])) <= room:
                    room -= extra
                    chosen |= dict.fromkeys(groups[group], upgrades[group])
            if len(chosen) < sum(len(groups[group]) for group in order):
                break
        return chosen


def _fitted_losses(job: Job) -> dict[str, float]:
    return {
        f"{prefix}.{name}": fisher.loss
        for prefix in job.model.blocks
        for name, fisher in stored_fisher(job, prefix).items()
        if fisher.loss is not None
    }


def _rtn_losses(
    job: Job, operations: Mapping[str, Operation], sequences: list[torch.Tensor]
) -> dict[str, float]:
    def rounded(prefix: str, block: nn.Module) -> AbstractContextManager[nn.Module]:
        return Simulation(block, within(prefix, operations)).round_to_nearest()

    try:
        with fast_products(job.model.device):
            return layer_losses(job, operations, rounded, sequences, MEASURED_TOKENS)
    except NoGradientsError as error:
        raise ModelError(f"the model gives no gradients ({error})") from None


def _completed(fitted: dict[str, float], rtn: dict[str, float]) -> dict[str, float]:
    """Experts have no estimate of their own, and are taken to gain as the median layer does."""
    ratios = [loss / rtn[name] for name, loss in fitted.items() if rtn.get(name)]
    ratio = statistics.median(ratios or [1.0])
    return {name: ratio * loss for name, loss in rtn.items()} | fitted
