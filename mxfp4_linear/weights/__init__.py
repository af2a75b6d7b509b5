"""A weight in memory."""

from mxfp4_linear.weights.layout import (
    preshuffle_scales,
    preshuffle_weight,
    unshuffle_scales,
    unshuffle_weight,
)

__all__ = ["preshuffle_scales", "preshuffle_weight", "unshuffle_scales", "unshuffle_weight"]
