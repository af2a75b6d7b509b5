"""AMD Quark: `<layer>.weight` and `<layer>.weight_scale`."""

from collections.abc import Mapping
from typing import Any

import torch

from mxfp4_linear.checkpoints.encodings import fp8, nvfp4
from mxfp4_linear.checkpoints.encodings.scales import block_size
from mxfp4_linear.checkpoints.formats import rotation
from mxfp4_linear.checkpoints.formats.description import (
    FP8_BY_GROUP,
    INPUTS_THAT_RUN,
    KV_CACHE_NOTE,
    Contents,
    Precision,
    Quantization,
    Setting,
    exclusions,
    scale_rule_note,
)
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import W4A4, W4A8, W4A16, Operation

NAME = "quark"
CODES, SCALES = "weight", "weight_scale"
MATRIX, MATRIX_DTYPE = rotation.QUARK_MATRIX, torch.int8
INPUT_SCALE_SHAPE, FP8_SCALES_SHAPE = (), (-1,)

# These only change the values that are stored, so there is nothing to do when the model runs.
_OFFLINE_ALGORITHMS = (
    *("gptq", "gptaq", "qronos", "autoround", "blockwise_tuning", "blockwise_joint_tuning"),
    *("awq", "smooth", "smoothquant", "autosmoothquant"),
)
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "kv_b_proj")
_MXFP4 = {
    "dtype": "fp4",
    "is_dynamic": False,
    "qscheme": "per_group",
    "ch_axis": -1,
    "group_size": BLOCK_SIZE,
    "symmetric": None,
    "round_method": "half_even",
    "scale_type": "float",
    "scale_format": "e8m0",
    "scale_calculation_mode": "even",
    "mx_element_dtype": None,
    "observer_cls": "PerBlockMXObserver",
    "is_scale_quant": False,
}
_FP8 = _MXFP4 | {
    "dtype": "fp8_e4m3",
    "is_dynamic": True,
    "qscheme": "per_channel",
    "ch_axis": 1,
    "symmetric": True,
    "observer_cls": "PerChannelMinMaxObserver",
    **dict.fromkeys(("group_size", "scale_format", "scale_calculation_mode")),
}
_STATIC = {
    "is_dynamic": False,
    "qscheme": "per_tensor",
    "observer_cls": "PerTensorMinMaxObserver",
    **dict.fromkeys(("ch_axis", "scale_type")),
}
INPUTS = {W4A4: _MXFP4 | {"is_dynamic": True}, W4A8: _FP8, W4A16: None}


def read(config: Mapping[str, Any]) -> Quantization:
    online = read_rotation(config)
    if (stored := (config.get("export") or {}).get("weight_format")) == "fake_quantized":
        raise MXFP4Error(f"the weight_format is {stored!r}; export it as 'real_quantized'")
    entries = [*(config.get("layer_quant_config") or {}).items()]
    if linear := (config.get("layer_type_quant_config") or {}).get("Linear"):
        entries.append(("*", linear))
    entries.append(("*", config["global_quant_config"]))

    rules, notes = exclusions(config.get("exclude")), []
    for pattern, entry in entries:
        with naming(f"layers {pattern!r}"):
            rules.append((pattern, _setting(entry)))
            notes += _output_notes(pattern, entry)
    return Quantization(NAME, rules, online, notes)


def write(contents: Contents) -> dict[str, Any]:
    by_layer = {
        pattern: _entry(precision)
        for precision, (layers, blocks) in contents.exceptions.items()
        for pattern in (*layers, *blocks, *(f"{block}.*" for block in blocks))
    }
    return {
        "quant_method": NAME,
        "quant_mode": "eager_mode",
        "version": "0.13",  # the release whose format this is
        "global_quant_config": _entry(contents.usual),
        "exclude": contents.excluded,
        "layer_quant_config": by_layer,
        "layer_type_quant_config": {},
        "kv_cache_quant_config": {},
        "kv_cache_post_rope": False,
        "algo_config": [rotation.to_algorithm(contents.rotated)] if contents.rotated else None,
        "softmax_quant_spec": None,
        "export": {
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "pack_method": "reorder",
            "weight_format": "real_quantized",
            "weight_merge_groups": None,
        },
    }


