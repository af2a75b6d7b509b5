"""The class that SGLang knows our name by. It only hands over to the configs in `configs.py`."""

from typing import Any

from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.base_config import QuantizationConfig

from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.sglang import SGLANG


class MXFP4LinearConfig(QuantizationConfig):
    def __new__(cls) -> Any:
        """SGLang calls the class itself when a checkpoint has no quantization config."""
        return SGLANG.load_adapter().OnlineConfig()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return SGLANG.load_adapter().checkpoint_config(config)

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


QUANTIZATION_METHODS[METHOD_NAME] = MXFP4LinearConfig
