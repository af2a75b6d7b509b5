"""What becomes of each tensor of a source. Making a plan reads only headers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import DEFAULT_SCHEME, Operation
from mxfp4_linear.weights.checkpoints.checkpoint import text_config
from mxfp4_linear.weights.checkpoints.dialects import quark
from mxfp4_linear.weights.checkpoints.float_layer import FloatLayer
from mxfp4_linear.weights.checkpoints.output import Output
from mxfp4_linear.weights.checkpoints.source import Source
from mxfp4_linear.weights.checkpoints.tensor_files import TensorSpec
from mxfp4_linear.weights.models.architectures import EXPERT_NAME, experts_form, fused_name
from mxfp4_linear.weights.models.names import group_by_value, summarize
from mxfp4_linear.weights.models.selection import (
    choose_schemes,
    choose_skipped,
    ignored_layers,
    is_head,
    skip_whole_groups,
)

UNKNOWN_EXPERTS = "experts stacked in a form that engines do not load as MXFP4"
QUARK_ONLY = "engines load these experts as MXFP4 only with --format quark"
# They describe the source's quantization, and name its weight file and where it lay.
_STALE_KEYS = (
    *("quantization_config", "compression_config", "expert_dtype"),
    *("transformers_weights", "_name_or_path"),
)


class Choices(NamedTuple):
    scheme: str = DEFAULT_SCHEME
    dialect: str | None = None
    rotate: bool = False
    ignore: Sequence[str] = ()
    scheme_for: Sequence[tuple[str, str]] = ()  # patterns, each with a scheme


class Plan:
    """Each layer is `quantized`, `kept` as the MXFP4 that it is, or `skipped` for a reason.

    A skipped layer is `decoded` to bfloat16 if the source has it quantized, and else `copied`.
    """

    def __init__(
        self, source: Source, choices: Choices, spared: Mapping[str, str] | None = None
    ) -> None:
        """`spared` has further layers to skip, with reasons."""
        self.source, self.choices = source, choices
        self.kept = {name: source.layers[name] for name in source.packed}
        left_alone = self._choose_skipped(spared or {})
        chosen = {name: layer for name, layer in source.layers.items() if name not in left_alone}
        heads = self._heads()
        schemes = choose_schemes(chosen, heads, choices.scheme_for)
        chosen |= {name: layer for name, layer in heads.items() if name in schemes}
        self.quantized = {name: layer for name, layer in chosen.items() if name not in self.kept}
        self.skipped = {
            name: why
            for name, why in left_alone.items()
            if not (name in chosen or name in self.kept)
        }
        if not self.quantized:
            raise MXFP4Error(f"{source.checkpoint.folder}: {self._why_nothing_is_quantized()}")
        self.decoded = [source.layers[n] for n in self.skipped if source.layers[n].encoding]
        self.dropped = source.runtime_scales()
        self._copy_the_rest()
        # A layer that is left alone as MXFP4 also keeps its scheme.
        for name in self.kept.keys() - chosen.keys():
            schemes[name] = source.packed[name].scheme or choices.scheme
        operations = self._operations(schemes)
        self.output = Output(operations, self.skipped, source.checkpoint.config, choices.dialect)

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

    def _choose_skipped(self, spared: Mapping[str, str]) -> dict[str, str]:
        widths = {name: layer.shape[1] for name, layer in self.source.layers.items()}
        model_type = self.source.checkpoint.text_config.get("model_type")
        skipped = choose_skipped(widths, self.choices.ignore, model_type) | dict(spared)
        is_interleaved = experts_form(self.source.checkpoint.text_config).interleaved
        if is_interleaved and self.choices.dialect not in (None, quark.NAME):
            if any(map(EXPERT_NAME.fullmatch, self.kept)):
                raise MXFP4Error(f"{self.source.checkpoint.folder}: {QUARK_ONLY}")
            skipped = dict.fromkeys(filter(EXPERT_NAME.fullmatch, widths), QUARK_ONLY) | skipped
        return skip_whole_groups(widths, skipped)

    def _operations(self, schemes: Mapping[str, str]) -> dict[str, Operation]:
        unrotated = set(map(fused_name, self.kept))
        return {
            name: Operation.named(
                schemes.get(name, self.choices.scheme),
                self.choices.rotate and can_rotate(name) and fused_name(name) not in unrotated,
            )
            for name in (*self.quantized, *self.kept)
        }

    def _heads(self) -> dict[str, FloatLayer]:
        """The output heads that a pattern may opt in."""
        layers, tied = self.source.layers, self.source.tied_head()
        heads = [tied] if tied else [layers[name] for name in layers if is_head(name)]
        ignored = ignored_layers([*layers, *(head.name for head in heads)], self.choices.ignore)
        return {h.name: h for h in heads if h.shape[1] % BLOCK_SIZE == 0 and h.name not in ignored}

    def _copy_the_rest(self) -> None:
        layers = self.source.layers
        rewritten = [
            layer for name, layer in (self.quantized | self.kept).items() if name in layers
        ]
        rewritten += self.decoded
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
            is_experts = len(tensor.shape) == 3 and ("expert" in name or "moe" in name)
            if is_experts and name not in known:
                owner = name.rpartition(".")[0]
                self.skipped[owner] = UNKNOWN_EXPERTS
                if "experts" not in owner.split("."):  # engines name the block so all the same
                    self.skipped[f"{owner.rpartition('.')[0]}.experts"] = UNKNOWN_EXPERTS

    def _why_nothing_is_quantized(self) -> str:
        reasons = dict.fromkeys(self.kept, "already quantized to MXFP4") | self.skipped
        listed = "; ".join(f"{summarize(n)}: {why}" for why, n in group_by_value(reasons).items())
        return f"no layer is left to quantize ({listed or 'there are no 2-D weights'})"


def can_rotate(layer: str) -> bool:
    """Stock engines rotate the inputs of neither experts nor the output head."""
    return not (EXPERT_NAME.fullmatch(layer) or is_head(layer))
