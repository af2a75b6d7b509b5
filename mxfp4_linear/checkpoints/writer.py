"""How quantized layers are written: their tensors, and the config that describes them."""

import threading
from collections import Counter
from collections.abc import Mapping
from itertools import chain, starmap
from typing import Any

import torch

from mxfp4_linear.checkpoints.exclusions import exclusion_patterns
from mxfp4_linear.checkpoints.files.checkpoint import text_config
from mxfp4_linear.checkpoints.formats import (
    SPECIAL_WRITERS,
    WRITERS,
    compressed_tensors,
    diffusers,
    gpt_oss,
    own,
    quark,
)
from mxfp4_linear.checkpoints.formats.description import Contents, Precision, Setting
from mxfp4_linear.checkpoints.formats.rotation import sylvester_matrix
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE, ROTATION_KEY
from mxfp4_linear.operation import FP8, W4A16, Operation, scheme_named
from mxfp4_linear.recipe.architectures import (
    EXPERT_NAME,
    can_be_fp8,
    experts_form,
    fused_name,
    sglang_draft_names,
    vllm_names,
)
from mxfp4_linear.recipe.names import summarize
from mxfp4_linear.recipe.selection import (
    check_groups_agree,
    is_head,
)

Tensors = dict[str, torch.Tensor]

_WRITERS: dict[str, Any] = WRITERS | SPECIAL_WRITERS
_PARTNERS = {"gate_proj": "up_proj", "up_proj": "gate_proj"}


def check_format(format_name: str | None, scheme: str) -> None:
    """Refuse a format that we do not write, or a scheme that it has no words for."""
    if format_name not in (None, *_WRITERS):
        raise MXFP4Error(
            f"cannot write {format_name!r}; use {' or '.join(map(repr, [*WRITERS, gpt_oss.NAME]))}"
        )
    format_name = format_name or quark.NAME
    if scheme != FP8.name:
        scheme_named(scheme).entry_in(_WRITERS[format_name].INPUTS, format_name)
    elif format_name not in WRITERS:
        raise MXFP4Error(f"the format {format_name} has no FP8 layers")


