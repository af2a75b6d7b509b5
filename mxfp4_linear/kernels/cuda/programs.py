"""The source and settings that NVRTC compiles for a plan."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import torch

from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.kernels.cuda.plans import (
    CudaPlan,
    DecodePlan,
    PrefillPlan,
    ScratchSplitPlan,
    WgmmaPlan,
    WholeTokensPlan,
)
from mxfp4_linear.kernels.cuda.stream_plan import StreamPlan
from mxfp4_linear.kernels.cuda.traits import (
    down_projection,
    multiplies_float8,
    multiplies_float16,
    prepares_input,
    shares_an_sm,
    streams_input,
)
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.kernels.runtime.compiler import Program
from mxfp4_linear.kernels.runtime.nvidia import nvrtc
from mxfp4_linear.operation import W4A4, W4A8, W4A16

_WGMMA_HEADER = """
__device__ inline void {name}(
    float (&sums)[{count}], {parameter}, u64 inputs, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred keep; setp.ne.b32 keep, %{accumulate}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{tokens}{types} "
      "{{{sums}}}, {weights}, %{count}, keep, 1, 1{transpose}; }}"
      : {sum_operands}
      : "l"(inputs), "r"(int(accumulate)), {weight_operands});
}}
"""
_WGMMA_TYPES = {
    "bfloat16": "k16.f32.bf16.bf16",
    "float16": "k16.f32.f16.f16",
}
_FLOAT8_TYPES = {W4A4: "k32.f32.e4m3.e5m2", W4A8: "k32.f32.e4m3.e4m3"}
ROUNDINGS = {W4A4: "mxfp4", W4A8: "float8", W4A16: "none"}  # Rounding, in source/call.cuh
# The shared headers name these, also in a kernel that has no use for them.
_DEFAULTS: dict[str, object] = {"GATED": False}


Settings = dict[str, object]  # numbers, and strings of C++


def programs_for(problem: Problem, plan: CudaPlan) -> list[Program]:
    """List a call's kernels in launch order. None depends on N or K, so layers share them."""
    first = projection_programs(problem, plan)
    if problem.routing is None:
        return first
    sort = [sort_program(problem, plan)] if isinstance(plan, StreamPlan) else []
    down = projection_programs(*down_projection(problem, plan))
    return [*sort, *first, *down, combine_program(problem)]


def projection_programs(problem: Problem, plan: CudaPlan) -> list[Program]:
    operand, activation = _operand_type(problem, plan), problem.operation.activation
    follows_gate_up = problem.routing is not None and activation is None
    inputs = _input_settings(problem) | {"OPERAND_TYPE": f"Type::{operand}"}
    tiling = inputs | {
        "ACTIVATION": f"Function::{activation.function if activation else 'none'}",
        "GATED": problem.operation.gated,
        "ALIGNED_N": problem.n % (8 if isinstance(plan, StreamPlan) else 4) == 0,
        "TOKENS": plan.tokens,
        "TILES": plan.tiles,
        "ROW_WARPS": plan.row_warps,
        "K_WARPS": plan.k_warps,
        "SPLITS": plan.splits,
        "DEPTH": plan.depth,
    }
    if isinstance(plan, DecodePlan):
        settings = tiling | {
            "MIN_BLOCKS": getattr(plan, "blocks_per_sm", 1 + shares_an_sm(problem, plan)),
            "WHOLE_TOKENS": isinstance(plan, WholeTokensPlan),
            "FOLLOWS_GATE_UP": follows_gate_up,
            "STREAMS_INPUT": streams_input(problem, plan),
        }
        return [_program("decode", problem, settings, cluster=plan.splits)]
    assert isinstance(plan, WgmmaPlan)
    gemm = _wgmma_program(problem, plan, tiling, operand)
    if isinstance(plan, ScratchSplitPlan):
        shape = {"TOKENS": plan.gather_tokens, "TILES": 2, "ROW_WARPS": plan.gather_warps}
        settings = tiling | shape | {"K_WARPS": 1, "DEPTH": 1}
        return [gemm, _program("split_k_reduce", problem, settings)]
    if not prepares_input(problem, plan):
        return [gemm]
    return [
        _program(
            "prepare_input",
            problem,
            inputs | {"TILED": isinstance(plan, StreamPlan), "FOLLOWS_GATE_UP": follows_gate_up},
        ),
        gemm,
    ]


def sort_program(problem: Problem, plan: CudaPlan) -> Program:
    return _program("sort_pairs", problem, {"GROUPED": True, "TOKENS": plan.tokens})


def combine_program(problem: Problem) -> Program:
    settings = _input_settings(problem)
    needed = {name: settings[name] for name in ("INPUT_TYPE", "GROUPED", "WEIGHS_INPUT")}
    return _program("combine", problem, needed)


def compile_in_parallel(programs: Iterable[Program]) -> None:
    """Fill the disk cache."""
    distinct = {program.identity: program for program in programs}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda program: nvrtc().cached(program), distinct.values()))


