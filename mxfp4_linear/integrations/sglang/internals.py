"""Every use of a private name of SGLang's."""

from typing import Any

VERIFY_QUANTIZATION = "sglang.srt.configs.model_config.ModelConfig._verify_quantization"


class QuarkReaders:
    """Two methods of `QuarkConfig`, looked up at once, so that a missing one fails at import."""

    def __init__(self, config_class: Any) -> None:
        self.entry_of_layer = config_class._find_matched_config  # (config, prefix, layer)
        self.is_w4a4 = config_class._is_mx_fp4  # (config, weights, inputs)
