"""Global, buffer and scratch accesses, atomics, and the cache operations that make up fences."""

import operator

import numpy as np

from ..assembly import M0, Kind
from ..errors import Fault, OutOfBounds, Unsupported
from ..memory import gather, scatter
from ..waits import Queue
from ..waves import LANE
from .lanewise import DECODERS, from_bfloat16, to_bfloat16
from .registry import Step, instruction
from .transfers import Transfer, spread, with_halves

_TRANSFERS = with_halves(
    {"dword": Transfer(4)}
    | {f"dwordx{count}": Transfer(4 * count) for count in (2, 3, 4)}
    | {f"{sign}byte": Transfer(1, sign == "s") for sign in ("", "u", "s")}
    | {f"{sign}short": Transfer(2, sign == "s") for sign in ("", "u", "s")}
)
_SPACES = ("global", "buffer")


class _GlobalAddress:
    """A 64-bit address in each lane, or a scalar base and a 32-bit offset. No range is checked."""

    def __init__(self, parsed, vector, base):
        self.vector, self.base, self.offset = vector, base, parsed.take("offset", 0)

    def pieces(self, waves, size: int):
        """(first byte, size, addresses, lanes) for each piece of the access."""
        if self.base.kind is Kind.OFF:
            addresses = waves.vector(self.vector, 64)
        else:
            addresses = waves.vector(self.base, 64) + waves.vector(self.vector)
        yield 0, size, addresses.view(np.int64) + self.offset, waves.active


class _BufferAddress:
    """A raw buffer, checked one dword at a time. Out of range, loads give 0 and stores vanish."""

    def __init__(self, parsed, vector, resource, scalar):
        self.vector, self.resource, self.scalar = vector, resource, scalar
        self.offset = parsed.take("offset", 0)
        parsed.take("offen")

    def pieces(self, waves, size: int):
        low, high, records, flags = waves.sgprs[self.resource.span, :, None].astype(np.int64)
        if (high >> 31).any() or (flags >> 23 & 1).any():
            raise Unsupported("swizzled buffers are not modelled")
        lane_offsets = np.uint32(0) if self.vector.kind is Kind.OFF else waves.vector(self.vector)
        offsets = waves.every_lane(lane_offsets + np.uint32(self.offset)).astype(np.int64)
        scalar_offsets = waves.vector(self.scalar)
        addresses = (low | (high & 0xFFFF) << 32) + offsets + scalar_offsets
        room = records - offsets
        if (waves.active & (room > 0) & (room - scalar_offsets < np.minimum(room, size))).any():
            raise Fault("whether the scalar offset counts in the range check is not established")
        if size > 4 and ((room > 0) & (room < size)).any():
            for first in range(0, size, 4):
                yield first, 4, addresses + first, waves.active & (room >= first + 4)
        else:
            yield 0, size, addresses, waves.active & (room >= size)


def _address(parsed, has_data: bool):
    """The address, and the operand that is stored if there is one."""
    if parsed.opcode.startswith("buffer"):
        return _BufferAddress(parsed, *parsed.operands[-3:]), parsed.operands[0]
    vector, base = parsed.operands[-3 if has_data else -2], parsed.operands[-1]
    return _GlobalAddress(parsed, vector, base), parsed.operands[-2]


def _device_scope(parsed) -> bool:
    """sc1 takes an access past the caches of its XCD. sc0 and nt do not."""
    parsed.take("sc0"), parsed.take("nt")
    return parsed.take("sc1", False)


def _workgroups(waves, lanes: np.ndarray) -> np.ndarray:
    return waves.workgroups.repeat(lanes.sum(axis=1))


def _load_bytes(waves, address, size: int, device_scope: bool) -> np.ndarray:
    parts = []
    for _, piece, addresses, lanes in address.pieces(waves, size):
        data = np.empty((0, piece), np.uint8)
        if lanes.any():
            workgroups = _workgroups(waves, lanes)
            data = waves.launch.memory.load(addresses[lanes], piece, workgroups, device_scope)
        parts.append(spread(lanes, data))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


@instruction(
    *(f"{space}_load_{name}" for space in _SPACES for name in _TRANSFERS),
    *(f"global_load_lds_{name}" for name in ("dword", "dwordx3", "dwordx4")),
)
def _load(parsed):
    transfer = _TRANSFERS[parsed.opcode.replace("_lds", "").split("_", 2)[2]]
    (address, _), device_scope = _address(parsed, has_data=False), _device_scope(parsed)
    destination = parsed.operands[0]
    m0_mask = 0x3FFFC if parsed.opcode.startswith("global") else 0x3FFFF

    def to_registers(waves):
        data = _load_bytes(waves, address, transfer.size, device_scope)
        transfer.finish_load(waves, destination, data)

    def to_lds(waves):
        """The data may land at any time before the wait, so until then that LDS holds junk."""
        data = _load_bytes(waves, address, transfer.size, device_scope)[waves.active]
        start = (waves.sgprs[M0, :, None] & m0_mask).astype(np.int64) + address.offset
        stride = 4 if transfer.size == 4 else 16
        places = waves.lds.locate(waves, start + stride * LANE, transfer.size)
        waves.lds.check_write(waves, places, transfer.size, is_in_order=False)
        scatter(waves.lds.data, places, np.full_like(data, 0xFF))
        return lambda: scatter(waves.lds.data, places, data)

    if not (parsed.take("lds") or "_lds_" in parsed.opcode):
        return Step(to_registers, Queue.VECTOR_MEMORY, destination)
    if transfer.size < 4:
        raise Unsupported("loads of less than a dword straight to LDS are not modelled")
    return Step(to_lds, Queue.VECTOR_MEMORY)


