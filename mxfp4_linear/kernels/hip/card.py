"""What the rules assume of the card. Nothing here was timed on one."""

import math

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.problem import Problem

TARGETS = ("gfx950", "gfx942")
LANES = 64
SIMDS = 4  # of a CU
SIMD_REGISTERS = 512  # for each lane
LDS_BYTES = {"gfx950": 160 << 10, "gfx942": 64 << 10}
WEIGHT_BYTES = 17 / 32  # with its share of a scale

# In clocks of 2.4 GHz, for one CU. The first is MI355X's 8 TB/s over its 256 CUs.
MEMORY_BYTES_A_CLOCK = 13
CACHE_BYTES_A_CLOCK = 32
CLOCKS_AN_INSTRUCTION = 4
CACHE_LATENCY = 400
MEMORY_LATENCY = 1200
SPLIT_LATENCY = 3 * MEMORY_LATENCY  # write back, count, read
LAUNCH_LATENCY = 5 * MEMORY_LATENCY  # a launch, its loads and stores, and the flush after it


def has_fp4(problem: Problem) -> bool:
    return problem.architecture.name == "gfx950"


def operand_bits(problem: Problem) -> int:
    """Of the input as the matrix instructions take it. gfx942 widens rounded values again."""
    return problem.operation.scheme.input_bits if has_fp4(problem) else 16


def fills_card(problem: Problem, workgroups: float) -> bool:
    return 4 * workgroups >= 3 * problem.architecture.compute_units


def input_rows(problem: Problem) -> int:
    """The tokens of a dense layer, or the (token, expert) pairs of a block of experts."""
    return problem.tokens * (problem.routing.top_k if problem.routing else 1)


def active_weights(problem: Problem) -> float:
    """How many experts have a token, on average, if all are equally likely. 1 for a dense layer."""
    if problem.routing is None:
        return 1
    experts, top_k = problem.routing[:2]
    return round(experts * (1 - max(1 - top_k / experts, 0) ** problem.tokens), 6)


def tokens_a_weight(problem: Problem) -> float:
    return input_rows(problem) / active_weights(problem)


def token_groups(problem: Problem, size: int) -> float:
    """How many groups of `size` tokens have work, on average. Experts' counts are binomial."""
    if problem.routing is None:
        return ceil_div(problem.tokens, size)
    mean, weights = tokens_a_weight(problem), active_weights(problem)
    deviation = math.sqrt(mean * max(1 - mean / problem.tokens, 0))
    counts = [min(max(mean + lean * deviation, 1), problem.tokens) for lean in (-1.2, 0, 1.2)]
    return weights * sum(math.ceil(count / size) for count in counts) / len(counts)
