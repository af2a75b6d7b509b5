"""Which plans suit a problem, and which of them come first."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from mxfp4_linear.kernels.hip.cost import SIMDS, estimated_clocks, measuring_passes
from mxfp4_linear.kernels.hip.plans import LANES, HipPlan
from mxfp4_linear.kernels.problem import Problem

# (tile, rows with the gate's, fold). A round holds at most eight blocks of the weight in each lane.
TILINGS = (
    *((16, 16, fold) for fold in (1, 2, 4, 8)),
    *((16, 32, fold) for fold in (1, 2, 4)),
    *((16, 64, fold) for fold in (1, 2)),
    (16, 128, 1),
    *((32, rows, 1) for rows in (32, 64, 128)),
)
WAVE_COUNTS = (4, 8)
MOST_SPLITS = 8

MOST_EXCHANGE_BYTES = 64 * 1024
_RING_REGISTERS = 72  # with the sums, most plans then stay within 128: four waves to a SIMD
_DEEPEST_RING = 6
_OTHER_REGISTERS = 20
_SIMD_REGISTERS = 512
_UNIT_LDS_BYTES = 160 * 1024


@functools.lru_cache(maxsize=4096)
def worth_timing(problem: Problem) -> tuple[HipPlan, ...]:
    """The rules' own plan, and then the cheapest of each kind."""
    clocks = functools.partial(estimated_clocks, problem)
    first, second = (sorted(_plans(problem, staged), key=clocks) for staged in (False, True))
    # Without a timing, a second launch is chosen only to spare each workgroup a walk over all of K.
    if not first or (measuring_passes(problem) and clocks(second[0]) < clocks(first[0])):
        first, second = second, first
    written_through = [replace(plan, write_through=True) for plan in first[:1] + second[:1]]
    return (*first[:8], *second[:2], *written_through)


def is_valid(problem: Problem, plan: HipPlan) -> bool:
    return (
        plan.rows >= plan.tile
        and (plan.tile, plan.all_rows(problem), plan.fold) in TILINGS
        and plan.waves in WAVE_COUNTS
        and 1 <= plan.splits <= MOST_SPLITS
        and 1 <= plan.depth <= _deepest_ring(problem, plan)
        and _suits(problem, plan)
    )


def _plans(problem: Problem, staged: bool) -> Iterator[HipPlan]:
    for tiling, waves, splits in itertools.product(TILINGS, WAVE_COUNTS, range(1, MOST_SPLITS + 1)):
        plan = HipPlan(*tiling, waves, splits, depth=1, staged=staged)
        plan = replace(plan, depth=_deepest_ring(problem, plan))
        if is_valid(problem, plan):
            yield plan


def _deepest_ring(problem: Problem, plan: HipPlan) -> int:
    fitting = _RING_REGISTERS // plan.round_registers(problem)
    # Two rounds are worth some waves, but with a norm's operands they could spill.
    overlapping = 2 if plan.round_registers(problem) < _RING_REGISTERS else 1
    return min(max(fitting, overlapping), _DEEPEST_RING, plan.rounds(problem.k))


def _suits(problem: Problem, plan: HipPlan) -> bool:
    tiles = plan.row_groups(problem.n) * plan.token_groups(problem.tokens)
    operation = problem.operation
    has_work_to_stage = operation.scheme.rounds_inputs or operation.rotate or operation.norm
    return (
        (has_work_to_stage or not plan.staged)
        # With a norm's operands in the ring, more rows would come close to spilling.
        and (plan.staged or not operation.norm or plan.all_rows(problem) <= 64)
        and plan.exchange_bytes(problem) <= MOST_EXCHANGE_BYTES
        and plan.split(problem.k).count == plan.splits
        and (plan.splits == 1 or tiles < problem.architecture.compute_units)
        and (plan.fold == 1 or plan.reads_weights_once(problem))
        and (plan.tile == 16 or problem.tokens > 16)
        # Giving up waves for a larger tile pays only where the weights are streamed once.
        and (_keeps_four_waves(problem, plan) or plan.reads_weights_once(problem))
    )


def _keeps_four_waves(problem: Problem, plan: HipPlan) -> bool:
    """Whether registers and LDS leave room for four waves on each SIMD."""
    # While the ring is never refilled, the sums take over registers that it has freed.
    sums = plan.tile * plan.all_rows(problem) // LANES if plan.rounds(problem.k) > plan.depth else 0
    registers = plan.depth * plan.round_registers(problem) + sums + _OTHER_REGISTERS
    workgroups = 4 * SIMDS // plan.waves
    lds_bytes = workgroups * plan.exchange_bytes(problem)
    return registers <= _SIMD_REGISTERS // 4 and lds_bytes <= _UNIT_LDS_BYTES
