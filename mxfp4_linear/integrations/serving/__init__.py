"""What the vLLM and SGLang plugins share. Every engine process loads this, so keep it light."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

from mxfp4_linear.errors import MXFP4Error

METHOD_NAME = "mxfp4_linear"
GPT_OSS_FORMATS = ("mxfp4", "gpt_oss_mxfp4")  # vLLM changes the first name to the second
FP8_FORMATS = ("fp8", "deepseek_v4_fp8")  # likewise, for DeepSeek-V4
_LISTING_FORMATS = (METHOD_NAME, "quark", "compressed-tensors", "compressed_tensors", "auto-round")
# SGLang takes ModelOpt's MXFP4 for NVFP4 or, where it is mixed with FP8, for INT4.
_MODELOPT_FORMATS = ("modelopt", "modelopt_fp4", "modelopt_mixed", "w4afp8")


class EngineLogger(Protocol):
    def info_once(self, message: str) -> None: ...

    def warning_once(self, message: str) -> None: ...


@dataclass(frozen=True)
class Engine:
    title: str
    package: str
    min_version: str

    def load_adapter(self) -> ModuleType:
        """Import the engine's adapter, which happens only once we are to serve a model."""
        found = str(importlib.import_module(self.package).__version__)
        remedy = f"install {self.title} {self.min_version} or a later release that we support"
        # A source build without git tags calls itself 0.0 or 0.1, so only its imports can tell.
        if (0, 1) < _minor_version(found) < _minor_version(self.min_version):
            raise MXFP4Error(f"{self.title} {found} is too old for {METHOD_NAME}; {remedy}")
        try:
            return importlib.import_module(f"mxfp4_linear.integrations.{self.package}.configs")
        except (ImportError, AttributeError) as error:
            raise MXFP4Error(
                f"{METHOD_NAME} cannot work with {self.title} {found} ({error}); {remedy}"
            ) from error


def quantization_configs(hf_config: object) -> list[dict[str, Any]]:
    """Return the checkpoint's `quantization_config`, from each place where a config holds it."""
    holders = hf_config, getattr(hf_config, "text_config", None)
    found = (getattr(holder, "quantization_config", None) for holder in holders)
    return [config for config in found if isinstance(config, dict)]


def needs_us(config: Mapping[str, Any], flag: str | None) -> bool:
    """Whether we serve a checkpoint unasked, because the engine could skip its rotation."""
    method = str(config.get("quant_method")).lower()
    if method != METHOD_NAME:
        if not (config.get("transform_config") or config.get("algo_config")):
            return False
        stated = read_if_mxfp4(config)
        if not (stated and stated.rotation):
            return False
    if flag and flag.lower().replace("_", "-") not in (method.replace("_", "-"), "mxfp4-linear"):
        raise MXFP4Error(
            f"only {METHOD_NAME} applies this checkpoint's rotation; drop --quantization {flag}"
        )
    return True


def read_if_mxfp4(config: Mapping[str, Any]) -> Any:
    """Return a `Quantization`, or None for a checkpoint that is not ours to run."""
    from mxfp4_linear.checkpoints.formats import read_quantization

    try:
        stated = read_quantization(config)
    except MXFP4Error:
        return None
    return stated if stated.schemes else None


def refuse_lora_if_smoothed(hf_config: object) -> None:
    """Whoever runs the layers, the engine would add the adapter without smoothing's factors."""
    from mxfp4_linear.checkpoints.smoothing_record import is_smoothed

    if is_smoothed(vars(hf_config)):
        raise MXFP4Error(
            "LoRA cannot be served on this checkpoint: it was converted with --smooth, which "
            "rescaled the values that an adapter reads. Merge the adapter with "
            "`mxfp4-linear convert --adapter`, or convert without --smooth"
        )


def relabel_as_quark(hf_config: object) -> None:
    """Our format is Quark's under another name, and model code picks its loader by that name."""
    for config in quantization_configs(hf_config):
        if config.get("quant_method") == METHOD_NAME:
            config["quant_method"] = "quark"


def is_readable(checkpoint_format: str, hf_config: object) -> bool:
    if checkpoint_format in GPT_OSS_FORMATS:  # other models store other tensors under that name
        return getattr(hf_config, "model_type", None) == "gpt_oss"
    if checkpoint_format in FP8_FORMATS:
        return _has_mxfp4_experts(hf_config)
    return checkpoint_format in _LISTING_FORMATS


def unsupported_format(checkpoint_format: str) -> MXFP4Error:
    remedy = "drop the flag, or pass the unquantized model"
    if checkpoint_format in _MODELOPT_FORMATS:
        remedy = (
            "if it is ModelOpt's MXFP4, which the engine does not know, rewrite it with "
            "`mxfp4-linear convert SOURCE DESTINATION --format quark`; "
            f"otherwise {remedy}"
        )
    return MXFP4Error(
        f"--quantization {METHOD_NAME} takes unquantized checkpoints and the MXFP4 ones of Quark, "
        "compressed-tensors, AutoRound, gpt-oss, DeepSeek-V4, Ling and MiMo, but this one is "
        f"quantized as {checkpoint_format!r}; {remedy}"
    )


def is_deepseek_v4(hf_config: object) -> bool:
    """vLLM gives its draft the `model_type` of every DeepSeek's draft."""
    is_draft = "DeepSeekV4MTPModel" in (getattr(hf_config, "architectures", None) or ())
    return is_draft or getattr(hf_config, "model_type", None) == "deepseek_v4"


def _has_mxfp4_experts(hf_config: object) -> bool:
    """Whether a lab's FP8 release has them. DeepSeek-V4 has, unless it says otherwise."""
    if str(getattr(hf_config, "model_type", None)).startswith("deepseek_v41"):
        return False  # the engines have other methods for its layers
    stated = {"quant_method": "fp8"}
    if is_deepseek_v4(hf_config):
        stated["expert_dtype"] = getattr(hf_config, "expert_dtype", "fp4")
    return any(read_if_mxfp4(config | stated) for config in quantization_configs(hf_config))


def _minor_version(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])
