"""The rules that pick a tile and a split of K. They need neither Triton nor a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Plan, Problem, Unsupported
from mxfp4_linear.kernels.runtime.split_k import SplitK, split_k
from mxfp4_linear.operation import W4A4, W4A8, W4A16
from mxfp4_linear.weights.packed import K_MULTIPLE, ScaleSpread

MAX_SPLITS = 16
# A split costs a round trip to memory. The MI355X contest's fastest entries went no shorter.
_MIN_SPLIT = 512
# Writing and reading a token's partial sum moves as many bytes as 16 weights. Keep that to half.
_SPLIT_COLUMNS_PER_TOKEN = 32
# Up to this many partial sums in a tile, its last arriver adds them sooner than a launch starts.
_MAX_SUMS_FOR_ONE_WORKGROUP = 16 * 1024
# Offsets inside a tile of up to 256 rows must fit 32 bits.
_MAX_WIDTH = 1 << 22
# A kernel that rounds to FP8 in its loop first scans the tokens for their scales, in two steps.
_MAX_SCAN = 2048
_GFX950_OPERANDS = {W4A4: "fp4", W4A8: "fp8", W4A16: "float"}


@dataclass(frozen=True)
class TritonPlan(Plan):
    backend: ClassVar[str] = "triton"
    kernel: ClassVar[str] = "gemm"

    operands: str  # the GEMM multiplies the weights by "fp4", "fp8" or 16-bit "float" activations
    staged: bool  # a kernel of its own rounds the activations first
    block_m: int
    block_n: int  # of each weight, where there is a gate
    block_k: int
    warps: int
    stages: int
    splits: int
    reduction: str  # "none", "last_arriver" or "kernel"
    write_through: bool = False  # the output goes past the L2, so the kernel's end flushes nothing

    @property
    def tile_size(self) -> int:
        """What sets the registers that a workgroup needs: its sums and one step of its operands."""
        return 4 * self.block_m * self.block_n + (self.block_m + self.block_n) * self.block_k


class TileShape(NamedTuple):
    m: int
    n: int
    k: int
    warps: int = 4
    may_split: bool = False


# Each list is in order of preference, which is from the most reuse to the most workgroups.
_GFX950_QUANTIZING = (
    TileShape(16, 128, 512),
    TileShape(16, 64, 512, may_split=True),
    TileShape(16, 64, 256, may_split=True),
    TileShape(8, 64, 512, may_split=True),
)
_GFX950_STAGED = (
    TileShape(256, 256, 256, warps=8),
    TileShape(128, 128, 256),
    TileShape(64, 64, 256),
    TileShape(32, 64, 256, may_split=True),
)
_GFX950_FP8_SHORT = _GFX950_QUANTIZING[1:3]
# The largest tile has no registers to spare for FP8, for a gate, or for some versions of Triton.
_GFX950_LEANER = (TileShape(128, 256, 256, warps=8), *_GFX950_STAGED[1:])
# Only `tune` chooses this one. It reads the activations half as often as a tile of 64 rows.
_GFX950_WIDE = TileShape(16, 128, 256, may_split=True)
_GFX950_FLOAT = (
    TileShape(64, 256, 128),
    TileShape(64, 128, 128, may_split=True),
    TileShape(32, 64, 256, may_split=True),
    TileShape(16, 64, 512, may_split=True),
    TileShape(16, 64, 256, may_split=True),
)
# These fit the 64 KiB of LDS of other AMD GPUs, and the 99 KiB of NVIDIA's smaller ones.
_PORTABLE = (
    TileShape(128, 128, 128, warps=8),
    TileShape(64, 64, 128, may_split=True),
    TileShape(16, 64, 256, may_split=True),
)
_BLACKWELL_STAGED = (TileShape(128, 128, 256, warps=8, may_split=True),)


def choose(problem: Problem) -> TritonPlan:
    """Take the first tile that fills the GPU, or else the one that comes nearest."""
    check_supported(problem)
    operands, staged = _method(problem)
    plans = [
        plan_with(problem, operands, staged, shape, _useful_splits(problem, shape))
        for shape in _fitting_shapes(problem, operands, staged)
    ]
    return max(plans, key=lambda plan: min(workgroups(problem, plan), _enough_workgroups(problem)))


def alternatives(problem: Problem) -> list[TritonPlan]:
    """List the rule's choice, then its neighbours."""
    plans = [choose(problem)]
    if problem.architecture.is_amd:
        plans.append(replace(plans[0], write_through=True))
    for operands, staged, shape in _tiles_worth_timing(problem):
        useful = _useful_splits(problem, shape)
        for max_splits in (1, useful, 2 * useful if useful > 1 else 1):
            plans.append(plan_with(problem, operands, staged, shape, max_splits))
    return list(dict.fromkeys(plans))


