"""From an opcode to the function that executes it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from ..assembly import Instruction, Operand
from ..errors import Unsupported
from ..waits import Queue


class Stop(Enum):
    BARRIER = auto()
    END = auto()


@dataclass(slots=True)
class Step:
    """A decoded instruction."""

    run: Callable
    """Takes the waves. With a `queue`, it may return a function to call when it retires."""
    queue: Queue | None = None
    destination: Operand | None = None
    """The operand that the queue fills later."""
    uses: frozenset = frozenset()
    fills: frozenset = frozenset()
    opcode: str = ""
    next_address: int = 0


_BUILDERS: dict[str, Callable] = {}


def instruction(*opcodes: str, **parameters):
    """Register `build(instruction, **parameters)`, which returns a `Step` or just its `run`."""

    def register(build):
        for opcode in opcodes:
            if opcode in _BUILDERS:
                raise ValueError(f"{opcode} is defined twice")
            _BUILDERS[opcode] = lambda parsed: build(parsed, **parameters)
        return build

    return register


def known_opcodes() -> list[str]:
    return sorted(_BUILDERS)


def decode(parsed: Instruction) -> Step:
    if parsed.opcode not in _BUILDERS:
        raise Unsupported("unknown instruction; add it under tests/emulator/instructions/")
    step = _BUILDERS[parsed.opcode](parsed)
    if parsed.modifiers:
        raise Unsupported(f"modifiers {sorted(parsed.modifiers)} are not modelled")
    if not isinstance(step, Step):
        step = Step(step)
    used = [operand.registers for operand in parsed.operands if operand is not step.destination]
    step.uses = frozenset().union(*used)
    step.fills = step.destination.registers if step.destination else frozenset()
    return step
