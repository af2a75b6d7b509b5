"""The source and settings that NVRTC compiles for a kernel."""

import functools
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import torch

from mxfp4_linear.kernels.cuda.plans import CudaPlan, is_hopper
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.kernels.runtime.nvidia import nvrtc
from mxfp4_linear.operation import W4A4, W4A8, W4A16

Settings = dict[str, object]  # numbers, and strings of C++

ROUNDINGS = {W4A4: "mxfp4", W4A8: "float8", W4A16: "none"}  # Rounding, in common/call.cuh
# The common headers name these, also in a kernel that has no use for them.
_DEFAULTS: Settings = {"GATED": False, "SORTED": False, "FOLLOWS_GATE_UP": False}
_FLOAT8_TYPES = {W4A4: "k32.f32.e4m3.e5m2", W4A8: "k32.f32.e4m3.e4m3"}
_16_BIT_TYPES = {"bfloat16": "k16.f32.bf16.bf16", "float16": "k16.f32.f16.f16"}
_WGMMA = """
__device__ inline void wgmma(
    float (&sums)[{count}], const u32 (&weights)[4], u64 inputs, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred keep; setp.ne.b32 keep, %{accumulate}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{tokens}{types} "
      "{{{sums}}}, {{{weights}}}, %{count}, keep, 1, 1{transpose}; }}"
      : {sum_operands}
      : "l"(inputs), "r"(int(accumulate)),
        "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]));
}}
"""


def programs_for(problem: Problem, plan: CudaPlan) -> list[Program]:
    """List the kernels of a whole call."""
    found = [each for part, its in plan.projections(problem) for each in its.programs(part)]
    return [*found, *routing_programs(problem, plan)] if problem.routing else found


def routing_programs(problem: Problem, plan: CudaPlan) -> list[Program]:
    """The last kernel of a block of experts, and then the first, if it sorts."""
    inputs = input_settings(problem, plan, "float32")
    needed = {name: inputs[name] for name in ("INPUT_TYPE", "GROUPED", "SORTED", "WEIGHS_INPUT")}
    sort = program("experts/sort_pairs", problem, {"GROUPED": True, "TOKENS": plan.tokens})
    return [program("experts/combine", problem, needed), *[sort] * plan.sorts_pairs]


def compile_in_parallel(programs: Iterable[Program]) -> None:
    """Fill the disk cache. With no programs, as on an AMD card, there need be no NVRTC."""
    if distinct := {program.identity: program for program in programs}:
        with ThreadPoolExecutor() as pool:
            list(pool.map(nvrtc().cached, distinct.values()))


def input_settings(problem: Problem, plan: CudaPlan, operand: str) -> Settings:
    operation, is_grouped = problem.operation, problem.routing is not None
    return {
        "INPUT_TYPE": "Type::float16" if problem.dtype == torch.float16 else "Type::bfloat16",
        "OPERAND_TYPE": f"Type::{operand}",
        "ROUNDING": f"Rounding::{ROUNDINGS[operation.scheme]}",
        "ROTATE": operation.rotate,
        "NORM": operation.norm,
        "RESIDUAL": operation.residual,
        "WEIGHS_INPUT": operation.weighs_input,
        "GROUPED": is_grouped,
        "SORTED": is_grouped and plan.sorts_pairs,
        "FOLLOWS_GATE_UP": is_grouped and operation.activation is None,
    }


def matrix_settings(problem: Problem, plan: CudaPlan, operand: str) -> Settings:
    activation = problem.operation.activation
    return input_settings(problem, plan, operand) | {
        "ACTIVATION": f"Function::{activation.function if activation else 'none'}",
        "GATED": problem.operation.gated,
        "CLAMPS": bool(activation and (activation.limit < math.inf or activation.offset)),
        "ALIGNED_N": problem.n % 4 == 0,
        "TOKENS": plan.tokens,
        "TILES": plan.tiles,
        "ROW_WARPS": plan.row_warps,
        "K_WARPS": plan.k_warps,
        "SPLITS": plan.splits,
        "DEPTH": plan.depth,
    }


def program(
    path: str, problem: Problem, settings: Settings, cluster: int = 1, wgmma: str = ""
) -> Program:
    """`path` is a folder and a source in it, without the suffix."""
    folder, name = path.split("/")
    own = _sources(folder)
    headers = _sources("common") | {file: own[file] for file in own if file.endswith(".cuh")}
    headers |= {"settings.h": _settings_header(settings, cluster), "wgmma.h": wgmma}
    # wgmma needs the "a".
    target = "sm_90a" if is_hopper(problem) else f"sm_{problem.architecture.capability}"
    options = [f"--gpu-architecture={target}", "--std=c++17", "-default-device"]
    return Program(f"mxfp4_{name}", own[f"{name}.cu"], headers, options)


def wgmma_header(problem: Problem, operand: str, heights: Iterable[int]) -> str:
    """The instruction names each of its registers, and C++ cannot build such a list."""
    types = _16_BIT_TYPES.get(operand) or _FLOAT8_TYPES[problem.operation.scheme]
    return "".join(
        _WGMMA.format(
            count=count,
            tokens=2 * count,
            types=types,
            sums=", ".join(f"%{index}" for index in range(count)),
            weights=", ".join(f"%{count + 2 + index}" for index in range(4)),
            accumulate=count + 1,
            transpose="" if operand == "float8" else ", 0",
            sum_operands=", ".join(f'"+f"(sums[{index}])' for index in range(count)),
        )
        for count in sorted({height // 2 for height in heights})
    )


def _settings_header(settings: Settings, cluster: int) -> str:
    lines = [
        f"constexpr auto {name} = {str(value).lower() if isinstance(value, bool) else value};"
        for name, value in (_DEFAULTS | settings).items()
    ]
    shape = f"__cluster_dims__({cluster})" if cluster > 1 else ""
    return "\n".join([*lines, f"#define CLUSTER_SHAPE {shape}", ""])


@functools.cache
def _sources(folder: str) -> dict[str, str]:
    files = (resources.files(__package__) / folder).iterdir()
    return {file.name: file.read_text() for file in files if file.name.endswith((".cu", ".cuh"))}
