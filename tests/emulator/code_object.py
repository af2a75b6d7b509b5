"""A gfx950 code object: one kernel's disassembly, descriptor and metadata."""

import copy
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import yaml

from .assembly import Instruction
from .errors import Fault, Unsupported
from .instructions import Step, decode
from .toolchain import run_tool

_LINE = re.compile(r"^\t(\w.*?)\s*// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)
# Firmware that preloads arguments skips this prologue, which loads them for firmware that does not.
_PRELOAD_PROLOGUE_BYTES = 256
_ELF_FLAGS_OFFSET = 48
_TARGETS = {0x4C: "gfx942", 0x4F: "gfx950"}


class Line(NamedTuple):
    text: str
    size: int


class Argument(NamedTuple):
    kind: str
    offset: int
    size: int


class CodeObject:
    """The kernel called `name` in an ELF image, or the image's only kernel."""

    def __init__(self, image: bytes, name: str | None = None):
        with tempfile.NamedTemporaryFile(suffix=".hsaco") as file:
            file.write(image)
            file.flush()
            notes = run_tool("llvm-readelf", "--notes", file.name).decode()
            listing = run_tool(
                "llvm-objdump", "--mcpu=gfx950", "-D", "-j", ".text", "-j", ".rodata", file.name
            ).decode()
        self.metadata = _kernel_metadata(notes, name)
        """As the compiler wrote it: `.vgpr_count`, `.vgpr_spill_count` and so on."""
        self.name = self.metadata[".name"]
        self.target = _TARGETS[image[_ELF_FLAGS_OFFSET]]
        self.descriptor = _descriptor(listing, self.name)
        self.arguments = [
            Argument(argument[".value_kind"], argument[".offset"], argument[".size"])
            for argument in self.metadata.get(".args", [])
        ]
        label = re.search(rf"^([0-9a-f]+) <{re.escape(self.name)}>:$", listing, re.MULTILINE)
        self.entry = int(label[1], 16)
        if self.descriptor.get("user_sgpr_kernarg_preload_length"):
            self.entry += _PRELOAD_PROLOGUE_BYTES
        self.lines = {
            int(address, 16): _line(text, words.split())
            for text, address, words in _LINE.findall(listing, label.end())
        }
        self._steps: dict[int, Step] = {}

    @property
    def opcodes(self) -> Counter:
        """How often each opcode stands in the code, without the `s_nop` that pads it."""
        opcodes = Counter(line.text.split()[0] for line in self.lines.values())
        del opcodes["s_nop"], opcodes["s_code_end"]
        return opcodes

    def edited(self, edit: Callable[[str], str]) -> "CodeObject":
        """A copy with `edit` applied to each instruction's text, to plant a fault."""
        other = copy.copy(self)
        other.lines = {at: Line(edit(line.text), line.size) for at, line in self.lines.items()}
        other._steps = {}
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


def _line(text: str, words: list[str]) -> Line:
    if text.startswith(("s_branch", "s_cbranch")):  # Its distance, in place of any label.
        text = f"{text.split()[0]} {int(words[0], 16) & 0xFFFF}"
    return Line(text, 4 * len(words))


def _kernel_metadata(notes: str, name: str | None) -> dict:
    document = re.search(r"---\n(.*?)^\.\.\.", notes, re.DOTALL | re.MULTILINE)
    kernels = yaml.load(document[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    matches = [kernel for kernel in kernels["amdhsa.kernels"] if name in (None, kernel[".name"])]
    if len(matches) != 1:
        raise LookupError(f"the code object has {len(matches)} kernels that match {name!r}")
    return matches[0]


def _descriptor(listing: str, name: str) -> dict[str, int]:
    pattern = rf"\.amdhsa_kernel {re.escape(name)}\n(.*?)\.end_amdhsa_kernel"
    block = re.search(pattern, listing, re.DOTALL)
    if block is None:
        raise Unsupported(f"{name} has no kernel descriptor that llvm-objdump can read")
    return {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)", block[1])}
