"""A conversion's place among the processes of `torchrun`, and the folder where its work waits."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from mxfp4_linear.cli._display import memory_errors, printable

if TYPE_CHECKING:
    import torch

    from mxfp4_linear.calibration.store import Store


@contextmanager
def shared_work(
    destination: Path, device: str | None, is_shared: bool
) -> Iterator[tuple["Store", "torch.device"]]:
    """Work that is not shared is left to the first rank."""
    from mxfp4_linear.calibration.allocator import tune_allocator
    from mxfp4_linear.calibration.ranks import ALONE, connected, started_ranks
    from mxfp4_linear.calibration.store import WorkFolder
    from mxfp4_linear.checkpoints.files.hub import local_path

    if not (ranks := started_ranks()).is_first:
        logging.getLogger("mxfp4_linear").setLevel(logging.WARNING)
        if not is_shared:
            raise typer.Exit
    if is_shared:
        tune_allocator()
    folder = WorkFolder(local_path(destination), ranks if is_shared else ALONE)

    def stop(message: str) -> None:
        folder.name_if_needed()
        show_cursor = "\x1b[?25h\n" * sys.stderr.isatty()  # which the progress bar has hidden
        typer.echo(f"{show_cursor}error: {printable(message)}", err=True)
        os._exit(1)

    with (
        connected(folder.ranks, device, stop) as own_device,
        folder,
        memory_errors("free the GPU, or pass --device cpu"),
    ):
        yield folder, own_device
