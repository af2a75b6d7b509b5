"""`mxfp4-linear convert`."""

import gc
import shlex
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mxfp4_linear.cli._display import (
    SCHEME_HELP,
    SchemeChoice,
    TextColumn,
    format_size,
    lines_by_value,
    listed,
    memory_errors,
    plain_warnings,
    progress_bar,
    quiet_transformers,
    show,
    warn,
)
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.operation import DEFAULT_SCHEME, SCHEMES, scheme_named

if TYPE_CHECKING:
    from mxfp4_linear.convert import Report

_WORST_LAYERS_SHOWN = 5
_DEFAULT_SCHEME = SchemeChoice(DEFAULT_SCHEME)


class FormatChoice(StrEnum):
    QUARK = "quark"
    COMPRESSED_TENSORS = "compressed-tensors"


def convert(
    source: Annotated[
        str, typer.Argument(help="A float, FP8, MXFP8 or INT4 checkpoint: a folder or a hub name.")
    ],
    destination: Annotated[Path, typer.Argument(help="The folder to create.")],
    scheme: Annotated[SchemeChoice, typer.Option(help=SCHEME_HELP)] = _DEFAULT_SCHEME,
    scheme_for: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=SCHEME",
            help="Give these layers another scheme, or opt lm_head in. Repeatable; the last wins.",
        ),
    ] = None,
    format_name: Annotated[
        FormatChoice | None,
        typer.Option(
            "--format",
            help="The format to write.",
            show_default="the one that stock engines run; our own with --rotate",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Also leave these layers alone: a name, a glob or 're:REGEX'. Repeatable.",
        ),
    ] = None,
    calibrate: Annotated[
        bool,
        typer.Option("--calibrate", help="Fit the weights to text that the model writes itself."),
    ] = False,
    calibration: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Fit them to this file, folder or hub data set instead."),
    ] = None,
    text_column: TextColumn = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(min=256, help="Use at most this many.", show_default="by the model's width"),
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the text that is written or drawn.")] = 0,
    bits: Annotated[
        float | None,
        typer.Option(
            metavar="B", help="Leave the layers that lose most in float, within B bits a weight."
        ),
    ] = None,
    smooth: Annotated[
        bool, typer.Option("--smooth", help="Let calibration rescale norms too, as w4a4 needs.")
    ] = False,
    rotate: Annotated[
        bool,
        typer.Option(
            "--rotate", help="Rotate blocks of 32 by a Hadamard matrix. Only this package runs it."
        ),
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="Where to compute.", show_default="the GPU if there is one")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A hub model's branch, tag or commit.")
    ] = None,
) -> None:
    """Quantize a checkpoint to MXFP4."""
    schemes = list(map(_pattern_and_scheme, scheme_for or ()))
    calibrate = calibrate or calibration is not None
    for flag, is_given in {"--calibration-tokens": calibration_tokens, "--smooth": smooth}.items():
        if is_given and not calibrate:
            raise MXFP4Error(f"{flag} needs --calibration TEXT or --calibrate")
    if text_column and calibration is None:
        raise MXFP4Error("--text-column needs --calibration TEXT")
    # Loading and unloading torch is half of a small conversion. Keep the collector out of both.
    gc.disable()
    from mxfp4_linear import convert as converter

    gc.freeze()
    gc.enable()

    if rotate and not calibrate and not scheme_named(scheme.value).rounds_to_mxfp4:
        warn(f"--rotate makes {scheme} less accurate unless you also pass --calibrate")
    # Unwinding removes the half-written folder, which the default action would leave.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with (
        plain_warnings(),
        memory_errors("free the GPU, or pass --device cpu"),
        progress_bar("Calibrating" if calibrate else "Converting") as progress,
    ):
        calibrator = budget = None
        if calibrate or bits is not None:
            from mxfp4_linear.calibration.mixed_precision import MEASURED_TOKENS, Budget
            from mxfp4_linear.calibration.streamed import Calibration

            quiet_transformers()
            tokens = calibration_tokens if calibrate else MEASURED_TOKENS
            text = Calibration(calibration, tokens, seed, text_column, progress, smooth)
            calibrator = text if calibrate else None
            budget = None if bits is None else Budget(bits, text)
        report = converter.convert(
            source,
            destination,
            scheme=scheme.value,
            format_name=format_name.value if format_name else None,
            ignore=ignore or (),
            scheme_for=schemes,
            rotate=rotate,
            revision=revision,
            high_precision=budget,
            calibrator=calibrator,
            device=device,
            progress=progress,
        )
    show(_summary(report, destination))
    if not calibrate and _is_causal(destination):
        show(
            _advice(
                f"{source}@{revision}" if revision and "@" not in source else source,
                destination,
                report,
            )
        )