def _input_settings(problem: Problem) -> Settings:
    operation = problem.operation
    return {
        "INPUT_TYPE": "Type::float16" if problem.dtype == torch.float16 else "Type::bfloat16",
        "ROUNDING": f"Rounding::{ROUNDINGS[operation.scheme]}",
        "ROTATE": operation.rotate,
        "NORM": operation.norm,
        "RESIDUAL": operation.residual,
        "WEIGHS_INPUT": operation.weighs_input,
        "GROUPED": problem.routing is not None,
    }


def _operand_type(problem: Problem, plan: CudaPlan) -> str:
    if multiplies_float8(plan):
        return "float8"
    return "float16" if multiplies_float16(problem) else "bfloat16"


def _wgmma_program(problem: Problem, plan: WgmmaPlan, tiling: Settings, operand: str) -> Program:
    in_scratch = isinstance(plan, ScratchSplitPlan)
    settings = tiling | {
        "SPAN": plan.span,
        "STAGES": plan.stages,
        "STAGED": prepares_input(problem, plan),
    }
    spans = {plan.span}
    if isinstance(plan, StreamPlan):
        name, heights = "stream", plan.heights(problem)
        spans = {height // ceil_div(height, plan.span) for height in heights}
        settings |= {
            "FEWEST_TOKENS": heights[0],
            "MIDDLE_TOKENS": heights[1],
            "DECODES_AHEAD": plan.decodes_ahead,
            "BOUND_THREADS": plan.bound_threads,
            "REGISTERS": plan.registers,
            "FETCHING_REGISTERS": plan.fetching_registers,
            "SHARED_BYTES": plan.shared_bytes,
        }
    else:
        name = "prefill" if isinstance(plan, PrefillPlan) else "gemm"
        settings |= {
            "SCRATCH_SPLIT": in_scratch,
        }
    types = (
        _FLOAT8_TYPES[problem.operation.scheme] if operand == "float8" else _WGMMA_TYPES[operand]
    )
    header = "".join(_wgmma_header(span, types, name != "prefill") for span in sorted(spans))
    if operand == "float8" and problem.operation.scheme.rounds_to_mxfp4:  # for wide_tokens.cuh
        tokens = plan.span if name == "prefill" else plan.tokens
        header += _wgmma_header(tokens, _WGMMA_TYPES["bfloat16"], True)
    cluster = 1 if in_scratch else plan.splits
    return _program(name, problem, settings, cluster, {"wgmma.h": header})


def _program(
    name: str,
    problem: Problem,
    settings: Settings,
    cluster: int = 1,
    generated: dict[str, str] | None = None,
) -> Program:
    capability = problem.architecture.capability
    target = "sm_90a" if capability == 90 else f"sm_{capability}"  # wgmma needs the "a"
    sources = _sources()
    headers = {file: text for file, text in sources.items() if file.endswith(".cuh")}
    headers |= {"settings.h": _settings_header(settings, cluster)} | (generated or {})
    options = [f"--gpu-architecture={target}", "--std=c++17", "-default-device"]
    return Program(f"mxfp4_{name}", sources[f"{name}.cu"], headers, options)


def _settings_header(settings: Settings, cluster: int) -> str:
    lines = [
        f"constexpr auto {name} = {str(value).lower() if isinstance(value, bool) else value};"
        for name, value in (_DEFAULTS | settings).items()
    ]
    shape = f"__cluster_dims__({cluster})" if cluster > 1 else ""
    return "\n".join([*lines, f"#define CLUSTER_SHAPE {shape}", ""])


def _wgmma_header(tokens: int, types: str, weights_in_registers: bool) -> str:
    """The instruction names each of its registers, and C++ cannot build such a list."""
    count, is_float8 = tokens // 2, "e4m3" in types
    if weights_in_registers:
        parameter = "const u32 (&weights)[4]"
        weights = "{" + ", ".join(f"%{count + 2 + index}" for index in range(4)) + "}"
        weight_operands = ", ".join(f'"r"(weights[{index}])' for index in range(4))
    else:  # a matrix descriptor, like that of the inputs
        parameter, weights, weight_operands = "u64 weights", f"%{count + 2}", '"l"(weights)'
    return _WGMMA_HEADER.format(
        name="wgmma_float8" if is_float8 else "wgmma_16_bits",
        count=count,
        tokens=tokens,
        types=types,
        parameter=parameter,
        sums=", ".join(f"%{index}" for index in range(count)),
        weights=weights,
        accumulate=count + 1,
        transpose="" if is_float8 else ", 0",
        sum_operands=", ".join(f'"+f"(sums[{index}])' for index in range(count)),
        weight_operands=weight_operands,
    )


@functools.cache
def _sources() -> dict[str, str]:
    folder = resources.files(__package__) / "source"
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file()}
