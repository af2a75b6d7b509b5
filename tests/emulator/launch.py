"""One kernel launch: its arguments, the order of its workgroups and waves, and its counts."""

import math
import struct
from collections import Counter
from dataclasses import dataclass

import numpy as np

from mxfp4_linear.kernels.runtime.binary import LDS_BYTES

from .assembly import EXEC
from .caches import Caches
from .code_object import CodeObject
from .errors import Fault
from .instructions import Stop
from .local_memory import LocalMemory
from .memory import GlobalMemory
from .waves import LANE, LANES, SCALAR_REGISTERS, Waves

_MAX_RESIDENT_WORKGROUPS = 96
_MAX_STEPS_BETWEEN_BARRIERS = 2_000_000


@dataclass
class Counts:
    """What a launch did. These are counts, and say nothing of time."""

    code: CodeObject
    grid: tuple[int, int, int]
    waves: int
    opcodes: Counter
    """Instructions executed, summed over waves."""
    reads: dict[int, int]
    """Bytes that loads asked for, cached or not, by the host address of the storage."""
    bytes_written: int
    bank_conflicts: Counter
    """The cycles that LDS accesses lose to them, summed over waves, by instruction address."""

    @property
    def workgroups(self) -> int:
        return math.prod(self.grid)

    @property
    def instructions(self) -> int:
        return self.opcodes.total() - self.opcodes["s_nop"]

    @property
    def main_loop_bank_conflicts(self) -> int:
        return sum(self.bank_conflicts[address] for address in self.code.main_loop.addresses)

    @property
    def bytes_read(self) -> int:
        return sum(self.reads.values())

    def bytes_read_from(self, tensor) -> int:
        return self.reads.get(tensor.untyped_storage().data_ptr(), 0)


