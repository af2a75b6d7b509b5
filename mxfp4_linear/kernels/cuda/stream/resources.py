"""The fields of stream.cu's plan, and the registers and shared memory that follow from them."""

from dataclasses import dataclass

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.cuda.plans import REGISTERS_PER_SM, ROW_TERMS_BYTES, STEP, CudaPlan

CHUNK = 2 * STEP  # of K, that a team copies at once. `depth` and `prefetch` count these
_BYTES_IN_FLIGHT = 48 << 10  # of weights. More only lengthens the queue in which x waits too
_FLOAT8_REGISTERS = 24  # beside the sums and the decoded weights


@dataclass(frozen=True)
class StreamResources(CudaPlan):
    stages: int  # steps of x in shared memory
    float8: bool
    stream_k: bool  # whether blocks share the last tiles by cutting K
    blocks: int
    tma_stores: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

    @property
    def chunk(self) -> int:
        """The elements of K in one stage of weights."""
        return CHUNK * self.k_warps

    @property
    def divides_k(self) -> bool:
        """Among teams or a cluster. A block then has one tile."""
        return self.k_warps * self.splits > 1

    @property
    def operand_bytes(self) -> int:
        return 1 if self.float8 else 2

    @property
    def fetching_registers(self) -> int:
        return 32 if self.warps > 8 else 24 if self.float8 and self.tokens > 160 else 40

    @property
    def words(self) -> int:
        """float8 instructions that start together: a whole step's, if there are the registers."""
        spare = self._registers(self._most_registers) - self.tokens - _FLOAT8_REGISTERS
        return 4 if spare >= 4 * 8 else 2

    @property
    def needed_registers(self) -> int:
        """What a multiplying thread needs without spilling. float8 has two sets of sums."""
        if self.float8:
            return self.tokens + 8 * self.words + _FLOAT8_REGISTERS
        return self.tiles * (self.tokens // 2 + 24) + 28

    @property
    def launch_registers(self) -> int:
        """Few enough, if it can be, that a block of prepare_input.cu fits beside this one."""
        wanted = self.needed_registers + (8 if self.float8 else 16)  # with fewer, some loops spill
        enough = (
            each
            for each in (80, 96, 128)
            # The compiler holds each instruction to the registers that a thread has at launch.
            if self.tokens // 2 + 30 <= each and self._registers(each) >= wanted
        )
        return min([*enough, self._most_registers])

    @property
    def registers(self) -> int:
        """Of a multiplying thread, once the fetching warpgroup has given up its own."""
        return self._registers(self.launch_registers)

    @property
    def _most_registers(self) -> int:
        return REGISTERS_PER_SM // self.threads // 8 * 8

    def _registers(self, at_launch: int) -> int:
        total = at_launch * self.threads
        return (total - 128 * self.fetching_registers) // (32 * self.warps) // 8 * 8

    @property
    def in_flight(self) -> int:
        """Stages of weights that are on their way at once."""
        return max(ceil_div(_BYTES_IN_FLIGHT, self.weight_stage_bytes), 2)

    @property
    def weight_stage_bytes(self) -> int:
        return round_up(self.rows * self.chunk * 17 // 32, 1024)

    @property
    def queue_bytes(self) -> int:
        inputs = self.stages * self.k_warps * self.tokens * STEP * self.operand_bytes
        return inputs + self.depth * self.weight_stage_bytes

    @property
    def partial_sum_bytes(self) -> int:
        """What team_sums.cuh takes of the queues."""
        teams, octets = self.k_warps * self.splits, self.tokens // 8
        own_octets = ceil_div(octets, teams)
        return ceil_div(octets, own_octets * self.splits) * teams * own_octets * self.rows * 32

    @property
    def shared_bytes(self) -> int:
        box = (
            self.tokens * 128 if self.tma_stores else min(self.tokens, 32) * (128 * self.tiles + 16)
        )
        headers = 2 * (48 + self.rows * (ROW_TERMS_BYTES + 2) + 4 * self.tokens)
        return round_up(self.queue_bytes + self.warps // 4 * box + headers + 416, 1024)
