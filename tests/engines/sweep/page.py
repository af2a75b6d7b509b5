"""The tables of docs/architectures.md."""

import re

from mxfp4_linear.recipe import selection
from mxfp4_linear.recipe.names import group_by_value
from tests.checkpoints.helpers import ROOT
from tests.engines.sweep import limits

PAGE, FIRST_TABLE = ROOT / "docs" / "architectures.md", "## Same weights and outputs"
_USUAL_REASONS = (
    *(selection.EMBEDDING, selection.OUTPUT_HEAD, selection.OUTSIDE),
    *(selection.ROUTER, selection.TOWER),
)


def rewrite(skipped):
    """`skipped` has, for each architecture that passed, why `convert` left layers in float."""
    lines = [*_checked(skipped), *_failing_options(), *_float_layers(skipped), ""]
    PAGE.write_text(PAGE.read_text().partition(FIRST_TABLE)[0] + "\n".join(lines))


def _checked(passed):
    run = [name for name in passed if name not in limits.NOT_RUN]
    loaded = {name: limits.NOT_RUN[name] for name in passed if name in limits.NOT_RUN}
    lines = [f"{FIRST_TABLE} ({len(run)})", "", "| Kind | Architectures |", "|---|---|"]
    for kind, is_text in (("Text", True), ("Vision-language", False)):
        names = [name for name in run if is_text != ("ConditionalGeneration" in name)]
        lines.append(f"| {kind} | {_listed(names, vision_mark='')} |")
    for title, heading, reasons in (
        ("Same weights", "Why a CPU does not run it", loaded),
        ("Not checked", "Why", limits.NOT_CHECKED),
    ):
        lines += ["", f"## {title} ({len(reasons)})", "", f"| {heading} | Architectures |"]
        lines += ["|---|---|"]
        lines += [f"| {why} | {_listed(each)} |" for why, each in group_by_value(reasons).items()]
    return lines


def _failing_options():
    lines = ["", "## Options with which vLLM stops", "", "| Architecture | Options | Why |"]
    lines += ["|---|---|---|"]
    for name, (flags, why) in limits.FAILING_OPTIONS.items():
        lines.append(f"| {_listed([name])} | {', '.join(f'`{flag}`' for flag in flags)} | {why} |")
    return lines


def _float_layers(skipped):
    head = ["", "## Further layers that stay in float", ""]
    head += ["| Architecture | Layers | `convert` says |", "|---|---|---|"]
    lines = []
    for name, reasons in skipped.items():
        further = {layer: why for layer, why in reasons.items() if why not in _USUAL_REASONS}
        for why, layers in group_by_value(further).items():
            kinds = ", ".join(sorted({f"`{_kind_of(layer)}`" for layer in layers}))
            lines.append(f"| {_listed([name])} | {kinds} | {why} |")
    return [*head, *dict.fromkeys(lines)]


def _listed(names, vision_mark=" (VL)"):
    marked = (re.sub(r"_?ForConditionalGeneration$", vision_mark, name) for name in names)
    return ", ".join(re.sub(r"_?ForCausalLM$", "", name) for name in marked)


def _kind_of(layer):
    """The module of a block that holds it, or else its own name."""
    parts = [part for part in layer.split(".") if not part.isdecimal()]
    wholes = ("experts", "shared_transformer", "compressor", "indexer", "altup")
    return next((part for part in parts if part in wholes), parts[-1])
