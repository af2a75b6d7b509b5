"""The record of smoothing: the factors by which it divided modules' inputs and outputs.

An adapter was trained on the undivided values, and needs them to fit.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from mxfp4_linear.checkpoints.files.checkpoint import SMOOTHING_FILE
from mxfp4_linear.checkpoints.files.tensor_files import read_header

RECORD = "mxfp4_linear"  # our own entry in config.json
# By a module's path and then `.inputs` or `.outputs`. Under `.weight` and `.bias` are the source's
# values of the vectors that were rescaled.
Factors = dict[str, torch.Tensor]


def is_smoothed(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get(RECORD), dict) and "smoothing" in config[RECORD]


def marked_as_smoothed(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config's entry with the mark."""
    return {**config.get(RECORD, {}), "smoothing": SMOOTHING_FILE}


def unsmoothed(rows: torch.Tensor, which: slice, n: int, factors: Factors) -> torch.Tensor:
    """Undo a layer's `inputs` and `outputs` factors, in some of its `n` rows."""
    if "inputs" in factors:
        rows = rows / factors["inputs"].to(rows)
    if "outputs" in factors:
        rows = rows * output_factors(factors, n)[which, None].to(rows)
    return rows


def output_factors(factors: Factors, n: int) -> torch.Tensor:
    """Of a fused gate and up projection, only the last rows were rescaled."""
    return torch.nn.functional.pad(factors["outputs"], (n - len(factors["outputs"]), 0), value=1)


def write_factors(folder: Path, factors: Factors) -> None:
    path = folder / SMOOTHING_FILE
    path.parent.mkdir(exist_ok=True)
    save_file({key: tensor.cpu().clone() for key, tensor in factors.items()}, path)


def read_factors(path: Path) -> Factors:
    """Return none if the file was lost."""
    tensors = read_header(path)[0] if path.exists() else {}
    return {key: tensor.read().float() for key, tensor in tensors.items()}
