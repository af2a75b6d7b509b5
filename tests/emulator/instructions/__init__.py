"""Instruction families. Every module here is imported, and registers its own opcodes."""

import importlib
import pkgutil

from .registry import Step, Stop, decode

__all__ = ["Step", "Stop", "decode"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
