"""format.py's roundings in fewer passes, for the loops that calibration spends its time in."""

from collections.abc import Callable

import torch

from mxfp4_linear.format import BLOCK_SIZE, FLOAT8_MAX, SMALLEST_TOKEN_TOP, rotate_blocks
from mxfp4_linear.operation import FP8, Operation

CODES = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BITS = 0x7F800000
_EVEN_RULE_CARRY = 0x200000
_ONE_BIT_LEFT = 1.5 * 2**22  # a float32 sum with this times 2^e keeps multiples of 2^(e - 1)
_THREE_BITS_LEFT = 1.5 * 2**20
_SMALLEST_NORMAL_FLOAT8 = 2.0**-6
_HADAMARD = rotate_blocks(torch.eye(BLOCK_SIZE, device="cpu"))


def rounded_input(operation: Operation, x: torch.Tensor) -> torch.Tensor:
    """What a layer's weights multiply, in the basis of float32 `x`."""
    scheme = operation.scheme
    if not scheme.rounds_inputs:
        return x
    x = rotated(x) if operation.rotate else x
    quick = _QUICK_ROUNDINGS.get(scheme.rounding)
    x = quick(x) if quick else scheme.round(x, x.dtype)
    return rotated(x) if operation.rotate else x


def rounded_weight(operation: Operation, weight: torch.Tensor) -> torch.Tensor:
    """The values that RTN stores, in the basis of float32 `weight`."""
    if operation.scheme is FP8:
        return _to_float8(weight)  # a row is rounded as a token is
    if operation.rotate:  # to the bit, since short weights often lie on ties
        return rotate_blocks(_to_mxfp4(rotate_blocks(weight)))
    return _to_mxfp4(weight)


def rotated(x: torch.Tensor) -> torch.Tensor:
    """`rotate_blocks` as one product, which differs in the last bits."""
    return (x.reshape(-1, BLOCK_SIZE) @ _HADAMARD.to(x.device)).view(x.shape)


def to_nearest_code_(values: torch.Tensor) -> torch.Tensor:
    """E2M1 has two values in each octave from 1 up, and the same step of 0.5 below."""
    octave = power_of_two_below(values.clamp_(CODES[0], CODES[-1])).clamp_(min=1)
    return values.add_(octave, alpha=_ONE_BIT_LEFT).sub_(octave, alpha=_ONE_BIT_LEFT)


def to_nearest_float8_(values: torch.Tensor) -> torch.Tensor:
    """To E4M3, which has eight values in each octave. A CPU's own cast is several times slower."""
    octave = power_of_two_below(values.clamp_(-FLOAT8_MAX, FLOAT8_MAX))
    octave.clamp_(min=_SMALLEST_NORMAL_FLOAT8)
    return values.add_(octave, alpha=_THREE_BITS_LEFT).sub_(octave, alpha=_THREE_BITS_LEFT)


def power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _to_mxfp4(x: torch.Tensor) -> torch.Tensor:
    blocks = x.reshape(-1, BLOCK_SIZE)
    carried = blocks.abs().amax(1, keepdim=True).view(torch.int32) + _EVEN_RULE_CARRY
    scales = power_of_two_below(carried).mul_(0.25).clamp_(min=2.0**-126)
    return to_nearest_code_(blocks / scales).mul_(scales).view(x.shape)


def _to_float8(x: torch.Tensor) -> torch.Tensor:
    top = x.abs().amax(-1, keepdim=True).clamp_(min=SMALLEST_TOKEN_TOP)
    limit = torch.full_like(top, FLOAT8_MAX)
    return to_nearest_float8_(x * (limit / top)).mul_(top / limit)


_QUICK_ROUNDINGS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    "round_activations": _to_mxfp4,
    "round_tokens": _to_float8,
}
