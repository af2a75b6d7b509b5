"""source/stage.hip: the launch that normalizes, rotates and rounds x once, ahead of a GEMM."""

from dataclasses import replace

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.hip.card import LANES, operand_bits
from mxfp4_linear.kernels.hip.launch import Records, Step
from mxfp4_linear.kernels.hip.programs import program
from mxfp4_linear.kernels.problem import Problem

_GROUP = 32
_CACHE_LINE = 128
_MAX_TOKENS = 8  # of a workgroup, whose waves then still write whole tiles of eight scales
_WAVES = 4


def has_work(problem: Problem) -> bool:
    """Whether the weights multiply anything but x as it is."""
    operation = problem.operation
    return (
        operation.scheme.rounds_inputs
        or operation.rotate
        or operation.norm
        or operation.weighs_input
    )


def is_by_pair(problem: Problem) -> bool:
    """Whether a token's experts each round it in their own way."""
    operation = problem.operation
    return problem.routing is not None and (operation.static_scale or operation.weighs_input)


def block_bytes(problem: Problem) -> int:
    """Of one rounded block, with its scale byte."""
    bits = operand_bits(problem)
    return BLOCK_SIZE * bits // 8 + (bits == 4)


def decode_records(problem: Problem) -> Records:
    return Records(1, round_up(problem.k // BLOCK_SIZE * block_bytes(problem) + 4, 16))


def gemm_records(problem: Problem) -> Records:
    bits = operand_bits(problem)
    if bits == 16:
        return Records(_GROUP, _GROUP * 2 * problem.k)
    block_scales = round_up(problem.k // BLOCK_SIZE, 8) * (bits == 4)
    row_bytes = round_up(problem.k * bits // 8, _CACHE_LINE)
    return Records(_GROUP, _GROUP * (row_bytes + block_scales + 4))


def for_decode(problem: Problem, waves: int, pairs_a_row: int = 1) -> Step:
    return _step(problem, decode_records(problem), 1, waves, pairs_a_row)


def for_gemm(problem: Problem, pairs_a_row: int = 1) -> Step:
    """Each lane rounds a block, so a wave takes several short tokens."""
    blocks = problem.k // BLOCK_SIZE
    tokens = min(1 << max((LANES // blocks).bit_length() - 1, 0), _MAX_TOKENS)
    waves = min(ceil_div(blocks, LANES), _WAVES)
    return _step(problem, gemm_records(problem), tokens, waves, pairs_a_row)


def _step(problem: Problem, records: Records, tokens: int, waves: int, pairs_a_row: int) -> Step:
    # What only the GEMM needs is left out, so that layers of one K share this kernel.
    own = replace(
        problem,
        operation=problem.operation._replace(activation=None),
        n=BLOCK_SIZE,
        bias_dtype=None,
        routing=problem.routing if is_by_pair(problem) else None,
    )
    settings = {"TOKENS": tokens, "WAVES": waves, "PAIRS_A_ROW": pairs_a_row if own.routing else 1}
    code = program(
        "mxfp4_stage", "stage.hip", own, **settings, STAGED=True, FOR_GEMM=records.group > 1
    )
    return Step(code, waves, lambda rows: ceil_div(rows, tokens), records=records)
