"""Find instructions that follow one another too closely, on any path through a kernel.

gfx942 and gfx950 do not interlock on these hazards. The compiler pads them with `s_nop`, but not
around inline assembly. The counts are those of LLVM's hazard recognizer. An instruction is one
wait state, and `s_nop N` is N + 1.
"""

import functools
import re
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from mxfp4_linear.kernels.isa.disassembly import (
    EXEC,
    M0,
    VCC,
    VGPRS,
    Instruction,
    Listing,
    Unit,
    control_flow,
    parse,
)

_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
# It writes a part of a register other than its lowest, and the result is not forwarded.
_PARTIAL_WRITE = re.compile(
    r".* dst_sel:(BYTE|WORD)|v_fma_mixhi"
    r"|v_cvt_\w*(pk|sr)_(fp4|fp8|bf8)_.* op_sel:\[\d,\d,(1|0,1)"
    r"|v_(?!pk_|fma_mix|cvt_)\w+16\w* .* op_sel:\[[\d,]+1\]"
)
_WIDE_STORE = re.compile(r"\w+_store_dwordx[34]")


class Use(Enum):
    """What the second instruction does with a register."""

    VALU_READ = "a VALU instruction reads"
    VALU_WRITE = "a VALU instruction overwrites"
    MEMORY_READ = "a memory instruction reads"
    MEMORY_WRITE = "a load overwrites"
    MFMA_OPERAND = "an MFMA multiplies"
    MFMA_ADDEND = "an MFMA accumulates onto"
    MFMA = "an MFMA depends on"
    DPP = "a DPP instruction depends on"
    PERMLANE = "a permlane swap depends on"
    READLANE = "a lane read or write depends on"
    LANE_SELECT = "a lane is selected by"
    DIV_FMAS = "v_div_fmas reads"
    LOAD_TO_LDS = "a load to LDS takes its address from"


class Hazard(NamedTuple):
    use: Use
    registers: int
    wait_states: int
    what: str


class Violation(NamedTuple):
    first: int  # the addresses of the two instructions
    second: int
    missing: int  # wait states
    message: str


def scan(listing: Listing, target: str) -> list[Violation]:
    graph = control_flow(listing)
    code = {address: parse(listing[address].text) for address in graph}
    found: dict[tuple[int, int], Violation] = {}
    for first, instruction in code.items():
        for second, hazard, missing in _too_early(graph, code, first, target):
            if (first, second) not in found or missing > found[first, second].missing:
                message = (
                    f"{hazard.use.value} {hazard.what} {missing} wait state(s) too early: "
                    f"`{instruction.text}` at {first:#x}, then `{code[second].text}` at {second:#x}"
                )
                found[first, second] = Violation(first, second, missing, message)
    return sorted(found.values())


def _too_early(
    graph: dict[int, list[int]], code: dict[int, Instruction], start: int, target: str
) -> Iterator[tuple[int, Hazard, int]]:
    """Walk every path from `start` for as long as one of its hazards is open."""
    first = code[start]
    hazards = _hazards(first, target)
    window = max((hazard.wait_states for hazard in hazards), default=0)
    watched = functools.reduce(int.__or__, (hazard.registers for hazard in hazards), 0)
    # (address, wait states so far, registers, whether an MFMA's EXEC still stands)
    pending = [(each, 0, watched, first.unit is Unit.MFMA) for each in graph[start] if window]
    seen = set()
    while pending:
        address, elapsed, live, has_lanes = state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        second, following = code[address], graph[address]
        if live & (second.reads | second.writes | EXEC | VCC | M0):
            uses = _uses(second)
            for hazard in hazards:
                is_hit = elapsed < hazard.wait_states and hazard.registers & live & uses.get(
                    hazard.use, 0
                )
                if is_hit and not _is_forwarded(first, second, hazard):
                    yield address, hazard, hazard.wait_states - elapsed
        if second.unit is Unit.MFMA and first.unit is Unit.MFMA:
            live &= ~second.writes  # its own hazards take over
        has_lanes = has_lanes and not second.writes & EXEC
        if has_lanes and second.opcode == "s_cbranch_execz":
            following = following[:1]
        elapsed += int(second.text.split()[1], 0) + 1 if second.opcode == "s_nop" else 1
        if elapsed < window and live:
            pending += [(each, elapsed, live, has_lanes) for each in following]


def _is_forwarded(first: Instruction, second: Instruction, hazard: Hazard) -> bool:
    """Results that stay within one unit need no wait."""
    if first.unit is Unit.MFMA:
        is_chain = hazard.use is Use.MFMA_ADDEND and second.operands[3] == first.writes
        return is_chain and passes(first) > 2
    if first.opcode.startswith("v_dot"):
        multiplied = (
            second.operands[1] | second.operands[2] if second.opcode == first.opcode else -1
        )
        return not multiplied & first.writes
    return bool(_TRANSCENDENTAL.match(first.opcode) and _TRANSCENDENTAL.match(second.opcode))


