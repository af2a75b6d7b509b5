"""The `hip` backend: every call on gfx950, and decode on gfx942. See docs/hip.md."""

import warnings
from types import ModuleType
from typing import cast

import torch

from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.hip import card, decode, decode_experts, experts, gemm, gemm_experts
from mxfp4_linear.kernels.hip.launch import LoadedStep, Step, dense_launcher
from mxfp4_linear.kernels.hip.offline import compile_program
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Support, Unsupported
from mxfp4_linear.kernels.runtime import hip
from mxfp4_linear.kernels.runtime.binary import Binary
from mxfp4_linear.operation import W4A4, W4A8, W4A16
from mxfp4_linear.weights.packed import ScaleSpread

SUPPORT = Support(
    (W4A4, W4A8, W4A16),
    features=("rotate", "static_scale", "activation", "norm", "residual", "weighs_input"),
    experts=True,
)
# Each kernel's module has its `candidates`, `is_valid` and `steps`.
_KERNELS: dict[type[Plan], ModuleType] = {
    decode.DecodePlan: decode,
    gemm.GemmPlan: gemm,
    decode_experts.DecodeExpertsPlan: decode_experts,
    gemm_experts.GemmExpertsPlan: gemm_experts,
}
PLANS = tuple(_KERNELS)

_DECODE_TOKENS = 32
_UNSORTED_TOKENS = 16
# The decode kernel rounds x again for each group of rows. Under plain `w4a4` that is cheap enough
# to beat a second launch while the whole product is small.
_ONE_LAUNCH_TOKENS, _ONE_LAUNCH_PRODUCTS = 128, 5 << 28
# Between these token counts, `tune` also times the kernel that the rules did not choose.
_CONTESTED_TOKENS = range(16, 257)
_CANDIDATES, _RIVALS = 12, 3
# A workgroup reaches its 128 rows of the weight, and the bias, through offsets of 31 bits.
_MAX_K, _MAX_N = 2**24, 2**28


def plan(problem: Problem) -> Plan:
    first, second = _kernels_for(problem)
    if plans := first.candidates(problem) or second.candidates(problem):
        return cast(Plan, plans[0])
    raise Unsupported(f"{first.refusal(problem)}, and {second.refusal(problem)}")


def candidates(problem: Problem) -> list[Plan]:
    own = _KERNELS[type(plan(problem))]
    other = next(kernel for kernel in _kernels_for(problem) if kernel is not own)
    rivals = other.candidates(problem)[:_RIVALS] if problem.tokens in _CONTESTED_TOKENS else ()
    return [*own.candidates(problem)[: _CANDIDATES - len(rivals)], *rivals]


def _kernels_for(problem: Problem) -> tuple[ModuleType, ModuleType]:
    """The rules' first choice, and the other."""
    if problem.architecture.name not in card.TARGETS:
        raise Unsupported(f"its kernels are for gfx950 and gfx942, not {problem.architecture.name}")
    if problem.dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"its kernels take bfloat16 or float16, not {problem.dtype}")
    if problem.k > _MAX_K or problem.n > _MAX_N:
        raise Unsupported(f"its kernels take K up to {_MAX_K} and N up to {_MAX_N}")
    few, many = (decode_experts, gemm_experts) if problem.routing else (decode, gemm)
    return (few, many) if is_decode(problem) else (many, few)


def is_decode(problem: Problem) -> bool:
    """Whether the rules take the kernel for a few tokens."""
    if problem.routing:
        return problem.tokens <= _UNSORTED_TOKENS
    operation = problem.operation
    return problem.tokens <= _DECODE_TOKENS or (
        operation.scheme.rounds_to_mxfp4
        and operation.features <= {"rotate"}
        and problem.tokens <= _ONE_LAUNCH_TOKENS
        and problem.tokens * problem.n * problem.k <= _ONE_LAUNCH_PRODUCTS
    )


def accepts(problem: Problem, plan: Plan) -> bool:
    kernel = _KERNELS.get(type(plan))
    return kernel is not None and kernel in _kernels_for(problem) and kernel.is_valid(problem, plan)


def missing(architecture: Architecture) -> str | None:
    if architecture.name not in card.TARGETS:
        return (
            "it needs a gfx950 card (MI350X or MI355X) or a gfx942 one (MI300X or MI325X), "
            f"and this is {architecture.name}"
        )
    try:
        hip.runtime(), hip.hiprtc()
    except OSError as error:
        return f"ROCm's libraries did not load ({error})"
    return None


def steps(problem: Problem, plan: Plan) -> dict[str, Step]:
    """The kernels of one call, in the order of their launches."""
    return dict(_KERNELS[type(plan)].steps(problem, plan))


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    if card.operand_bits(problem) == 16 and problem.spread > ScaleSpread.FITS_FLOAT16:
        warnings.warn(
            f"a layer of N = {problem.n}, K = {problem.k} has rows whose scales lie more than 2^24 "
            "apart; mxfp4_linear sums the tiles that hold them in a second, slower pass",
            FallbackWarning,
            stacklevel=1,
        )
    loaded = {name: LoadedStep(step, device) for name, step in steps(problem, plan).items()}
    return (experts.launcher if problem.routing else dense_launcher)(problem, loaded)


def binaries(problem: Problem, plan: Plan) -> list[Binary]:
    """Compile the kernels that a call launches, in order. This needs no GPU."""
    return [
        Binary(
            step.program.name,
            compile_program(step.program),
            step.threads,
            step.workgroups(problem.tokens * step.rows_a_token),
        )
        for step in steps(problem, plan).values()
    ]
