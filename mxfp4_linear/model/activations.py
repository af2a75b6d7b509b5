"""Tells which `Activation` a model's own code computes, by running it on a grid of values."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import torch

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.reference import activate
from mxfp4_linear.operation import ACTIVATION_FUNCTIONS, Activation
from mxfp4_linear.recipe.expert_activation import experts_activation

_MAGNITUDES = (0.0, 0.1, 0.5, 1.0, 1.7, 2.5, 4.0, 6.5, 9.0, 15.0, 40.0, 300.0, 3e4)
_CONSTANT_NAME = re.compile("limit|alpha|beta|cap")

Gate = Callable[[torch.Tensor | None, torch.Tensor], torch.Tensor]


def activation_of(function: Gate, gated: bool, holders: Iterable[object] = ()) -> Activation | None:
    """Match `function(gate, up)`. Its constants are sought in `holders` and in their configs.

    The model's code has the last word: None means that no candidate gives its values.
    """
    values = torch.tensor(_MAGNITUDES, dtype=torch.float32, device="cpu")
    values = torch.cat((values, -values))
    gate, up = (grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij"))
    with torch.autocast("cpu", enabled=False):
        wanted = function(gate.clone() if gated else None, up.clone())
    for candidate in _candidates(gated, holders):
        found = activate(candidate, gate if gated else None, up)
        # The two GELUs differ by 4e-4, and float32 spellings of one function by 1e-6.
        slack = 1e-5 * (wanted.abs() + (up.abs() + 1 if gated else 1))
        if found.shape == wanted.shape and ((found - wanted).abs() <= slack).all():
            return candidate
    return None


def _candidates(gated: bool, holders: Iterable[object]) -> Iterator[Activation]:
    holders = list(holders)
    for config in (holder.config for holder in holders if hasattr(holder, "config")):
        with suppress(MXFP4Error):
            yield experts_activation(getattr(config, "__dict__", {}), "", gated)
    constants = {
        float(value)
        for holder in holders
        for name, value in getattr(holder, "__dict__", {}).items()
        if _CONSTANT_NAME.search(name) and isinstance(value, int | float) and value > 0
    }
    limits, alphas = (math.inf, *sorted(constants)), (1.0, *sorted(constants))
    for offset, alpha, limit in itertools.product((0.0, 1.0), alphas, limits):
        for function in ACTIVATION_FUNCTIONS:
            yield Activation(function, gated, limit, alpha, offset)
