"""What a checkpoint says of an engine's layer, and what the user asks for."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from mxfp4_linear.checkpoints.formats import compressed_tensors, quark, read_quantization
from mxfp4_linear.checkpoints.formats.description import KV_CACHE_NOTE
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.integrations.serving import METHOD_NAME, EngineLogger, unsupported_format
from mxfp4_linear.operation import SCHEMES, Scheme, scheme_named
from mxfp4_linear.recipe.selection import default_skip_reason

SCHEME_VARIABLE = "MXFP4_LINEAR_SCHEME"
EXPERTS_VARIABLE = "MXFP4_LINEAR_EXPERTS"
FUSION_VARIABLE = "MXFP4_LINEAR_FUSION"

# Some models fuse these without declaring it.
USUAL_FUSIONS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}


class LayerFormat(NamedTuple):
    """How one of our layers is stored, and how it runs."""

    scheme: Scheme
    codes_name: str | None  # None if the checkpoint holds floats, to be quantized as they arrive
    has_input_scale: bool = False
    rotate: bool = False


def asked_scheme() -> Scheme | None:
    name = os.environ.get(SCHEME_VARIABLE)
    with naming(SCHEME_VARIABLE):
        return scheme_named(name) if name else None


def asked_owner_of_experts() -> str | None:
    return _choice(EXPERTS_VARIABLE, "ours", "engine")


def fusion_is_on() -> bool:
    return _choice(FUSION_VARIABLE, "on", "off") != "off"


def scheme_to_run(stated: Scheme, logger: EngineLogger) -> Scheme:
    asked = asked_scheme()
    if asked is None or asked is stated:
        return stated
    if asked.rounds_to_mxfp4:
        logger.warning_once(
            f"{METHOD_NAME} ignores {SCHEME_VARIABLE}={asked}: it rounds activations to 4 bits "
            "only where the checkpoint says so"
        )
        return stated
    logger.info_once(f"{METHOD_NAME} runs {stated} layers as {asked}, as {SCHEME_VARIABLE} asks")
    return asked


def warn_of_surprises(quantization_config: Mapping[str, Any], logger: EngineLogger) -> None:
    """Say where a quantized checkpoint will not run as the user may expect."""
    try:
        quantization = read_quantization(quantization_config)
    except MXFP4Error as reason:
        logger.warning_once(f"{METHOD_NAME} leaves part of this checkpoint to the engine: {reason}")
        return
    if not quantization.schemes:
        logger.warning_once(f"{METHOD_NAME} has nothing to run: this checkpoint is not MXFP4")
    for note in quantization.notes:
        if note != KV_CACHE_NOTE:  # the engines do quantize the KV cache
            warn_of_departure(note, logger)


def warn_of_departure(note: str, logger: EngineLogger) -> None:
    logger.warning_once(f"{METHOD_NAME} departs from this checkpoint: {note}")


def check_auto_round(config: Mapping[str, Any]) -> None:
    if config.get("data_type", "int") == "int":
        raise unsupported_format("AutoRound's integers")
    read_quantization(config)  # refuses its rotations, which the engines would ignore


def quantizes_online(prefix: str, k: int, logger: EngineLogger) -> bool:
    """Whether `convert` would quantize this layer."""
    if reason := default_skip_reason(prefix, k):
        logger.info_once(f"{METHOD_NAME} leaves layers of this kind unquantized: {reason}")
    return reason is None


def quark_format(entry: Mapping[str, Any]) -> LayerFormat | None:
    """Read the entry that an engine has matched with a layer. None means that it is not ours."""
    return format_in({"quant_method": quark.NAME, "global_quant_config": entry}, quark.CODES)


def compressed_tensors_format(entry: Mapping[str, Any] | None) -> LayerFormat | None:
    """The same, from the objects into which either engine parses a group."""
    keys = ("weights", "input_activations", "output_activations")
    group = {key: entry[key].model_dump(mode="json") for key in keys if entry and entry.get(key)}
    groups = {"group": {**group, "targets": ["Linear"]}}
    config = {"quant_method": compressed_tensors.NAME, "config_groups": groups}
    return format_in(config, compressed_tensors.CODES)


def format_in(config: Mapping[str, Any], codes_name: str, layer: str = "any") -> LayerFormat | None:
    try:
        setting = read_quantization(config).setting_of(layer)
    except MXFP4Error:  # `warn_of_surprises` has said why
        return None
    if setting is None or setting.precision not in SCHEMES:
        return None
    return LayerFormat(SCHEMES[setting.precision], codes_name, bool(setting.static))


def _choice(variable: str, *choices: str) -> str | None:
    value = os.environ.get(variable) or None
    if value and value not in choices:
        raise MXFP4Error(f"{variable} is {value!r}; use {' or '.join(map(repr, choices))}")
    return value
