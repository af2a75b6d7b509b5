"""`mxfp4-linear eval`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from mxfp4_linear.cli._display import (
    TextColumn,
    TrustRemoteCode,
    memory_errors,
    plain_warnings,
    progress_bar,
    quiet_transformers,
    show,
)
from mxfp4_linear.errors import MXFP4Error

if TYPE_CHECKING:
    from mxfp4_linear.evaluate import Evaluation

_QUESTIONS = (
    "What is the capital of France?",
    "Why do plants need sunlight?",
    "What is 17 times 23?",
    "Write a Python function that reverses a string.",
)
_COLUMNS = {
    "perplexity": ("Perplexity", ".2f"),
    "mean_kl": ("Mean KL", ".4f"),
    "top1_agreement": ("Top-1 agreement", ".1%"),
    "squared_error": ("Relative squared error of the hidden states", ".4f"),
}


def eval(
    checkpoints: Annotated[
        list[str], typer.Argument(help="MXFP4 checkpoints: folders or hub names.")
    ],
    against: Annotated[
        str, typer.Option(metavar="SOURCE", help="The checkpoint that they were made from.")
    ],
    adapter: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Merge this LoRA adapter into SOURCE.")
    ] = None,
    text: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A file, a folder or a hub data set.",
            show_default="text that SOURCE generates",
        ),
    ] = None,
    text_column: TextColumn = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 1 if a mean KL is above this.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="Use at most this many tokens.")] = 16_384,
    context: Annotated[int, typer.Option(min=2, help="Tokens in each sequence.")] = 512,
    answers: Annotated[
        int, typer.Option(min=0, max=len(_QUESTIONS), help="How many answers to show side by side.")
    ] = 2,
    device: Annotated[
        str | None,
        typer.Option(help="Where to run.", show_default="a GPU, if any"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    trust_remote_code: TrustRemoteCode = False,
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
        memory_errors("free the GPU, or pass fewer --tokens or --device cpu"),
        progress_bar("Evaluating") as progress,
    ):
        results = evaluate(
            checkpoints,
            against,
            text,
            tokens=tokens,
            context=context,
            column=text_column,
            adapter=adapter,
            questions=_QUESTIONS[:answers],
            device=device,
            progress=progress,
            trust_remote_code=trust_remote_code,
        )
    if as_json:
        objects = list(map(dataclasses.asdict, results))
        typer.echo(json.dumps(objects if len(objects) > 1 else objects[0], indent=2))
    else:
        show(_table(results, is_own_text=text is None))
    for result in results:
        if max_kl is None:
            break
        if result.mean_kl is None:
            raise MXFP4Error(f"{result.checkpoint} has no output head, so no KL for --max-kl")
        if result.mean_kl > max_kl:
            raise MXFP4Error(
                f"{result.checkpoint}: the mean KL, {result.mean_kl:.4g}, "
                f"is above --max-kl {max_kl:g}"
            )


def _table(results: list["Evaluation"], is_own_text: bool) -> list[str]:
    first = results[0]
    figures = [figure for figure in _COLUMNS if figure in first.intervals]
    rows = [["", "Scheme", *(_COLUMNS[figure][0] for figure in figures)]]
    if "perplexity" in figures:
        rows.append(["source", "", _cell(first, "source_perplexity", ".2f"), "", ""])
    for result in results:
        cells = (_cell(result, figure, _COLUMNS[figure][1]) for figure in figures)
        rows.append([result.checkpoint, result.scheme, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    origin = " of text that the source generated" if is_own_text else ""
    brackets = " In brackets are 95% intervals." if any(first.intervals.values()) else ""
    lines.append(f"Over {first.tokens:,} predictions{origin}.{brackets}")
    for question, answer in first.source_answers.items():
        replies = [
            ("source", answer),
            *((each.checkpoint, each.answers[question]) for each in results),
        ]
        lines += ["", f"> {question}"]
        lines += [f"{name:<{widths[0]}}  {' '.join(reply.split())}" for name, reply in replies]
    for result in filter(lambda each: each.worst_layers, results):
        lines += ["", f"Layers that lose most in {result.checkpoint} (estimated KL of each alone)"]
        lines += [f"  {loss:8.4f}  {name}" for name, loss in result.worst_layers.items()]
    return lines


def _cell(result: "Evaluation", figure: str, style: str) -> str:
    interval = result.intervals[figure]
    ends = f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return f"{getattr(result, figure):{style}}{ends}"