def is_valid(problem: Problem, plan: TritonPlan) -> bool:
    """Any tile of a method that the problem has, with any split of K that it allows."""
    plain = (
        plan_with(problem, operands, staged, shape, plan.splits if shape.may_split else 1)
        for operands, staged, shape in _tiles_worth_timing(problem)
    )
    return replace(plan, write_through=False) in plain


def workgroups(problem: Problem, plan: TritonPlan) -> int:
    return ceil_div(problem.tokens, plan.block_m) * ceil_div(problem.n, plan.block_n) * plan.splits


def splits_of(problem: Problem, plan: TritonPlan) -> SplitK:
    return split_k(padded_k(problem), plan.block_k, plan.splits)


def padded_k(problem: Problem) -> int:
    return round_up(problem.k, K_MULTIPLE)


def has_fp4_hardware(architecture: Architecture) -> bool:
    return architecture.name == "gfx950"


def native_operands(problem: Problem) -> str:
    """The narrowest activations that gfx950 has an instruction for, and 16 bits elsewhere."""
    if has_fp4_hardware(problem.architecture):
        return problem.operation.scheme.entry_in(_GFX950_OPERANDS, "the triton backend")
    return "float"


def needs_slow_loop(problem: Problem, plan: TritonPlan) -> bool:
    """Whether some rows do not fit 16-bit floats. Kernels find those rows for themselves."""
    multiplies_fp4 = plan.operands != "float" and has_fp4_hardware(problem.architecture)
    return problem.spread > ScaleSpread.FITS_FLOAT16 and not multiplies_fp4


def check_supported(problem: Problem) -> None:
    architecture = problem.architecture
    if not (architecture.is_amd or architecture.capability >= 80):
        raise Unsupported(
            f"Triton needs an AMD GPU, or an NVIDIA one from Ampere on, not {architecture.name}"
        )
    if problem.dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"Triton's kernels take bfloat16 or float16, not {problem.dtype}")
    if max(problem.n, problem.k) > _MAX_WIDTH:
        raise Unsupported(f"Triton's kernels take N and K up to {_MAX_WIDTH}")


def _method(problem: Problem) -> tuple[str, bool]:
    """Return the operands, and whether they are staged.

    Every tile of outputs rounds the activations again, so a fused kernel saves a launch at the
    price of work that grows with M * N * K. A norm has a launch of its own, which rounds too.
    """
    operation, tokens, operands = problem.operation, problem.tokens, native_operands(problem)
    if not operation.scheme.rounds_inputs:
        fuses = True
    elif operation.scheme.scales_tokens:
        fuses = tokens <= 16 and (operation.static_scale or problem.k <= _MAX_SCAN)
    elif operands == "fp4":
        fuses = tokens <= 32 or (tokens <= 64 and tokens * problem.n * problem.k <= 1 << 28)
    elif _has_blackwell_fp4(problem) and tokens > 64:
        operands, fuses = "fp4", False  # Blackwell's FP4 instructions work on tiles of 128 tokens
    else:
        fuses = tokens <= 16
    return operands, operation.norm or not fuses


