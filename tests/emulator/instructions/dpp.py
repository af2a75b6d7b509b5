"""DPP: the modifiers with which a vector instruction takes its first source from another lane."""

import numpy as np

from ..assembly import Instruction
from ..waves import LANE, LANES

_ROW, _IN_ROW = LANE & ~15, LANE & 15
_NONE = -1
# For each control and its argument, the lane that each lane reads.
_CONTROLS = {
    "quad_perm": lambda order: (LANE & ~3) + np.array(order)[LANE & 3],
    "row_shl": lambda steps: np.where(_IN_ROW + steps < 16, LANE + steps, _NONE),
    "row_shr": lambda steps: np.where(steps <= _IN_ROW, LANE - steps, _NONE),
    "row_ror": lambda steps: _ROW + (_IN_ROW - steps) % 16,
    "wave_shl": lambda steps: np.where(LANE + steps < LANES, LANE + steps, _NONE),
    "wave_shr": lambda steps: np.where(steps <= LANE, LANE - steps, _NONE),
    "wave_rol": lambda steps: (LANE + steps) % LANES,
    "wave_ror": lambda steps: (LANE - steps) % LANES,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_bcast": lambda lane: np.where(lane < LANE, _ROW - 1 if lane == 15 else 31, _NONE),
    "row_newbcast": lambda lane: _ROW + lane,
}


class LaneShuffle:
    def __init__(self, sources: np.ndarray, row_mask: int, bank_mask: int, zero_fill: bool):
        self.sources, self.zero_fill = sources, zero_fill
        self.enabled = (row_mask >> (LANE >> 4) & bank_mask >> (LANE >> 2 & 3) & 1).astype(bool)

    def _valid(self, waves) -> np.ndarray:
        return (self.sources != _NONE) & waves.active.take(self.sources, axis=1)

    def apply(self, waves, bits: np.ndarray) -> np.ndarray:
        return bits.take(self.sources, axis=1) * self._valid(waves)

    def written_lanes(self, waves) -> np.ndarray:
        lanes = waves.active & self.enabled
        return lanes if self.zero_fill else lanes & self._valid(waves)


def take_lane_shuffle(parsed: Instruction) -> LaneShuffle | None:
    for control, sources in _CONTROLS.items():
        if control in parsed.modifiers:
            return LaneShuffle(
                sources(parsed.take(control)),
                parsed.take("row_mask"),
                parsed.take("bank_mask"),
                zero_fill=parsed.take("bound_ctrl") is not None,
            )
    return None
