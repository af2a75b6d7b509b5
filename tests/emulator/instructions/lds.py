"""LDS reads and writes. Other waves see a write only once its wave has waited for it."""

import numpy as np

from ..errors import Fault
from ..local_memory import bank_conflicts
from ..memory import gather, scatter
from ..waits import Queue
from ..waves import LANE
from .registry import Step, instruction
from .transfers import Transfer, spread, with_halves

_TRANSFERS = with_halves(
    {f"b{8 * size}": Transfer(size) for size in (1, 2, 4, 8, 12, 16)}
    | {f"{sign}{8 * size}": Transfer(size, sign == "i") for size in (1, 2) for sign in "ui"}
)
_PAIRED = [f"2{stride}_{width}" for stride in ("", "st64") for width in ("b32", "b64")]
_FORMS = [*(f"_{name}" for name in _TRANSFERS), *_PAIRED]


def _layout(parsed) -> tuple[Transfer, list[int]]:
    """What is moved, and at which offsets from the address."""
    _, operation, name = parsed.opcode.split("_", 2)
    transfer = _TRANSFERS[name]
    if "2" not in operation:
        return transfer, [parsed.take("offset", 0)]
    stride = transfer.size * (64 if operation.endswith("st64") else 1)
    return transfer, [stride * parsed.take(f"offset{index}", 0) for index in (0, 1)]


def _locate(waves, parsed, address, offset: int, size: int) -> np.ndarray:
    addresses, is_read = waves.vector(address) + offset, parsed.opcode.startswith("ds_read")
    places = waves.lds.locate(waves, addresses, size)
    waves.launch.bank_conflicts[parsed.address] += bank_conflicts(waves, addresses, size, is_read)
    return places


def _read_bytes(waves, parsed, offsets: list[int], size: int):
    """Return the bytes of each lane, and what ends the read."""
    waves.waits.land_lds_writes()
    places = [_locate(waves, parsed, parsed.operands[1], offset, size) for offset in offsets]
    parts = [spread(waves.active, gather(waves.lds.data, each, size)) for each in places]
    retire = waves.lds.start_read(waves, np.concatenate(places), size)
    return np.concatenate(parts, axis=-1), retire


@instruction(*(f"ds_read{form}" for form in _FORMS))
def _read(parsed):
    destination = parsed.operands[0]
    transfer, offsets = _layout(parsed)

    def run(waves):
        data, retire = _read_bytes(waves, parsed, offsets, transfer.size)
        transfer.finish_load(waves, destination, data)
        return retire

    return Step(run, Queue.LDS, destination)


@instruction(*(f"ds_write{form}" for form in _FORMS))
def _write(parsed):
    address, *sources = parsed.operands
    transfer, offsets = _layout(parsed)

    def run(waves):
        writes = [
            (
                _locate(waves, parsed, address, offset, transfer.size),
                transfer.to_store(waves, source)[waves.active],
            )
            for offset, source in zip(offsets, sources, strict=True)
        ]
        for places, _ in writes:
            waves.lds.check_write(waves, places, transfer.size, is_in_order=True)

        def land():
            for places, data in writes:
                scatter(waves.lds.data, places, data)

        return land

    return Step(run, Queue.LDS)


@instruction("ds_add_u32")
def _add(parsed):
    address, source = parsed.operands
    offset = parsed.take("offset", 0)

    def run(waves):
        places = _locate(waves, parsed, address, offset, 4)
        addends = waves.every_lane(waves.vector(source))[waves.active]
        waves.lds.check_write(waves, places, 4, is_in_order=True)
        return lambda: np.add.at(waves.lds.data.view(np.uint32), places // 4, addends)

    return Step(run, Queue.LDS)


@instruction("ds_read_b64_tr_b8", element=np.uint8)
@instruction("ds_read_b64_tr_b16", element=np.uint16)
def _read_transposed(parsed, element):
    """Each row of 16 lanes reads a matrix of 16 columns, and each lane keeps one column."""
    destination = parsed.operands[0]
    offset = parsed.take("offset", 0)
    count = 8 // np.dtype(element).itemsize
    lanes = ((LANE & ~15) + (LANE & 15) // count)[:, None] + 16 // count * np.arange(count)
    positions = (LANE % count)[:, None]

    def run(waves):
        if not waves.all_active:
            raise Fault("a transposing read ran with some lanes switched off")
        data, retire = _read_bytes(waves, parsed, [offset], 8)
        waves.set_lane_bytes(destination, data.view(element)[:, lanes, positions])
        return retire

    return Step(run, Queue.LDS, destination)
