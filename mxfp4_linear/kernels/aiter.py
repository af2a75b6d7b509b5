"""The `aiter` backend: our quantize kernel, then AMD's assembly GEMM on the layer's own buffers.

It calls `gemm_a4w4_asm` and names the kernel. Left to itself, aiter may split K with atomic adds,
which changes the bits from call to call, or take a tile that is wrong for the layer's N.
"""

import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from mxfp4_linear.intmath import ceil_div, round_up
from mxfp4_linear.kernels import triton
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import Launcher, Plan, Problem, Support, Unsupported
from mxfp4_linear.operation import W4A4
from mxfp4_linear.weights.packed import K_MULTIPLE, N_MULTIPLE, PackedWeight

# Tokens by rows of the weight: the tiles that win most often in aiter's own tuning table.
TILES = (
    *((tokens, 128) for tokens in (32, 64, 96, 128, 160, 192, 224, 256)),
    *((tokens, 256) for tokens in (96, 128, 160, 192, 224, 256)),
    (128, 384),
    (160, 384),
    (128, 512),
)
# These store every column of their tile, so past a ragged N they would overwrite the next token.
UNMASKED_TILES = ((128, 512), (192, 256), (224, 256), (256, 256))
MIN_K = 1024  # Some tiles load that far ahead, whether or not there is as much.

_CANDIDATES = 5
_OUTPUT_ROW_MULTIPLE = 32  # as aiter's own wrapper allocates
_OFFSET_LIMIT = 2**31  # The assembly computes offsets in 32 bits.
_LOAD_COST = 128  # of one row of either operand, in outputs; fitted to that table


@dataclass(frozen=True)
class AiterPlan(Plan):
    backend: ClassVar[str] = "aiter"
    kernel: ClassVar[str] = "gemm"

    tokens: int
    rows: int

    @property
    def kernel_name(self) -> str:
        name = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{self.tokens}x{self.rows}"
        return f"_ZN5aiter{len(name)}{name}E"


SUPPORT = Support((W4A4,), features=("rotate",))
PLANS = (AiterPlan,)


def plan(problem: Problem) -> Plan:
    return candidates(problem)[0]


def candidates(problem: Problem) -> list[Plan]:
    _check_supported(problem)

    def cost(tile: tuple[int, int]) -> int:
        tokens, rows = tile
        workgroups = ceil_div(problem.tokens, tokens) * ceil_div(problem.n, rows)
        turns = ceil_div(workgroups, problem.architecture.compute_units)
        return turns * (tokens * rows + _LOAD_COST * (tokens + rows))

    return [AiterPlan(*tile) for tile in sorted(_tiles(problem), key=cost)[:_CANDIDATES]]


def accepts(problem: Problem, plan: Plan) -> bool:
    return isinstance(plan, AiterPlan) and (plan.tokens, plan.rows) in _tiles(problem)


def _tiles(problem: Problem) -> list[tuple[int, int]]:
    return [tile for tile in TILES if tile not in UNMASKED_TILES or problem.n % tile[1] == 0]


def _check_supported(problem: Problem) -> None:
    padded_k = round_up(problem.k, K_MULTIPLE)
    limits = {
        f"run on gfx950, not {problem.architecture.name}": problem.architecture.name == "gfx950",
        f"give bfloat16, not {problem.dtype}": problem.dtype == torch.bfloat16,
        "add no bias, and adding it later would round twice": problem.bias_dtype is None,
        f"need N to be a multiple of {N_MULTIPLE}": problem.n % N_MULTIPLE == 0,
        f"need K above {MIN_K - K_MULTIPLE}": padded_k >= MIN_K,
        "reach only 2 GiB of weights": problem.n * padded_k // 2 < _OFFSET_LIMIT,
        "reach only 2 GiB of inputs or outputs": _chunk_tokens(problem) > 0,
    }
    for limit, holds in limits.items():
        if not holds:
            raise Unsupported(f"aiter's assembly GEMMs {limit}")


def _chunk_tokens(problem: Problem) -> int:
    """The most tokens for one launch, in whole tiles of scales."""
    token_bytes = max(2 * problem.n, round_up(problem.k, K_MULTIPLE) // 2)
    return (_OFFSET_LIMIT - 1) // token_bytes // 256 * 256


@functools.cache
def is_installed() -> bool:
    """Whether AMD's aiter is there, and not PyPI's package of that name. It imports neither."""
    spec = importlib.util.find_spec("aiter")
    folders = (spec.submodule_search_locations if spec else None) or []
    return any(Path(folder, "ops/gemm_op_a4w4.py").exists() for folder in folders)


def missing(architecture: Architecture) -> str | None:
    if architecture.name != "gfx950":
        return f"it needs a gfx950 card (MI350X or MI355X), and this is {architecture.name}"
    if not is_installed():
        return "AMD's aiter is not installed (it is `amd-aiter`; PyPI's `aiter` is unrelated)"
    return triton.missing(architecture)


def prepare(problem: Problem, plan: Plan, device: torch.device) -> Launcher:
    assert isinstance(plan, AiterPlan)
    gemm = importlib.import_module("aiter").gemm_a4w4_asm
    quantize = triton.prepare_quantize(problem, device)
    kernel_name, chunk = plan.kernel_name, _chunk_tokens(problem)

    def multiply(x: torch.Tensor, weight: PackedWeight, out: torch.Tensor) -> None:
        codes, scales = quantize(x)
        # By keyword, so that a changed signature is an error and never a wrong result.
        gemm(
            A=codes.view(torch.float4_e2m1fn_x2),
            B=weight.codes.view(torch.float4_e2m1fn_x2),
            A_scale=scales.view(torch.float8_e8m0fnu),
            B_scale=weight.scales.view(torch.float8_e8m0fnu),
            out=out,
            kernelName=kernel_name,
            bpreshuffle=True,
            log2_k_split=0,
        )

    def launch(x: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None) -> torch.Tensor:
        tokens = x.shape[0]
        y = x.new_empty((round_up(tokens, _OUTPUT_ROW_MULTIPLE), weight.n))
        if tokens <= chunk:
            multiply(x, weight, y)
        else:
            for inputs, outputs in zip(x.split(chunk), y.split(chunk), strict=True):
                multiply(inputs, weight, outputs)
        # Shrinking keeps the storage, and unlike a slice it gives a tensor that is no view.
        return y.resize_(tokens, weight.n)

    return launch
