"""Who gets each of an engine's layers. These come before the engine's config among base classes."""

from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar, Self

import torch

from mxfp4_linear.checkpoints.formats.description import BY_TOKEN_NOTE
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE, FLOAT_DTYPES
from mxfp4_linear.integrations.serving import METHOD_NAME, EngineLogger, load_check
from mxfp4_linear.integrations.serving.block import ExpertsBlock
from mxfp4_linear.integrations.serving.census import Census
from mxfp4_linear.integrations.serving.experts import ServedExperts
from mxfp4_linear.integrations.serving.load_check import Watched
from mxfp4_linear.integrations.serving.rotation import InputRotation
from mxfp4_linear.integrations.serving.settings import (
    EXPERTS_VARIABLE,
    LayerFormat,
    asked_owner_of_experts,
    asked_scheme,
    quantizes_online,
    scheme_to_run,
    warn_of_departure,
)
from mxfp4_linear.operation import DEFAULT_SCHEME, W4A4, W4A8, W4A16, Scheme, scheme_named
from mxfp4_linear.recipe.architectures import FLOAT_STACKS, NUMBERED_PROJECTIONS, is_conv1d_weight

# Stands for a layer where an engine matches a config's patterns with its class.
ANY_LINEAR = torch.nn.Linear(1, 1, device="meta")


class Kind(Enum):
    LINEAR = "dense layers"
    HEAD = "output head"
    EXPERTS = "blocks of experts"


class Adapter:
    """What each engine answers in its own way."""

    logger: ClassVar[EngineLogger]
    kinds: ClassVar[Mapping[type, Kind]]

    def loads_dummy_weights(self) -> bool:
        raise NotImplementedError

    def type_of_model(self) -> str:
        raise NotImplementedError

    def is_unquantized(self, method: Any) -> bool:
        raise NotImplementedError

    def runs_our_kernels(self, layer: Any, method: Any) -> bool:
        raise NotImplementedError

    def linear_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        raise NotImplementedError

    def rotation_switch(self, layer: Any, method: Any) -> Callable[[], None]:
        """Return a function that makes one of our dense layers rotate, until it is packed."""
        raise NotImplementedError

    def experts_block(self, layer: Any, prefix: str) -> ExpertsBlock:
        raise NotImplementedError

    def experts_method(self, layer: Any, prefix: str, stored: LayerFormat) -> Any:
        raise NotImplementedError


