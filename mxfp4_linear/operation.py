"""What a layer computes, as a value: the table of schemes, and `Operation`.

Code asks a scheme for a property, never for its name. Names are for users and files. This module
loads no torch, so that the command line can list the schemes at once.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mxfp4_linear.errors import MXFP4Error

if TYPE_CHECKING:
    import torch

_Entry = TypeVar("_Entry")


@dataclass(frozen=True, eq=False)  # each is one object, which hashes quickly on every call
class Scheme:
    """How activations are rounded before they meet the weights."""

    name: str
    summary: str
    input_bits: int
    rounding: str | None = None  # the function of format.py that defines it
    scaled_by: str | None = None  # what shares a scale: a "block" of 32, or a "token"

    @property
    def rounds_inputs(self) -> bool:
        return self.rounding is not None

    @property
    def rounds_to_mxfp4(self) -> bool:
        return (self.input_bits, self.scaled_by) == (4, "block")

    @property
    def scales_tokens(self) -> bool:
        """Whether a token has one scale, which a checkpoint may also fix for the whole layer."""
        return self.scaled_by == "token"

    def round(
        self, values: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return in float32 what the weights multiply, for an input of `dtype`, rotated or not."""
        if self.rounding is None:
            return values.to(dtype).float()
        rounding = getattr(importlib.import_module("mxfp4_linear.format"), self.rounding)
        return rounding(values) if scale is None else rounding(values, scale)

    def entry_in(self, table: Mapping[Scheme, _Entry], owner: str) -> _Entry:
        """Look this scheme up in a format's or an engine's table, or refuse it by name."""
        if self not in table:
            known = " or ".join(scheme.name for scheme in table)
            raise MXFP4Error(f"{owner} has no scheme {self.name}; use {known}")
        return table[self]

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return precision_named, (self.name,)


W4A4 = Scheme("w4a4", "rounds activations to MXFP4", 4, "round_activations", "block")
W4A8 = Scheme("w4a8", "rounds activations to FP8, by token", 8, "round_tokens", "token")
W4A16 = Scheme("w4a16", "leaves activations as they are", 16)

SCHEMES = {scheme.name: scheme for scheme in (W4A4, W4A8, W4A16)}
DEFAULT_SCHEME = W4A8.name
# For the few layers that lose too much in MXFP4, so that it is none of `SCHEMES`.
FP8 = Scheme("fp8", "holds weights in FP8 too, by row", 8, "round_tokens", "token")


def scheme_named(name: str, known: Mapping[str, Scheme] = SCHEMES) -> Scheme:
    if not isinstance(name, str) or name not in known:
        raise MXFP4Error(f"unknown scheme {name!r}; use {' or '.join(map(repr, known))}")
    return known[name]


def precision_named(name: str) -> Scheme:
    return scheme_named(name, SCHEMES | {FP8.name: FP8})


def checked_scheme(name: str) -> str:
    return scheme_named(name).name


class Activation(NamedTuple):
    """What follows the sums of a gate `g` and an up projection `u`, in float32.

    With a gate it is `f(min(g, limit)) * (clamp(u, -limit, limit) + offset)`, and else `f(u)`.

    | `function` | `f(g)` |
    |---|---|
    | `silu` | `g * sigmoid(alpha * g)` |
    | `gelu`, `gelu_tanh` | GELU, exact or by tanh |
    | `relu2` | `max(g, 0)^2` |
    | `silu_step` | `min(silu(g), limit)`, and `g` itself is not limited |
    | `situ` | `alpha * tanh(g / alpha) * sigmoid(g)`; a limit makes `u` `limit * tanh(u / limit)` |

    Every minimum and clamp keeps a NaN.
    """

    function: str
    gated: bool = True
    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0

    def __str__(self) -> str:
        return next((name for name, each in ACTIVATIONS.items() if each == self), repr(self))


ACTIVATION_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2", "silu_step", "situ")
ACTIVATIONS = {
    **{name: Activation(name) for name in ACTIVATION_FUNCTIONS[:4]},
    **{f"{name}_no_mul": Activation(name, gated=False) for name in ACTIVATION_FUNCTIONS[:4]},
    "gpt-oss": Activation("silu", limit=7.0, alpha=1.702, offset=1.0),
    "swiglustep": Activation("silu_step", limit=7.0),
    "situ": Activation("situ"),
}


def activation_named(activation: str | Activation) -> Activation:
    """Look a name up, or check an `Activation` that has constants of its own."""
    if isinstance(activation, str) and activation in ACTIVATIONS:
        return ACTIVATIONS[activation]
    if not isinstance(activation, Activation) or activation.function not in ACTIVATION_FUNCTIONS:
        raise MXFP4Error(f"unknown activation {activation!r}; use one of {', '.join(ACTIVATIONS)}")
    function, gated, limit, alpha, offset = activation
    if not (limit > 0 and 0 < alpha < math.inf and math.isfinite(offset)):
        raise MXFP4Error(f"{activation!r} needs a positive limit and alpha, and a finite offset")
    return Activation(function, bool(gated), float(limit), float(alpha), float(offset))


class Operation(NamedTuple):
    """Everything about a layer's function that is not a shape."""

    scheme: Scheme
    rotate: bool = False  # apply format.rotate_blocks to the input, before the scheme rounds it
    static_scale: bool = False  # the weight's `input_scale` stands in for each token's own
    activation: Activation | None = None  # its result is rounded once, to the input's dtype
    # The input is first `s * rsqrt(mean(s^2) + epsilon) * norm_weight`, in float32 and rounded once
    # to its dtype. `s` is x, or with `residual` the sum of the two, rounded likewise.
    norm: bool = False
    residual: bool = False
    # For experts: a router weight multiplies the input, which is rounded again, and not the output.
    weighs_input: bool = False

    @classmethod
    def named(cls, scheme: str, rotate: bool = False) -> Operation:
        return cls(scheme_named(scheme), rotate)

    def with_scale(self, input_scale: torch.Tensor | None) -> Operation:
        """A weight's input scale is in force under a scheme that scales tokens, and no other."""
        is_static = input_scale is not None and self.scheme.scales_tokens
        return Operation(self.scheme, self.rotate, is_static, *self[3:])

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    @property
    def features(self) -> set[str]:
        """The fields, beside the scheme, that ask for something."""
        return {field for field in self._field_defaults if getattr(self, field)}
