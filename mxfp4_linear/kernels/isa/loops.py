"""Count what a kernel's main loop issues. These are counts, and say nothing of time."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mxfp4_linear.kernels.isa.disassembly import Instruction, Listing, Unit, control_flow, parse

_LANES = 64
_SHAPE = re.compile(r"_(\d+)x(\d+)x(\d+)")
_LANE_BYTES = {"byte": 1, "short": 2, "dword": 4}


@dataclass(frozen=True)
class Loop:
    """One trip of one wave. Where the body branches, both sides count."""

    addresses: frozenset[int]
    opcodes: Counter[str]
    mfmas: float  # in tiles of 16 x 16: one of 32 x 32 counts as two
    products: int  # multiplications in those
    others: int  # every instruction but the MFMAs, `s_nop` included
    valu: int
    lds: int
    global_bytes: int  # that its loads ask for, those straight to LDS included
    lds_read_bytes: int
    lds_write_bytes: int  # by `ds_write`
    waits: int
    barriers: int
    loads_in_flight: int | None  # at its tightest wait for them, if it has one; 0 drains the queue

    @property
    def others_per_mfma(self) -> float:
        return self.others / self.mfmas


def main_loop(listing: Listing) -> Loop | None:
    """The innermost loop that multiplies the most, or None if no loop holds an MFMA.

    Beside unrolled MFMAs, a loop that loads nothing is a path for rare values, and does not count.
    """
    loop = max(matrix_loops(listing), key=lambda loop: loop.products, default=None)
    return None if loop and not loop.global_bytes and unrolled_loop(listing) else loop


def unrolled_loop(listing: Listing) -> Loop | None:
    """From the first MFMA outside every loop to the last: what stands for a loop if K is short."""
    graph = control_flow(listing)
    straight = set(graph).difference(*_natural_loops(graph))
    mfmas = [address for address in straight if parse(listing[address].text).unit is Unit.MFMA]
    if not mfmas:
        return None
    first, last = min(mfmas), max(mfmas)
    return count(listing, frozenset(address for address in straight if first <= address <= last))


def matrix_loops(listing: Listing) -> list[Loop]:
    """Every loop that holds an MFMA, and holds no other such loop."""
    loops = [count(listing, body) for body in _natural_loops(control_flow(listing))]
    loops = [loop for loop in loops if loop.mfmas]
    return [loop for loop in loops if not any(each.addresses < loop.addresses for each in loops)]


def count(listing: Listing, addresses: frozenset[int]) -> Loop:
    """Count any instructions as if they were a loop's body, such as those of an unrolled one."""
    code = [parse(listing[address].text) for address in addresses]
    units, opcodes = Counter(each.unit for each in code), Counter(each.opcode for each in code)
    shapes = [_shape(each) for each in code if each.unit is Unit.MFMA]
    in_flight = (re.search(r"vmcnt\((\d+)\)", each.text) for each in code)

    def moved(pattern: str) -> int:
        return _LANES * sum(
            n * _lane_bytes(op) for op, n in opcodes.items() if re.match(pattern, op)
        )

    return Loop(
        addresses,
        opcodes,
        mfmas=sum(rows / 16 for rows, _, _ in shapes),
        products=sum(map(math.prod, shapes)),
        others=len(code) - len(shapes),
        valu=units[Unit.VALU],
        lds=units[Unit.LDS],
        global_bytes=moved("(buffer|global|flat)_load"),
        lds_read_bytes=moved("ds_read"),
        lds_write_bytes=moved("ds_write"),
        waits=opcodes["s_waitcnt"],
        barriers=opcodes["s_barrier"],
        loads_in_flight=min((int(found[1]) for found in in_flight if found), default=None),
    )


def _shape(mfma: Instruction) -> tuple[int, ...]:
    return tuple(map(int, _SHAPE.findall(mfma.opcode)[0]))


def _lane_bytes(opcode: str) -> int:
    if opcode.startswith("ds_"):
        pair, bits = re.findall(r"ds_[a-z]+(2?)(?:st64)?_[a-z](\d+)", opcode)[0]
        return int(bits) // 8 * (2 if pair else 1)
    unit, times = re.findall(r"(byte|short|dword)(?:x(\d))?", opcode)[0]
    return _LANE_BYTES[unit] * int(times or 1)


def _natural_loops(graph: dict[int, list[int]]) -> Iterator[frozenset[int]]:
    """For each header, the instructions that reach one of its back edges without passing it."""
    predecessors = defaultdict(list)
    for address, following in graph.items():
        for each in following:
            predecessors[each].append(address)
    for header, pending in _back_edges(graph).items():
        body = {header}
        while pending:
            if (address := pending.pop()) not in body:
                body.add(address)
                pending += predecessors[address]
        yield frozenset(body)


def _back_edges(graph: dict[int, list[int]]) -> dict[int, list[int]]:
    """Their sources, by target. A jump to a lower address need not close a loop."""
    entry = next(iter(graph))
    edges, seen, path = defaultdict(list), {entry}, {entry: iter(graph[entry])}
    while path:
        address = next(reversed(path))
        following = next(path[address], None)
        if following is None:
            path.popitem()
        elif following in path:
            edges[following].append(address)
        elif following not in seen:
            seen.add(following)
            path[following] = iter(graph[following])
    return edges
