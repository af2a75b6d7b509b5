"""`quantize_model`: swap the linear layers of a live model."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations.linears import is_linear
from mxfp4_linear.integrations.recipe import Calibration, Recipe
from mxfp4_linear.integrations.survey import ADAPTER, ALREADY_QUANTIZED, survey
from mxfp4_linear.integrations.swap import swap_layers
from mxfp4_linear.operation import DEFAULT_SCHEME
from mxfp4_linear.weights.models.names import group_by_value, summarize
from mxfp4_linear.weights.models.selection import IGNORED, ignored_layers


@dataclass(frozen=True)
class SwapReport:
    quantized: list[str]
    skipped: dict[str, str]  # each layer left as it was, with the reason

    def __str__(self) -> str:
        lines = [f"Quantized {len(self.quantized)} layers, skipped {len(self.skipped)}"]
        reasons = group_by_value(self.skipped)
        return "\n".join(lines + [f"  {why}: {summarize(names)}" for why, names in reasons.items()])


def quantize_model(
    model: nn.Module,
    scheme: str = DEFAULT_SCHEME,
    ignore: Iterable[str] = ("lm_head",),
    *,
    rotate: bool = False,
    scheme_for: Mapping[str, str] | None = None,
    calibrate: bool = False,
    calibration: Any = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    smooth: bool = False,
) -> SwapReport:
    """Replace, in place, each `nn.Linear`, GPT-2 `Conv1D` and block of experts by MXFP4 ones.

    `ignore` and the keys of `scheme_for` are names, globs and `re:` expressions. `calibrate` fits a
    causal language model's weights on text that it writes itself, and `calibration` on the text
    given. A layer that cannot be quantized stays as it is, with a warning, and the report gives the
    reason. After an error, nothing has changed.
    """
    fitting = Calibration.asked(calibrate, calibration, calibration_tokens, seed, tokenizer, smooth)
    recipe = Recipe.of(scheme, rotate, scheme_for, fitting)
    if is_linear(model):
        raise MXFP4Error("a bare layer cannot be swapped in place; use MXFP4Linear.from_linear")
    widths, obstacles = survey(model)
    skipped = obstacles | dict.fromkeys(ignored_layers(widths, ignore), IGNORED)
    operations = recipe.operations(widths, skipped, obstacles)
    report = SwapReport(
        [name for name in widths if name in operations],
        {name: skipped[name] for name in widths if name not in operations},
    )
    if not set(report.skipped.values()) <= {IGNORED, ALREADY_QUANTIZED, ADAPTER}:
        warnings.warn(str(report), stacklevel=2)  # first, since a filter may make it an error
    swap_layers(model, operations, recipe.calibration)
    return report
