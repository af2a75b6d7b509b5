"""prepare_input.cu: the pass over x before a `wgmma` kernel. That kernel's plan decides it."""

from mxfp4_linear.intmath import round_up
from mxfp4_linear.kernels.cuda import cost, programs
from mxfp4_linear.kernels.cuda.call import Call
from mxfp4_linear.kernels.cuda.plans import CudaPlan, Launch
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime.compiler import Program

_MAX_THREADS = 1024
_MAX_BLOCKS_PER_SM = 32
_CLUSTER_BLOCKS = 8  # the most that every Hopper card takes
_PREFETCH_BYTES = 2 << 20  # ahead of the blocks that run
_MIN_BYTES_TO_PREFETCH = 16 << 10  # of a token. Shorter ones have enough blocks on each SM


def program(problem: Problem, plan: CudaPlan, operand: str, is_tiled: bool) -> Program:
    settings = programs.input_settings(problem, plan, operand) | {"TILED": is_tiled}
    return programs.program("prepare_input/prepare_input", problem, settings)


def call_fields(problem: Problem, tokens: int) -> dict[str, int]:
    operation, routing = problem.operation, problem.routing
    pairs = routing.top_k if routing and operation.activation else 1
    rounds_each_pair = (
        operation.weighs_input
        or operation.static_scale
        or pairs > 32  # a lane holds the row of each
        or tokens <= 2 * problem.architecture.compute_units  # every pair can have a block
    )
    token_bytes = 2 * problem.k * (1 + operation.residual)
    ahead = _PREFETCH_BYTES // token_bytes * pairs if token_bytes >= _MIN_BYTES_TO_PREFETCH else 0
    return {
        "pairs_per_token": 1 if rounds_each_pair else pairs,
        "prefetch_distance": ahead or tokens,
    }


def launch(problem: Problem, plan: CudaPlan, call: Call, is_likely: bool = True) -> Launch:
    """A launch that is likely to end at once gets few blocks."""
    most = _MAX_THREADS // (1 + problem.operation.norm)  # as the kernel says
    threads = min(round_up(4 * call.input_steps, 32), most)
    sms = problem.architecture.compute_units
    blocks = min(
        call.tokens // call.pairs_per_token, (_MAX_BLOCKS_PER_SM if is_likely else 2) * sms
    )
    # The layer before a norm usually leaves a few SMs idle, and every block would go to those. The
    # blocks of a cluster go to different SMs.
    cluster = _CLUSTER_BLOCKS if problem.operation.norm and _CLUSTER_BLOCKS <= blocks <= sms else 1
    return Launch(round_up(blocks, cluster), threads, 0, plan.overlap, cluster)


def with_its_work(problem: Problem, work: cost.Work, operand_bytes: int) -> cost.Work:
    rows = problem.tokens * (problem.routing.top_k if problem.routing else 1)
    megabytes = rows * problem.k * (2 + operand_bytes) / 1e6
    return work._replace(prepared_megabytes=megabytes, transforms=max(work.transforms, 1))
