"""`mxfp4-linear bench`"""

import contextlib
import fnmatch
import json
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from mxfp4_linear.cli._devices import select_device
from mxfp4_linear.cli._display import plain_warnings
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.operation import SCHEMES, scheme_named

if TYPE_CHECKING:
    import torch

    from mxfp4_linear.bench.contenders import Contender
    from mxfp4_linear.bench.measure import ShapeResult
    from mxfp4_linear.bench.shapes import AnyShape


def bench(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="MxNxK", help="Time this layer, not the default sets. Repeatable."),
    ] = None,
    experts: Annotated[
        list[str] | None,
        typer.Option(metavar="MxExTOP_KxHxI", help="Time this block of experts. Repeatable."),
    ] = None,
    sets: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME",
            help="contest, llama-8b, llama-70b, step, experts or other. Repeatable.",
            show_default="all but other",
        ),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="M,M,...", help="Time every shape at these token counts.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Skip shapes with a larger M.")] = None,
    uneven: Annotated[
        bool, typer.Option("--uneven", help="Time experts with half of the tokens on one, too.")
    ] = False,
    scheme: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(SCHEMES)}.", show_default="all")
    ] = None,
    rotate: Annotated[bool, typer.Option("--rotate", help="Time rotated layers too.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Time only these contenders, as 'Humming*'. Repeatable."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Threads that compile beforehand.", show_default="the cores"),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to run, such as cuda:1 or cpu.")] = "cuda",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time layers, decode steps and experts beside bf16 and each peer library that is installed."""
    from rich.console import Console

    from mxfp4_linear.bench import measure, results, shapes
    from mxfp4_linear.bench.contenders import contenders_for
    from mxfp4_linear.diagnostics.processes import default_jobs

    if not (shape or experts or sets):
        sets = [*shapes.CPU_SETS] if device == "cpu" else [*shapes.DEFAULT_SETS]
    chosen = _shapes(shape or [], experts or [], sets or [], tokens, uneven)
    chosen = [each for each in chosen if max_tokens is None or each.m <= max_tokens]
    if not chosen:
        raise MXFP4Error(f"no shape has at most {max_tokens} tokens; raise --max-tokens")
    schemes = [scheme_named(name) for name in ([scheme] if scheme else reversed(SCHEMES))]
    target = select_device(device, "pass --device cpu to time the CPU kernels")
    for each in chosen:
        measure.check_fits(each, target)
    kinds = set(map(type, chosen))
    contenders = [each for each in contenders_for(target, schemes, rotate) if each.kind in kinds]
    contenders = _matching(contenders, only or ["*"])

    with plain_warnings(), contextlib.redirect_stdout(sys.stderr):
        if target.type == "cuda":
            started = time.monotonic()
            measure.compile_ahead(chosen, contenders, target, jobs or default_jobs())
            typer.echo(f"Compiled for {time.monotonic() - started:.0f} s", err=True)
        measured = [_measure(each, contenders, target) for each in chosen]

    report = results.as_json(measured, contenders, target)
    console = Console(stderr=as_json)
    if not console.is_terminal:
        console.width = 200
    if as_json:
        typer.echo(json.dumps(report, indent=1))
    else:
        console.print(*results.as_tables(report))
    console.print(*results.summaries(report))
    ours = {each.name for each in contenders if each.is_ours}
    if failed := [str(each.shape) for each in measured if ours & each.failures.keys()]:
        raise MXFP4Error(f"our own calls failed at shape {failed[0]}, for the reason given above")


def _shapes(
    layers: list[str], experts: list[str], sets: list[str], tokens: str | None, uneven: bool
) -> "list[AnyShape]":
    from mxfp4_linear.bench import shapes

    chosen: list[AnyShape] = [*map(shapes.Shape.parse, layers)]
    chosen += map(shapes.ExpertShape.parse, experts)
    for name in sets:
        if name not in shapes.SETS:
            raise MXFP4Error(f"there is no set {name!r}; use {', '.join(shapes.SETS)}")
        chosen += shapes.SETS[name]
    if tokens is not None:
        with naming(f"--tokens {tokens!r}"):
            counts = [shapes.parse_sizes(m.strip(), "M", "1,16")[0] for m in tokens.split(",")]
        chosen = [*shapes.at_tokens(chosen, counts)]
    if uneven:
        if not any(isinstance(each, shapes.ExpertShape) for each in chosen):
            raise MXFP4Error("--uneven is for experts; add --set experts or --experts")
        for index, each in reversed(list(enumerate(chosen, 1))):
            if isinstance(each, shapes.ExpertShape) and each.m > 1:
                chosen.insert(index, each._replace(uneven=True))
    return list(dict.fromkeys(chosen))


def _matching(contenders: "list[Contender]", patterns: list[str]) -> "list[Contender]":
    names, kept = list(dict.fromkeys(each.name for each in contenders)), set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise MXFP4Error(f"--only {pattern!r} matches none of {', '.join(map(repr, names))}")
        kept.update(matches)
    return [each for each in contenders if each.name in kept]


def _measure(
    shape: "AnyShape", contenders: "list[Contender]", device: "torch.device"
) -> "ShapeResult":
    """Say what was found at once, so that a run which is cut short has not been for nothing."""
    from mxfp4_linear.bench.measure import ShapeResult, measure
    from mxfp4_linear.kernels.dispatch.selftest import summarize_error

    try:
        result = measure(shape, contenders, device)
    except (RuntimeError, MemoryError) as error:  # no memory for the data, or a crashed kernel
        names = (each.name for each in contenders if each.kind is type(shape))
        result = ShapeResult(shape, failures=dict.fromkeys(names, summarize_error(error)))
    times = "  ".join(f"{name} {value:.1f}" for name, value in result.microseconds.items())
    typer.echo(f"{shape}, µs:  {times}", err=True)
    for name, reason in result.failures.items():
        typer.echo(f"{name} was left out at {shape}: {reason}", err=True)
    return result
