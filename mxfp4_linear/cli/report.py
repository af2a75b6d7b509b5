"""`mxfp4-linear report`."""

import collections
import contextlib
import json
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from mxfp4_linear.cli._devices import AnyDevice, select_any_device
from mxfp4_linear.cli._display import progress_bar
from mxfp4_linear.errors import MXFP4Error

_MINUTES, _QUICK_MINUTES = 9.0, 0.75
_MAX_MINUTES = 24 * 60
_FAULTS_SHOWN = 10


def report(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSON file to write.")] = Path(
        "mxfp4-linear-report.json"
    ),
    quick: Annotated[
        bool, typer.Option("--quick", help="Try a few cases only, within a minute.")
    ] = False,
    minutes: Annotated[
        float | None,
        typer.Option(help="Stop after this long.", show_default="9; 0.75 with --quick"),
    ] = None,
    device: AnyDevice = None,
) -> None:
    """Test and time every backend on this card, and write a file to share. It sends nothing."""
    started = time.monotonic()
    if minutes is None:
        minutes = _QUICK_MINUTES if quick else _MINUTES
    if not 0 < minutes <= _MAX_MINUTES:
        raise MXFP4Error(f"--minutes is {minutes:g}; it must be above 0 and at most a day")

    from mxfp4_linear.diagnostics.survey import Survey

    _check_destination(out)
    survey = Survey(select_any_device(device), quick)
    typer.echo(f"{survey.report['environment']['device']}: up to {minutes:g} minutes", err=True)
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bar("Testing and timing") as progress:
            survey.run(started + 60 * minutes, progress)
    finally:  # an interrupted run keeps what it found
        signal.signal(signal.SIGTERM, earlier_handler)
        with _writing(out) as draft:
            draft.write_text(json.dumps(survey.report, indent=1) + "\n")
            draft.replace(out.resolve())
    _conclude(survey.report, out)


def _check_destination(out: Path) -> None:
    from mxfp4_linear.diagnostics.survey import read

    with _writing(out):
        if not out.exists():
            return
        with contextlib.suppress(MXFP4Error):
            if out.is_file() and (out.stat().st_size == 0 or read(out)):
                return
        raise MXFP4Error(f"{out} exists and is no earlier report; pass another --out")


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=out.resolve().parent) as folder:
            yield Path(folder, "report")
    except OSError as error:
        raise MXFP4Error(f"cannot write {out} ({error.strerror}); pass another --out") from None


def _conclude(found: dict[str, Any], out: Path) -> None:
    from rich.console import Console

    from mxfp4_linear.diagnostics import verdicts

    if (table := verdicts.speed_table(found)).rows:
        Console().print(table)
    for part in ("checks", "timings"):
        counts = collections.Counter(row["verdict"] for row in found[part])
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        typer.echo(f"{part.capitalize()}: {summary or 'none, since no GPU backend is usable'}")
    faults = list(verdicts.faults(found))
    for row in faults[:_FAULTS_SHOWN]:
        typer.echo(verdicts.describe_fault(row))
    if len(faults) > _FAULTS_SHOWN:
        typer.echo(f"The file has {len(faults) - _FAULTS_SHOWN} more faults.")

    typer.echo(f"\nWrote {out}. It holds no user name, host name or home path; nothing was sent.")
    if any("backend" in row for row in faults):
        typer.echo("Next: attach it to a bug report, before you serve a model on this machine.")
        raise typer.Exit(1)
    if any(row["verdict"] == "not run" for row in found["checks"]):
        typer.echo("Next: not every check has run, so run this again with more --minutes.")
    elif not found["timings"]:
        typer.echo("Next: run this on the GPU. `mxfp4-linear doctor` says what each backend lacks.")
    elif any(each.gain > verdicts.WORTH_TUNING for each in verdicts.comparisons(found)):
        typer.echo(
            "Next: share it in an issue, and run `mxfp4-linear tune MODEL` for faster plans."
        )
    else:
        typer.echo("Next: share it in an issue, and serve a model.")