def _has_blackwell_fp4(problem: Problem) -> bool:
    """Before sm_120, Triton 3.6 cannot compile two FP4 products that share their input's scales."""
    return problem.architecture.capability >= (120 if problem.operation.gated else 100)


def _tiles_worth_timing(problem: Problem) -> Iterator[tuple[str, bool, TileShape]]:
    operands, preferred = _method(problem)
    scheme, tokens = problem.operation.scheme, problem.tokens
    is_close = tokens <= 32 if scheme.scales_tokens else scheme.rounds_inputs and 16 <= tokens <= 64
    for staged in [preferred] + [not preferred] * (is_close and not problem.operation.norm):
        for shape in _fitting_shapes(problem, operands, staged):
            yield operands, staged, shape
            if shape == _GFX950_STAGED[0]:
                yield operands, staged, _GFX950_LEANER[0]
        has_short_tiles = not (staged and operands == "fp4")
        if has_fp4_hardware(problem.architecture) and has_short_tiles and tokens <= 16:
            yield operands, staged, _GFX950_WIDE


def _fitting_shapes(problem: Problem, operands: str, staged: bool) -> list[TileShape]:
    """List the tiles that divide the padded K and are as tall as the tokens call for."""
    family = _family(problem, operands, staged)
    shapes = [shape for shape in family if padded_k(problem) % shape.k == 0]
    if problem.operation.gated:  # two weights share the registers
        shapes = [shape._replace(n=max(shape.n // 2, 64)) for shape in shapes]
    tallest = max(2 * problem.tokens - 1, min(shape.m for shape in shapes))
    return [shape for shape in shapes if shape.m <= tallest]


def _family(problem: Problem, operands: str, staged: bool) -> tuple[TileShape, ...]:
    if not has_fp4_hardware(problem.architecture):
        return _BLACKWELL_STAGED if operands == "fp4" else _PORTABLE
    if operands == "float":
        return _GFX950_FLOAT
    if operands == "fp8":
        return (*_GFX950_LEANER, *_GFX950_FP8_SHORT) if staged else _GFX950_FP8_SHORT
    if not staged:
        return _GFX950_QUANTIZING
    return _GFX950_LEANER if problem.operation.gated else _GFX950_STAGED


def _enough_workgroups(problem: Problem) -> int:
    return ceil_div(3 * problem.architecture.compute_units, 4)


def _useful_splits(problem: Problem, shape: TileShape) -> int:
    """Aim at one workgroup for each compute unit, and at no fewer than three for every four."""
    if not shape.may_split:
        return 1
    tiles = ceil_div(problem.tokens, shape.m) * ceil_div(problem.n, shape.n)
    filling = max(
        problem.architecture.compute_units // tiles, ceil_div(_enough_workgroups(problem), tiles)
    )
    shortest = max(_MIN_SPLIT, _SPLIT_COLUMNS_PER_TOKEN * shape.m)
    return min(filling, padded_k(problem) // shortest)


def plan_with(
    problem: Problem, operands: str, staged: bool, shape: TileShape, max_splits: int
) -> TritonPlan:
    splits = split_k(padded_k(problem), shape.k, min(max_splits, MAX_SPLITS)).count
    if splits == 1:
        reduction = "none"
    elif splits * shape.m * shape.n * (1 + problem.operation.gated) <= _MAX_SUMS_FOR_ONE_WORKGROUP:
        reduction = "last_arriver"
    else:
        reduction = "kernel"
    # NVIDIA's asynchronous copies want a third stage, whose room a rotated tile needs for itself.
    stages = 3 if problem.architecture.is_nvidia and not problem.operation.rotate else 2
    return TritonPlan(
        operands, staged, shape.m, shape.n, shape.k, shape.warps, stages, splits, reduction
    )
