"""Estimate a plan's time by counting its work. Nothing here was timed on the card."""

import torch

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.hip.plans import HipPlan
from mxfp4_linear.kernels.problem import Problem

SIMDS = 4
_WEIGHT_BYTES = 17 / 32  # with its share of a scale

# In clocks of 2.4 GHz. The first is the card's 8 TB/s over its 256 CUs; the others are assumptions.
_MEMORY_BYTES_A_CLOCK = 13
_CACHE_BYTES_A_CLOCK = 32
_CLOCKS_AN_INSTRUCTION = 4
_CACHE_LATENCY = 400
_MEMORY_LATENCY = 1200
_SPLIT_LATENCY = 3 * _MEMORY_LATENCY  # write back, count, read
_STAGING_LATENCY = 5 * _MEMORY_LATENCY  # a launch, its loads and stores, and the flush after it

# Instructions for one block, by the scheme's bits: (bfloat16, float16, rotated).
_ROUNDING = {4: (64, 100, 240), 8: (110, 110, 240), 16: (8, 8, 180)}
_MULTIPLYING = {4: 4, 8: 4, 16: 31}
_LARGEST = (40, 40, 200)
_NORM, _RESIDUAL, _SQUARES = 120, 100, 55


def measuring_passes(problem: Problem) -> int:
    """How often a whole token must be read before any of it can be rounded."""
    operation = problem.operation
    return operation.norm + (operation.scheme.scales_tokens and not operation.static_scale)


def round_instructions(problem: Problem, plan: HipPlan) -> int:
    """What a wave issues for one round, as the emulator counts it."""
    operation = problem.operation
    bits, kind = operation.scheme.input_bits, _kind(problem)
    rounding = _ROUNDING[bits][kind] + operation.static_scale * _LARGEST[0] + _normalizing(problem)
    multiplying = plan.fold * _MULTIPLYING[bits] * plan.all_rows(problem) // plan.tile
    folding = (plan.fold - 1) * (bits + operation.scheme.rounds_to_mxfp4)
    return (8 * (1 + (bits == 8)) if plan.staged else rounding) + multiplying + folding


def measuring_instructions(problem: Problem, plan: HipPlan) -> int:
    """What it issues for a round of the whole token, in those passes."""
    if plan.staged:
        return 0
    operation = problem.operation
    squares = operation.norm * _SQUARES + operation.residual * _RESIDUAL
    finds_largest = measuring_passes(problem) > operation.norm
    return squares + finds_largest * (_LARGEST[_kind(problem)] + _normalizing(problem))


def estimated_clocks(problem: Problem, plan: HipPlan) -> float:
    """The work of the busiest CU, plus the waits that nothing hides. It only ranks plans."""
    units, rounds = problem.architecture.compute_units, plan.rounds(problem.k)
    workgroups = plan.splits * plan.row_groups(problem.n) * plan.token_groups(problem.tokens)
    turns, rows = ceil_div(workgroups, units), plan.all_rows(problem)
    length = min(plan.split(problem.k).length, problem.k)
    tokens = min(plan.tokens, problem.tokens)

    input_bytes = tokens * plan.input_block_bytes(problem) / BLOCK_SIZE
    loaded_bytes = length * (rows * _WEIGHT_BYTES + input_bytes)
    weight_bytes = problem.n * rows // plan.rows * problem.k * _WEIGHT_BYTES
    loading = max(
        # The CUs share their L2, so the average one counts as much as the busiest.
        (turns + max(workgroups / units, 1)) / 2 * loaded_bytes / _CACHE_BYTES_A_CLOCK,
        weight_bytes / (units * _MEMORY_BYTES_A_CLOCK),
    )
    exchange_instructions = 60 + plan.tile * rows // 32
    wave_instructions = rounds * round_instructions(problem, plan) + exchange_instructions
    issuing = turns * plan.waves / SIMDS * wave_instructions * _CLOCKS_AN_INSTRUCTION
    resident_workgroups = 4 * SIMDS // plan.waves
    waiting = ceil_div(turns, resident_workgroups) * rounds / plan.depth * _MEMORY_LATENCY
    # The three overlap, but never perfectly.
    parts = (loading, issuing, waiting)
    partial_bytes = plan.splits * tokens * rows * 4  # all read by the last to arrive
    adding_splits = _SPLIT_LATENCY + partial_bytes / _CACHE_BYTES_A_CLOCK if plan.splits > 1 else 0
    before = _STAGING_LATENCY if plan.staged else turns * _measuring(problem, plan, input_bytes)
    return before + (3 * max(parts) + sum(parts)) / 4 + adding_splits


def _measuring(problem: Problem, plan: HipPlan, input_bytes: float) -> float:
    """The clocks in which one workgroup walks over all of K, and multiplies nothing."""
    rounds = ceil_div(problem.k, plan.waves * plan.round_length)
    trips, instructions = ceil_div(rounds, plan.depth), measuring_instructions(problem, plan)
    issuing = plan.waves / SIMDS * rounds * instructions * _CLOCKS_AN_INSTRUCTION
    loading = max(trips * _CACHE_LATENCY, problem.k * input_bytes / _CACHE_BYTES_A_CLOCK)
    return max(issuing, measuring_passes(problem) * loading * (trips > 1))


def _kind(problem: Problem) -> int:
    return 2 if problem.operation.rotate else int(problem.dtype != torch.bfloat16)


def _normalizing(problem: Problem) -> int:
    return problem.operation.norm * _NORM + problem.operation.residual * _RESIDUAL
