"""A drop-in `nn.Linear` with 4-bit MXFP4 weights."""

import importlib
from typing import TYPE_CHECKING, Any

from mxfp4_linear import migrate
from mxfp4_linear.errors import check_torch as _check_torch

if TYPE_CHECKING:
    from mxfp4_linear.errors import MXFP4Error as MXFP4Error
    from mxfp4_linear.format import dequantize as dequantize
    from mxfp4_linear.format import quantize as quantize
    from mxfp4_linear.integrations.transformers.config import MXFP4Config as MXFP4Config
    from mxfp4_linear.model.loader.loading import load_model as load_model
    from mxfp4_linear.nn.base import warm_up as warm_up
    from mxfp4_linear.nn.experts import MXFP4Experts as MXFP4Experts
    from mxfp4_linear.nn.fused_linear import FusedLinear as FusedLinear
    from mxfp4_linear.nn.linear import MXFP4Linear as MXFP4Linear
    from mxfp4_linear.operation import Activation as Activation
    from mxfp4_linear.quantization import quantize_model as quantize_model

__version__ = "0.3.0"

# Names resolve on first use, because serving engines import this package in every process they
# start, whether or not it is used, and `mxfp4-linear --help` should not wait for torch.
_MODULE_OF = {
    "Activation": "mxfp4_linear.operation",
    "FusedLinear": "mxfp4_linear.nn.fused_linear",
    "MXFP4Config": "mxfp4_linear.integrations.transformers.config",
    "MXFP4Error": "mxfp4_linear.errors",
    "MXFP4Experts": "mxfp4_linear.nn.experts",
    "MXFP4Linear": "mxfp4_linear.nn.linear",
    "dequantize": "mxfp4_linear.format",
    "load_model": "mxfp4_linear.model.loader.loading",
    "quantize": "mxfp4_linear.format",
    "quantize_model": "mxfp4_linear.quantization",
    "warm_up": "mxfp4_linear.nn.base",
}
__all__ = list(_MODULE_OF)
# The other classes that `migrate` gives to old pickles.
_MODULE_OF_STORED = {
    "CalibrationOptions": "mxfp4_linear.quantization",
    "ExpertLoop": "mxfp4_linear.model.expert_loop",
    "FusedMLP": "mxfp4_linear.model.fused_mlp",
    "Fusion": "mxfp4_linear.model.fused_mlp",
    "ModuleDict": "torch.nn",
    "MXFP4Quantizer": "mxfp4_linear.model.loader.quantizer",
    "Projection": "mxfp4_linear.nn.projections",
    "StoredConfig": "mxfp4_linear.model.loader.quantizer",
    "SwapReport": "mxfp4_linear.quantization",
}


def _find(name: str) -> Any:
    return getattr(importlib.import_module((_MODULE_OF | _MODULE_OF_STORED)[name]), name)


def _extensions() -> Any:
    return importlib.import_module("mxfp4_linear.integrations.extensions")


# Other libraries are left as they are until one of our modules exists.
ON_FIRST_MODULE = [lambda: _extensions().extend_libraries()]
migrate.stand_in_for_old_modules(_find)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in ("Activation", "MXFP4Error"):  # those two need no torch
        _check_torch()
    if name == "load_model":
        _find("MXFP4Config")  # which lets `from_pretrained` read what `load_model` does
    if name in ("MXFP4Config", "load_model", "quantize_model"):
        _extensions().register_readers()
    value = globals()[name] = _find(name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
