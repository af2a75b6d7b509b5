"""`mxfp4-linear doctor`."""

import contextlib
import json
import sys
from typing import Annotated, Any

import typer

from mxfp4_linear.cli._devices import AnyDevice, select_any_device
from mxfp4_linear.cli._display import plain_warnings


def doctor(
    device: AnyDevice = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, and send the text to stderr.")
    ] = False,
) -> None:
    """Report versions and backends, and test each backend's results. Exits 1 if one is wrong."""
    with plain_warnings(), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        found = _examine(device)
    if as_json:
        typer.echo(json.dumps(found, indent=1))
    if found["failed"]:
        raise typer.Exit(1)


def _examine(device_name: str | None) -> dict[str, Any]:
    """Print each finding as it comes, so that a crash leaves the rest on the screen."""
    from mxfp4_linear.diagnostics import diagnosis, machine
    from mxfp4_linear.kernels.dispatch import execute

    device = select_any_device(device_name)
    environment, backends = dict(machine.environment(device)), dict(machine.backends(device))
    for name, value in environment.items():
        typer.echo(f"{name + ':':23}{value}")
    checks = [
        check
        for backend, lacking in backends.items()
        if not lacking
        for check in diagnosis.checks_of(backend, execute.architecture_of(device))
    ]
    rows = []
    with diagnosis.compiling_ahead(((check.problem, check.plan) for check in checks), device):
        for backend, lacking in backends.items():
            typer.echo(f"\n{backend}: {f'not usable: {lacking}' if lacking else 'usable'}")
            for check in (each for each in checks if each.backend == backend):
                verdict, detail, _ = check(device)
                rows.append(row := check.described() | {"verdict": verdict, "detail": detail})
                remarks = "\n    ".join(filter(None, (row["plan"], detail)))
                typer.echo(f"  {verdict:8}{row['case']:47} {remarks}".rstrip())
    failed = list(dict.fromkeys(row["backend"] for row in rows if row["verdict"] == "FAILED"))
    if failed:
        typer.echo(f"\nFAILED: {', '.join(failed)}. Please paste all of this into a bug report.")
    else:
        typer.echo("\nEvery usable backend gave right results.")
    return {"environment": environment, "backends": backends, "checks": rows, "failed": failed}
