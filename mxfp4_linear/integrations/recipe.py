"""What a user asks of `quantize_model` or `MXFP4Config`, and the operation that each layer gets."""

import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations.survey import TIED
from mxfp4_linear.operation import Operation, checked_scheme
from mxfp4_linear.weights.checkpoints.smoothing import Factors
from mxfp4_linear.weights.models.architectures import EXPERT_NAME
from mxfp4_linear.weights.models.selection import (
    check_groups_agree,
    choose_schemes,
    is_head,
    width_skip_reason,
)

Codes = tuple[torch.Tensor, torch.Tensor]

# Calibration is built on this package and needs Transformers, so it is found only when asked for.
_FIT_MODEL = "mxfp4_linear.calibration.live:fit_model"


class FittedModel(NamedTuple):
    codes: dict[str, Codes]  # by layer
    parameters: dict[str, torch.Tensor]  # new values of those that smoothing rescaled
    factors: Factors


@dataclass(frozen=True)
class Calibration:
    text: Any  # None: the model writes its own
    tokens: int | None
    seed: int
    tokenizer: Any
    smooth: bool = False

    @classmethod
    def asked(
        cls, calibrate: bool, text: Any, tokens: int | None, seed: int, tokenizer: Any, smooth: bool
    ) -> "Calibration | None":
        if calibrate or text is not None:
            return cls(text, tokens, seed, tokenizer, smooth)
        if tokens is not None or tokenizer is not None or smooth:
            raise MXFP4Error(
                "calibration_tokens, tokenizer and smooth need calibrate=True or calibration="
            )
        return None

    def fit_model(self, model: nn.Module, operations: Mapping[str, Operation]) -> FittedModel:
        return pkgutil.resolve_name(_FIT_MODEL)(
            model,
            operations,
            self.text,
            tokens=self.tokens,
            seed=self.seed,
            tokenizer=self.tokenizer,
            smooth=self.smooth,
        )


@dataclass(frozen=True)
class Recipe:
    scheme: str
    rotate: bool
    scheme_for: dict[str, str]
    calibration: Calibration | None

    @classmethod
    def of(
        cls,
        scheme: str,
        rotate: bool,
        scheme_for: Mapping[str, str] | None,
        calibration: Calibration | None = None,
    ) -> "Recipe":
        if not isinstance(scheme_for, Mapping | None):
            raise MXFP4Error(f"scheme_for is {scheme_for!r}; give one like {{'o_proj': 'w4a16'}}")
        schemes = {pattern: checked_scheme(name) for pattern, name in (scheme_for or {}).items()}
        return cls(checked_scheme(scheme), rotate, schemes, calibration)

    def operations(
        self, widths: Mapping[str, int], skipped: Iterable[str], obstacles: Mapping[str, str]
    ) -> dict[str, Operation]:
        """Cover the layers that are not skipped, and any head that `scheme_for` opts in."""
        skipped = set(skipped)
        chosen = [name for name in widths if name not in skipped]
        heads = {
            name
            for name in filter(is_head, skipped)
            if obstacles.get(name, TIED) == TIED and not width_skip_reason(widths[name])
        }
        schemes = dict.fromkeys(chosen, self.scheme)
        schemes |= choose_schemes(chosen, heads, list(self.scheme_for.items()))
        check_groups_agree(schemes)
        # Stock engines rotate the inputs of neither experts nor the output head.
        return {
            name: Operation.named(
                scheme, self.rotate and not (EXPERT_NAME.fullmatch(name) or name in heads)
            )
            for name, scheme in schemes.items()
        }