class ServedConfig(Adapter):
    # The schemes, without or with an input scale, in which the engine hands experts to aiter.
    aiter_experts: ClassVar[Collection[tuple[Scheme, bool]]] = ()
    stores_scales: ClassVar[bool] = True

    def stated_format(self, layer: Any, prefix: str, kind: Kind) -> LayerFormat | None:
        """None means that the layer is not MXFP4."""
        raise NotImplementedError

    def our_method(self, layer: Any, prefix: str, kind: Kind, chosen: LayerFormat) -> Any:
        make = self.experts_method if kind is Kind.EXPERTS else self.linear_method
        return make(layer, prefix, chosen)

    def engine_method(self, layer: Any, prefix: str, kind: Kind | None) -> Any:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def selects_aiter(self, layer: Any, stated: LayerFormat) -> bool:
        """Whether aiter has a kernel for these very experts, whose format it reads."""
        return True

    def watch(self, method: Any, watched: Watched) -> None:
        load_check.watch(method, watched)

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        kind = next((kind for cls, kind in self.kinds.items() if isinstance(layer, cls)), None)
        if kind is None:
            return self.engine_method(layer, prefix, kind)
        method = self._take(layer, prefix, kind) or self.engine_method(layer, prefix, kind)
        block = self.experts_block(layer, prefix) if kind is Kind.EXPERTS else None
        if kind is not Kind.HEAD:
            size = block.weight_count if block else layer.input_size * layer.output_size
            self._census.add(prefix, kind.value, size, self.runs_our_kernels(layer, method), method)
        if method is None or self.is_unquantized(method) or self.loads_dummy_weights():
            return method
        if block is None or block.share:
            has_halves = block is not None and block.has_halves
            self.watch(method, Watched(prefix, bool(block), has_halves, self.stores_scales))
        return method

    def leave_experts(self, name: str, why: str) -> None:
        """Say why the engine keeps them, which is an error if the user insists on ours."""
        if asked_owner_of_experts() == "ours":
            raise MXFP4Error(f"{name}: {EXPERTS_VARIABLE}=ours cannot be met: {why}")
        self.logger.warning_once(f"{METHOD_NAME} leaves the experts to the engine: {why}")

    @cached_property
    def _census(self) -> Census:
        return Census(self.logger)

    def _take(self, layer: Any, prefix: str, kind: Kind) -> Any:
        stated = self.stated_format(layer, prefix, kind)
        if stated is None:
            return None
        chosen = stated._replace(scheme=scheme_to_run(stated.scheme, self.logger))
        if self.loads_dummy_weights():  # a random input scale may be negative
            chosen = chosen._replace(has_input_scale=False)
        if kind is Kind.EXPERTS and (why := self._why_experts_stay(layer, prefix, stated, chosen)):
            self.leave_experts(prefix, why)
            return None
        return self.our_method(layer, prefix, kind, chosen)

    def _why_experts_stay(
        self, layer: Any, prefix: str, stated: LayerFormat, chosen: LayerFormat
    ) -> str | None:
        block, owner = self.experts_block(layer, prefix), asked_owner_of_experts()
        if owner == "engine":
            return f"{EXPERTS_VARIABLE} asks for that"
        if obstacle := block.obstacle_for(stated):
            return obstacle
        is_native = (stated.scheme, stated.has_input_scale) in self.aiter_experts
        is_native = is_native and chosen.scheme is stated.scheme and not stated.rotate
        if block.has_aiter and is_native and not owner and self.selects_aiter(layer, stated):
            if ServedExperts(block, chosen, name="", bias_name="").beat_the_engines():
                self.logger.info_once(f"{METHOD_NAME} runs the experts: `tune` found ours faster")
                return None
            return f"it has aiter's kernels for them; {EXPERTS_VARIABLE}=ours takes them over"
        return None


