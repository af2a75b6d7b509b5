"""`mxfp4-linear dequantize`."""

from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from mxfp4_linear.cli._display import (
    format_size,
    plain_warnings,
    progress_bar,
    show,
    unwind_when_terminated,
)
from mxfp4_linear.cli._summary import files_listed


class FloatChoice(StrEnum):
    BFLOAT16, FLOAT16, FLOAT32 = auto(), auto(), auto()


def dequantize(
    checkpoint: Annotated[str, typer.Argument(help="An MXFP4 checkpoint: a folder or a hub name.")],
    destination: Annotated[Path, typer.Argument(help="The folder to create.")],
    dtype: Annotated[
        FloatChoice | None,
        typer.Option(help="Of the decoded layers.", show_default="that of the others"),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A hub model's branch, tag or commit.")
    ] = None,
) -> None:
    """Write an MXFP4 checkpoint as an ordinary float one."""
    import torch

    from mxfp4_linear.dequantization import dequantize_checkpoint

    unwind_when_terminated()
    with plain_warnings(), progress_bar("Dequantizing") as progress:
        size, copied, left_out = dequantize_checkpoint(
            checkpoint,
            destination,
            revision=revision,
            dtype=getattr(torch, dtype) if dtype else None,
            progress=progress,
        )
    show([f"Wrote {destination} ({format_size(size)})", *files_listed(copied, left_out)])
