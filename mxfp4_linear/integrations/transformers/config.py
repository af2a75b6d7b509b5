"""`MXFP4Config`. Importing this lets `from_pretrained` read MXFP4 checkpoints too."""

import copy
import importlib.util
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    register_quantization_config,
)

from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.formats import (
    auto_round,
    compressed_tensors,
    own,
    quark,
    read_quantization,
    torchao,
)
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model.loader.filling import defer_floats
from mxfp4_linear.model.loader.quantizer import LoadingConfig, StoredConfig
from mxfp4_linear.model.loader.rearranging import Placed, RearrangedError, Rows
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.model.scan import scan
from mxfp4_linear.model.swap import swap_layers
from mxfp4_linear.operation import DEFAULT_SCHEME
from mxfp4_linear.quantization import CalibrationOptions
from mxfp4_linear.recipe.recipe import Recipe

_PACKAGE_OF_FORMAT = {
    quark.NAME: "quark",
    compressed_tensors.NAME: "compressed_tensors",
    torchao.NAME: "torchao",
    auto_round.NAME: "auto_round",
}


@register_quantization_config(own.NAME)
class MXFP4Config(LoadingConfig):
    """Pass as `from_pretrained(..., quantization_config=...)` to quantize while loading.

    Its arguments are those of `quantize_model`.
    """

    scheme_for: Mapping[str, str] = {}
    _calibration: CalibrationOptions | None = None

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
        super().__init__()
        recipe = Recipe.of(scheme, ignore, scheme_for, rotate)
        self.scheme, self.ignore, self.rotate = recipe.scheme, list(recipe.ignore), rotate
        self.scheme_for = dict(recipe.scheme_for)
        options = CalibrationOptions(calibration, calibration_tokens, seed, tokenizer, smooth)
        self._calibration = options.if_asked(calibrate)

    def to_dict(self) -> dict[str, Any]:
        """Without the calibration, whose text and tokenizer have no place in a config file."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k != "_calibration"})

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if "global_quant_config" in config_dict:  # a checkpoint in our own format
            return StoredConfig(config_dict)
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, return_unused_kwargs, **kwargs)

    @property
    def recipe(self) -> Recipe:
        return Recipe.of(self.scheme, self.ignore, self.scheme_for, self.rotate)

    @property
    def is_calibrated(self) -> bool:
        return self._calibration is not None

    def defer_layers(self, skeleton: Skeleton, checkpoint: Checkpoint | None) -> None:
        """Layers that `checkpoint` does not hold as they are load in float and are swapped then."""
        model, calibration = skeleton.model, self._calibration
        mxfp4, fp8, _ = self.recipe.resolve(scan(model))
        operations, layers = mxfp4 | fp8, {}
        # Calibration runs the whole float model.
        for layer in Source(checkpoint).layers.values() if checkpoint and not calibration else ():
            with suppress(RearrangedError):
                if (path := skeleton.path_of(layer.name)) and path in operations:
                    layers[path] = Placed(Rows((layer.name,)), [layer])
        defer_floats(skeleton, layers, operations)
        rest = {path: operation for path, operation in operations.items() if path not in layers}
        skeleton.afterwards.append(
            lambda: swap_layers(model, rest, calibration.fit(model, mxfp4) if calibration else None)
        )


def _stand_in_for(format_name: str, has_loader: bool) -> None:
    """Let `from_pretrained` read a format's MXFP4 checkpoints, and leave it its other kinds.

    Where the format's own package is installed, its loader works and is not ours to replace,
    except that it loads a rotated checkpoint without rotating.
    """
    stock: Any = AUTO_QUANTIZATION_CONFIG_MAPPING[format_name]

    class Reader(stock):
        @classmethod
        def from_dict(cls, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
            with suppress(MXFP4Error):
                quantization = read_quantization(config_dict)
                if quantization.schemes and (quantization.rotation or not has_loader):
                    return StoredConfig(config_dict)
            return stock.from_dict(config_dict, *args, **kwargs)

    AUTO_QUANTIZATION_CONFIG_MAPPING[format_name] = Reader


for _format, _package in _PACKAGE_OF_FORMAT.items():
    _stand_in_for(_format, has_loader=importlib.util.find_spec(_package) is not None)
