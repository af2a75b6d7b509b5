"""The rules for a block of experts. Both projections take one tile, and K is not split."""

from dataclasses import dataclass, replace
from typing import ClassVar

from mxfp4_linear.kernels.problem import Problem, Unsupported
from mxfp4_linear.kernels.triton import plans
from mxfp4_linear.kernels.triton.plans import TileShape, TritonPlan

SCRATCH_BYTES = 2 << 30  # which also keeps every offset into it within 31 bits
_FEW_TOKENS = 16
_MAX_UNSORTED_PAIRS = 512  # without a sort, every workgroup reads them all

_UNSORTED = (TileShape(16, 64, 256),)
# From the shortest to the tallest. Each has room for the sums of a gate.
_GFX950_SCALED = (TileShape(32, 64, 256), TileShape(64, 64, 256), TileShape(128, 128, 256, warps=8))
_GFX950_FLOAT = (TileShape(32, 64, 256), TileShape(64, 128, 128))
_PORTABLE = (TileShape(16, 64, 256), TileShape(64, 64, 128), TileShape(128, 64, 128, warps=8))


@dataclass(frozen=True)
class GroupedPlan(TritonPlan):
    kernel: ClassVar[str] = "experts"

    sorts: bool = False  # a kernel sorts the pairs by expert first


def projections(problem: Problem) -> tuple[Problem, Problem]:
    """Return the problems of gate and up together, and of down."""
    plain = problem.operation._replace(activation=None, weighs_input=False)
    return problem, replace(problem, operation=plain, n=problem.k, k=problem.n)


def chunk_tokens(problem: Problem) -> int:
    """The most tokens whose scratch fits `SCRATCH_BYTES`. Each chunk reads the weights again."""
    assert problem.routing
    operation, top_k = problem.operation, problem.routing.top_k
    results = 2 * top_k * (problem.n + problem.k)
    # Each pair has its own staged copy of x only if the experts round it differently.
    copies = top_k if operation.static_scale or operation.weighs_input else 1
    up, down = map(plans.padded_k, projections(problem))
    element_bytes = 1 if plans.has_fp4_hardware(problem.architecture) else 2
    staged = operation.scheme.rounds_inputs * (copies * up + top_k * down) * element_bytes
    return SCRATCH_BYTES // (results + staged)


def alternatives(problem: Problem) -> list[GroupedPlan]:
    """List every plan that is valid, the rule's choice first."""
    assert problem.routing
    plans.check_supported(problem)
    experts, top_k = problem.routing[:2]
    if min(experts, top_k) < 1 or chunk_tokens(problem) < 1:
        raise Unsupported(
            f"Triton's kernels cannot hold the results of {top_k} of {experts} experts of "
            f"{problem.n} x {problem.k} in {SCRATCH_BYTES >> 30} GiB of scratch"
        )
    pairs = problem.tokens * top_k
    shapes = _sorted_shapes(problem)
    # A tile that holds an expert's mean share of the pairs reads most weights once.
    best = next((shape for shape in shapes if shape.m * experts >= pairs), shapes[-1])
    nearest = sorted(shapes, key=lambda shape: abs(shape.m - best.m))
    with_sort = [_plan(problem, shape, sorts=True) for shape in nearest]
    if pairs > _MAX_UNSORTED_PAIRS:
        return with_sort
    without = [_plan(problem, shape, sorts=False) for shape in _UNSORTED]
    # Below two pairs an expert, a sort would spend most of its slots on empty ones.
    is_few = problem.tokens <= _FEW_TOKENS or pairs < 2 * experts
    return without + with_sort if is_few else with_sort + without


def _sorted_shapes(problem: Problem) -> tuple[TileShape, ...]:
    if not plans.has_fp4_hardware(problem.architecture):
        return _PORTABLE
    return _GFX950_SCALED if problem.operation.scheme.rounds_inputs else _GFX950_FLOAT


def _plan(problem: Problem, shape: TileShape, sorts: bool) -> GroupedPlan:
    staged = sorts and problem.operation.scheme.rounds_inputs
    dense = plans.plan_with(problem, plans.native_operands(problem), staged, shape, max_splits=1)
    return GroupedPlan(**vars(dense), sorts=sorts)
