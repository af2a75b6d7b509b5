"""Finds the layers whose `.weight` a model computes with, from the bytecode of its classes.

It holds the package's table of such layers to Transformers' code.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn

_ENTRY_POINTS = ("forward", "encode", "decode")
# What a `WeightPlaceholder` answers, by attribute and by built-in function.
_DESCRIPTIONS = {
    *("dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad"),
    *("is_cuda", "is_cpu", "is_meta", "is_floating_point", "element_size"),
}
_INSPECTORS = ("isinstance", "hasattr", "type", "len")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Their layers read weights only on paths that a placeholder, or the adapter's config, turns off.
_TRUSTED_PACKAGES = ("torch.", "peft.", "mxfp4_linear.")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass
class _Chain:
    """`root.a.b`. The root is a variable's name, and empty for the result of an expression."""

    root: str
    attributes: list[str] = field(default_factory=list)
    is_called: bool = False
    is_inspected: bool = False

    @property
    def weight_owner(self) -> str | None:
        """The dotted attributes before `.weight`, if its values are what is wanted."""
        if "weight" not in self.attributes or self.is_inspected:
            return None
        at = self.attributes.index("weight")
        is_value = _DESCRIPTIONS.isdisjoint(self.attributes[at:])
        return ".".join(self.attributes[:at]) if is_value else None


@dataclass
class _Reads:
    paths: set[str] = field(default_factory=set)  # self.a.b.weight
    endings: set[str] = field(default_factory=set)  # anything.a.b.weight
    handed_on: set[str] = field(default_factory=set)  # self.a, beside some anything.weight


def layers_read_directly(model: nn.Module) -> set[nn.Module]:
    found: set[nn.Module | None] = set()
    for module in model.modules():
        reads = _reads_of(type(module))  # type: ignore[arg-type]
        if not (reads.paths or reads.endings or reads.handed_on):
            continue
        inside = dict(module.named_modules(remove_duplicate=False))
        endings = tuple(f".{ending}" for ending in reads.endings)
        found |= {m for path, m in inside.items() if f".{path}".endswith(endings)}
        found |= set(map(inside.get, reads.paths))
        for member in map(inside.get, reads.handed_on):
            found |= set(member.children()) if isinstance(member, _CONTAINERS) else {member}
    # The model reads an adapted layer's weight through the adapter.
    return {getattr(module, "base_layer", module) for module in found if module is not None}


@functools.lru_cache(maxsize=1024)
def _reads_of(kind: type) -> _Reads:
    reads, seen = _Reads(), set()
    waiting = [function for name in _ENTRY_POINTS for function in _methods(kind, name)]
    handed_on: set[str] = set()
    called: set[str] = set()
    reads_unknown = False
    while waiting:
        if (function := waiting.pop()) in seen:
            continue
        seen.add(function)
        for chain in _chains(function.__code__):
            owner = chain.weight_owner
            if chain.root != "self":
                reads.endings |= {owner} if owner else set()
                reads_unknown |= owner == ""
                helper = _function(function.__globals__.get(chain.root))
                waiting += [helper] if helper and helper.__module__ == function.__module__ else []
            elif chain.attributes:
                reads.paths |= {owner} if owner else set()
                (called if chain.is_called else handed_on).add(".".join(chain.attributes))
                waiting += _methods(kind, chain.attributes[0])
    reads.handed_on = handed_on - called if reads_unknown else set()
    if kind.__module__.startswith("transformers."):
        reads.paths -= called  # there, the read is for an optional kernel (Mamba) or mode (Bloom)
    return reads


def _methods(kind: type, name: str) -> Iterator[FunctionType]:
    """Every class's function of this name, since one may call the next through `super()`."""
    for base in kind.__mro__:
        function = _function(vars(base).get(name))
        if function and not base.__module__.startswith(_TRUSTED_PACKAGES):
            yield function


def _function(member: Any) -> FunctionType | None:
    """The Python function behind a property, a static method or a decorator."""
    member = member.fget if isinstance(member, property) else member
    inner = inspect.unwrap(member) if isinstance(member, FunctionType | staticmethod) else None
    return inner if isinstance(inner, FunctionType) else None


def _chains(code: CodeType) -> list[_Chain]:
    chains = [_Chain("")]
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation in _ATTRIBUTE_LOADS:
            chains[-1].attributes.append(argument)
            chains[-1].is_called = operation == "LOAD_METHOD" or "NULL|self" in instruction.argrepr
        elif operation != "EXTENDED_ARG":
            is_variable = any(f"LOAD_{kind}" in operation for kind in ("FAST", "DEREF", "GLOBAL"))
            # From Python 3.13, one instruction may load two variables.
            name = argument[-1] if is_variable and isinstance(argument, tuple) else argument
            is_inspected = chains[-1].root in _INSPECTORS
            chains.append(_Chain(name if is_variable else "", is_inspected=is_inspected))
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return chains + [chain for inner in nested for chain in _chains(inner)]
