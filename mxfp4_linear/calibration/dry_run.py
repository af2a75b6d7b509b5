"""What calibration would refuse, found without any weights."""

import torch
from torch import nn

from mxfp4_linear.calibration.blocks import advising
from mxfp4_linear.calibration.lazy_models import LazySource
from mxfp4_linear.calibration.pipeline import REMEDY
from mxfp4_linear.calibration.streamed import Calibration, operations_by_path
from mxfp4_linear.calibration.tracing import TRACED_TOKENS
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.errors import naming
from mxfp4_linear.model.loader.loading import NO_WEIGHTS


def check_calibration(calibration: Calibration, plan: ConversionPlan) -> None:
    """Read any text that is given, build the model empty, and run it as far as its first block."""
    sampling = calibration.sampling(plan)
    if calibration.corpus:
        sampling.read()
    source = LazySource(plan.source, plan.rounded, NO_WEIGHTS, NO_WEIGHTS)
    with naming(str(plan.source.checkpoint.folder)), advising(REMEDY):
        operations_by_path(plan, source)
        for module in source.model.model.modules():
            _fill_with_ones(module)
        job = calibration.job(plan, source)
        with job.stream([job.probe([torch.zeros(1, TRACED_TOKENS, dtype=torch.long)])]) as stream:
            next(iter(stream), None)


def _fill_with_ones(module: nn.Module) -> None:
    """One element stands for each tensor, so this takes no memory."""
    for held in (module._parameters, module._buffers, vars(module)):
        for name, tensor in held.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                value = torch.tensor(tensor.is_floating_point(), dtype=tensor.dtype)
                held[name] = value.expand(tensor.shape)  # type: ignore[assignment]