def passes(mfma: Instruction) -> int:
    """How long an MFMA occupies its unit, in steps of four clocks."""
    base = 8 if "_32x32x" in mfma.opcode else 4 if "_16x16x" in mfma.opcode else 2
    if mfma.opcode.endswith("f8f6f4"):  # formats 0 and 1 are FP8, and 0 is not printed
        return base if len(re.findall(r"(cbsz|blgp):[234]", mfma.text)) == 2 else 2 * base
    return 2 * base if mfma.opcode.endswith("_f32") and base > 2 else base


@functools.lru_cache(maxsize=1 << 16)
def _hazards(first: Instruction, target: str) -> tuple[Hazard, ...]:
    return tuple(
        Hazard(use, registers, wait_states, what)
        for registers, what, waits in _rules(first, target)
        for use, wait_states in waits.items()
        if registers
    )


def _rules(first: Instruction, target: str) -> Iterator[tuple[int, str, dict[Use, int]]]:
    """The table: registers, what they hold, and the wait states before each use of them."""
    valu = Use.VALU_READ, Use.VALU_WRITE
    if first.unit is Unit.MFMA:
        count, is_float32 = passes(first), first.opcode.endswith("_f32")
        is_gfx950 = target == "gfx950"
        result = count + 2 if is_float32 else count + 3 + (is_gfx950 and count > 2)
        uses = *valu, Use.MEMORY_READ, Use.MEMORY_WRITE, Use.MFMA_OPERAND
        overlap = count if is_float32 else count + 1 + is_gfx950
        waits = dict.fromkeys(uses, result) | {Use.MFMA_ADDEND: overlap}
        yield first.writes, "an MFMA's result", waits
        if not is_float32:
            waits = dict.fromkeys((Use.VALU_WRITE, Use.MEMORY_WRITE), count - 1)
            yield first.operands[3] & VGPRS, "an MFMA's addend", waits
    elif first.unit is Unit.VALU:
        vector, scalar = first.writes & VGPRS, first.writes & ~VGPRS
        waits = {Use.MFMA_OPERAND: 2, Use.MFMA_ADDEND: 2, Use.DPP: 2, Use.PERMLANE: 2}
        yield vector, "a VALU result", waits | {Use.READLANE: 1}
        waits = {Use.MEMORY_READ: 5, Use.LANE_SELECT: 4, Use.DIV_FMAS: 4, Use.VALU_READ: 2}
        yield scalar, "an SGPR that a VALU instruction wrote", waits
        waits = {Use.MFMA: 4, Use.PERMLANE: 4, Use.READLANE: 4, Use.DPP: 5}
        yield scalar & EXEC, "the EXEC that a VALU instruction wrote", waits
        if _PARTIAL_WRITE.match(first.text):
            yield vector, "a partly written register", {Use.VALU_READ: 1}
        if _TRANSCENDENTAL.match(first.opcode):
            yield vector, "a transcendental's result", {Use.VALU_READ: 1}
        if first.opcode.startswith("v_dot"):
            uses = *valu, Use.MEMORY_READ, Use.MFMA_OPERAND, Use.MFMA_ADDEND
            yield vector, "a dot product", dict.fromkeys(uses, 3)
    elif first.unit is Unit.SCALAR:
        yield first.writes & M0, "M0", {Use.LOAD_TO_LDS: 1}
    elif _WIDE_STORE.match(first.opcode):
        is_buffer = first.opcode.startswith("buffer")
        has_scalar_offset = is_buffer and first.operands[3] != 0
        data = first.operands[0 if is_buffer else 1]
        yield data, "a wide store's data", {Use.VALU_WRITE: 1 if has_scalar_offset else 2}


@functools.lru_cache(maxsize=1 << 16)
def _uses(second: Instruction) -> dict[Use, int]:
    text, opcode, operands, reads = second.text, second.opcode, second.operands, second.reads
    if second.unit is Unit.MFMA:
        multiplied = functools.reduce(int.__or__, (*operands[1:3], *operands[4:]))
        return {Use.MFMA_OPERAND: multiplied, Use.MFMA_ADDEND: operands[3], Use.MFMA: EXEC}
    if second.unit is Unit.SCALAR:
        return {}
    if second.unit is not Unit.VALU:
        uses = {Use.MEMORY_READ: reads, Use.MEMORY_WRITE: second.writes}
        return uses | {Use.LOAD_TO_LDS: M0 * ("_lds_" in opcode or " lds" in text)}
    keeps_some = "UNUSED_PRESERVE" in text or re.match(r"v_cvt_\w*(pk|sr)_(fp4|fp8|bf8)_", opcode)
    kept = second.writes if keeps_some else 0
    uses = {Use.VALU_READ: reads | kept, Use.VALU_WRITE: second.writes}
    if opcode.endswith("_dpp"):
        uses[Use.DPP] = reads & VGPRS | EXEC
    elif opcode.startswith("v_permlane"):
        uses[Use.PERMLANE] = reads | EXEC
    elif opcode.startswith(("v_readfirstlane", "v_readlane", "v_writelane")):
        uses[Use.READLANE] = operands[1] & VGPRS | EXEC
        uses[Use.LANE_SELECT] = sum(operands[2:])
    elif opcode.startswith("v_div_fmas"):
        uses[Use.DIV_FMAS] = VCC
    return uses
