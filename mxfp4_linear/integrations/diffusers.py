"""Lets a diffusers model with MXFP4 layers save itself, and `from_pretrained` read it back."""

import copy
import enum
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import nn

from mxfp4_linear.checkpoints.files.update import staged_update
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.model.linears import mxfp4_layers
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.nn.linear import MXFP4Linear
from mxfp4_linear.recipe.names import group_by_value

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
    quantization_config: StoredConfig
    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """diffusers loads tensor by tensor, so a layer's state gathers in a module of buffers."""
        self._layers = _empty_layers(model, self.quantization_config.stored)
        for path, layer in self._layers.items():
            holder = nn.Module()
            for key, tensor in layer.state_dict().items():
                holder.register_buffer(key, tensor)
            model.set_submodule(path, holder)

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


def write(save: Callable[..., None], model: Any, folder: Path, options: dict[str, Any]) -> None:
    if any(isinstance(module, MXFP4Experts) for module in model.modules()):
        raise MXFP4Error("diffusers cannot rebuild an MXFP4Experts; save the model's state_dict()")
    layers = mxfp4_layers(model)
    config = {
        "quant_method": _Method.MXFP4_LINEAR.value,
        "layers": group_by_value({path: layer.scheme for path, layer in layers.items()}),
        "rotated": [path for path, layer in layers.items() if layer.rotate],
    }
    model.register_to_config(quantization_config=config)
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