class CheckpointConfig(ServedConfig):
    """For a format that lists layers. The engine matches the names, which it may have changed."""

    rotation: InputRotation
    packed_modules_mapping: dict[str, list[str]]

    def excludes(self, name: str) -> bool:
        raise NotImplementedError

    def format_by_name(self, name: str) -> LayerFormat | None:
        """Read the entry for a linear layer of this name, which is not excluded."""
        raise NotImplementedError

    def names(self, name: str) -> bool:
        """Whether that entry is more than the rule for all linear layers."""
        raise NotImplementedError

    def stated_format(self, layer: Any, prefix: str, kind: Kind) -> LayerFormat | None:
        name = prefix or "lm_head" * (kind is Kind.HEAD)  # some models give a layer no name
        if kind is Kind.EXPERTS:
            if self.rotation and self.experts_block(layer, prefix).has_shared_expert:
                raise MXFP4Error(
                    f"{prefix}: the engine would load the shared expert as a routed one, and lose "
                    "its rotation; turn its fusion of shared experts off"
                )
            stated = None if self._has_float_experts(prefix) else self._experts_format(prefix)
            return stated and stated._replace(rotate=self.rotation.rotates_experts(prefix))
        if self.excludes(name) or (kind is Kind.HEAD and not self.names(name)):
            return None
        stated = self.format_by_name(name)
        fusions = self.packed_modules_mapping
        return stated and stated._replace(rotate=self.rotation.rotates(name, fusions))

    def engine_method(self, layer: Any, prefix: str, kind: Kind | None) -> Any:
        if kind is Kind.LINEAR:
            self.rotation.refuse_on_linear(prefix, self.packed_modules_mapping)
            is_transposed = is_conv1d_weight(prefix, {"model_type": self.type_of_model()})
            if is_transposed and not self.excludes(prefix):  # a square one would load
                raise MXFP4Error(
                    f"{prefix}: the engine would transpose this layer's quantized weight; "
                    "convert the model with it in MXFP4 or in float"
                )
        elif kind is Kind.HEAD:
            self.rotation.refuse_on_head(prefix)
        elif kind is Kind.EXPERTS:
            self.rotation.refuse_on_experts(prefix)
            if self._has_float_experts(prefix):
                return None
        method = super().engine_method(layer, prefix, kind)
        name = prefix or "lm_head"
        if method is None and kind is Kind.HEAD and self.names(name) and not self.excludes(name):
            return self._dense_method_for(layer, name)
        return method

    def our_method(self, layer: Any, prefix: str, kind: Kind, chosen: LayerFormat) -> Any:
        method = super().our_method(layer, prefix, kind, chosen)
        if kind is Kind.EXPERTS and chosen.rotate:
            self.rotation.expect_matrices(layer, prefix, ("w13_", "w2_"), lambda: None)
        elif kind is not Kind.EXPERTS and self.rotation:
            # A model may rename layers only as it loads them, so that the config's list misses
            # them. The matrix comes by the same way as the weight.
            self.rotation.expect_matrices(layer, prefix, [""], self.rotation_switch(layer, method))
        return method

    def _dense_method_for(self, head: Any, name: str) -> Any:
        """The engines' Quark configs never quantize a head, so its FP8 would be read unscaled."""
        linear: Any = next(cls for cls, kind in self.kinds.items() if kind is Kind.LINEAR)
        stand_in = linear.__new__(linear)
        torch.nn.Module.__init__(stand_in)
        method = super().engine_method(stand_in, name, Kind.LINEAR)
        head.scheme = getattr(stand_in, "scheme", None)
        return method

    def _has_float_experts(self, prefix: str) -> bool:
        """A config may also exclude them by the name of the stack in which they are stored."""
        stacks = (
            prefix.removesuffix(each.experts) + each.gate_up.removesuffix(".weight")
            for each in FLOAT_STACKS
            if prefix.endswith(each.experts)
        )
        return any(map(self.excludes, (prefix, f"{prefix}.0.down_proj", *stacks)))

    def _experts_format(self, prefix: str) -> LayerFormat | None:
        names = [f"{prefix}.0.{part}" for part in NUMBERED_PROJECTIONS.values()]
        formats = set(map(self.format_by_name, names if any(map(self.names, names)) else [prefix]))
        if len(formats) > 1:
            raise MXFP4Error(
                f"{prefix}: the checkpoint gives an expert's projections different precisions, "
                "but the engine runs them as one layer; give them all the same"
            )
        return formats.pop()


class GptOssConfig(ServedConfig):
    """For gpt-oss's own format, in which the experts are MXFP4 and all else is float."""

    aiter_experts = ((W4A16, False),)

    def stated_format(self, layer: Any, prefix: str, kind: Kind) -> LayerFormat | None:
        return LayerFormat(W4A16, "weight") if kind is Kind.EXPERTS else None


class LabsConfig(ServedConfig):
    """For releases such as DeepSeek-V4, whose experts are MXFP4. The engine runs the FP8 rest."""

    aiter_experts = ((W4A8, False),)

    def are_mxfp4(self, experts: str) -> bool:
        raise NotImplementedError

    def stated_format(self, layer: Any, prefix: str, kind: Kind) -> LayerFormat | None:
        is_ours = kind is Kind.EXPERTS and self.are_mxfp4(prefix)
        return LayerFormat(W4A8, "weight") if is_ours else None

    def our_method(self, layer: Any, prefix: str, kind: Kind, chosen: LayerFormat) -> Any:
        if chosen.scheme is W4A8:
            warn_of_departure(BY_TOKEN_NOTE, self.logger)
        return super().our_method(layer, prefix, kind, chosen)


class FloatConfig(ServedConfig):
    """For an unquantized checkpoint, which is quantized as it loads."""

    aiter_experts = ((W4A4, False),)
    stores_scales = False

    def __init__(self) -> None:
        super().__init__()
        self.scheme = asked_scheme() or scheme_named(DEFAULT_SCHEME)

    def stated_format(self, layer: Any, prefix: str, kind: Kind) -> LayerFormat | None:
        if kind is Kind.HEAD:
            return None
        k = layer.input_size if kind is Kind.LINEAR else BLOCK_SIZE
        return LayerFormat(self.scheme, None) if quantizes_online(prefix, k, self.logger) else None

    def get_name(self) -> str:
        return METHOD_NAME

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()
