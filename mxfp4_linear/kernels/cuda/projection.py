"""The launches of one matrix product: a whole dense call, or half of a block of experts."""

from typing import Any

from mxfp4_linear.intmath import round_up
from mxfp4_linear.kernels.cuda.call import Call, Matrix, problem_fields
from mxfp4_linear.kernels.cuda.plans import (
    CHUNK,
    HALF_SM_BYTES,
    STEP,
    CudaPlan,
    DecodePlan,
    PrefillPlan,
    ScratchSplitPlan,
    WgmmaPlan,
    matrix_rows,
    shared_limit,
)
from mxfp4_linear.kernels.cuda.programs import projection_programs
from mxfp4_linear.kernels.cuda.stream_plan import StreamPlan
from mxfp4_linear.kernels.cuda.traits import (
    multiplies_float8,
    prepares_input,
    shares_an_sm,
    stream_k_blocks,
)
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime import nvidia
from mxfp4_linear.kernels.runtime.compiler import Program

_MOST_PREPARING_THREADS = 1024
_MOST_BLOCKS_PER_SM = 32
_WITH_STATIC_SHARED_MEMORY = ("mxfp4_prepare_input", "mxfp4_sort_pairs")

_loaded: dict[tuple[int, str], nvidia.Kernel] = {}


def load(program: Program, problem: Problem, device_index: int) -> nvidia.Kernel:
    key = (device_index, program.identity)
    if key not in _loaded:
        is_static = program.name in _WITH_STATIC_SHARED_MEMORY
        limit = 0 if is_static else shared_limit(problem.architecture)
        binary = nvidia.nvrtc().cached(program)
        _loaded[key] = nvidia.Kernel(binary, program.name, device_index, limit)
    return _loaded[key]


