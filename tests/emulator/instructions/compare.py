"""Vector comparisons, which write one bit for each lane."""

import numpy as np

from ..assembly import named_register
from .bits import COMPARISONS
from .lanewise import source_readers
from .registry import instruction

_ORDERED = {name: test for name, test in COMPARISONS.items() if name != "ne"}
_ORDERED["o"] = lambda left, right: ~(np.isnan(left) | np.isnan(right))
_FLOAT_TESTS = _ORDERED | {
    "u" if name == "o" else f"n{name}": lambda left, right, test=test: ~test(left, right)
    for name, test in _ORDERED.items()
}
_INTEGER_TESTS = {name: test for name, test in COMPARISONS.items() if name != "lg"}


def _in_class(values, classes):
    """Bits 0 and 1 of `classes` are the NaNs. Bits 2 to 9 run from -Inf to +Inf."""
    limits, size = np.finfo(values.dtype), np.abs(values)
    rank = (size > 0).astype(np.uint32) + (size >= limits.tiny) + np.isinf(size)
    quiet = values.view(f"uint{limits.bits}") >> limits.nmant - 1 & 1
    bit = np.where(np.isnan(values), quiet, np.where(np.signbit(values), 5 - rank, 6 + rank))
    return classes >> bit & 1 == 1


def _compare(parsed, test, kinds):
    destination, *sources = parsed.operands
    left, right = source_readers(parsed, sources, kinds)
    targets = [destination]
    if parsed.opcode.startswith("v_cmpx"):
        targets.append(named_register("exec"))

    def run(waves):
        lanes = test(left(waves), right(waves))
        for target in targets:
            waves.set_lane_mask(target, lanes)

    return run


def _define(name: str, test, kinds: list[str]) -> None:
    opcodes = f"v_cmp_{name}_{kinds[0]}", f"v_cmpx_{name}_{kinds[0]}"
    instruction(*opcodes, test=test, kinds=kinds)(_compare)


for _kind in ("f16", "f32", "f64"):
    _define("class", _in_class, [_kind, "u32"])
    for _name, _test in _FLOAT_TESTS.items():
        _define(_name, _test, [_kind, _kind])
for _kind in ("u16", "i16", "u32", "i32", "u64", "i64"):
    for _name, _test in _INTEGER_TESTS.items():
        _define(_name, _test, [_kind, _kind])
