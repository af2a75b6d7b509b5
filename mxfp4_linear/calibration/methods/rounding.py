"""format.py's roundings in fewer passes, for the loops that calibration spends its time in."""

import torch

from mxfp4_linear.format import BLOCK_SIZE, rotate_blocks
from mxfp4_linear.operation import Operation

CODES = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BITS = 0x7F800000
_EVEN_RULE_CARRY = 0x200000
_ONE_BIT_LEFT = 1.5 * 2**22  # a float32 sum with this times 2^e keeps multiples of 2^(e - 1)
_HADAMARD = rotate_blocks(torch.eye(BLOCK_SIZE, device="cpu"))


def rounded_input(operation: Operation, x: torch.Tensor) -> torch.Tensor:
    """What a layer's weights multiply, in the basis of float32 `x`."""
    scheme = operation.scheme
    if not scheme.rounds_inputs:
        return x
    x = rotated(x) if operation.rotate else x
    x = _to_mxfp4(x) if scheme.rounds_to_mxfp4 else scheme.round(x, x.dtype)
    return rotated(x) if operation.rotate else x


def rotated(x: torch.Tensor) -> torch.Tensor:
    """`rotate_blocks` as one product, which differs in the last bits."""
    return (x.reshape(-1, BLOCK_SIZE) @ _HADAMARD.to(x.device)).view(x.shape)


def to_nearest_code_(values: torch.Tensor) -> torch.Tensor:
    """E2M1 has two values in each octave from 1 up, and the same step of 0.5 below."""
    octave = power_of_two_below(values.clamp_(CODES[0], CODES[-1])).clamp_(min=1)
    return values.add_(octave, alpha=_ONE_BIT_LEFT).sub_(octave, alpha=_ONE_BIT_LEFT)


def power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _to_mxfp4(x: torch.Tensor) -> torch.Tensor:
    blocks = x.reshape(-1, BLOCK_SIZE)
    carried = blocks.abs().amax(1, keepdim=True).view(torch.int32) + _EVEN_RULE_CARRY
    scales = power_of_two_below(carried).mul_(0.25).clamp_(min=2.0**-126)
    return to_nearest_code_(blocks / scales).mul_(scales).view(x.shape)
