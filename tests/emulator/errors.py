"""The ways in which an emulated kernel fails."""


class Fault(Exception):
    """The kernel did something that is wrong on the card, or that cannot be shown to be right."""


class Unsupported(Fault):
    """An opcode, operand or modifier that the emulator does not model."""


class OutOfBounds(Fault):
    """An access outside a global allocation, or outside the workgroup's LDS."""


class MissingWait(Fault):
    """A register or a part of LDS was used while its value was still on its way."""


class StaleRead(Fault):
    """A workgroup read another's stores without the fences that make them visible."""
