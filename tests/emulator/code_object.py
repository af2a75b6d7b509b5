"""A gfx950 or gfx942 code object: one kernel's disassembly, descriptor and metadata."""

import copy
import functools
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from mxfp4_linear.kernels.isa import loops, wait_states
from mxfp4_linear.kernels.isa.disassembly import Line, Listing, parse_listing, target_of
from mxfp4_linear.kernels.runtime.binary import kernel_metadata

from .assembly import Instruction
from .errors import Fault, MissingWait, Unsupported
from .instructions import Step, decode
from .toolchain import run_tool

# Firmware that preloads arguments skips this prologue, which loads them for firmware that does not.
_PRELOAD_PROLOGUE_BYTES = 256


class Argument(NamedTuple):
    kind: str
    offset: int
    size: int


class CodeObject:
    """The kernel called `name` in an ELF image, or the image's only kernel.

    Opening it scans every path for missing wait states. Without `is_strict`, foreign code is spared
    that scan, and the check for LDS that is refilled under a read.
    """

    def __init__(self, image: bytes, name: str | None = None, is_strict: bool = True):
        self.metadata = _kernel_metadata(image, name)
        """As the compiler wrote it: `.vgpr_count`, `.vgpr_spill_count` and so on."""
        self.name = self.metadata[".name"]
        self.target = target_of(image)
        listing = _objdump(image, self.target)
        self.descriptor = _descriptor(listing, self.name)
        self.arguments = [
            Argument(argument[".value_kind"], argument[".offset"], argument[".size"])
            for argument in self.metadata.get(".args", [])
        ]
        self.is_strict = is_strict
        self._set_lines(parse_listing(listing, self.name))
        self.entry = min(self.lines)
        if self.descriptor.get("user_sgpr_kernarg_preload_length"):
            self.entry += _PRELOAD_PROLOGUE_BYTES

    def _set_lines(self, lines: Listing) -> None:
        self.lines, self._steps = lines, {}
        if self.is_strict and (violations := wait_states.scan(lines, self.target)):
            first = "\n".join(violation.message for violation in violations[:5])
            raise MissingWait(f"{self.name} has {len(violations)} hazard(s):\n{first}")

    @property
    def main_loop(self) -> loops.Loop | None:
        return loops.main_loop(self.lines)

    @property
    def opcodes(self) -> Counter:
        """How often each opcode stands in the code, without the `s_nop` that pads it."""
        opcodes = Counter(line.text.split()[0] for line in self.lines.values())
        del opcodes["s_nop"], opcodes["s_code_end"]
        return opcodes

    def edited(self, edit: Callable[[str], str]) -> "CodeObject":
        """A copy with `edit` applied to each instruction's text, to plant a fault."""
        other = copy.copy(self)
        other._set_lines({at: Line(edit(line.text), line.size) for at, line in self.lines.items()})
        return other

    def step_at(self, address: int) -> Step:
        step = self._steps.get(address)
        if step is None:
            step = self._steps[address] = self._decode(address)
        return step

    def _decode(self, address: int) -> Step:
        if address not in self.lines:
            raise Fault("the wave ran off the end of the code")
        text, size = self.lines[address]
        instruction = Instruction.parse(text, address, self.descriptor["accum_offset"])
        step = decode(instruction)
        step.opcode, step.next_address = instruction.opcode, address + size
        return step


@functools.lru_cache(maxsize=256)
def _objdump(image: bytes, target: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".hsaco") as file:
        file.write(image)
        file.flush()
        sections = "-j", ".text", "-j", ".rodata"
        return run_tool("llvm-objdump", f"--mcpu={target}", "-D", *sections, file.name).decode()


def _kernel_metadata(image: bytes, name: str | None) -> dict:
    matches = [kernel for each, kernel in kernel_metadata(image).items() if name in (None, each)]
    if len(matches) != 1:
        raise LookupError(f"the code object has {len(matches)} kernels that match {name!r}")
    return matches[0]


def _descriptor(listing: str, name: str) -> dict[str, int]:
    pattern = rf"\.amdhsa_kernel {re.escape(name)}\n(.*?)\.end_amdhsa_kernel"
    block = re.search(pattern, listing, re.DOTALL)
    if block is None:
        raise Unsupported(f"{name} has no kernel descriptor that llvm-objdump can read")
    return {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)", block[1])}
