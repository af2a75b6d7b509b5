"""`mxfp4-linear convert`."""

import gc
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_linear.cli._display import (
    SCHEME_HELP,
    SchemeChoice,
    TextColumn,
    TrustRemoteCode,
    plain_warnings,
    progress_bar,
    quiet_transformers,
    show,
    unwind_when_terminated,
    warn,
)
from mxfp4_linear.cli._ranks import shared_work
from mxfp4_linear.cli._summary import advice, dry_run_summary, summary
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.operation import DEFAULT_SCHEME, FP8, SCHEMES, scheme_named

EXAMPLES = """Examples:

mxfp4-linear convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2-mxfp4 --calibrate

mxfp4-linear convert BASE out --adapter my-lora --dry-run

mxfp4-linear convert MXFP4_CHECKPOINT out --format compressed-tensors
"""


class FormatChoice(StrEnum):
    QUARK = "quark"
    COMPRESSED_TENSORS = "compressed-tensors"
    GPT_OSS = "gpt-oss"
    OWN = "mxfp4_linear"


def convert(
    source: Annotated[
        str, typer.Argument(help="A float or quantized checkpoint: a folder or a hub name.")
    ],
    destination: Annotated[Path, typer.Argument(help="The folder to create.")],
    scheme: Annotated[
        SchemeChoice | None, typer.Option(help=SCHEME_HELP, show_default=DEFAULT_SCHEME)
    ] = None,
    scheme_for: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=SCHEME",
            help="Give these layers another scheme or fp8, or opt in some that stay in float. "
            "Repeatable; the last wins.",
        ),
    ] = None,
    format_name: Annotated[
        FormatChoice | None,
        typer.Option(
            "--format",
            help="The format to write. Alone, it rewrites an MXFP4 checkpoint as it is.",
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
        typer.Option("--calibrate", help="Fit the weights to text that the model generates."),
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
    seed: Annotated[int, typer.Option(help="Decides the text that is generated or drawn.")] = 0,
    bits: Annotated[
        float | None,
        typer.Option(
            metavar="B", help="Keep the layers that lose most in FP8, within B bits a weight."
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
    adapter: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Merge this LoRA adapter first.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Read only headers, and say what would happen.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="Where to compute.", show_default="the GPU if there is one")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A hub model's branch, tag or commit.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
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

    usual = scheme_named(scheme or DEFAULT_SCHEME)
    if rotate and not calibrate and not usual.rounds_to_mxfp4:
        warn(f"--rotate makes {usual.name} less accurate unless you also pass --calibrate")
    origin = "generated" if calibration is None else "given"
    recorded = {"text": origin, "tokens": calibration_tokens, "seed": seed, "smooth": smooth}
    unwind_when_terminated()
    is_shared = (calibrate or bits is not None) and not dry_run
    with (
        plain_warnings(),
        shared_work(destination, device, is_shared) as (store, own_device),
        progress_bar("Converting", store.ranks.is_first) as progress,
    ):
        text = calibrator = budget = None
        if calibrate or bits is not None:
            from mxfp4_linear.calibration.mixed_precision import MEASURED_TOKENS, Budget
            from mxfp4_linear.calibration.streamed import Calibration

            quiet_transformers()
            tokens = calibration_tokens if calibrate else MEASURED_TOKENS
            text = Calibration(calibration, tokens, seed, text_column, progress, smooth, store)
            calibrator = text if calibrate else None
            budget = None if bits is None else Budget(bits, text, calibrate)
        report = converter.convert(
            source,
            destination,
            scheme=scheme.value if scheme else None,
            format_name=format_name.value if format_name else None,
            ignore=ignore or (),
            scheme_for=schemes,
            rotate=rotate,
            revision=revision,
            high_precision=budget,
            calibrator=calibrator,
            adapter=adapter,
            settings={"bits": bits, "calibration": recorded if calibrate else None},
            dry_run=dry_run,
            trust_remote_code=trust_remote_code,
            is_helper=not store.ranks.is_first,
            device=own_device,
            progress=progress,
        )
        if dry_run:
            return show(dry_run_summary(report, destination, text, bits, own_device.type))
    if not store.ranks.is_first:
        return
    show([*summary(report, destination), *map(str, text.checks if text else ())])
    if not calibrate:
        named = f"{source}@{revision}" if revision and "@" not in source else source
        show(advice(report, named, destination, adapter))


def _pattern_and_scheme(argument: str) -> tuple[str, str]:
    pattern, _, scheme = argument.rpartition("=")
    known = [*SCHEMES, FP8.name]
    if not pattern or scheme not in known:
        raise MXFP4Error(
            f"--scheme-for {argument!r} is not PATTERN=SCHEME, as in down_proj=w4a16; "
            f"the schemes are {', '.join(known)}"
        )
    return pattern, scheme
