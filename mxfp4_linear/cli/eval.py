"""`mxfp4-linear eval`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from mxfp4_linear.cli._display import (
    TextColumn,
    memory_errors,
    plain_warnings,
    progress_bar,
    quiet_transformers,
    show,
)
from mxfp4_linear.errors import MXFP4Error

if TYPE_CHECKING:
    from mxfp4_linear.evaluate import Evaluation


def eval(
    checkpoint: Annotated[
        str, typer.Argument(help="The MXFP4 checkpoint: a folder or a hub name.")
    ],
    against: Annotated[
        str, typer.Option(metavar="SOURCE", help="The checkpoint it was made from.")
    ],
    text: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A file, a folder or a hub data set.",
            show_default="text that SOURCE writes",
        ),
    ] = None,
    text_column: TextColumn = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 1 if the mean KL is above this.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="Use at most this many tokens.")] = 16_384,
    context: Annotated[int, typer.Option(min=2, help="Tokens in each sequence.")] = 512,
    device: Annotated[
        str | None,
        typer.Option(help="Where to run; 'auto' uses all GPUs.", show_default="a GPU, if any"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure what quantization lost: perplexity, mean KL and top-1 agreement."""
    if max_kl is not None and not max_kl >= 0:
        raise MXFP4Error(f"--max-kl is {max_kl}; give a number of nats, 0 or more")
    if text_column and text is None:
        raise MXFP4Error("--text-column needs --text")
    from mxfp4_linear.evaluate import evaluate

    quiet_transformers()
    with (
        plain_warnings(),
        memory_errors("both models must fit; pass --device auto or --device cpu"),
        progress_bar("Evaluating") as progress,
    ):
        result = evaluate(
            checkpoint,
            against,
            text,
            tokens=tokens,
            context=context,
            column=text_column,
            device=device,
            progress=progress,
        )
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        show(_table(result, is_own_text=text is None))
    if max_kl is not None and result.mean_kl > max_kl:
        raise MXFP4Error(f"the mean KL, {result.mean_kl:.4g}, is above --max-kl {max_kl:g}")


def _table(result: "Evaluation", is_own_text: bool) -> list[str]:
    origin = " of text that the source wrote" if is_own_text else ""
    lines = [
        f"{'':<8}{'Perplexity':>12}{'Mean KL':>10}{'Top-1 agreement':>18}",
        f"{'source':<8}{result.source_perplexity:>12.2f}",
        f"{result.scheme:<8}{result.perplexity:>12.2f}{result.mean_kl:>10.4f}"
        f"{result.top1_agreement:>18.1%}",
        f"Over {result.tokens:,} predicted tokens{origin}.",
    ]
    if result.worst_layers:
        lines.append("Layers that lose most (estimated KL of each alone)")
    return lines + [f"  {loss:8.4f}  {name}" for name, loss in result.worst_layers.items()]