def _pattern_and_scheme(argument: str) -> tuple[str, str]:
    pattern, _, scheme = argument.rpartition("=")
    if not pattern or scheme not in SCHEMES:
        raise MXFP4Error(
            f"--scheme-for {argument!r} is not PATTERN=SCHEME, as in down_proj=w4a16; "
            f"the schemes are {', '.join(SCHEMES)}"
        )
    return pattern, scheme


def _summary(report: "Report", destination: Path) -> list[str]:
    output, before, after = report.output, report.source_bytes, report.destination_bytes
    options = [output.format_name, output.scheme]
    options += ["rotated"] * output.rotate + ["calibrated"] * bool(report.calibrated)
    options += ["smoothed"] * report.is_smoothed
    lines = [
        f"Wrote {destination} ({', '.join(options)})",
        f"Size: {format_size(before)} -> {format_size(after)}, "
        f"{format_size(before - after)} saved ({1 - after / before:.0%})",
        f"Quantized {len(report.errors)} layers, skipped {len(report.skipped)}",
        *lines_by_value(report.skipped),
        *lines_by_value(dict.fromkeys(report.kept, "already MXFP4, and kept byte for byte")),
    ]
    schemes = {name: operation.scheme.name for name, operation in output.operations.items()}
    if others := {name: scheme for name, scheme in schemes.items() if scheme != output.scheme}:
        lines += [f"Layers that are not {output.scheme}", *lines_by_value(others)]
    if report.copied:
        lines += ["Copied from the source", *listed(report.copied)]
    if report.left_out:
        lines += ["Left out of the source", *lines_by_value(report.left_out)]
    if report.lossy:
        held = " and ".join(f"{n} layers in {kind.upper()}" for kind, n in report.lossy.items())
        lines.append(
            f"The source was already lossy, with {held}. The errors below come on top of that, "
            "so a float release would do better."
        )
    calibrated = set(report.calibrated)
    if calibrated and (plain := [name for name in report.errors if name not in calibrated]):
        lines += lines_by_value(
            dict.fromkeys(plain, "not reached by the text, so rounded to nearest")
        )
    measured = report.calibrated or list(report.errors)
    kind = "outputs on the calibration text" if report.calibrated else "weights"
    lines.append(f"Largest error (relative RMS, of the {kind})")
    for name in sorted(measured, key=lambda name: -report.errors[name])[:_WORST_LAYERS_SHOWN]:
        lines.append(f"  {report.errors[name]:6.1%}  {name}")
    if output.rotate:
        lines.append("It is rotated, so load_model, vLLM and SGLang need this package to run it.")
    return lines


def _is_causal(checkpoint: Path) -> bool:
    """Whether calibration and `eval` take it, judged without loading Transformers."""
    from mxfp4_linear.checkpoints.files.checkpoint import read_config, text_config

    config = read_config(checkpoint)
    names = str(config.get("architectures"))
    has_decoder = text_config(config) is not config and "ConditionalGeneration" in names
    generates = has_decoder or "CausalLM" in names or "LMHeadModel" in names
    return generates and not (config.get("is_encoder_decoder") or config.get("auto_map"))


def _advice(source: str, destination: Path, report: "Report") -> list[str]:
    # Only the rounding of activations to MXFP4 is worth leaving the scheme for.
    scheme = scheme_named(report.output.scheme)
    is_default = scheme.rounds_to_mxfp4 or scheme.name == DEFAULT_SCHEME
    better = ["convert", source, f"{destination}-calibrated", "--calibrate"]
    better += [] if is_default else ["--scheme", scheme.name]
    return [
        "",
        "Calibration loses several times less than this round-to-nearest, and needs no data:",
        f"  mxfp4-linear {shlex.join(better)}",
        "To measure this checkpoint:",
        f"  mxfp4-linear {shlex.join(['eval', str(destination), '--against', source])}",
    ]
