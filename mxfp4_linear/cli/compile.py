"""`mxfp4-linear compile`."""

import dataclasses
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mxfp4_linear.cli._display import SCHEME_HELP, SchemeChoice
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.operation import (
    ACTIVATIONS,
    DEFAULT_SCHEME,
    SCHEMES,
    Operation,
    activation_named,
    scheme_named,
)

if TYPE_CHECKING:
    from mxfp4_linear.kernels.problem import Plan, Problem, Routing
    from mxfp4_linear.kernels.runtime.binary import Binary

_DEFAULT_SCHEME = SchemeChoice(DEFAULT_SCHEME)


class TargetChoice(StrEnum):
    GFX950 = "gfx950"
    GFX942 = "gfx942"


class BackendChoice(StrEnum):
    TRITON = "triton"
    HIP = "hip"


class DtypeChoice(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def compile(
    shape: Annotated[
        str,
        typer.Option(
            metavar="MxNxK",
            help="Tokens, out_features and in_features; for experts, MxEXPERTSxTOP_KxHIDDENxINNER.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the .hsaco files.")],
    target: Annotated[
        TargetChoice, typer.Option(help="gfx950 is MI355X, and gfx942 is MI300X.")
    ] = TargetChoice.GFX950,
    backend: Annotated[
        BackendChoice | None,
        typer.Option(help="Whose kernels to build.", show_default="dispatch's choice of the two"),
    ] = None,
    scheme: Annotated[SchemeChoice, typer.Option(help=SCHEME_HELP)] = _DEFAULT_SCHEME,
    dtype: Annotated[
        DtypeChoice, typer.Option(help="Of the input, the output and the bias.")
    ] = DtypeChoice.BFLOAT16,
    bias: Annotated[bool, typer.Option("--bias", help="The layer has a bias.")] = False,
    rotate: Annotated[bool, typer.Option("--rotate", help="The layer rotates its input.")] = False,
    static_scale: Annotated[
        bool, typer.Option("--static-scale", help="The checkpoint fixes the scale of FP8 inputs.")
    ] = False,
    activation: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"One of {', '.join(ACTIVATIONS)}. With a gate, N is that of gate or of up alone.",
            show_default="none, and silu for experts",
        ),
    ] = None,
    norm: Annotated[bool, typer.Option("--norm", help="RMSNorm comes first.")] = False,
    residual: Annotated[
        bool, typer.Option("--residual", help="A residual is added, and then RMSNorm comes.")
    ] = False,
    weighs_input: Annotated[
        bool, typer.Option("--weighs-input", help="Router weights multiply the experts' inputs.")
    ] = False,
) -> None:
    """Build the AMD kernels that one call would launch, and show what they need. Needs no GPU."""
    import torch

    from mxfp4_linear.kernels.dispatch.choose import backend_module, choose_plan, plan_of
    from mxfp4_linear.kernels.hardware import MI300X, MI355X
    from mxfp4_linear.kernels.problem import Problem, token_bucket

    label, tokens, n, k, routing = _parse_shape(shape)
    if activation is None and routing:
        activation = "silu"
    function = None if activation is None else activation_named(activation)
    fields = rotate, static_scale, function, norm or residual, residual, weighs_input
    operation = Operation(scheme_named(scheme.value), *fields)
    _check_options(operation, routing is not None)
    architecture = MI355X if target is TargetChoice.GFX950 else MI300X
    float_type = getattr(torch, dtype.value)
    types = float_type, float_type if bias else None
    problem = Problem(architecture, operation, token_bucket(tokens), n, k, *types, routing=routing)
    if backend is None:
        plan = choose_plan(problem, usable=[choice.value for choice in BackendChoice])
    else:
        with naming(f"--backend {backend.value}"):
            plan = plan_of(backend.value, problem)
    module: Any = backend_module(plan.backend)
    if plan.backend == BackendChoice.TRITON:
        plan = module.without_spills(problem, plan)
    binaries = module.binaries(problem, plan)
    paths = _write(binaries, out, f"{target.value}-{scheme.value}-{label}")
    typer.echo(_describe_plan(problem, plan))
    for binary, path in zip(binaries, paths, strict=True):
        typer.echo(_describe_kernel(binary, path, problem))


def _parse_shape(text: str) -> "tuple[str, int, int, int, Routing | None]":
    """Return the shape as it names files, its tokens, N and K, and any routing."""
    from mxfp4_linear.bench.shapes import ExpertShape, Shape
    from mxfp4_linear.kernels.problem import Routing

    if text.lower().count("x") <= 2:
        shape = Shape.parse(text)
        return str(shape), *shape, None
    block = ExpertShape.parse(text)
    return str(block), block.m, block.inner, block.hidden, Routing(block.experts, block.top_k)


