"""A kernel's instructions, the registers that each reads and writes, and its control flow."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from mxfp4_linear.errors import MXFP4Error

# A set of registers is an integer, with a bit for each.
_FIRST_BIT = {"v": 0, "a": 256, "s": 512}
VGPRS = (1 << 512) - 1  # with the accumulation registers
VCC, M0, EXEC = (bits << _FIRST_BIT["s"] for bits in (3 << 106, 1 << 124, 3 << 126))
_NAMED = {"vcc": VCC, "m0": M0, "exec": EXEC}
_REGISTER = re.compile(r"\b(?:([vsa])(?:(\d+)\b|\[(\d+):(\d+)\])|(vcc|exec|m0)(_lo|_hi)?\b)")
_LINE = re.compile(r"^\t(\w.*?)\s*// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)

_TWO_RESULTS = re.compile(r"v_(\w+_co_u32|div_scale|mad_[ui]64|swap|permlane\d+_swap)")
_READS_RESULT = re.compile(r"v_((pk_)?f?mac_|dot\d+c_|swap|permlane\d+_swap|writelane)")
_NO_RESULT = re.compile(
    r"s_(cmp|bitcmp|setpc|setreg)|ds_(?!read|b?permute|swizzle|\w+_rtn)"
    r"|[a-z]+_(store|load_lds|load.* lds\b|atomic(?!.* sc0))"
)
_OBJDUMPS = ("llvm-objdump-22", "llvm-objdump-21", "llvm-objdump-20", "llvm-objdump")
_ELF_FLAGS_OFFSET = 48
_TARGETS = {0x4C: "gfx942", 0x4F: "gfx950"}


class Unit(Enum):
    MFMA = auto()
    VALU = auto()
    VMEM = auto()
    LDS = auto()
    SCALAR = auto()


class Line(NamedTuple):
    text: str  # a branch's operand is its distance in words, as an unsigned 16-bit number
    size: int


Listing = Mapping[int, Line]  # by address, in order


@dataclass(frozen=True, eq=False)
class Instruction:
    text: str
    opcode: str
    unit: Unit
    operands: tuple[int, ...]  # the registers of each
    reads: int
    writes: int


def objdump() -> str | None:
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    return next(
        filter(None, map(shutil.which, (f"{rocm}/llvm/bin/llvm-objdump", *_OBJDUMPS))), None
    )


def target_of(image: bytes) -> str:
    return _TARGETS[image[_ELF_FLAGS_OFFSET]]


def disassemble(image: bytes, name: str) -> Listing:
    """Return the instructions of the kernel `name`. This needs llvm-objdump, and no GPU."""
    tool, target = objdump(), target_of(image)
    if tool is None:
        raise MXFP4Error("it needs ROCm's llvm-objdump, or that of `apt-get install llvm-22`")
    with tempfile.NamedTemporaryFile(suffix=".hsaco") as file:
        file.write(image)
        file.flush()
        command = [tool, f"--mcpu={target}", "--disassemble", file.name]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode or "not a recognized processor" in result.stderr:
        raise MXFP4Error(f"{tool} cannot read {target} code; run `apt-get install llvm-22`")
    return parse_listing(result.stdout, name)


def parse_listing(text: str, name: str) -> Listing:
    """Read llvm-objdump's output, from the label `name` on."""
    listing = {}
    for code, address, encoding in _LINE.findall(text, text.index(f" <{name}>:\n")):
        words = encoding.split()
        if code.startswith(("s_branch", "s_cbranch")):  # it may name a label
            code = f"{code.split()[0]} {int(words[0], 16) & 0xFFFF}"
        listing[int(address, 16)] = Line(code, 4 * len(words))
    return listing


def successors(listing: Listing, address: int) -> list[int]:
    """Where a wave may go next. A branch's target comes last."""
    text, size = listing[address]
    following = [address + size]
    if text.startswith(("s_endpgm", "s_code_end")):
        return []
    if text.startswith(("s_setpc", "s_swappc")):
        raise MXFP4Error(f"the jump at {address:#x} cannot be followed: `{text}`")
    if text.startswith(("s_branch", "s_cbranch")):
        distance = (int(text.split()[1]) + 0x8000) % 0x10000 - 0x8000
        following = following * text.startswith("s_cbranch") + [address + 4 + 4 * distance]
    return [each for each in following if each in listing]


def control_flow(listing: Listing) -> dict[int, list[int]]:
    """The successors of each instruction that the first one leads to."""
    graph, pending = {}, [next(iter(listing))]
    while pending:
        if (address := pending.pop()) not in graph:
            graph[address] = successors(listing, address)
            pending += graph[address]
    return graph


@functools.lru_cache(maxsize=1 << 16)
def parse(text: str) -> Instruction:
    opcode, _, rest = text.partition(" ")
    operands = tuple(sum(_registers(word)) for word in rest.split(", "))
    results = 0 if _NO_RESULT.match(text) else 2 if _TWO_RESULTS.match(opcode) else 1
    writes = _union(operands[:results])
    reads = _union(operands if _READS_RESULT.match(opcode) else operands[results:])
    if opcode.startswith("v_cmpx") or "saveexec" in opcode:
        writes |= EXEC
    return Instruction(text, opcode, _unit(opcode), operands, reads, writes)


def _union(sets: tuple[int, ...]) -> int:
    return functools.reduce(int.__or__, sets, 0)


def _registers(word: str) -> Iterator[int]:
    for file, single, first, last, name, half in _REGISTER.findall(word):
        if name:
            both = _NAMED[name]
            yield {"": both, "_lo": both & both >> 1, "_hi": both & both << 1}[half]
        else:
            low, high = int(single or first), int(single or last)
            yield (1 << high - low + 1) - 1 << _FIRST_BIT[file] + low


def _unit(opcode: str) -> Unit:
    if opcode.startswith(("v_mfma", "v_smfmac")):
        return Unit.MFMA
    family = opcode.partition("_")[0]
    return {"v": Unit.VALU, "ds": Unit.LDS, "s": Unit.SCALAR}.get(family, Unit.VMEM)