def read_rotation(config: Mapping[str, Any]) -> rotation.Rotation | None:
    """Read `algo_config`, and refuse any other algorithm that changes a layer's inputs."""
    algorithms, online = config.get("algo_config") or [], None
    for algorithm in [algorithms] if isinstance(algorithms, Mapping) else algorithms:
        name = str(algorithm.get("name")).lower()
        if name in ("rotation", "quarot") and online is None:
            online = rotation.from_algorithm(algorithm)
        elif name not in _OFFLINE_ALGORITHMS:
            raise MXFP4Error(
                f"algo_config has {name!r}, a second rotation or an unknown algorithm; the "
                "weights may be wrong without its change to the inputs, which cannot run here"
            )
    return online


def _entry(precision: Precision) -> dict[str, Any]:
    is_mxfp4 = isinstance(precision, Operation)
    operation = precision if isinstance(precision, Operation) else Operation(W4A8)
    inputs = operation.scheme.entry_in(INPUTS, NAME)
    return {
        "weight": dict(_MXFP4) if is_mxfp4 else _FP8 | {"is_dynamic": False, "ch_axis": 0},
        "input_tensors": inputs and inputs | (_STATIC if operation.static_scale else {}),
        "output_tensors": None,
        "bias": None,
        "target_device": None,
    }


def _setting(entry: Mapping[str, Any]) -> Setting | None:
    weight, inputs = entry.get("weight"), entry.get("input_tensors")
    if weight is None and inputs is None:
        return None
    if entry.get("bias"):
        raise MXFP4Error("a quantized bias is not supported")
    if weight and _is_fp8(weight):
        block = [1, weight["group_size"]] if weight.get("group_size") else None
        by_token = isinstance(inputs, Mapping) and all(
            inputs.get(key) == _FP8[key] for key in ("dtype", "is_dynamic", "qscheme")
        )
        size = block_size(weight.get("block_size") or block)
        return Setting(fp8.Fp8.label, block=size, by_token=by_token)
    if _is_nvfp4(weight):
        return Setting(nvfp4.Nvfp4.label)
    if not _is_mxfp4(weight):
        raise MXFP4Error(
            f"the weights are {_describe(weight)}; only MXFP4, NVFP4 and FP8 can be read"
        )
    if inputs is None:
        return Setting(W4A16.name)
    if _is_mxfp4(inputs) and inputs.get("is_dynamic", True):
        return Setting(W4A4.name, note=scale_rule_note(inputs.get("scale_calculation_mode")))
    if _is_fp8(inputs) and "e5m2" not in f"{inputs['dtype']}{inputs.get('mx_element_dtype')}":
        if inputs.get("is_dynamic"):
            return Setting(W4A8.name) if inputs.get("qscheme") == "per_channel" else FP8_BY_GROUP
        if inputs.get("qscheme") == "per_tensor":
            return Setting(W4A8.name, static=True)
    raise MXFP4Error(f"the activations are {_describe(inputs)}; {INPUTS_THAT_RUN}")


def _output_notes(pattern: str, entry: Mapping[str, Any]) -> list[str]:
    outputs = entry.get("output_tensors")
    if outputs is None:
        return []
    if _is_fp8(outputs) and pattern.rstrip("*").endswith(_ATTENTION_INPUTS):
        return [KV_CACHE_NOTE]
    raise MXFP4Error(f"the output activations are {_describe(outputs)}, which is not supported")


def _is_fp8(spec: Any) -> bool:
    if not isinstance(spec, Mapping):
        return False
    return str(spec.get("mx_element_dtype" if spec.get("dtype") == "mx" else "dtype")).startswith(
        "fp8"
    )


def _is_mxfp4(spec: Any) -> bool:
    return (
        isinstance(spec, Mapping)
        and (spec.get("dtype"), spec.get("group_size")) == ("fp4", BLOCK_SIZE)
        and spec.get("scale_format", "e8m0") == "e8m0"
        and spec.get("ch_axis", -1) in (-1, 1, None)
    )


def _is_nvfp4(spec: Any) -> bool:
    """A list quantizes the scales in turn."""
    match spec:
        case [{"dtype": "fp4", "group_size": nvfp4.GROUP_SIZE}, {"dtype": "fp8_e4m3"}]:
            return True
    return False


def _describe(spec: Any) -> str:
    if spec is None:
        return "unquantized"
    first = spec if isinstance(spec, Mapping) else spec[0]
    keys = ("qscheme", "group_size", "scale_format", "is_dynamic")
    details = ", ".join(f"{key} = {first[key]}" for key in keys if first.get(key) is not None)
    return f"{first.get('dtype')} ({details})"
