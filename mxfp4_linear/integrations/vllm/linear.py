"""Our kernel in vLLM's MXFP4 kernel registry, and the two ways that weights reach it."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.kernels.linear import MxFp4LinearKernel, init_mxfp4_linear_kernel
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsScheme,
)
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8DynamicTokenSym,
    kMxfp4Dynamic,
    kMxfp4Static,
)
from vllm.model_executor.parameter import (
    GroupQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import move_parameter, replace_parameter

from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE, quantize
from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.serving.linear import (
    ServedLinear,
    check_shard,
    checkpoint_bytes,
    unloaded_tensors,
)
from mxfp4_linear.integrations.serving.settings import LayerFormat
from mxfp4_linear.integrations.vllm import internals
from mxfp4_linear.integrations.vllm.reload import LoadedParts
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS
from mxfp4_linear.operation import W4A4, W4A8, W4A16, Operation, Scheme

# vLLM prints only the loggers under its own name.
logger = init_logger(f"vllm.{METHOD_NAME}")

_ACTIVATION_KEYS: dict[Scheme, Any] = {W4A4: kMxfp4Dynamic, W4A8: kFp8DynamicTokenSym, W4A16: None}
_SCHEME_OF_KEY = {key: scheme for scheme, key in _ACTIVATION_KEYS.items()}


class MXFP4LinearKernel(MxFp4LinearKernel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.served = ServedLinear(Operation(_SCHEME_OF_KEY[config.activation_quant_key]))
        self.max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return weight_key == kMxfp4Static and activation_key in _SCHEME_OF_KEY

    def process_weights_after_loading(self, layer: Any) -> None:
        self.served.name = layer.prefix
        self.served.pack(layer, replace_parameter, logger)

    def fuse_input_hadamard(self, size: int) -> bool:
        self.served.operation = self.served.operation._replace(rotate=size == BLOCK_SIZE)
        return self.served.rotate

    def warm_up(self, layer: Any) -> None:
        is_latent = layer.prefix.endswith("kv_b_proj")
        scheme, rotate, is_static = self.served.operation[:3]
        # Latent attention reads this weight by passing an identity matrix through the layer.
        # Rotated and rounded to 4 bits it comes out 6% too large, and a static scale may clip it.
        if is_latent and (is_static or (rotate and scheme.rounds_to_mxfp4)):
            kind = "statically scaled" if is_static else "rotated"
            logger.warning_once(f"{METHOD_NAME} runs the {kind} kv_b_proj layers as {W4A16}")
            self.served.operation = Operation(W4A16, rotate)
        # Latent attention also expands cached context, which the token budget does not count.
        self.served.warm_up(layer, logger, TOKEN_BUCKETS[-1] if is_latent else self.max_tokens)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.served.apply(layer, x, bias)


def activation_key(scheme: Scheme) -> Any:
    return scheme.entry_in(_ACTIVATION_KEYS, "the vLLM plugin")


def select_kernel(scheme: Scheme) -> Any:
    """Ask the registry, so that vLLM's own options for kernels and activations still count."""
    with internals.first_choice(MXFP4LinearKernel):
        kernel = init_mxfp4_linear_kernel(activation_quant_key=activation_key(scheme))
    if not isinstance(kernel, MXFP4LinearKernel):
        logger.warning_once(
            f"vLLM chose {type(kernel).__name__} over {METHOD_NAME}'s kernel. Check "
            "--linear-backend, --quantization-config, VLLM_BATCH_INVARIANT and "
            "VLLM_DISABLED_KERNELS."
        )
    return kernel


def _hand_to_kernel(kernel: Any, layer: Any, rotate: bool = False) -> None:
    kernel.process_weights_after_loading(layer)
    if rotate and not kernel.fuse_input_hadamard(BLOCK_SIZE):
        raise MXFP4Error(
            f"{layer.prefix}: the checkpoint rotates this layer's input, which "
            f"{type(kernel).__name__} cannot do; drop the option that selects that kernel"
        )
    if isinstance(kernel, MXFP4LinearKernel):
        kernel.warm_up(layer)
    setattr(layer, internals.PROCESSED_FLAG, True)


class MXFP4CheckpointScheme(CompressedTensorsScheme):
    """A quantized layer of either format; vLLM's Quark and compressed-tensors methods call it."""

    def __init__(self, stored: LayerFormat) -> None:
        self.kernel = select_kernel(stored.scheme)
        assert stored.codes_name is not None
        self.codes_name = stored.codes_name
        self.has_input_scale, self.rotate = stored.has_input_scale, stored.rotate
        self.loaded = LoadedParts()

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def create_weights(
        self,
        layer: Any,
        input_size: int,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        weight_loader: Callable[..., Any],
        **_: Any,
    ) -> None:
        name = layer.prefix
        check_shard(name, input_size_per_partition, input_size)
        layer.logical_widths = output_partition_sizes
        layer.input_size_per_partition = input_size_per_partition
        layer.output_size_per_partition = sum(output_partition_sizes)

        # vLLM keeps loaders in a global table, where a strong reference would pin the model.
        loader: Any = weakref.WeakMethod(weight_loader)

        def loader_of(tensor: str) -> Callable[..., Any]:
            def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if tensor != "input_scale":
                    with naming(name):
                        loaded_weight = checkpoint_bytes(loaded_weight)
                shard = args[0] if args else kwargs.get("loaded_shard_id")
                if shard is None:
                    shard = tuple(range(len(output_partition_sizes)))
                self.loaded.add(tensor, shard if isinstance(shard, tuple) else [shard])
                return loader()(param, loaded_weight, *args, **kwargs)

            return load

        codes, scales = unloaded_tensors(layer.output_size_per_partition, input_size_per_partition)
        sharding = {"input_dim": 1, "output_dim": 0}
        parameters = {
            self.codes_name: partial(ModelWeightParameter, data=codes, **sharding),
            "weight_scale": partial(GroupQuantScaleParameter, data=scales, **sharding),
        }
        if self.has_input_scale:
            unloaded = torch.full([len(output_partition_sizes)], torch.nan, dtype=torch.float32)
            parameters["input_scale"] = partial(PerTensorScaleParameter, data=unloaded)
        for tensor, create in parameters.items():
            layer.register_parameter(tensor, create(weight_loader=loader_of(tensor)))
        self.part_counts = dict.fromkeys(parameters, sum(map(bool, output_partition_sizes)))

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, internals.PROCESSED_FLAG, False):
            return
        self.loaded.check(layer.prefix, self.part_counts)
        if self.codes_name != "weight":
            move_parameter(layer, self.codes_name, "weight")
        _hand_to_kernel(self.kernel, layer, self.rotate)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.kernel.apply_weights(layer, x, bias)


class MXFP4OnlineMethod(OnlineLinearBase):
    """An unquantized layer. vLLM gives it memory only once its weights arrive."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self.kernel = select_kernel(scheme)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        check_shard(layer.prefix, input_size_per_partition, input_size)
        super().create_weights(
            layer, input_size_per_partition, output_partition_sizes, input_size, *args, **kwargs
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, internals.PROCESSED_FLAG, False):
            return
        with naming(layer.prefix):
            codes, scales = quantize(layer.weight.data)
        replace_parameter(layer, "weight", codes)
        replace_parameter(layer, "weight_scale", scales)
        _hand_to_kernel(self.kernel, layer)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.kernel.apply_weights(layer, x, bias)
