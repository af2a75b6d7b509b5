"""What `convert` says of its work."""

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from mxfp4_linear.cli._display import format_size, lines_by_value, listed
from mxfp4_linear.operation import DEFAULT_SCHEME, scheme_named

if TYPE_CHECKING:
    from mxfp4_linear.calibration.streamed import Calibration
    from mxfp4_linear.convert import Report

_WORST_LAYERS_SHOWN = 5


def summary(report: "Report", destination: Path) -> list[str]:
    lines = _contents(report, f"Wrote {destination}", "Quantized")
    calibrated = set(report.calibrated)
    if calibrated and (plain := [name for name in report.errors if name not in calibrated]):
        lines += lines_by_value(
            dict.fromkeys(plain, "not reached by the text, so rounded to nearest")
        )
    if measured := report.calibrated or list(report.errors):
        kind = "outputs on the calibration text" if report.calibrated else "weights"
        lines.append(f"Largest error (relative RMS, of the {kind})")
    for name in sorted(measured, key=lambda name: -report.errors[name])[:_WORST_LAYERS_SHOWN]:
        lines.append(f"  {report.errors[name]:6.1%}  {name}")
    if report.output.rotate:
        lines.append("It is rotated, so load_model, vLLM and SGLang need this package to run it.")
    return lines


def dry_run_summary(
    report: "Report",
    destination: Path,
    calibration: "Calibration | None",
    bits: float | None,
    device_type: str,
) -> list[str]:
    from mxfp4_linear.checkpoints.served_shapes import tensor_parallel_sizes

    plan = report.plan
    lines = _contents(report, f"Would write {destination}", "Would quantize")
    lines += ["Layers by precision", *lines_by_value(report.output.precisions)]
    shapes = {name: layer.shape for name, layer in (plan.quantized | plan.kept).items()}
    if not plan.source.checkpoint.is_diffusers:
        sizes = tensor_parallel_sizes(shapes, plan.source.checkpoint.text_config)
        lines.append(f"Tensor-parallel sizes that fit: {', '.join(map(str, sizes))}")
    if bits is not None:
        from mxfp4_linear.format import MXFP4_BITS

        added = (bits - MXFP4_BITS) * sum(math.prod(shapes[name]) for name in plan.quantized) / 8
        lines.append(
            f"--bits {bits:g} adds up to {format_size(int(added))}, in layers that it picks"
        )
    if calibration:
        from mxfp4_linear.calibration.dry_run import check_calibration
        from mxfp4_linear.calibration.memory import memory_needed

        check_calibration(calibration, plan)
        memory = memory_needed(calibration.sampling(plan), plan, device_type)
        lines.append(
            f"Calibration on {memory.tokens:,} tokens needs about {format_size(memory.device)} on "
            f"the device and {format_size(memory.host)} on the host"
        )
        if memory.to_generate:
            in_float, rounded = map(format_size, memory.to_generate)
            lines.append(
                f"  Before that, the model generates the text, in {in_float} or more on all GPUs "
                f"together, or else in {rounded} as MXFP4"
            )
    return [*lines, "Nothing was written. The values of the weights were not checked."]


def _contents(report: "Report", heading: str, verb: str) -> list[str]:
    plan, output = report.plan, report.output
    before, after = plan.source.checkpoint.nbytes, report.destination_bytes
    options = [output.format_name, output.scheme]
    options += ["rotated"] * output.rotate + ["calibrated"] * bool(report.calibrated)
    options += ["smoothed"] * report.is_smoothed + ["adapter merged"] * report.has_adapter
    saved = f", {format_size(before - after)} saved ({1 - after / before:.0%})" * (after < before)
    lines = [
        f"{heading} ({', '.join(options)})",
        f"Size: {format_size(before)} -> {format_size(after)}{saved}",
        f"{verb} {len(plan.rounded)} layers, skipped {len(plan.skipped)}",
        *lines_by_value(plan.skipped),
        *lines_by_value(dict.fromkeys(plan.kept, "already MXFP4, and kept byte for byte")),
    ]
    lines += lines_by_value(dict.fromkeys(plan.kept_fp8, "already FP8, and kept byte for byte"))
    if others := {name: each for name, each in output.precisions.items() if each != output.scheme}:
        lines += [f"Layers that are not {output.scheme}", *lines_by_value(others)]
    lines += files_listed(report.copied, report.left_out)
    if report.lossy:
        held = " and ".join(f"{n} layers in {kind.upper()}" for kind, n in report.lossy.items())
        lines.append(
            f"The source was already lossy, with {held}. Quantizing them is lossy twice, "
            "so a float release would do better."
            if plan.rounded
            else f"The source has {held}, which become floats."
        )
    return lines


def files_listed(copied: list[str], left_out: dict[str, str]) -> list[str]:
    lines = ["Copied from the source", *listed(copied)] if copied else []
    return lines + (["Left out of the source", *lines_by_value(left_out)] if left_out else [])


def advice(report: "Report", source: str, destination: Path, adapter: str | None) -> list[str]:
    if not (report.plan.quantized and _is_causal(report)):
        return []
    # Only the rounding of activations to MXFP4 is worth leaving the scheme for.
    scheme, merged = scheme_named(report.output.scheme), ["--adapter", adapter] if adapter else []
    is_default = scheme.rounds_to_mxfp4 or scheme.name == DEFAULT_SCHEME
    better = ["convert", source, f"{destination}-calibrated", "--calibrate", *merged]
    if report.output.format_name == "gpt-oss":
        better += ["--format", "gpt-oss"]
    elif not is_default:
        better += ["--scheme", scheme.name]
    return [
        "",
        "Calibration loses several times less than this round-to-nearest, and needs no data:",
        f"  mxfp4-linear {shlex.join(better)}",
        "To measure this checkpoint:",
        f"  mxfp4-linear {shlex.join(['eval', str(destination), '--against', source, *merged])}",
    ]


def _is_causal(report: "Report") -> bool:
    """Whether calibration and `eval` take the model, judged without loading Transformers."""
    checkpoint = report.plan.source.checkpoint
    config, names = checkpoint.config, str(checkpoint.config.get("architectures"))
    has_decoder = checkpoint.text_config is not config and "ConditionalGeneration" in names
    generates = has_decoder or "CausalLM" in names or "LMHeadModel" in names
    return generates and not (config.get("is_encoder_decoder") or config.get("auto_map"))