def _check_options(operation: Operation, has_experts: bool) -> None:
    if operation.static_scale and not operation.scheme.scales_tokens:
        fitting = " or ".join(name for name, each in SCHEMES.items() if each.scales_tokens)
        raise MXFP4Error(f"--static-scale needs --scheme {fitting}, not {operation.scheme}")
    if operation.norm and has_experts:
        raise MXFP4Error("--norm and --residual are for dense layers, and --shape names experts")
    if operation.weighs_input and not has_experts:
        raise MXFP4Error("--weighs-input is for experts, such as --shape 16x32x4x2880x2880")


def _write(binaries: "list[Binary]", folder: Path, suffix: str) -> list[Path]:
    """Experts launch some kernels for both projections, and the second file gets `-down`."""
    paths: list[Path] = []
    for binary in binaries:
        path = folder / f"{binary.name}-{suffix}.hsaco"
        paths.append(path.with_stem(f"{path.stem}-down") if path in paths else path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for binary, path in zip(binaries, paths, strict=True):
            path.write_bytes(binary.image)
    except OSError as error:
        raise MXFP4Error(
            f"cannot write to {folder}: {error.strerror}; pass another --out"
        ) from None
    return paths


def _describe_plan(problem: "Problem", plan: "Plan") -> str:
    choices = ", ".join(f"{name}={value}" for name, value in dataclasses.asdict(plan).items())
    function = f"{problem.operation.scheme} {problem.variant}".strip()
    return (
        f"{function} on {problem.architecture.name}, "
        f"N = {problem.n}, K = {problem.k}, "
        f"for the bucket of {problem.tokens} tokens\nplan: {plan.backend} ({choices})"
    )


def _describe_kernel(binary: "Binary", path: Path, problem: "Problem") -> str:
    from mxfp4_linear.kernels.runtime.binary import resources_of

    needs = resources_of(binary, problem.architecture.name)
    rows = {
        "launch": f"{binary.workgroups} workgroups of {binary.threads} threads, "
        f"on {problem.architecture.compute_units} CUs",
        "registers": f"{needs.vgprs} vector, {needs.sgprs} scalar",
        "spills": f"{needs.spills} registers, {needs.scratch_bytes} bytes of scratch a lane",
        "LDS": f"{needs.lds_bytes} bytes",
        "occupancy": f"{needs.waves_per_simd:g} waves a SIMD, "
        f"{needs.workgroups_per_unit} workgroups a CU",
    } | _describe_code(binary, problem.architecture.name)
    return "\n".join([f"\n{path}", *(f"  {name:<11}{text}" for name, text in rows.items())])


def _describe_code(binary: "Binary", target: str) -> dict[str, str]:
    from mxfp4_linear.kernels.isa import disassembly, loops, wait_states

    try:
        listing = disassembly.disassemble(binary.image, binary.name)
        violations, loop = wait_states.scan(listing, target), loops.main_loop(listing)
    except MXFP4Error as error:
        return {"main loop": f"not counted: {error}"}
    hazards = f"{len(violations)} unpadded; {violations[0].message}" if violations else "all padded"
    rows = {"hazards": hazards}
    span, in_flight = "a trip", loop and loop.loads_in_flight
    if loop is None:
        span, loop = "in all, unrolled", loops.unrolled_loop(listing)
    if loop is None:
        code = frozenset(disassembly.control_flow(listing))
        return rows | {"main loop": f"none with an MFMA; {len(code)} instructions in all"}
    mfmas = loop.mfmas
    return rows | {
        "main loop": f"{mfmas:g} MFMAs, {loop.waits} waits and {loop.barriers} barriers {span}"
        + ("" if in_flight is None else f"; {in_flight} loads in flight at the tightest wait"),
        "per MFMA": f"{loop.others_per_mfma:.2f} other instructions: {loop.valu / mfmas:.2f} VALU, "
        f"{loop.lds / mfmas:.2f} LDS, {loop.opcodes['s_nop'] / mfmas:.2f} s_nop",
        "": f"{loop.global_bytes / mfmas:.0f} bytes loaded, {loop.lds_read_bytes / mfmas:.0f} read "
        f"from LDS, {loop.lds_write_bytes / mfmas:.0f} by ds_write",
    }
