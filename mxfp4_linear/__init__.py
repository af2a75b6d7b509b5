"""A drop-in `nn.Linear` with 4-bit MXFP4 weights."""

import importlib
from typing import TYPE_CHECKING, Any

from mxfp4_linear.errors import check_torch as _check_torch

if TYPE_CHECKING:
    from mxfp4_linear.errors import MXFP4Error as MXFP4Error
    from mxfp4_linear.experts import MXFP4Experts as MXFP4Experts
    from mxfp4_linear.format import dequantize as dequantize
    from mxfp4_linear.format import quantize as quantize
    from mxfp4_linear.fusion import FusedLinear as FusedLinear
    from mxfp4_linear.integrations.pytorch import quantize_model as quantize_model
    from mxfp4_linear.integrations.transformers.loading import load_model as load_model
    from mxfp4_linear.integrations.transformers.quantizer import MXFP4Config as MXFP4Config
    from mxfp4_linear.layer import MXFP4Linear as MXFP4Linear
    from mxfp4_linear.operation import Activation as Activation
    from mxfp4_linear.packed_module import warm_up as warm_up

__version__ = "0.1.0"

# Names resolve on first use, because serving engines import this package in every process they
# start, whether or not it is used, and `mxfp4-linear --help` should not wait for torch.
_MODULE_OF = {
    "Activation": "operation",
    "FusedLinear": "fusion",
    "MXFP4Config": "integrations.transformers.quantizer",
    "MXFP4Error": "errors",
    "MXFP4Experts": "experts",
    "MXFP4Linear": "layer",
    "dequantize": "format",
    "load_model": "integrations.transformers.loading",
    "quantize": "format",
    "quantize_model": "integrations.pytorch",
    "warm_up": "packed_module",
}
__all__ = list(_MODULE_OF)


def _extensions() -> Any:
    return importlib.import_module("mxfp4_linear.integrations.extensions")


# Other libraries are left as they are until one of our modules exists.
ON_FIRST_MODULE = [lambda: _extensions().extend_libraries()]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULE_OF[name] not in ("errors", "operation"):  # those two need no torch
        _check_torch()
    if name in ("MXFP4Config", "load_model", "quantize_model"):
        _extensions().register_readers()
    value = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
