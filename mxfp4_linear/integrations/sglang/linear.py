"""Our linear method for SGLang."""

import logging
import threading
from collections.abc import Callable
from typing import Any, cast

import torch
from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED
from sglang.srt.layers.parameter import (
    GroupQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.runtime_context import get_model

from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import SCALE_BIAS, dequantize, quantize, rotate_blocks
from mxfp4_linear.integrations.serving import METHOD_NAME, EngineLogger
from mxfp4_linear.integrations.serving.linear import (
    ServedLinear,
    check_shard,
    checkpoint_bytes,
    frozen,
    unloaded_tensors,
)
from mxfp4_linear.integrations.serving.settings import LayerFormat
from mxfp4_linear.operation import Operation

logger = cast(EngineLogger, logging.getLogger(f"sglang.{METHOD_NAME}"))

# Model code takes a uint8 `weight` for the built-in w4a4 scheme's, and rounds the layer's input to
# 4 bits beforehand. That is wrong under w4a16 and under rotation, and our kernels round for free.
CODES_DTYPE = torch.int8

_unpack_lock = threading.Lock()  # some models load their tensors from a pool of threads


class Repacking:
    """SGLang loads new weights into a method's own parameters, so these change layout in place."""

    served: Any
    is_packed = False

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.is_packed:
            self.served.pack(layer, _store, logger)
            self.is_packed = True
            self.served.warm_up(layer, logger)

    def restore_weights_before_loading(self, layer: Any) -> None:
        """Go back to the plain layout, which keeps the rows that an update leaves out."""
        with _unpack_lock:
            if self.is_packed:
                self.served.unpack(layer, _store)
                self.is_packed = False

    def check_is_packed(self) -> None:
        if not self.is_packed:
            raise MXFP4Error(
                f"{self.served.name}: a weight update is still open; call end_weight_update first"
            )


class MXFP4LinearMethod(Repacking, LinearMethodBase):
    def __init__(self, stored: LayerFormat, name: str) -> None:
        self.served = ServedLinear(Operation(stored.scheme, stored.rotate), name)
        self.codes_name, self.has_input_scale = stored.codes_name, stored.has_input_scale

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Callable[..., None],
        **_: Any,
    ) -> None:
        check_shard(self.served.name, input_size_per_partition, input_size)
        codes, scales = unloaded_tensors(sum(output_partition_sizes), input_size_per_partition)
        fill_if_dummy(codes, scales)

        def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            self.restore_weights_before_loading(layer)
            for target, values in self._values_to_load(layer, param, loaded_weight):
                weight_loader(target, values.view(target.dtype), *args, **kwargs)

        sharding = {"input_dim": 1, "output_dim": 0, "weight_loader": load}
        weight = ModelWeightParameter(data=codes.view(CODES_DTYPE), **sharding)
        layer.register_parameter(self.codes_name or "weight", weight)
        layer.register_parameter("weight", weight)
        layer.register_parameter("weight_scale", GroupQuantScaleParameter(data=scales, **sharding))
        if self.has_input_scale:
            unloaded = torch.full([len(output_partition_sizes)], torch.nan, dtype=torch.float32)
            layer.input_scale = PerTensorScaleParameter(data=unloaded, weight_loader=weight_loader)
        layer.logical_widths, layer.params_dtype = output_partition_sizes, params_dtype

    def start_rotating(self) -> None:
        self.served.operation = self.served.operation._replace(rotate=True)

    def dequantize(self, layer: Any) -> torch.Tensor:
        """Return the float weight that gives this layer's outputs from an unrotated input."""
        if self.is_packed:
            weight = dequantize(*self.served.packed_weight(layer).to_plain())
        else:
            weight = dequantize(layer.weight.data.view(torch.uint8), layer.weight_scale.data)
        return (rotate_blocks(weight) if self.served.rotate else weight).to(layer.params_dtype)

    def apply(self, layer: Any, x: Any, bias: torch.Tensor | None = None) -> Any:
        self.check_is_packed()
        if isinstance(x, tuple):
            return self._apply_to_tuple(layer, x, bias)
        return self.served.apply(layer, x, bias)

    def _apply_to_tuple(self, layer: Any, x: tuple[Any, ...], bias: torch.Tensor | None) -> Any:
        """The calls that DeepSeek's model code makes to an MXFP4 layer."""
        if len(x) == 5:
            latent, rotary_keys, key_size, value_size, dtype = x
            heads = self.served.apply(layer, latent, bias).unflatten(-1, (rotary_keys.shape[1], -1))
            keys, values = heads.split([key_size, value_size], dim=-1)
            return torch.cat((keys, rotary_keys), dim=-1).to(dtype), values.to(dtype)
        inputs, scales, *outputs = x
        if scales is not None:
            if not self.served.operation.scheme.rounds_to_mxfp4 or self.served.rotate:
                raise MXFP4Error(
                    f"{self.served.name}: the model rounded this layer's input to 4 bits, which "
                    "suits only w4a4 without rotation; serve a checkpoint of that kind"
                )
            inputs = dequantize(inputs, scales, layer.params_dtype)  # rounds to the same again
        y = self.served.apply(layer, inputs, bias)
        if outputs and outputs[0] is not None:
            outputs[0].copy_(y)
        return y

    def _values_to_load(
        self, layer: Any, param: Any, loaded: torch.Tensor
    ) -> list[tuple[Any, torch.Tensor]]:
        with naming(self.served.name):
            if self.codes_name is not None:
                return [(param, checkpoint_bytes(loaded))]
            codes, scales = quantize(loaded.to(param.device))
        return [(layer.weight, codes), (layer.weight_scale, scales)]


WEIGHT_LOADER_V2_SUPPORTED.append(MXFP4LinearMethod.__name__)


def loads_dummy_weights() -> bool:
    return bool(get_model().load_format == "dummy")


def fill_if_dummy(codes: torch.Tensor, scales: torch.Tensor) -> None:
    """SGLang's dummy loader fills only float tensors."""
    if loads_dummy_weights():
        codes.random_()
        scales.fill_(SCALE_BIAS - 12)


def _store(layer: Any, name: str, values: torch.Tensor) -> None:
    """Write a parameter, in its own storage if that is large enough, so captured graphs follow."""
    param = getattr(layer, name, None)
    if param is None:
        layer.register_parameter(name, frozen(values))
        return
    values = values.view(param.dtype)
    storage, offset = param.untyped_storage(), param.storage_offset()
    if (offset + values.numel()) * values.element_size() <= storage.nbytes():
        values = param.data.new_empty(0).set_(storage, offset, values.shape).copy_(values)
    param.data = values