@instruction(*(f"{space}_store_{name}" for space in _SPACES for name in _TRANSFERS))
def _store(parsed):
    transfer = _TRANSFERS[parsed.opcode.split("_", 2)[2]]
    (address, source), writes_through = _address(parsed, has_data=True), _device_scope(parsed)

    def run(waves):
        data = transfer.to_store(waves, source)
        publishers = [
            waves.launch.memory.store(
                addresses[lanes], data[..., first : first + size][lanes], _workgroups(waves, lanes)
            )
            for first, size, addresses, lanes in address.pieces(waves, transfer.size)
            if lanes.any()
        ]

        def land():
            for publish in publishers:
                publish()

        return land if writes_through else None

    return Step(run, Queue.VECTOR_MEMORY)


def _add_bfloat16_pairs(old, operand):
    low, high = (from_bfloat16(old >> bits) + from_bfloat16(operand >> bits) for bits in (0, 16))
    return to_bfloat16(low) | to_bfloat16(high) << 16


_ATOMICS = {
    "add": ("u32", operator.add),
    "sub": ("u32", operator.sub),
    "and": ("u32", operator.and_),
    "or": ("u32", operator.or_),
    "xor": ("u32", operator.xor),
    "umin": ("u32", np.minimum),
    "umax": ("u32", np.maximum),
    "smin": ("i32", np.minimum),
    "smax": ("i32", np.maximum),
    "swap": ("u32", lambda old, operand: operand),
    "inc": ("u32", lambda old, limit: (old + 1) * (old < limit)),
    "add_f32": ("f32", operator.add),
    "pk_add_bf16": ("u32", _add_bfloat16_pairs),
}


@instruction(*(f"{space}_atomic_{name}" for space in _SPACES for name in _ATOMICS))
def _atomic(parsed):
    kind, combine = _ATOMICS[parsed.opcode.split("_", 2)[2]]
    destination = parsed.operands[0] if parsed.take("sc0") else None  # sc0 returns the old value.
    address, source = _address(parsed, has_data=True)
    _device_scope(parsed)

    def update(old, operand):
        return combine(DECODERS[kind](old), DECODERS[kind](operand))

    def run(waves):
        ((_, _, addresses, lanes),) = address.pieces(waves, 4)
        old = np.zeros(lanes.shape, np.uint32)
        if lanes.any():
            operands, workgroups = waves.vector(source)[lanes], _workgroups(waves, lanes)
            old[lanes] = waves.launch.memory.atomic(addresses[lanes], operands, workgroups, update)
        if destination:
            waves.set_vector(destination, old)

    return Step(run, Queue.VECTOR_MEMORY, destination)


@instruction("buffer_wbl2", operation="write_back")
@instruction("buffer_inv", operation="invalidate")
def _fence(parsed, operation):
    device_scope = _device_scope(parsed)

    def run(waves):
        if device_scope:
            return getattr(waves.launch.memory.caches, operation)(waves.workgroups)
        return None

    return Step(run, Queue.VECTOR_MEMORY)


@instruction(*(f"scratch_{way}_{name}" for way in ("load", "store") for name in _TRANSFERS))
def _scratch(parsed):
    """Each lane's private memory, where registers spill."""
    _, way, name = parsed.opcode.split("_", 2)
    transfer, offset = _TRANSFERS[name], parsed.take("offset", 0)
    data, *terms = parsed.operands
    if way == "store":
        data, terms[0] = terms[0], data
    _device_scope(parsed)

    def run(waves):
        parts = (waves.vector(term).view(np.int32) for term in terms if term.kind is not Kind.OFF)
        offsets = waves.every_lane(sum(parts, np.int64(offset)))[waves.active]
        size = waves.launch.scratch_bytes
        if ((offsets < 0) | (offsets + transfer.size > size)).any():
            raise OutOfBounds(f"it reaches past its {size} bytes of scratch")
        places, memory = np.flatnonzero(waves.active) * size + offsets, waves.scratch.reshape(-1)
        if way == "store":
            scatter(memory, places, transfer.to_store(waves, data)[waves.active])
        else:
            loaded = spread(waves.active, gather(memory, places, transfer.size))
            transfer.finish_load(waves, data, loaded)

    return Step(run, Queue.VECTOR_MEMORY, data if way == "load" else None)
