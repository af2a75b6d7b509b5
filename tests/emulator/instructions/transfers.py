"""How the bytes of a load or store sit in registers, for LDS and global memory alike."""

from dataclasses import dataclass

import numpy as np

from ..assembly import Operand


@dataclass(frozen=True)
class Transfer:
    size: int
    signed: bool = False
    half: int | None = None
    """For `_d16` forms, the half of the register that it uses."""

    def to_store(self, waves, source: Operand) -> np.ndarray:
        first = 2 * (self.half or 0)
        return waves.lane_bytes(source)[..., first : first + self.size]

    def finish_load(self, waves, destination: Operand, data: np.ndarray) -> None:
        if self.size >= 4:
            waves.set_lane_bytes(destination, data)
            return
        values = data.view(f"{'i' if self.signed else 'u'}{self.size}")[..., 0].astype(np.uint32)
        if self.half is not None:
            # With ECC on, as it is on these cards, the other half is cleared and not kept.
            values = (values & 0xFFFF) << 16 * self.half
        waves.set_vector(destination, values)


def with_halves(transfers: dict[str, Transfer]) -> dict[str, Transfer]:
    """Add the `_d16` and `_d16_hi` form of each transfer of less than a register."""
    return transfers | {
        name + suffix: Transfer(transfer.size, transfer.signed, half)
        for name, transfer in transfers.items()
        for half, suffix in enumerate(("_d16", "_d16_hi"))
        if transfer.size < 4
    }


def spread(lanes: np.ndarray, data: np.ndarray) -> np.ndarray:
    """From the bytes of the chosen lanes to [wave, lane, byte], with zeros in the others."""
    size = data.shape[-1]
    if len(data) == lanes.size:
        return data.reshape(*lanes.shape, size)
    result = np.zeros((*lanes.shape, size), np.uint8)
    result[lanes] = data
    return result
