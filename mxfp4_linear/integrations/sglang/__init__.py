"""The SGLang plugin: `sglang serve --model-path MODEL --quantization mxfp4_linear`."""

import sys
from collections.abc import Callable
from typing import Any

from mxfp4_linear.integrations.serving import (
    FP8_FORMATS,
    METHOD_NAME,
    Engine,
    is_deepseek_v4,
    is_readable,
    needs_us,
    quantization_configs,
    refuse_lora_if_smoothed,
    relabel_as_quark,
    unsupported_format,
)

SGLANG = Engine("SGLang", "sglang", min_version="1.0.1")
VERIFY_QUANTIZATION = "sglang.srt.configs.model_config.ModelConfig._verify_quantization"
READ_MODEL_CONFIG = "sglang.srt.configs.model_config.ModelConfig.from_server_args"


def register() -> None:
    """The entry point. It adds the method's name; the rest loads when that name is used."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_quantization_method_choices

    add_quantization_method_choices([METHOD_NAME])
    HookRegistry.register(VERIFY_QUANTIZATION, _verify_quantization, HookType.AROUND)
    HookRegistry.register(READ_MODEL_CONFIG, _verify_lora, HookType.AROUND)
    # A scheduler has imported the table of methods already. Other processes may never need it, and
    # it takes seconds to import.
    if "sglang.srt.layers.quantization" in sys.modules:
        _add_method()


def _add_method() -> None:
    import mxfp4_linear.integrations.sglang.method  # noqa: F401


def _verify_lora(read: Callable[..., Any], server_args: Any, *args: Any, **kwargs: Any) -> Any:
    model_config = read(server_args, *args, **kwargs)
    is_enabled = server_args.enable_lora
    has_lora = server_args.lora_paths if is_enabled is None else is_enabled
    if has_lora and not model_config.is_draft_model:
        refuse_lora_if_smoothed(model_config.hf_config)
    return model_config


def _verify_quantization(verify: Callable[[Any], None], model_config: Any) -> None:
    """Let SGLang check the checkpoint under its own format's name, then take it over.

    On ROCm, SGLang refuses any name that is not in a list local to that function.
    """
    flag, hf_config = model_config.quantization, model_config.hf_config
    is_inherited = model_config.is_draft_model and not model_config.is_draft_quantization_explicit
    stated = quantization_configs(hf_config)
    is_needed = any(needs_us(config, None if is_inherited else flag) for config in stated)
    if not is_needed and (flag or "").lower() != METHOD_NAME:
        verify(model_config)
        return
    SGLANG.load_adapter()
    _add_method()
    relabel_as_quark(hf_config)
    model_config.quantization = None
    verify(model_config)
    found = model_config.quantization
    if found is None and is_inherited:
        return  # a float draft inherits the flag, which was meant for its target
    if found is None or is_readable(found, hf_config):
        model_config.quantization = METHOD_NAME
        # SGLang reads each lab's key only for that lab's models, and DeepSeek-V4's tensors.
        if found in FP8_FORMATS and not is_deepseek_v4(hf_config):
            model_config.is_fp4_experts = True
    elif not model_config.is_draft_model:  # a draft inherits the flag, whatever its own format
        raise unsupported_format(found)
