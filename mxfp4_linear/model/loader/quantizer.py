"""The quantizer that Transformers runs whenever we fill some of a model's layers."""

import copy
import enum
from pathlib import Path
from typing import Any

from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.formats import own, read_quantization
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.checkpoints.smoothing_record import RECORD
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model.fused_mlp import fuse_gated_mlps
from mxfp4_linear.model.grouping import group_experts
from mxfp4_linear.model.loader.filling import defer_quantized
from mxfp4_linear.model.loader.skeleton import Skeleton
from mxfp4_linear.model.restore import restore_float_layers
from mxfp4_linear.operation import DEFAULT_SCHEME, SCHEMES


class Method(enum.StrEnum):
    """diffusers reads a method's `value`."""

    MXFP4_LINEAR = enum.auto()


class LoadingConfig(QuantizationConfigMixin):
    def __init__(self) -> None:
        self.quant_method = Method.MXFP4_LINEAR  # type: ignore[assignment]

    def defer_layers(self, skeleton: Skeleton, checkpoint: Checkpoint | None) -> None:
        """Say which layers we fill, and from where."""


class StoredConfig(LoadingConfig):
    """The config of a checkpoint that is already quantized, kept in the words of its format."""

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__()
        schemes = read_quantization(stored).schemes
        self.scheme = next((name for name in SCHEMES if name in schemes), DEFAULT_SCHEME)
        self.stored = stored

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)

    def defer_layers(self, skeleton: Skeleton, checkpoint: Checkpoint | None) -> None:
        if checkpoint is None:
            raise MXFP4Error("MXFP4 checkpoints load from safetensors files only")
        checkpoint.config["quantization_config"] = self.stored
        defer_quantized(skeleton, QuantizedCheckpoint.require(checkpoint))


@register_quantizer(own.NAME)
class MXFP4Quantizer(HfQuantizer):
    quantization_config: LoadingConfig
    state: dict[str, Any] | None = None  # what `save_pretrained` is about to write

    def __init__(self, quantization_config: LoadingConfig, **kwargs: Any) -> None:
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
        self.quantization_config.defer_layers(self._skeleton, checkpoint)
        self._skeleton.finish_deferring()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if (getattr(model, "_tp_size", None) or 1) > 1:
            raise MXFP4Error(
                "Transformers' tensor parallelism cannot cut MXFP4 layers; "
                "use device_map='auto', or serve the model with vLLM or SGLang"
            )
        vars(self).pop("_skeleton").fill()
        group_experts(model)
        fuse_gated_mlps(model)
        # The flag would forbid .half() and .float(), which these layers take like any other.
        del model.is_quantized

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        restore_float_layers(model, model.config.get_text_config().to_dict())
        vars(model.config).pop(RECORD, None)
        return model if dtype in (None, model.config.dtype) else model.to(dtype)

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
