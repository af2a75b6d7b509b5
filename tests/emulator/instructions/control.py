"""Branches, barriers, waits and changes to EXEC."""

import numpy as np

from ..assembly import named_register
from .registry import Stop, instruction
from .scalar import BITWISE

_EXEC, _VCC = named_register("exec"), named_register("vcc")
_CONDITIONS = {
    "s_branch": lambda waves: np.True_,
    "s_cbranch_scc0": lambda waves: ~waves.scc,
    "s_cbranch_scc1": lambda waves: waves.scc,
    "s_cbranch_vccz": lambda waves: waves.scalar(_VCC, 64) == 0,
    "s_cbranch_vccnz": lambda waves: waves.scalar(_VCC, 64) != 0,
    "s_cbranch_execz": lambda waves: waves.scalar(_EXEC, 64) == 0,
    "s_cbranch_execnz": lambda waves: waves.scalar(_EXEC, 64) != 0,
}


@instruction("s_nop", "s_setprio", "s_sleep", outcome=None)
@instruction("s_barrier", outcome=Stop.BARRIER)
def _no_effect(parsed, outcome):
    return lambda waves: outcome


@instruction("s_endpgm")
def _end(parsed):
    def run(waves):
        waves.waits.wait(vmcnt=0, lgkmcnt=0)
        return Stop.END

    return run


@instruction("s_waitcnt")
def _wait(parsed):
    vmcnt, lgkmcnt = parsed.take("vmcnt"), parsed.take("lgkmcnt")
    parsed.take("expcnt")  # Exports belong to graphics.
    return lambda waves: waves.waits.wait(vmcnt, lgkmcnt)


@instruction(*_CONDITIONS)
def _branch(parsed):
    words = (parsed.operands[0].value + 0x8000) % 0x10000 - 0x8000
    target = parsed.address + 4 + 4 * words
    condition = _CONDITIONS[parsed.opcode]

    def run(waves):
        taken = condition(waves)
        if taken.all():
            waves.address = target
        elif taken.any():
            jumping = waves.subset(taken)
            jumping.address = target
            return jumping, waves.subset(~taken)
        return None

    return run


@instruction(*(f"s_{name}_saveexec_b64" for name in BITWISE))
def _save_exec(parsed):
    saved, source = parsed.operands
    combine = BITWISE[parsed.opcode.split("_")[1]]

    def run(waves):
        before = waves.scalar(_EXEC, 64)
        after = combine(waves.scalar(source, 64), before)
        waves.set_scalar(saved, before)
        waves.set_scalar(_EXEC, after)
        waves.scc = after != 0

    return run
