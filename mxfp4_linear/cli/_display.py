"""What the commands share: choices, a progress bar, sizes, and text that is safe to print."""

import logging
import signal
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.operation import SCHEMES

if TYPE_CHECKING:
    SchemeChoice = StrEnum
else:
    SchemeChoice = StrEnum("SchemeChoice", {name.upper(): name for name in SCHEMES})
SCHEME_HELP = "; ".join(f"{name} {scheme.summary}" for name, scheme in SCHEMES.items()) + "."
TextColumn = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column with the text.", show_default="by its name"),
]
TrustRemoteCode = Annotated[
    bool,
    typer.Option(
        "--trust-remote-code", help="Run the model's own Python code, if it has any. Read it first."
    ),
]


def printable(text: str) -> str:
    """Spell out what a terminal would obey, since names come from files that others wrote."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def show(lines: Iterable[str]) -> None:
    typer.echo(printable("\n".join(lines)))


@contextmanager
def progress_bar(description: str, is_shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yield a function of (done, total) and perhaps a stage's name, which replaces `description`.

    A log file gets a line at each tenth instead. Both have the time that the stage has left.
    """
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if console.is_terminal and is_shown:
        # By default it would forget a step that took over half a minute.
        with Progress(console=console, transient=True, speed_estimate_period=86_400) as bar:
            task = bar.add_task(description, total=None)

            def draw(done: int, total: int, stage: str = description) -> None:
                if stage != bar.tasks[0].description:
                    bar.reset(task, description=stage)
                bar.update(task, completed=done, total=total)

            yield draw
        return
    started = console.get_time()
    printed: dict[str, int] = {}
    first_seen: dict[str, tuple[int, float]] = {}

    def log(done: int, total: int, stage: str = description) -> None:
        tenths, now = 10 * done // max(total, 1), console.get_time()
        done_then, then = first_seen.setdefault(stage, (done, now))
        if is_shown and tenths > printed.get(stage, 0) and now - started > 5:
            printed[stage], left = tenths, ""
            if done_then < done < total:
                seconds = round((now - then) * (total - done) / (done - done_then))
                left = f", {timedelta(seconds=seconds)} left"
            typer.echo(f"{stage}: {tenths}0%{left}", err=True)

    yield log


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(printable(record.getMessage()), err=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show warnings without their source lines, and the package's log."""
    logger = logging.getLogger("mxfp4_linear")
    logger.handlers, logger.propagate = [_Echo()], False
    logger.setLevel(logging.INFO)

    def plainly(message: Warning | str, *_: Any, **__: Any) -> None:
        warn(str(message))

    with warnings.catch_warnings():
        warnings.showwarning = plainly
        yield


@contextmanager
def memory_errors(remedy: str) -> Iterator[None]:
    import torch

    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise MXFP4Error(f"out of memory; {remedy}") from None


def unwind_when_terminated() -> None:
    """Unwinding removes a half-written folder, which the default action would leave."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def quiet_transformers() -> None:
    """Its own progress bars would cut through ours."""
    from transformers.utils import logging

    logging.disable_progress_bar()


def warn(message: str) -> None:
    typer.echo(f"warning: {printable(message)}", err=True)


def format_size(nbytes: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6)):
        if nbytes >= factor:
            return f"{nbytes / factor:,.1f} {unit}"
    return f"{nbytes / 1000:.1f} kB"


def lines_by_value(values: Mapping[str, str]) -> list[str]:
    """An indented entry for each distinct value, with all the layers that have it."""
    from mxfp4_linear.recipe.names import group_by_value, summarize

    return [
        textwrap.fill(
            printable(f"  {value}: {summarize(names, limit=len(names))}").replace(" (", "\0("),
            width=100,
            subsequent_indent="    ",
            break_long_words=False,
        ).replace("\0", " ")  # a count stays on the line of its name
        for value, names in group_by_value(values).items()
    ]


def listed(names: Iterable[str]) -> list[str]:
    return textwrap.wrap(
        printable(", ".join(names)),
        100,
        initial_indent="  ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
