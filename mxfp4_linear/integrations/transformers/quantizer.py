"""`MXFP4Config`, and the quantizer that Transformers runs for it. Importing this registers both."""

import copy
import importlib.util
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    register_quantization_config,
    register_quantizer,
)
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations.recipe import Calibration, Recipe
from mxfp4_linear.integrations.transformers.filling import FromFloat, FromQuantized
from mxfp4_linear.integrations.transformers.skeleton import Skeleton
from mxfp4_linear.operation import DEFAULT_SCHEME, SCHEMES, checked_scheme
from mxfp4_linear.weights.checkpoints.checkpoint import Checkpoint
from mxfp4_linear.weights.checkpoints.dialects import (
    auto_round,
    compressed_tensors,
    quark,
    read_quantization,
    torchao,
)
from mxfp4_linear.weights.checkpoints.stored import QuantizedCheckpoint
from mxfp4_linear.weights.models.names import NamePatterns

METHOD = "mxfp4_linear"
_PACKAGE_OF_DIALECT = {
    quark.NAME: "quark",
    compressed_tensors.NAME: "compressed_tensors",
    torchao.NAME: "torchao",
    auto_round.NAME: "auto_round",
}


class Filling(Protocol):
    def fill(self) -> None: ...


@register_quantization_config(METHOD)
class MXFP4Config(QuantizationConfigMixin):
    """Pass as `from_pretrained(..., quantization_config=...)` to quantize while loading.

    It leaves alone the layers that `mxfp4-linear convert` does, and any that `ignore` matches.
    The other arguments are those of `quantize_model`.
    """

    scheme_for: Mapping[str, str] = {}
    _calibration: Calibration | None = None

    def __init__(
        self,
        scheme: str = DEFAULT_SCHEME,
        ignore: Iterable[str] = (),
        *,
        rotate: bool = False,
        scheme_for: Mapping[str, str] | None = None,
        calibrate: bool = False,
        calibration: Any = None,
        calibration_tokens: int | None = None,
        seed: int = 0,
        tokenizer: Any = None,
        smooth: bool = False,
    ) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.scheme = checked_scheme(scheme)
        self.ignore = list(NamePatterns(ignore).patterns)
        self.rotate = rotate
        if scheme_for:
            self.scheme_for = Recipe.of(scheme, rotate, scheme_for).scheme_for
        if asked := Calibration.asked(
            calibrate, calibration, calibration_tokens, seed, tokenizer, smooth
        ):
            self._calibration = asked

    def to_dict(self) -> dict[str, Any]:
        """Without the calibration, whose text and tokenizer have no place in a config file."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k != "_calibration"})

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if "global_quant_config" in config_dict:  # a checkpoint in our own format
            return StoredConfig(config_dict)
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, return_unused_kwargs, **kwargs)

    def vacate(self, skeleton: Skeleton, checkpoint: Checkpoint | None) -> Filling:
        recipe = Recipe.of(self.scheme, self.rotate, self.scheme_for, self._calibration)
        return FromFloat(skeleton, checkpoint, recipe, self.ignore)


class StoredConfig(MXFP4Config):
    """The config of a checkpoint that is already quantized, kept in the words of its dialect."""

    def __init__(self, stored: dict[str, Any]) -> None:
        quantization = read_quantization(stored)
        scheme = next((name for name in SCHEMES if name in quantization.schemes), DEFAULT_SCHEME)
        super().__init__(scheme, rotate=quantization.rotation is not None)
        self.stored = stored

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)

    def vacate(self, skeleton: Skeleton, checkpoint: Checkpoint | None) -> Filling:
        if checkpoint is None:
            raise MXFP4Error("MXFP4 checkpoints load from safetensors files only")
        checkpoint.config["quantization_config"] = self.stored
        return FromQuantized(skeleton, QuantizedCheckpoint.require(checkpoint))


@register_quantizer(METHOD)
class MXFP4Quantizer(HfQuantizer):
    quantization_config: MXFP4Config
    state: dict[str, Any] | None = None  # what `save_pretrained` is about to write

    def __init__(self, quantization_config: MXFP4Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        # What is left for Transformers to load is plain floats, which it should cast as usual.
        self.pre_quantized = False

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise MXFP4Error(
                "MXFP4 layers cannot be offloaded; give a device_map of GPUs alone, or 'cpu'"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]
        checkpoint = None
        if files and all(file.suffix == ".safetensors" for file in files):
            config = model.config.to_dict() | {"quantization_config": None}
            checkpoint = Checkpoint.from_files(files, config)
        self._skeleton = Skeleton(model)
        self._filling = self.quantization_config.vacate(self._skeleton, checkpoint)
        self._skeleton.finish_vacating()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if (getattr(model, "_tp_size", None) or 1) > 1:
            raise MXFP4Error(
                "Transformers' tensor parallelism cannot cut MXFP4 layers; "
                "use device_map='auto', or serve the model with vLLM or SGLang"
            )
        self._skeleton.finish_loading()
        self._filling.fill()
        del self._skeleton, self._filling
        # The flag would forbid .half() and .float(), which these layers take like any other.
        del model.is_quantized

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        return self.state, {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _stand_in_for(dialect: str, has_loader: bool) -> None:
    """Let `from_pretrained` read a dialect's MXFP4 checkpoints, and leave it its other kinds.

    Where the dialect's own package is installed, its loader works and is not ours to replace,
    except that it loads a rotated checkpoint without rotating.
    """
    stock: Any = AUTO_QUANTIZATION_CONFIG_MAPPING[dialect]

    class Reader(stock):
        @classmethod
        def from_dict(cls, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
            with suppress(MXFP4Error):
                quantization = read_quantization(config_dict)
                if quantization.schemes and (quantization.rotation or not has_loader):
                    return StoredConfig(config_dict)
            return stock.from_dict(config_dict, *args, **kwargs)

    AUTO_QUANTIZATION_CONFIG_MAPPING[dialect] = Reader


for _dialect, _package in _PACKAGE_OF_DIALECT.items():
    _stand_in_for(_dialect, has_loader=importlib.util.find_spec(_package) is not None)