class Launch:
    def __init__(self, code: CodeObject, grid, threads: int, dynamic_lds: int, seed, scale_255):
        self.code, self.grid, self.threads = code, tuple(grid), threads
        self.lds_bytes = code.descriptor["group_segment_fixed_size"] + dynamic_lds
        self.scratch_bytes = code.descriptor["private_segment_fixed_size"]
        if self.lds_bytes > LDS_BYTES[code.target]:
            raise Fault(f"{code.name} asks for {self.lds_bytes} bytes of LDS")
        if threads % LANES or not 0 < threads <= code.metadata[".max_flat_workgroup_size"]:
            raise Fault(f"{code.name} cannot run with {threads} threads a workgroup")
        self.random = np.random.default_rng(seed)
        self.matrix_scales = np.append(2.0 ** np.arange(-127, 128), scale_255)
        self.memory = GlobalMemory(Caches(math.prod(grid), self.random))
        self.opcodes: Counter = Counter()
        self.bank_conflicts: Counter = Counter()

    def junk(self, shape) -> np.ndarray:
        return self.random.integers(0, 2**32, shape, np.uint32)

    def run(self, arguments: bytes, find_storage, workgroups=None) -> Counts:
        """`find_storage` gives the host address and bytes of the storage that a pointer is in."""
        segment = self._argument_segment(arguments)
        storages = self._map_pointers(segment, find_storage)
        user_sgprs = self._user_sgprs(segment)
        everything = np.arange(math.prod(self.grid))
        order = self.random.permutation(
            everything[slice(None) if workgroups is None else workgroups]
        )
        # At least two rounds, so that some workgroups end before others begin.
        rounds = max(2, math.ceil(len(order) / _MAX_RESIDENT_WORKGROUPS))
        with np.errstate(all="ignore"):
            for resident in filter(len, np.array_split(order, rounds)):
                self._run_workgroups(resident, user_sgprs)
        return Counts(
            self.code,
            self.grid,
            len(order) * self.threads // LANES,
            self.opcodes,
            {address: allocation.bytes_read for address, allocation in storages.items()},
            sum(allocation.bytes_written for allocation in storages.values()),
            +self.bank_conflicts,
        )

    def _argument_segment(self, arguments: bytes) -> np.ndarray:
        size = max(self.code.metadata[".kernarg_segment_size"], len(arguments))
        # The compiler widens scalar loads past the last argument, which the runtime pads.
        segment = bytearray(arguments.ljust(size + 64 - size % 64, b"\0"))
        hidden = {f"hidden_block_count_{axis}": n for axis, n in zip("xyz", self.grid, strict=True)}
        hidden |= {"hidden_group_size_x": self.threads, "hidden_grid_dims": 3}
        hidden |= {"hidden_group_size_y": 1, "hidden_group_size_z": 1}
        for kind, offset, width in self.code.arguments:
            if kind in hidden:
                segment[offset : offset + width] = hidden[kind].to_bytes(width, "little")
        return np.frombuffer(segment, np.uint8)

    def _map_pointers(self, segment: np.ndarray, find_storage) -> dict:
        """Give each storage among the arguments a device address, and point them at it."""
        storages = {}
        words = segment.view(np.uint64)
        for index, pointer in enumerate(words.tolist()):
            if found := find_storage(pointer):
                address, data = found
                if address not in storages:
                    storages[address] = self.memory.map(f"the argument at byte {8 * index}", data)
                words[index] = storages[address].base + pointer - address
        return storages

    def _user_sgprs(self, segment: np.ndarray) -> list[int]:
        descriptor = self.code.descriptor
        width, height, depth = self.grid
        packet = struct.pack(
            "<4x3H2x3I40x", self.threads, 1, 1, width * self.threads, height, depth
        )
        pointers = {
            "dispatch_ptr": self.memory.map("the packet", np.frombuffer(packet, np.uint8)).base,
            "queue_ptr": 0,
            "kernarg_segment_ptr": self.memory.map("the arguments", segment).base,
            "dispatch_id": 0,
        }
        enabled = [value for name, value in pointers.items() if descriptor[f"user_sgpr_{name}"]]
        first = descriptor.get("user_sgpr_kernarg_preload_offset", 0)
        count = descriptor.get("user_sgpr_kernarg_preload_length", 0)
        preloaded = segment.view(np.uint32)[first : first + count]
        return [*np.array(enabled, np.uint64).view(np.uint32), *preloaded]

    def _start_waves(self, workgroups, wave_index: int, lds, user_sgprs) -> Waves:
        descriptor = self.code.descriptor
        junk = self.junk((descriptor["next_free_vgpr"], 1, LANES))
        vgprs = np.repeat(junk, len(workgroups), axis=1)
        vgprs[0] = LANES * wave_index + LANE
        sgprs = self.junk((SCALAR_REGISTERS, len(workgroups)))
        ids = zip("xyz", np.unravel_index(workgroups, self.grid, order="F"), strict=True)
        system = [values for axis, values in ids if descriptor[f"system_sgpr_workgroup_id_{axis}"]]
        for index, values in enumerate(user_sgprs + system):
            sgprs[index] = values
        sgprs[EXEC : EXEC + 2] = 0xFFFFFFFF
        return Waves(self, lds, wave_index, workgroups, vgprs, sgprs)

    def _run_workgroups(self, workgroups: np.ndarray, user_sgprs: list[int]) -> None:
        """Each wave runs alone as far as its next barrier, which is what exposes a missing one."""
        lds = LocalMemory(len(workgroups), self.lds_bytes)
        ready = [
            self._start_waves(workgroups, wave_index, lds, user_sgprs)
            for wave_index in range(self.threads // LANES)
        ]
        ended = np.zeros(len(workgroups), bool)
        while ready:
            waiting = []
            while ready:
                waves = ready.pop(self.random.integers(len(ready)))
                outcome = self._advance(waves)
                if outcome is Stop.BARRIER:
                    waiting.append(waves)
                elif outcome is Stop.END:
                    ended[waves.lds_slots] = True
                else:
                    ready.extend(outcome)
            if any(ended[waves.lds_slots].any() for waves in waiting):
                raise Fault(f"{self.code.name}: a wave ended while others wait at a barrier")
            lds.pass_barrier()
            ready = waiting

    def _advance(self, waves: Waves):
        """Run to a barrier, to the end, or to a branch that splits the waves in two."""
        count, step_at, opcodes = len(waves), self.code.step_at, self.opcodes
        try:
            for _ in range(_MAX_STEPS_BETWEEN_BARRIERS):
                address = waves.address
                step = step_at(address)
                waves.address = step.next_address
                opcodes[step.opcode] += count
                waves.waits.check(step.uses)
                outcome = step.run(waves)
                if step.queue:
                    waves.waits.issue(step.queue, step.fills, land=outcome)
                elif outcome:
                    return outcome
            raise Fault("the wave seems never to end")
        except Fault as fault:
            text, _ = self.code.lines.get(address, ("", 0))
            raise type(fault)(f"{self.code.name} at {address:#x}, `{text}`: {fault}") from None
