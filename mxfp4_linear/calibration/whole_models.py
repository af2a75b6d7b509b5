"""A source as one whole model, for the steps that cannot take it a block at a time."""

import gc
import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
import transformers

from mxfp4_linear.calibration.blocks import HOST
from mxfp4_linear.errors import FallbackWarning, naming
from mxfp4_linear.format import quantize
from mxfp4_linear.integrations.grouped import group_experts
from mxfp4_linear.integrations.transformers.filling import DecodedSource
from mxfp4_linear.integrations.transformers.loading import build_model
from mxfp4_linear.integrations.transformers.rearranging import Placed
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from mxfp4_linear.operation import W4A16, Operation
from mxfp4_linear.weights.checkpoints.float_layer import FloatLayer
from mxfp4_linear.weights.checkpoints.plan import Plan
from mxfp4_linear.weights.checkpoints.source import Source
from mxfp4_linear.weights.checkpoints.stored import LayerTensors

_Result = TypeVar("_Result")


def working_dtype(source: Source, device: torch.device | str) -> torch.dtype | None:
    """Most CPUs are far quicker in float32, so they use it if it takes under half the memory."""
    weights = sum(math.prod(tensor.shape) for tensor in source.checkpoint.tensors.values())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.float32 if str(device) == "cpu" and 4 * weights < memory / 2 else None


def with_named_outputs(model: Any) -> Any:
    """A config may ask for tuples, on which a causal model fails inside Transformers."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config.return_dict = True
    return model


def float_model(source: Source, device: torch.device | str) -> Any:
    dtype = working_dtype(source, device)
    model = build_model(source.checkpoint, device, dtype, lambda s: DecodedSource(s, source))
    return with_named_outputs(model)


class PlainlyRounded:
    """The model that a plan would give without calibration, built without being written."""

    def __init__(self, plan: Plan, operation_of: Callable[[str], Operation]) -> None:
        self.plan, self.operation_of = plan, operation_of

    def build(self, device: torch.device) -> Any:
        source = self.plan.source
        model = build_model(source.checkpoint, device, working_dtype(source, device), self._vacate)
        return with_named_outputs(model)

    def _vacate(self, skeleton: Skeleton) -> "PlainlyRounded":
        self.skeleton, self.layers = skeleton, vacate_planned(skeleton, self.plan)
        return self

    def fill(self) -> None:
        for path, layer in self.layers.items():
            weight = layer.read(self.skeleton.release(path))
            if layer.name in self.plan.output.operations:
                scheme, rotate, *_ = self.operation_of(layer.name)
                codes = quantize(weight, rotate=rotate)
                self.skeleton.fill_packed(path, LayerTensors(*codes, None, scheme.name, rotate))
            else:
                self.skeleton.fill_float(path, weight)
        group_experts(self.skeleton.model)


def vacate_planned(skeleton: Skeleton, plan: Plan) -> dict[str, Placed[FloatLayer]]:
    """Keep Transformers from loading the layers that are to be quantized or must be decoded."""
    layers = skeleton.place((*plan.quantized.values(), *plan.kept.values(), *plan.decoded))
    for path, layer in layers.items():
        with naming(layer.name):
            skeleton.vacate(path, layer, nbytes=0)
    return layers


def writer(plan: Plan, device: torch.device, write: Callable[[Any], _Result]) -> _Result:
    """Call `write` on the best form of the model that fits the device."""

    def with_rounded() -> _Result:
        return write(PlainlyRounded(plan, lambda _: Operation(W4A16)).build(device))

    return first_that_fits(
        lambda: write(float_model(plan.source, device)),
        {
            "its plainly rounded form writes the text": with_rounded,
            "the text is written on the CPU, slowly": lambda: write(float_model(plan.source, HOST)),
        },
    )


def first_that_fits(
    attempt: Callable[[], _Result], fallbacks: dict[str, Callable[[], _Result]]
) -> _Result:
    for announcement, fallback in fallbacks.items():
        with suppress(torch.OutOfMemoryError):
            return attempt()
        gc.collect()
        warnings.warn(f"the model does not fit the device, so {announcement}", FallbackWarning, 2)
        attempt = fallback
    return attempt()
