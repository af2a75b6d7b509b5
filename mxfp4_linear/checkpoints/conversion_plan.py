"""What becomes of each tensor of a source. Making a plan reads only headers."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from mxfp4_linear.checkpoints.files.checkpoint import text_config
from mxfp4_linear.checkpoints.files.tensor_files import TensorSpec
from mxfp4_linear.checkpoints.float_layer import FloatLayer
from mxfp4_linear.checkpoints.formats import compressed_tensors, gpt_oss
from mxfp4_linear.checkpoints.formats.description import FP8_BY_BLOCK, FP8_BY_ROW, Setting
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.checkpoints.writer import Output
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.intmath import ceil_div
from mxfp4_linear.operation import FP8, Operation, scheme_named
from mxfp4_linear.recipe.architectures import (
    EXPERT_NAME,
    block_of_stack,
    experts_form,
    fused_name,
    is_conv1d_weight,
)
from mxfp4_linear.recipe.names import NamePatterns, group_by_value, summarize
from mxfp4_linear.recipe.recipe import Layers, Recipe
from mxfp4_linear.recipe.selection import default_reasons, fused_groups, is_head

UNKNOWN_EXPERTS = "experts stacked in a form that engines do not load as MXFP4"
QUARK_ONLY = "engines load these experts as MXFP4 only with --format quark or gpt-oss"
# They describe the source's quantization, and name its weight file and where it lay.
_STALE_KEYS = (
    *("quantization_config", "compression_config", "expert_dtype"),
    *("transformers_weights", "_name_or_path"),
)


class ConversionPlan:
    """Each layer is `quantized`, `kept` as the MXFP4 that it is, `fp8`, or `skipped` for a reason.

    An FP8 layer is in `kept_fp8` if its bytes stay, and else `rounded`, as those `quantized` are. A
    skipped layer is `decoded` if it is quantized or has an adapter, and else `copied`.
    """

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        format_name: str | None = None,
        high_precision: Mapping[str, str] | None = None,
        keeps_schemes: bool = False,
    ) -> None:
        """`high_precision` gives further layers "fp8", or a reason to skip them.

        With `keeps_schemes`, a layer that is MXFP4 takes the recipe's scheme only by a pattern.
        """
        self.source, self.recipe = source, recipe
        asked = self._sort_layers(format_name, high_precision or {})
        if not (self.quantized or self.kept):
            self.refuse_as_idle()
        operations = self._operations(asked, keeps_schemes)
        static = (source.stored_mxfp4[n] for n, each in operations.items() if each.static_scale)
        used = {layer.input_scale.name for layer in static if layer.input_scale}
        self.dropped = [name for name in source.runtime_scales() if name not in used]
        self._copy_the_rest()
        self.kept_fp8 = self._fp8_to_keep(format_name, operations)
        new_fp8 = {name: layer for name, layer in self.fp8.items() if name not in self.kept_fp8}
        self.rounded = self.quantized | new_fp8
        forms = dict.fromkeys(self.fp8, FP8_BY_ROW) | self.kept_fp8
        self.output = Output(operations, self.skipped, source.checkpoint.config, format_name, forms)

    def refuse_as_idle(self) -> NoReturn:
        reasons = dict.fromkeys(self.kept, "already quantized to MXFP4") | self.skipped
        listed = "; ".join(f"{summarize(n)}: {why}" for why, n in group_by_value(reasons).items())
        raise MXFP4Error(
            f"{self.source.checkpoint.folder}: no layer is left to quantize "
            f"({listed or 'there are no 2-D weights'})"
            + "; to rewrite it as it is, give --format alone"
            * bool(self.kept)
        )

    def is_written_transposed(self, layer: FloatLayer) -> bool:
        """Of one that is `decoded`."""
        return is_conv1d_weight(layer.name, self.source.checkpoint.text_config)

    def operation(self, name: str) -> Operation:
        return Operation(FP8) if name in self.fp8 else self.output.operations[name]

    def specs(self) -> dict[str, TensorSpec]:
        specs = {name: tensor.spec for name, tensor in self.copied.items()}
        for layer in self.decoded:
            specs[f"{layer.name}.weight"] = TensorSpec(
                layer.float_dtype, layer.shape[:: -1 if self.is_written_transposed(layer) else 1]
            )
        for name, layer in (self.quantized | self.kept | self.fp8).items():
            n, k = layer.shape
            if form := self.output.fp8.get(name):
                rows, columns = form.block or (1, k)
                packed = torch.empty(n, k, dtype=torch.uint8, device="meta")
                scales = packed.new_empty(ceil_div(n, rows), ceil_div(k, columns)).float()
            else:
                packed = torch.empty(n, k // 2, dtype=torch.uint8, device="meta")
                scales = packed.new_empty(n, k // BLOCK_SIZE)
            bias = self.expert_biases.get(name)
            tensors = self.output.weight_tensors(name, packed, scales)
            tensors |= self.output.other_tensors(
                name,
                torch.empty(n, dtype=bias.dtype, device="meta") if bias else None,
                torch.ones(1) if self.operation(name).static_scale else None,
            )
            specs |= {key: TensorSpec(t.dtype, tuple(t.shape)) for key, t in tensors.items()}
        return specs

    def config(self) -> dict[str, Any]:
        config = without_quantization(self.source.checkpoint.config)
        for part in (config, text_config(config)) if any(map(is_head, self.quantized)) else ():
            part["tie_word_embeddings"] = False
        return config | {"quantization_config": self.output.config()}

    def _sort_layers(
        self, format_name: str | None, high_precision: Mapping[str, str]
    ) -> dict[str, Operation]:
        """Give each layer its kind, and return what the recipe asks of those that it chose."""
        source, checkpoint, tied = self.source, self.source.checkpoint, self.source.tied_head()
        layers = source.layers | ({tied.name: tied} if tied else {})
        reasons, is_served = self._unwritable(format_name), not checkpoint.is_diffusers
        if is_served:
            reasons |= default_reasons(layers, checkpoint.text_config.get("model_type"))
        reasons |= {name: why for name, why in high_precision.items() if why != FP8.name}
        widths = {name: layer.shape[1] for name, layer in layers.items()}
        operations, named_fp8, skipped = self.recipe.resolve(Layers(widths, reasons, is_served))

        self.kept = {name: layers[name] for name in source.packed}
        more_fp8 = (name for name in operations if high_precision.get(name) == FP8.name)
        self.fp8 = {name: layers[name] for name in (*named_fp8, *more_fp8)}
        for name in self.fp8.keys() & self.kept:
            raise MXFP4Error(f"{name} is MXFP4 already, so it would gain nothing in FP8")
        taken = self.kept | self.fp8
        self.quantized = {name: layers[name] for name in operations if name not in taken}
        floats = source.layers.keys() - taken
        self.skipped = {name: why for name, why in skipped.items() if name in floats}
        self.decoded = [layers[name] for name in self.skipped if layers[name].encoding]
        self.rewritten = [*(self.quantized | taken).values(), *self.decoded]
        return operations

    def _operations(
        self, asked: Mapping[str, Operation], keeps_schemes: bool
    ) -> dict[str, Operation]:
        """A layer that is stored as MXFP4 fixes the rotation of all that is fused with it."""
        stored_mxfp4 = self.source.stored_mxfp4
        named = NamePatterns((pattern for pattern, _ in self.recipe.scheme_for), loose=True)
        rotations = {fused_name(name): stored.rotate for name, stored in stored_mxfp4.items()}

        def operation_of(name: str) -> Operation:
            if (stored := stored_mxfp4.get(name)) is None:
                return Operation(
                    asked[name].scheme, rotations.get(fused_name(name), asked[name].rotate)
                )
            if name in asked and (named.matches(name) or not keeps_schemes):
                scheme = asked[name].scheme
            else:
                scheme = scheme_named(stored.scheme or self.recipe.scheme)
            return Operation(
                scheme, stored.rotate, bool(stored.input_scale) and scheme.scales_tokens
            )

        return {name: operation_of(name) for name in self.quantized | self.kept}

    def _fp8_to_keep(
        self, format_name: str | None, operations: Mapping[str, Operation]
    ) -> dict[str, Setting]:
        """The FP8 layers whose bytes the output can hold. Engines give a fused group one form."""
        holds_blocks = format_name == compressed_tensors.NAME or not (
            format_name
            or experts_form(self.source.checkpoint.text_config).interleaved
            or any(each.rotate or each.static_scale for each in operations.values())
        )

        def form_of(name: str) -> Setting | None:
            if not (stored := self.fp8[name].as_fp8) or not stored.is_e4m3:
                return None
            is_by_block = holds_blocks and stored.scales.block == FP8_BY_BLOCK.block
            return FP8_BY_ROW if stored.is_by_row else FP8_BY_BLOCK if is_by_block else None

        kept: dict[str, Setting] = {}
        for members in fused_groups(self.fp8).values():
            forms = {name: form_of(name) for name in members}
            shared = FP8_BY_BLOCK if set(forms.values()) == {FP8_BY_BLOCK} else FP8_BY_ROW
            kept |= {name: shared for name in members if forms[name] == shared}
        return kept

    def _unwritable(self, format_name: str | None) -> dict[str, str]:
        experts = list(filter(EXPERT_NAME.fullmatch, self.source.layers))
        is_interleaved = experts_form(self.source.checkpoint.text_config).interleaved
        if format_name == gpt_oss.NAME and is_interleaved:
            others = self.source.layers.keys() - experts
            return dict.fromkeys(others, "the format gpt-oss holds it in float")
        if format_name != compressed_tensors.NAME or not is_interleaved:
            return {}
        if any(map(EXPERT_NAME.fullmatch, self.source.packed)):
            raise MXFP4Error(f"{self.source.checkpoint.folder}: {QUARK_ONLY}")
        return dict.fromkeys(experts, QUARK_ONLY)

    def _copy_the_rest(self) -> None:
        layers = self.source.layers
        rewritten = [layer for layer in self.rewritten if layer.name in layers]
        replaced = {name for layer in rewritten for name in layer.tensor_names}
        replaced.update(
            self.dropped,
            self.source.rotation_tensors(),
            *(layer.tensor_names for layer in self.source.stored_mxfp4.values()),
        )
        # A dense layer's bias stays as it is. An expert's may be cut from a stack, or go into one.
        biases = {layer.name: layer.bias for layer in rewritten if layer.bias}
        self.expert_biases = {
            n: bias
            for n, bias in biases.items()
            if EXPERT_NAME.fullmatch(n) or bias.name != f"{n}.bias"
        }
        replaced -= {f"{name}.bias" for name in biases.keys() - self.expert_biases}
        tensors = self.source.checkpoint.tensors
        self.copied = {name: tensor for name, tensor in tensors.items() if name not in replaced}
        for layer in self.decoded:
            if layer.name in self.expert_biases:
                self.copied[f"{layer.name}.bias"] = self.expert_biases.pop(layer.name)

        known = {layer.stored.name for layer in layers.values()}
        for name, tensor in self.copied.items():
            if len(tensor.shape) == 3 and name not in known and (block := block_of_stack(name)):
                self.skipped |= dict.fromkeys((name.rpartition(".")[0], block), UNKNOWN_EXPERTS)


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _STALE_KEYS}
    return {key: without_quantization(v) if isinstance(v, dict) else v for key, v in kept.items()}
