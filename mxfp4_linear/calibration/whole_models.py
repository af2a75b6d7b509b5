"""A source as one whole model, for the steps that cannot take it a block at a time."""

import gc
import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
import transformers

from mxfp4_linear.calibration.blocks import HOST
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.model.loader.filling import defer_floats
from mxfp4_linear.model.loader.loading import build_model
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.operation import W4A16, Operation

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
    """The source as it is, with any quantized layers decoded."""
    encoded = [layer for layer in source.layers.values() if layer.encoding]
    return _built(source, device, lambda s: defer_floats(s, s.place(encoded), {}))


def rtn_model(
    plan: ConversionPlan, device: torch.device, operations: Mapping[str, Operation]
) -> tuple[Any, dict[str, str]]:
    """Return the model rounded to nearest, unwritten, and the stored name of each new layer."""
    names: dict[str, str] = {}

    def defer(skeleton: Skeleton) -> None:
        layers = skeleton.place(plan.rewritten)
        names.update({path: each.name for path, each in layers.items() if each.name in operations})
        defer_floats(skeleton, layers, {path: operations[name] for path, name in names.items()})

    return _built(plan.source, device, defer), names


def _built(source: Source, device: torch.device | str, defer: Callable[[Skeleton], None]) -> Any:
    dtype = working_dtype(source, device)
    return with_named_outputs(build_model(source.checkpoint, device, dtype, defer))


def with_best_model(
    plan: ConversionPlan, device: torch.device, generate: Callable[[Any], _Result]
) -> _Result:
    """Call `generate` on the best form of the model that fits the device."""
    weights_only = dict.fromkeys(plan.output.operations, Operation(W4A16))
    return first_that_fits(
        lambda: generate(float_model(plan.source, device)),
        {
            "its RTN form generates the text": lambda: generate(
                rtn_model(plan, device, weights_only)[0]
            ),
            "the text is generated on the CPU, slowly": lambda: generate(
                float_model(plan.source, HOST)
            ),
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