class Projection:
    def __init__(self, problem: Problem, plan: CudaPlan, device_index: int) -> None:
        self._problem, self._plan, self._device_index = problem, plan, device_index
        self._fields = problem_fields(problem) | _plan_fields(problem, plan)
        kernels = {
            program.name: load(program, problem, device_index)
            for program in projection_programs(problem, plan)
        }
        self._prepare = kernels.pop("mxfp4_prepare_input", None)
        self._reduce = kernels.pop("mxfp4_split_k_reduce", None)
        (self._matrix_kernel,) = kernels.values()
        self.needs_scratch = bool(self._prepare or self._reduce)
        self.row_bytes = _prepared_row_bytes(problem, plan)

    def scratch_parts(self, rows: int) -> dict[str, int]:
        """The bytes behind each field of `Call` that points to scratch memory."""
        plan = self._plan
        if self._reduce:
            return {"scratch": plan.splits * rows * round_up(self._problem.n, 32) * 4}
        if not self._prepare:
            return {}
        # gemm.cu reads the scales of a whole tile, past the last token.
        parts = {"scratch": rows * self.row_bytes, "token_scales": (rows + plan.tokens) * 4}
        if multiplies_float8(plan) and self._problem.operation.scheme.rounds_to_mxfp4:
            parts["block_scales"] = rows * self.row_bytes // 32
        if blocks := stream_k_blocks(plan):
            sums = blocks * plan.rows * plan.tokens
            parts |= {"flags": self._fields["flag_count"] * 4, "partials": sums * 4}
        return parts

    def bind(self, stream: int, tokens: int, **fields: Any) -> list[nvidia.Launch]:
        """`fields` has the rest of the `Call`."""
        problem, plan = self._problem, self._plan
        call = Call(tokens=tokens, tile_tokens=plan.tile_tokens(tokens), **self._fields, **fields)
        call.reads_weights_once = tokens <= plan.tokens or problem.routing is not None
        call.pairs_per_token = _pairs_rounded_as_one(problem, call)
        packed, launches = bytes(call), []
        if self._prepare:
            shape = _preparing_shape(problem, call)
            launches += [self._prepare.bind(stream, *shape, plan.overlap, packed)]
        shape = (plan.grid(problem, tokens), plan.threads, _reserved_bytes(problem, plan))
        overlap = plan.overlap or self._prepare is not None
        launches += [self._matrix_kernel.bind(stream, *shape, overlap, packed, *self._maps(call))]
        if self._reduce:
            assert isinstance(plan, ScratchSplitPlan)
            shape = (plan.reduce_blocks(tokens, problem.n), 32 * plan.gather_warps, 0)
            launches += [self._reduce.bind(stream, *shape, True, packed)]
        return launches

    def _maps(self, call: Call) -> list[bytes]:
        """The tensor maps that the matrix kernel takes after the call."""
        plan = self._plan
        if isinstance(plan, StreamPlan):
            gate = call.gate if self._problem.operation.gated else call.weight
            return [self._codes_map(plan, call.weight), self._codes_map(plan, gate)]
        if not isinstance(plan, WgmmaPlan):
            return []
        inputs, row_bytes = (
            (call.scratch, self.row_bytes) if self._prepare else (call.x, 2 * call.k)
        )
        boxes = [(inputs, row_bytes, 128, call.tile_tokens)]
        if isinstance(plan, PrefillPlan):
            line_bytes = 32 if self._problem.operation.gated else 64
            boxes += [(call.y, 2 * call.n, line_bytes, call.tile_tokens // 2)]
        return [
            nvidia.tensor_map(self._device_index, start, (width, call.tokens), (width,), tuple(box))
            for start, width, *box in boxes
        ]

    def _codes_map(self, plan: StreamPlan, matrix: Matrix) -> bytes:
        """As [tile of 16 rows][line][128 bytes]. K's padding is left out, and arrives as zeros."""
        problem = self._problem
        tiles = round_up(problem.n, 32) // 16 * (problem.routing.experts if problem.routing else 1)
        sizes, strides = (128, problem.k // 16, tiles), (128, round_up(problem.k, CHUNK) * 8)
        box = (128, plan.chunk // 16, plan.rows * problem.n // matrix_rows(problem) // 16)
        return nvidia.tensor_map(self._device_index, matrix[0], sizes, strides, box)


def _plan_fields(problem: Problem, plan: CudaPlan) -> dict[str, int]:
    split = plan.split(problem.k)
    if split.count != plan.k_parts:
        raise ValueError(f"{plan} would leave a split of K = {problem.k} empty")
    return {
        "split_steps": split.length // STEP,
        "input_steps": _input_steps(problem, plan),
        "prefetch_steps": plan.prefetch,
        "flag_count": stream_k_blocks(plan) * plan.warps,
    }


def _input_steps(problem: Problem, plan: CudaPlan) -> int:
    if isinstance(plan, DecodePlan):
        return plan.chunk_steps
    return round_up(problem.k, plan.chunk if isinstance(plan, StreamPlan) else STEP) // STEP


def _pairs_rounded_as_one(problem: Problem, call: Call) -> int:
    operation = problem.operation
    if (
        problem.routing is None
        or operation.weighs_input
        or operation.static_scale
        or call.pairs_per_input > 32  # a lane holds the row of each
        or call.tokens <= 2 * problem.architecture.compute_units  # every pair can have a block
    ):
        return 1
    return int(call.pairs_per_input)


def _preparing_shape(problem: Problem, call: Call) -> tuple[int, int, int]:
    most = _MOST_PREPARING_THREADS // (1 + problem.operation.norm)  # as the kernel says
    threads = min(round_up(4 * call.input_steps, 32), most)
    most_blocks = _MOST_BLOCKS_PER_SM * problem.architecture.compute_units
    return min(call.tokens // call.pairs_per_token, most_blocks), threads, 0


def _prepared_row_bytes(problem: Problem, plan: CudaPlan) -> int:
    if not prepares_input(problem, plan):
        return 0
    assert isinstance(plan, WgmmaPlan)
    if isinstance(plan, StreamPlan) or plan.operand_bytes == 1:
        return _input_steps(problem, plan) * STEP * plan.operand_bytes
    return 2 * problem.k


def _reserved_bytes(problem: Problem, plan: CudaPlan) -> int:
    """Take over half of an SM's shared memory, to keep a second block off it.

    Overlapped blocks go wherever there is room first, and two on one SM delay the whole call.
    """
    if problem.architecture.capability != 90 or shares_an_sm(problem, plan):
        return plan.shared_bytes
    return max(plan.shared_bytes, HALF_SM_BYTES + 1024)
