"""`mxfp4-linear inspect`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from mxfp4_linear.cli._display import format_size, lines_by_value, plain_warnings, show
from mxfp4_linear.errors import MXFP4Error

if TYPE_CHECKING:
    from mxfp4_linear.checkpoints.inspection import Inspection

_FAULTS_SHOWN = 10


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A folder or a hub name.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every layer.")] = False,
    revision: Annotated[
        str | None, typer.Option(help="A hub model's branch, tag or commit.")
    ] = None,
) -> None:
    """Describe a checkpoint and check all of it. Exits with 1 if it finds a fault."""
    from mxfp4_linear.checkpoints import inspection

    with plain_warnings():
        found = inspection.inspect(checkpoint, revision)
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(found), indent=2))
    elif found.layers:
        show(_description(found))
    if faults := found.faults:
        shown = faults[:_FAULTS_SHOWN]
        if hidden := len(faults) - len(shown):
            shown.append(f"and {hidden} more, which --json lists")
        heading = [f"{len(faults)} faults"] if len(faults) > 1 else []
        raise MXFP4Error("\n  ".join(heading + shown))


def _description(found: "Inspection") -> list[str]:
    counts = ", ".join(f"{count} {kind}" for kind, count in found.layer_counts.items())
    rows = {
        "Checkpoint": found.checkpoint,
        "Format": found.dialect or "none: not quantized",
        "Scheme": (found.scheme or "none") + ", rotated" * found.rotated,
        "Size": f"{format_size(found.total_bytes)} in {found.shards} "
        f"file{'s' * (found.shards > 1)}, of which {format_size(found.mxfp4_bytes)} is MXFP4",
        "Tensor parallel": ", ".join(map(str, found.tensor_parallel_sizes)) or "no MXFP4 layers",
        "Faults": str(len(found.faults) or "none"),
        "Layers": counts,
    }
    return [
        *(f"{label:<17}{value}" for label, value in rows.items()),
        *lines_by_value({layer.name: layer.precision for layer in found.layers}),
        *(f"Note: {note}" for note in found.notes),
    ]
