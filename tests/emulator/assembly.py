"""One line of disassembly, parsed into an opcode, operands and modifiers."""

import ast
import re
from dataclasses import dataclass
from enum import Enum, auto

from .errors import Unsupported

VCC, M0, EXEC = 106, 124, 126
_NAMED_REGISTERS = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
}
_REGISTER = re.compile(r"([vsa])(?:(\d+)|\[(\d+):(\d+)\])")
_FLAGS = {"offen", "idxen", "lds", "sc0", "sc1", "nt", "glc", "clamp", "gds"}
_FLAGS |= {"row_mirror", "row_half_mirror"}
_MODIFIER = re.compile(r"([a-z_0-9]{3,}):(.+)|(vmcnt|lgkmcnt|expcnt)\((\d+)\)")
_ENCODING_SUFFIX = re.compile(r"_(e32|e64|sdwa|dpp)$")


class Kind(Enum):
    VECTOR = auto()
    SCALAR = auto()
    CONSTANT = auto()
    OFF = auto()


@dataclass(frozen=True, slots=True)
class Operand:
    kind: Kind
    index: int = 0
    count: int = 0
    value: int | float = 0
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    @property
    def registers(self) -> frozenset:
        return frozenset((self.kind.name, self.index + step) for step in range(self.count))

    @property
    def span(self) -> slice:
        return slice(self.index, self.index + self.count)

    def part(self, step: int) -> "Operand":
        """One register of a range."""
        return Operand(self.kind, self.index + step, 1)


def named_register(name: str) -> Operand:
    return Operand(Kind.SCALAR, *_NAMED_REGISTERS[name])


def parse_operand(text: str, first_accumulator: int) -> Operand:
    """Accumulation registers share the vector file, from `first_accumulator` on."""
    flags = {}
    if wrapped := re.fullmatch(r"-([vsa|].*)|neg\((.*)\)", text):
        flags["negate"], text = True, wrapped[1] or wrapped[2]
    if text.startswith("|"):
        flags["absolute"], text = True, text.strip("|")
    if wrapped := re.fullmatch(r"sext\((.*)\)", text):
        flags["sign_extend"], text = True, wrapped[1]

    if text == "off":
        return Operand(Kind.OFF)
    if text in _NAMED_REGISTERS:
        return Operand(Kind.SCALAR, *_NAMED_REGISTERS[text], **flags)
    if register := _REGISTER.fullmatch(text):
        file, first = register[1], int(register[2] or register[3])
        count = int(register[4]) - first + 1 if register[4] else 1
        if file == "a":
            first += first_accumulator
        return Operand(Kind.SCALAR if file == "s" else Kind.VECTOR, first, count, **flags)
    try:
        return Operand(Kind.CONSTANT, value=float(text) if "." in text else int(text, 0), **flags)
    except ValueError:
        raise Unsupported(f"unknown operand {text}") from None


@dataclass
class Instruction:
    address: int
    opcode: str
    """Without its encoding: `v_add_f32` stands for `v_add_f32_e64` and `v_add_f32_dpp` too."""
    operands: list[Operand]
    modifiers: dict
    """Those that no family has taken yet. Any left over make the instruction unsupported."""

    @classmethod
    def parse(cls, text: str, address: int = 0, first_accumulator: int = 256) -> "Instruction":
        opcode, *words = text.split()
        operands, modifiers = [], {}
        for word in (word.rstrip(",") for word in words):
            if word in _FLAGS:
                modifiers[word] = True
            elif modifier := _MODIFIER.fullmatch(word):
                modifiers[modifier[1] or modifier[3]] = _literal(modifier[2] or modifier[4])
            else:
                operands.append(parse_operand(word, first_accumulator))
        return cls(address, _ENCODING_SUFFIX.sub("", opcode), operands, modifiers)

    def take(self, modifier: str, default=None):
        return self.modifiers.pop(modifier, default)


def _literal(text: str):
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
