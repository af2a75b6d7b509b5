"""`quantize_model`: swap the linear layers of a live model."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model.linears import is_linear
from mxfp4_linear.model.scan import scan
from mxfp4_linear.model.swap import FittedModel, swap_layers
from mxfp4_linear.operation import DEFAULT_SCHEME, Operation
from mxfp4_linear.recipe import selection
from mxfp4_linear.recipe.names import group_by_value, summarize
from mxfp4_linear.recipe.recipe import Recipe

_EXPECTED = {
    *(selection.IGNORED, selection.ALREADY_QUANTIZED, selection.ADAPTER),
    *(selection.EMBEDDING, *selection.OPTIONAL),
}


@dataclass(frozen=True)
class SwapReport:
    quantized: list[str]
    skipped: dict[str, str]  # each layer left as it was, with the reason

    def __str__(self) -> str:
        lines = [f"Quantized {len(self.quantized)} layers, skipped {len(self.skipped)}"]
        reasons = group_by_value(self.skipped)
        return "\n".join(lines + [f"  {why}: {summarize(names)}" for why, names in reasons.items()])


@dataclass(frozen=True)
class CalibrationOptions:
    text: Any  # None: the model generates its own
    tokens: int | None
    seed: int
    tokenizer: Any
    smooth: bool = False

    def if_asked(self, calibrate: bool) -> "CalibrationOptions | None":
        if calibrate or self.text is not None:
            return self
        if self.tokens is not None or self.tokenizer is not None or self.smooth:
            raise MXFP4Error(
                "calibration_tokens, tokenizer and smooth need calibrate=True or calibration="
            )
        return None

    def fit(self, model: nn.Module, operations: Mapping[str, Operation]) -> FittedModel:
        from mxfp4_linear.calibration.live import fit_model  # only this needs Transformers

        return fit_model(model, operations, **vars(self))


def quantize_model(
    model: nn.Module,
    scheme: str = DEFAULT_SCHEME,
    ignore: Iterable[str] = (),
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

    `lm_head` stays, and in a Transformers model all else that `convert` leaves alone. `ignore` and
    the keys of `scheme_for` are names, globs and `re:` expressions. `calibrate` fits a causal
    language model's weights on text that it generates, and `calibration` on the text given. A layer
    that cannot be quantized stays, with a warning. After an error, nothing has changed.
    """
    recipe = Recipe.of(scheme, ignore, scheme_for, rotate)
    options = CalibrationOptions(calibration, calibration_tokens, seed, tokenizer, smooth)
    asked = options.if_asked(calibrate)
    if is_linear(model):
        raise MXFP4Error("a bare layer cannot be swapped in place; use MXFP4Linear.from_linear")
    operations, fp8, skipped = recipe.resolve(scan(model), splits_groups=True)
    report = SwapReport([*operations, *fp8], skipped)
    is_idle = not operations and selection.ALREADY_QUANTIZED not in skipped.values()
    if is_idle or not _EXPECTED.issuperset(skipped.values()):
        warnings.warn(str(report), stacklevel=2)  # first, since a filter may make it an error
    operations |= fp8
    swap_layers(model, operations, asked.fit(model, operations) if asked else None)
    return report
