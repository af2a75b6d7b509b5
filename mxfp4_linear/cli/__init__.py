"""The `mxfp4-linear` command. Each subcommand is the function of its own name in its own file.

Those files import torch inside the function, so that `--help` answers at once.
"""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from mxfp4_linear import __version__
from mxfp4_linear.cli._display import printable
from mxfp4_linear.errors import MXFP4Error


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            members = vars(importlib.import_module(f"{__name__}.{module.name}"))
            app.command(module.name, epilog=members.get("EXAMPLES"))(members[module.name])
    return app


def main() -> None:
    try:
        build_app()(prog_name="mxfp4-linear")
    except MXFP4Error as error:
        sys.exit(f"error: {printable(str(error))}")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"mxfp4-linear {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Convert, check and time MXFP4 checkpoints and kernels."""
