"""Moves between lanes, and between a lane and a scalar register."""

import re

import numpy as np

from ..errors import Fault, Unsupported
from ..waits import Queue
from ..waves import LANE, LANES
from .registry import Step, instruction


@instruction("v_readfirstlane_b32", "v_readlane_b32")
def _read_lane(parsed):
    destination, source, *chosen = parsed.operands

    def run(waves):
        lanes = waves.scalar(chosen[0]) % LANES if chosen else waves.active.argmax(axis=1)
        values = waves.every_lane(waves.vector(source))
        waves.set_scalar(destination, values[np.arange(len(waves)), lanes])

    return run


@instruction("v_writelane_b32")
def _write_lane(parsed):
    destination, source, lane = parsed.operands
    return lambda waves: waves.set_vector(
        destination, waves.vector(source), lanes=waves.vector(lane) % LANES == LANE
    )


@instruction("v_swap_b32")
def _swap(parsed):
    first, second = parsed.operands

    def run(waves):
        saved = waves.vector(first).copy()
        waves.set_vector(first, waves.vector(second))
        waves.set_vector(second, saved)

    return run


@instruction("v_permlane16_swap_b32", width=16)
@instruction("v_permlane32_swap_b32", width=32)
def _swap_rows(parsed, width):
    """The odd rows of the first register trade places with the even rows of the second."""
    first, second = parsed.operands
    parsed.take("bound_ctrl"), parsed.take("fi")  # They matter only with lanes switched off.
    even = LANE[LANE & width == 0]

    def run(waves):
        if not waves.all_active:
            raise Fault("a row swap ran with some lanes switched off")
        upper, lower = waves.vector(first), waves.vector(second)
        upper[:, even + width], lower[:, even] = lower[:, even], upper[:, even + width]

    return run


def _pull(waves, source, lanes: np.ndarray) -> np.ndarray:
    """A lane that is switched off gives zero."""
    return np.take_along_axis(waves.vector(source) * waves.active, waves.every_lane(lanes), axis=1)


@instruction("ds_bpermute_b32", "ds_permute_b32")
def _permute(parsed):
    destination, address, source = parsed.operands
    offset = parsed.take("offset", 0)

    def run(waves):
        lanes = (waves.vector(address) + offset >> 2) % LANES
        if parsed.opcode == "ds_bpermute_b32":
            values = _pull(waves, source, lanes)
        else:
            values = np.zeros(waves.active.shape, np.uint32)
            senders = waves.active.nonzero()
            values[senders[0], lanes[senders]] = waves.vector(source)[senders]
        waves.set_vector(destination, values)

    return Step(run, Queue.LDS, destination)


def _swizzle_lanes(pattern) -> np.ndarray:
    swizzle = re.fullmatch(r"swizzle\((\w+),(.*)\)", str(pattern))
    mode, arguments = swizzle.groups() if swizzle else (None, "")
    if mode == "BITMASK_PERM":  # For each bit of the lane: 0, 1, preserve or invert.
        lanes = LANE & 32
        for bit, action in enumerate(reversed(arguments.strip('"'))):
            lanes = lanes | {"0": 0, "1": -1, "p": LANE, "i": ~LANE}[action] & 1 << bit
        return lanes
    numbers = [int(number) for number in re.findall(r"\d+", arguments)]
    match mode:
        case "QUAD_PERM":
            return (LANE & ~3) + np.array(numbers)[LANE & 3]
        case "SWAP":
            return LANE ^ numbers[0]
        case "REVERSE":
            return LANE ^ numbers[0] - 1
        case "BROADCAST":
            return (LANE & -numbers[0]) + numbers[1]
    raise Unsupported(f"swizzle pattern {pattern} is not modelled")


@instruction("ds_swizzle_b32")
def _swizzle(parsed):
    destination, source = parsed.operands
    lanes = _swizzle_lanes(parsed.take("offset"))
    return Step(
        lambda waves: waves.set_vector(destination, _pull(waves, source, lanes)),
        Queue.LDS,
        destination,
    )
