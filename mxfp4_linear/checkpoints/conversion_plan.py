"""What becomes of each tensor of a source. Making a plan reads only headers."""

from collections.abc import Mapping
from typing import Any

import torch

from mxfp4_linear.checkpoints.files.checkpoint import text_config
from mxfp4_linear.checkpoints.files.tensor_files import TensorSpec
from mxfp4_linear.checkpoints.formats import quark
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.checkpoints.writer import Output
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import Operation
from mxfp4_linear.recipe.architectures import EXPERT_NAME, block_of_stack, experts_form, fused_name
from mxfp4_linear.recipe.names import group_by_value, summarize
from mxfp4_linear.recipe.recipe import Layers, Recipe
from mxfp4_linear.recipe.selection import default_reasons, is_head

UNKNOWN_EXPERTS = "experts stacked in a form that engines do not load as MXFP4"
QUARK_ONLY = "engines load these experts as MXFP4 only with --format quark"
# They describe the source's quantization, and name its weight file and where it lay.
_STALE_KEYS = (
    *("quantization_config", "compression_config", "expert_dtype"),
    *("transformers_weights", "_name_or_path"),
)


class ConversionPlan:
    """Each layer is `quantized`, `kept` as the MXFP4 that it is, or `skipped` for a reason.

    A skipped layer is `decoded` to bfloat16 if the source has it quantized, and else `copied`.
    """

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        format_name: str | None = None,
        high_precision: Mapping[str, str] | None = None,
    ) -> None:
        """`high_precision` has further layers to skip, with reasons."""
        self.source, self.recipe = source, recipe
        self.kept = {name: source.layers[name] for name in source.packed}
        tied = source.tied_head()
        layers = source.layers | ({tied.name: tied} if tied else {})
        reasons = default_reasons(layers, source.checkpoint.text_config.get("model_type"))
        reasons = self._unwritable(format_name) | reasons | dict(high_precision or {})
        widths = {name: layer.shape[1] for name, layer in layers.items()}
        operations, skipped = recipe.resolve(Layers(widths, reasons))
        self.quantized = {name: layers[name] for name in operations if name not in self.kept}
        floats = source.layers.keys() - self.kept
        self.skipped = {name: why for name, why in skipped.items() if name in floats}
        if not self.quantized:
            raise MXFP4Error(f"{source.checkpoint.folder}: {self._why_nothing_is_quantized()}")
        self.decoded = [source.layers[n] for n in self.skipped if source.layers[n].encoding]
        self.rewritten = [*self.quantized.values(), *self.kept.values(), *self.decoded]
        self.dropped = source.runtime_scales()
        self._copy_the_rest()
        # Kept bytes cannot be rotated. A layer that is left alone as MXFP4 also keeps its scheme.
        for name in self.kept.keys() - operations:
            operations[name] = Operation.named(source.packed[name].scheme or recipe.scheme)
        unrotated = set(map(fused_name, self.kept))
        operations = {
            name: Operation(operations[name].scheme)
            if fused_name(name) in unrotated
            else operations[name]
            for name in (*self.quantized, *self.kept)
        }
        self.output = Output(operations, self.skipped, source.checkpoint.config, format_name)

    def operation(self, name: str) -> Operation:
        return self.output.operations[name]

    def specs(self) -> dict[str, TensorSpec]:
        specs = {name: tensor.spec for name, tensor in self.copied.items()}
        for layer in self.decoded:
            specs[f"{layer.name}.weight"] = TensorSpec(torch.bfloat16, layer.shape)
        for name, layer in (self.quantized | self.kept).items():
            n, k = layer.shape
            packed = torch.empty(n, k // 2, dtype=torch.uint8, device="meta")
            scales = torch.empty(n, k // BLOCK_SIZE, dtype=torch.uint8, device="meta")
            bias = self.expert_biases.get(name)
            tensors = self.output.weight_tensors(name, packed, scales)
            tensors |= self.output.other_tensors(
                name, torch.empty(n, dtype=bias.dtype, device="meta") if bias else None
            )
            specs |= {key: TensorSpec(t.dtype, tuple(t.shape)) for key, t in tensors.items()}
        return specs

    def config(self) -> dict[str, Any]:
        unties = any(map(is_head, self.quantized))

        def cleaned(config: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in config.items() if key not in _STALE_KEYS}
            return {key: cleaned(v) if isinstance(v, dict) else v for key, v in kept.items()}

        config = cleaned(self.source.checkpoint.config)
        for part in (config, text_config(config)) if unties else ():
            part["tie_word_embeddings"] = False
        return config | {"quantization_config": self.output.config()}

    def _unwritable(self, format_name: str | None) -> dict[str, str]:
        is_interleaved = experts_form(self.source.checkpoint.text_config).interleaved
        if not is_interleaved or format_name in (None, quark.NAME):
            return {}
        if any(map(EXPERT_NAME.fullmatch, self.kept)):
            raise MXFP4Error(f"{self.source.checkpoint.folder}: {QUARK_ONLY}")
        return dict.fromkeys(filter(EXPERT_NAME.fullmatch, self.source.layers), QUARK_ONLY)

    def _copy_the_rest(self) -> None:
        layers = self.source.layers
        rewritten = [layer for layer in self.rewritten if layer.name in layers]
        replaced = {name for layer in rewritten for name in layer.tensor_names}
        replaced.update(
            self.dropped, *(layer.tensor_names for layer in self.source.packed.values())
        )
        # A bias that is a tensor of its own stays as it is, and one cut from a stack is rewritten.
        biases = {layer.name: layer.bias for layer in rewritten if layer.bias}
        self.expert_biases = {n: bias for n, bias in biases.items() if bias.name != f"{n}.bias"}
        replaced -= {f"{name}.bias" for name in biases}
        tensors = self.source.checkpoint.tensors
        self.copied = {name: tensor for name, tensor in tensors.items() if name not in replaced}
        for layer in self.decoded:
            if layer.name in self.expert_biases:
                self.copied[f"{layer.name}.bias"] = self.expert_biases.pop(layer.name)

        known = {layer.stored.name for layer in layers.values()}
        for name, tensor in self.copied.items():
            if len(tensor.shape) == 3 and name not in known and (block := block_of_stack(name)):
                self.skipped |= dict.fromkeys((name.rpartition(".")[0], block), UNKNOWN_EXPERTS)

    def _why_nothing_is_quantized(self) -> str:
        reasons = dict.fromkeys(self.kept, "already quantized to MXFP4") | self.skipped
        listed = "; ".join(f"{summarize(n)}: {why}" for why, n in group_by_value(reasons).items())
        return f"no layer is left to quantize ({listed or 'there are no 2-D weights'})"
