"""The converter: a checkpoint in, an MXFP4 one out."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from mxfp4_linear.checkpoints import provenance, smoothing_record
from mxfp4_linear.checkpoints.adapter import merged_source
from mxfp4_linear.checkpoints.calibrated import Calibrated
from mxfp4_linear.checkpoints.conversion_plan import ConversionPlan
from mxfp4_linear.checkpoints.files.checkpoint import (
    ADAPTER_FILES,
    CONFIG_FILE,
    MODEL_CARD,
    Checkpoint,
)
from mxfp4_linear.checkpoints.files.destination import (
    check_destination,
    check_room,
    staged_folder,
    write_json,
)
from mxfp4_linear.checkpoints.files.hub import Location, local_path
from mxfp4_linear.checkpoints.files.shards import SHARD_BYTES, ShardWriter
from mxfp4_linear.checkpoints.files.side_files import copy_side_files
from mxfp4_linear.checkpoints.formats import WRITERS, diffusers, gpt_oss
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.checkpoints.streaming import Progress, Writing
from mxfp4_linear.checkpoints.writer import Output, check_format
from mxfp4_linear.device import working_device
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.operation import DEFAULT_SCHEME, FP8, W4A16
from mxfp4_linear.recipe.architectures import EXPERT_NAME, experts_form
from mxfp4_linear.recipe.recipe import Recipe
from mxfp4_linear.recipe.selection import Reasons

# Gives further layers "fp8", or a reason to leave them in float.
HighPrecision = Callable[[ConversionPlan, torch.device], Reasons]
Calibrator = Callable[[ConversionPlan, torch.device], Iterable[Calibrated]]


@dataclass
class Report:
    plan: ConversionPlan
    destination_bytes: int
    copied: list[str]  # the files that were carried over
    left_out: Reasons  # the source's files and tensors that were not
    has_adapter: bool
    is_smoothed: bool
    errors: dict[str, float] = field(default_factory=dict)  # each new layer's, relative RMS
    calibrated: list[str] = field(default_factory=list)

    @property
    def output(self) -> Output:
        return self.plan.output

    @property
    def lossy(self) -> dict[str, int]:
        """How many layers the source held in each quantized format, and lose that here."""
        kept = self.plan.kept.keys() | self.plan.kept_fp8
        others = (each for name, each in self.plan.source.layers.items() if name not in kept)
        return Counter(
            each.encoding.label for each in others if each.encoding and each.encoding.label
        )


def convert(
    source: Location,
    destination: Location,
    *,
    scheme: str | None = None,
    format_name: str | None = None,
    ignore: Sequence[str] = (),
    scheme_for: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    rotate: bool = False,
    revision: str | None = None,
    adapter: Location | None = None,
    high_precision: HighPrecision | None = None,
    calibrator: Calibrator | None = None,
    settings: Mapping[str, Any] | None = None,
    device: torch.device | str | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = lambda done, total: None,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    is_helper: bool = False,
) -> Report:
    """Write an MXFP4 checkpoint. Layers that `calibrator` does not yield are rounded to nearest.

    `settings` are those of the two callbacks, for the record. A dry run reads only headers. A
    helper only takes its part in the callbacks, for another process that writes.
    """
    recipe = Recipe.of(DEFAULT_SCHEME if scheme is None else scheme, ignore, scheme_for, rotate)
    for name in filter(None, (scheme, *(name for _, name in recipe.scheme_for))):
        check_format(format_name, name)
    device, target = working_device(device), local_path(destination)
    if not is_helper:
        check_destination(target, local_path(source))  # before any download
    opened = replace(Checkpoint.open(source, revision, dry_run), trusts_code=trust_remote_code)
    merged, has_adapter = merged_source(opened, adapter)
    checkpoint = merged.checkpoint

    is_unspecified = not (scheme or scheme_for or rotate or ignore)
    is_rewrite = bool(format_name and merged.packed and is_unspecified) and not (
        has_adapter or calibrator or high_precision
    )
    floats: Reasons = _as_they_are(merged, format_name) if is_rewrite else {}
    if checkpoint.is_diffusers:
        if format_name or calibrator or high_precision:
            raise MXFP4Error("a diffusers model takes no --format, --bits or calibration")
        from mxfp4_linear.model.diffusers_layers import unquantizable_layers

        format_name, floats = diffusers.NAME, unquantizable_layers(merged)
    elif is_unspecified and not format_name and _is_gpt_oss_to_restore(merged, has_adapter):
        format_name = gpt_oss.NAME
    if format_name == gpt_oss.NAME:
        recipe = recipe._replace(scheme=W4A16.name)
    planned = partial(ConversionPlan, merged, recipe, format_name, keeps_schemes=scheme is None)
    plan = planned(floats)
    if is_rewrite and (unkept := plan.fp8.keys() - plan.kept_fp8):  # rounding again would lose more
        plan = planned(floats | dict.fromkeys(unkept, "FP8 in a form that this format lacks"))
    if not (plan.quantized or plan.fp8 or is_rewrite or has_adapter):
        plan.refuse_as_idle()
    carried, left_out = checkpoint.sort_other_files()
    metadata = provenance.source_metadata(checkpoint)
    if high_precision and not dry_run:
        with torch.no_grad():
            plan = planned(high_precision(plan, device))
    specs = plan.specs()
    left_out |= dict.fromkeys(left_out.keys() & set(ADAPTER_FILES * has_adapter), "merged")
    if (checkpoint.folder / MODEL_CARD).exists():
        left_out[MODEL_CARD] = "a new card takes its place, with its metadata"
    report = Report(
        plan,
        sum(spec.nbytes for spec in specs.values()),
        [path.relative_to(checkpoint.folder).as_posix() for path in carried],
        left_out | dict.fromkeys(plan.dropped, "scales of the source's activations"),
        has_adapter,
        smoothing_record.is_smoothed(checkpoint.config),
    )
    if dry_run:
        check_room(target, report.destination_bytes)
        return report
    with torch.no_grad():
        calibrated = calibrator(plan, device) if calibrator else ()
    if is_helper:
        return report

    made: dict[str, Any] = (
        {"rewritten": True}
        if is_rewrite
        else recipe._asdict() | {"adapter": has_adapter, **(settings or {})}
    )
    with staged_folder(target, report.destination_bytes) as folder, torch.no_grad():
        copy_side_files(carried, checkpoint.folder, folder)
        shards = ShardWriter(folder, specs, shard_bytes, checkpoint.weights_file)
        writing = Writing(plan, shards, device, progress)
        for fitted in calibrated:
            writing.store(fitted)
        report.errors, report.calibrated = writing.errors, list(writing.errors)
        if made.get("calibration") and not report.calibrated:  # RTN did better
            made["calibration"] = None
        writing.keep_float_tensors()
        writing.keep_packed_layers()
        writing.write_fp8_layers()
        writing.round_remaining_layers()
        shards.check_complete()
        if writing.factors:
            smoothing_record.write_factors(folder, writing.factors)
            report.is_smoothed = True
        write_json(folder / CONFIG_FILE, _recorded(plan, made, report.is_smoothed))
        card = provenance.model_card(checkpoint, metadata, plan.output, made)
        (folder / MODEL_CARD).write_text(card, encoding="utf-8")
        checkpoint.check_unchanged()
    return report


def _as_they_are(source: Source, format_name: str | None) -> Reasons:
    return {
        name: FP8.name if layer.as_fp8 and format_name in WRITERS else "not MXFP4 in the source"
        for name, layer in source.layers.items()
    }


def _is_gpt_oss_to_restore(source: Source, has_adapter: bool) -> bool:
    """A fine-tune of gpt-oss goes back to the format that loads wherever the original does."""
    is_as_released = all(
        EXPERT_NAME.fullmatch(name) and layer.scheme == W4A16.name and has_adapter
        for name, layer in source.stored_mxfp4.items()
    )
    return experts_form(source.checkpoint.text_config).interleaved and is_as_released


def _recorded(plan: ConversionPlan, made: dict[str, Any], is_smoothed: bool) -> dict[str, Any]:
    checkpoint, config = plan.source.checkpoint, plan.config()
    key = "_" * checkpoint.is_diffusers + smoothing_record.RECORD  # it warns of other keys
    if not (made.get("rewritten") and isinstance(config.get(key), dict)):
        config[key] = provenance.record(checkpoint, made)
    if is_smoothed:
        config[key] = smoothing_record.marked_as_smoothed(config)
    return config
