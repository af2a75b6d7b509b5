"""Lets a diffusers model with MXFP4 layers save itself, and `from_pretrained` read or make one."""

import copy
import enum
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from mxfp4_linear.checkpoints.files.update import staged_update
from mxfp4_linear.checkpoints.float_layer import check_finite
from mxfp4_linear.checkpoints.formats import diffusers as diffusers_format
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import quantize
from mxfp4_linear.model.linears import quantized_layers
from mxfp4_linear.model.restore import restore_float_layers
from mxfp4_linear.model.scan import scan
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.operation import Operation

_WEIGHT_FILE = re.compile(r"diffusion_pytorch_model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class _Method(enum.StrEnum):
    MXFP4_LINEAR = enum.auto()


class StoredConfig(QuantizationConfigMixin):
    """Lists the layers by scheme, and those that are rotated."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.quant_method: Any = _Method.MXFP4_LINEAR
        self.stored = stored

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> "StoredConfig":
        return cls(dict(config_dict))

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)

    to_diff_dict = to_dict


class Quantizer(DiffusersQuantizer):
    quantization_config: Any
    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """diffusers loads tensor by tensor, so a layer's state gathers in a module of buffers."""
        self._to_quantize: dict[str, Operation] = {}
        if not isinstance(config := self.quantization_config, StoredConfig):  # an MXFP4Config
            if config.is_calibrated:
                raise MXFP4Error("a diffusers model takes no calibration")
            mxfp4, fp8, _ = config.recipe.resolve(scan(model), splits_groups=True)
            self._to_quantize = mxfp4 | fp8
            self.quantization_config = StoredConfig(diffusers_format.describe(self._to_quantize))
        self._layers = _empty_layers(model, self.quantization_config.stored)
        for path, layer in self._layers.items():
            holder = nn.Module()
            for key, tensor in layer.state_dict().items():
                holder.register_buffer(key, tensor)
            if path in self._to_quantize:  # diffusers checks the shape of what it reads
                holder.register_buffer("weight", model.get_submodule(path).weight.detach())
            model.set_submodule(path, holder)

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        return [key for key in missing_keys if key.rpartition(".")[0] not in self._to_quantize]

    def check_if_quantized_param(  # type: ignore[override]
        self, model: Any, values: Tensor, name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return name.removesuffix(".weight") in self._to_quantize

    def create_quantized_param(  # type: ignore[override]
        self, model: Any, values: Tensor, name: str, device: Any, *args: Any, **kwargs: Any
    ) -> None:
        path = name.removesuffix(".weight")
        rotate = self._to_quantize[path].rotate
        with naming(name):
            codes = quantize(check_finite(values.to(device)), rotate=rotate)
        for key, tensor in MXFP4Linear.from_packed(*codes, rotate=rotate).state_dict().items():
            model.get_submodule(path).register_buffer(key, tensor)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for path, layer in self.__dict__.pop("_layers").items():
            state = model.get_submodule(path).state_dict()
            if missing := [key for key, tensor in state.items() if tensor.is_meta]:
                raise MXFP4Error(f"the checkpoint lacks {path}.{missing[0]}")
            layer.load_state_dict(state, assign=True)
            model.set_submodule(path, layer)
        del model.is_quantized  # it would forbid casts, which these layers take like any other


def register() -> None:
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[_Method.MXFP4_LINEAR] = StoredConfig
    auto.AUTO_QUANTIZER_MAPPING[_Method.MXFP4_LINEAR] = Quantizer


def dequantize(model: Any) -> Any:
    restore_float_layers(model, {})
    model._internal_dict = FrozenDict(
        {k: v for k, v in model.config.items() if k != "quantization_config"}
    )
    for name in ("hf_quantizer", "quantization_method"):
        vars(model).pop(name, None)
    return model


def write(save: Callable[..., None], model: Any, folder: Path, options: dict[str, Any]) -> None:
    if any(isinstance(module, MXFP4Experts) for module in model.modules()):
        raise MXFP4Error("diffusers cannot rebuild an MXFP4Experts; save the model's state_dict()")
    operations = {path: layer.operation for path, layer in quantized_layers(model).items()}
    model.register_to_config(quantization_config=diffusers_format.describe(operations))
    stale = [path for path in folder.glob("diffusion*") if _WEIGHT_FILE.fullmatch(path.name)]
    with staged_update(folder, stale) as stage:
        save(stage, **options)


def _empty_layers(model: nn.Module, config: dict[str, Any]) -> dict[str, MXFP4Linear]:
    layers = {}
    try:
        rotated = set(config["rotated"])
        for scheme, paths in config["layers"].items():
            for path in paths:
                linear: Any = model.get_submodule(path)
                shape = linear.in_features, linear.out_features, linear.bias is not None
                with naming("quantization_config"):
                    layers[path] = MXFP4Linear(
                        *shape,
                        "meta",
                        linear.weight.dtype,
                        scheme=scheme,
                        rotate=path in rotated,
                        name=path,
                    )
    except (AttributeError, KeyError, TypeError) as error:
        raise MXFP4Error(
            f"quantization_config does not list linear layers of this model: {error!r}"
        ) from None
    return layers