class Output:
    def __init__(
        self,
        operations: Mapping[str, Operation],
        skipped: Mapping[str, str],
        model_config: dict[str, Any],
        format_name: str | None = None,
        fp8: Mapping[str, Setting] | None = None,
    ) -> None:
        """`operations` has each MXFP4 layer, and `skipped` each float one with its reason."""
        self.operations, self.skipped, self.fp8 = operations, skipped, fp8 or {}
        self._model_config = text_config(model_config)
        self._model_type = model_config.get("model_type")
        is_interleaved = experts_form(self._model_config).interleaved
        if misread := [name for name in self.fp8 if not can_be_fp8(name, self._model_config)]:
            raise MXFP4Error(
                f"engines cannot load {summarize(misread)} in FP8; keep them MXFP4, or ignore them"
            )
        self._interleaves = is_interleaved and any(map(EXPERT_NAME.fullmatch, operations))
        self._has_head = any(map(is_head, operations))
        self.rotate = any(operation.rotate for operation in operations.values())
        self.format_name = format_name or self._usual_format()
        counts = Counter(operation._replace(rotate=False) for operation in operations.values())
        self._usual = counts.most_common(1)[0][0]
        if self.format_name == gpt_oss.NAME and not self._fits_gpt_oss():
            raise MXFP4Error(
                "the format gpt-oss holds only that model's experts, unrotated and as w4a16; "
                "for anything else use quark"
            )
        for precision in set(self.precisions.values()):
            check_format(self.format_name, precision)
        check_groups_agree(self.precisions)
        self._waiting: Tensors = {}
        self._lock = threading.Lock()

    @property
    def scheme(self) -> str:
        """That of most layers."""
        return self._usual.scheme.name

    @property
    def precisions(self) -> dict[str, str]:
        """Of each quantized layer."""
        schemes = {name: operation.scheme.name for name, operation in self.operations.items()}
        return schemes | dict.fromkeys(self.fp8, FP8.name)

    def rotates(self, layer: str) -> bool:
        return layer not in self.fp8 and self.operations[layer].rotate

    def is_interleaved(self, layer: str) -> bool:
        """Whether the layer is stored with its partner, so that its tensors must be given whole."""
        expert = EXPERT_NAME.fullmatch(layer) if self._interleaves else None
        return expert is not None and expert["projection"] in _PARTNERS

    def weight_tensors(self, layer: str, packed: torch.Tensor, scales: torch.Tensor) -> Tensors:
        writer = _WRITERS[self.format_name]
        if form := self.fp8.get(layer):
            scales = scales if form.block else scales.reshape(writer.FP8_SCALES_SHAPE)
            values = packed.view(torch.float8_e4m3fn)
            return self._named(layer, {"weight": values, writer.SCALES: scales})
        return self._named(layer, {writer.CODES: packed, writer.SCALES: scales})

    def other_tensors(
        self, layer: str, bias: torch.Tensor | None, input_scale: torch.Tensor | None = None
    ) -> Tensors:
        writer, members = _WRITERS[self.format_name], {} if bias is None else {"bias": bias}
        if input_scale is not None:
            members["input_scale"] = input_scale.reshape(writer.INPUT_SCALE_SHAPE).clone()
        if self.rotates(layer) and writer is diffusers:
            members[ROTATION_KEY] = torch.full((1,), BLOCK_SIZE, dtype=torch.uint8)
        elif self.rotates(layer):  # a reader that knows nothing of rotations reports it, or stops
            members[writer.MATRIX] = sylvester_matrix().to(writer.MATRIX_DTYPE)
        return self._named(layer, members)

    def config(self) -> dict[str, Any]:
        if self.format_name == diffusers.NAME:
            return diffusers.describe(self.operations)
        exceptions: dict[Precision, tuple[dict[str, None], dict[str, None]]] = {}
        mxfp4 = {name: each._replace(rotate=False) for name, each in self.operations.items()}
        quantized: dict[str, Precision] = {**mxfp4, **self.fp8}
        for name, precision in quantized.items():
            # To vLLM a head is not a `Linear`, so it needs its own entry whatever its scheme.
            if precision != self._usual or is_head(name):
                layers, blocks = exceptions.setdefault(precision, ({}, {}))
                for spelling in self._spellings(name):
                    if expert := EXPERT_NAME.fullmatch(spelling):
                        blocks[expert["experts"]] = None
                    else:  # engines ask by the fused name, or by those of its parts
                        layers |= dict.fromkeys((spelling, fused_name(spelling)))
        skipped = {n: why for name, why in self.skipped.items() for n in self._spellings(name)}
        rotated = [name for name in self.operations if self.rotates(name)]
        rotated = list(dict.fromkeys(chain(rotated, *map(self._vllm_names, rotated))))
        rotates_experts = any(map(EXPERT_NAME.fullmatch, rotated))
        unrotated = [
            name
            for name in quantized
            if not self.rotates(name) and (rotates_experts or not EXPERT_NAME.fullmatch(name))
        ]
        contents = Contents(
            self._usual,
            {op: (list(layers), list(blocks)) for op, (layers, blocks) in exceptions.items()},
            exclusion_patterns(skipped, quantized, self._model_type),
            rotated,
            unrotated,
            rotates_experts,
        )
        config: dict[str, Any] = _WRITERS[self.format_name].write(contents)
        return config

    def _usual_format(self) -> str:
        """The one in which stock engines read these layers, and Quark's if either does."""
        if self.rotate:  # some stock readers would skip the rotation, in either tool's spelling
            return own.NAME
        operations = self.operations.values()
        if self._fits_gpt_oss():
            return gpt_oss.NAME
        if any(form.block for form in self.fp8.values()):
            return compressed_tensors.NAME
        if self._interleaves or any(operation.static_scale for operation in operations):
            return quark.NAME
        scales_tokens = any(operation.scheme.scales_tokens for operation in operations)
        return compressed_tensors.NAME if self._has_head or scales_tokens else quark.NAME

    def _fits_gpt_oss(self) -> bool:
        has_float_experts = any(fused_name(name).endswith(".experts") for name in self.skipped)
        return (
            self._interleaves
            and not (has_float_experts or self.fp8)
            and all(
                EXPERT_NAME.fullmatch(name) and operation == Operation(W4A16)
                for name, operation in self.operations.items()
            )
        )

    def _named(self, layer: str, members: Tensors) -> Tensors:
        tensors = self._paired(layer, members)
        if self.format_name == gpt_oss.NAME:
            return dict(starmap(gpt_oss.stacked, tensors.items()))
        return tensors

    def _spellings(self, layer: str) -> list[str]:
        return [layer, *self._vllm_names(layer), *sglang_draft_names(layer, self._model_config)]

    def _vllm_names(self, layer: str) -> list[str]:
        return vllm_names(layer, self._model_type, self._model_config)

    def _paired(self, layer: str, members: Tensors) -> Tensors:
        """The first of an interleaved pair gives nothing, and the second the tensors of both."""
        if not self.is_interleaved(layer):
            return {f"{layer}.{member}": tensor for member, tensor in members.items()}
        expert, _, projection = layer.rpartition(".")
        merged = {}
        with self._lock:
            for member, given in members.items():
                other = self._waiting.pop(f"{expert}.{_PARTNERS[projection]}.{member}", None)
                if other is None:
                    self._waiting[f"{layer}.{member}"] = given
                    continue
                pair = (given, other) if projection == "gate_proj" else (other, given)
                is_by_row = member in (
                    "bias",
                    _WRITERS[self.format_name].CODES,
                    _WRITERS[self.format_name].SCALES,
                )
                merged[f"{expert}.gate_up_proj.{member}"] = (
                    torch.stack(pair, dim=1).flatten(0, 1) if is_by_row else torch.maximum(*pair)
                )
        return merged
