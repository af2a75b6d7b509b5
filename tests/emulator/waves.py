"""The state of waves that run in lockstep.

Interpreting an instruction costs more than executing it on 64 lanes, so the same wave of many
workgroups runs as one set of arrays. The set splits when its waves disagree at a branch.
"""

import copy
from functools import lru_cache

import numpy as np

from .assembly import EXEC, Kind, Operand
from .waits import Waits

LANES = 64
LANE = np.arange(LANES)
SCALAR_REGISTERS = 128


def unpack_lanes(masks: np.ndarray) -> np.ndarray:
    """uint64 [wave] to bool [wave, lane]."""
    bits = np.unpackbits(np.ascontiguousarray(masks).view(np.uint8), bitorder="little")
    return bits.view(bool).reshape(-1, LANES)


def pack_lanes(lanes: np.ndarray) -> np.ndarray:
    """bool [wave, lane] to uint64 [wave]."""
    return np.packbits(lanes.reshape(-1), bitorder="little").view(np.uint64)


@lru_cache(maxsize=None, typed=True)
def _constant(value: int | float, bits: int) -> np.ndarray:
    if isinstance(value, float):
        return np.array([value], f"float{bits}").view(f"uint{bits}")
    return np.array([value % 2**bits], f"uint{bits}")


class Waves:
    """Scalar values are arrays [wave]; vector values are, or broadcast to, [wave, lane]."""

    def __init__(self, launch, lds, index: int, workgroups: np.ndarray, vgprs, sgprs):
        self.launch = launch
        self.lds = lds
        self.index = index
        """Which wave of its workgroup each is."""
        self.workgroups = workgroups
        """Each wave's workgroup, as its index in the launch."""
        self.lds_slots = np.arange(len(workgroups))
        self.vgprs = vgprs
        """uint32 [register, wave, lane]"""
        self.sgprs = sgprs
        """uint32 [register, wave]"""
        self.scc = np.zeros(len(workgroups), bool)
        self.scratch = np.full((len(workgroups), LANES, launch.scratch_bytes), 0xFF, np.uint8)
        self.address = launch.code.entry
        self.waits = Waits()
        self._exec_changed()

    def __len__(self) -> int:
        return len(self.workgroups)

    def subset(self, chosen: np.ndarray) -> "Waves":
        other = copy.copy(self)
        other.workgroups, other.lds_slots = self.workgroups[chosen], self.lds_slots[chosen]
        other.vgprs = self.vgprs.compress(chosen, axis=1)
        other.sgprs = self.sgprs.compress(chosen, axis=1)
        other.scc, other.scratch = self.scc[chosen], self.scratch[chosen]
        other.waits = self.waits.copy()
        other._exec_changed()
        return other

    def _exec_changed(self) -> None:
        self.active = unpack_lanes(self._scalar_pair(EXEC))
        self.all_active = bool(self.active.all())

    def _scalar_pair(self, index: int) -> np.ndarray:
        return self.sgprs[index] | self.sgprs[index + 1].astype(np.uint64) << 32

    def scalar(self, operand: Operand, bits: int = 32) -> np.ndarray:
        if operand.kind is Kind.CONSTANT:
            return _constant(operand.value, bits)
        return self._scalar_pair(operand.index) if bits == 64 else self.sgprs[operand.index]

    def set_scalar(self, operand: Operand, values: np.ndarray) -> None:
        """Integers of any width are cut to the operand's."""
        self.sgprs[operand.index] = values
        if operand.count == 2:
            self.sgprs[operand.index + 1] = values >> 32
        if operand.index >= EXEC:
            self._exec_changed()

    def lane_mask(self, operand: Operand) -> np.ndarray:
        return unpack_lanes(self.scalar(operand, 64))

    def set_lane_mask(self, operand: Operand, lanes: np.ndarray) -> None:
        self.set_scalar(operand, pack_lanes(lanes & self.active))

    def vector(self, operand: Operand, bits: int = 32) -> np.ndarray:
        if operand.kind is not Kind.VECTOR:
            return self.scalar(operand, bits)[:, None]
        low = self.vgprs[operand.index]
        return low | self.vgprs[operand.index + 1].astype(np.uint64) << 32 if bits == 64 else low

    def every_lane(self, values: np.ndarray) -> np.ndarray:
        shape = self.active.shape
        return values if values.shape == shape else np.broadcast_to(values, shape)

    def set_vector(self, operand: Operand, values: np.ndarray, lanes=None) -> None:
        """Write unsigned values to the active lanes, or to `lanes`."""
        if lanes is None:
            lanes = self.all_active or self.active
        high = values >> 32 if operand.count == 2 else None
        np.copyto(self.vgprs[operand.index], values, casting="unsafe", where=lanes)
        if high is not None:
            np.copyto(self.vgprs[operand.index + 1], high, casting="unsafe", where=lanes)

    def lane_bytes(self, operand: Operand) -> np.ndarray:
        """A range of registers as each lane's bytes: uint8 [wave, lane, byte]."""
        return self.vgprs[operand.span].transpose(1, 2, 0).copy().view(np.uint8)

    def set_lane_bytes(self, operand: Operand, data: np.ndarray) -> None:
        words = np.ascontiguousarray(data).view(np.uint32).transpose(2, 0, 1)
        np.copyto(self.vgprs[operand.span], words, where=self.all_active or self.active)
