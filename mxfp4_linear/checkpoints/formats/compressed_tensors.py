"""compressed-tensors, from llm-compressor: `<layer>.weight_packed` and `<layer>.weight_scale`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mxfp4_linear.checkpoints.encodings import fp8, integer, nvfp4
from mxfp4_linear.checkpoints.encodings.scales import block_size
from mxfp4_linear.checkpoints.formats import rotation
from mxfp4_linear.checkpoints.formats.description import (
    EXPERTS,
    FP8_BY_GROUP,
    INPUTS_THAT_RUN,
    KV_CACHE_NOTE,
    Contents,
    Precision,
    Quantization,
    Rule,
    Setting,
    exclusions,
)
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import W4A4, W4A8, W4A16, Operation

NAME = "compressed-tensors"
CODES, SCALES = "weight_packed", "weight_scale"
MATRIX, MATRIX_DTYPE = f"{rotation.TRANSFORM_NAME}_input.weight", torch.float32
INPUT_SCALE_SHAPE, FP8_SCALES_SHAPE = (1,), (-1, 1)

_FORMAT = "mxfp4-pack-quantized"
_MXFP4 = {
    "type": "float",
    "num_bits": 4,
    "strategy": "group",
    "group_size": BLOCK_SIZE,
    "symmetric": True,
    "dynamic": False,
    "scale_dtype": "torch.uint8",
}
_FP8 = {"type": "float", "num_bits": 8, "strategy": "token", "symmetric": True, "dynamic": True}
INPUTS = {W4A4: _MXFP4 | {"dynamic": True}, W4A8: _FP8, W4A16: None}


def read(config: Mapping[str, Any]) -> Quantization:
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise MXFP4Error(f"sparse storage ({sparsity}) is not supported")
    targets: list[Rule] = []
    for name, group in config["config_groups"].items():
        with naming(f"config group {name!r}"):
            setting = _setting(group)
        targets += [(target, setting) for target in rotation.as_list(group["targets"])]
    # The tool's own order: exact names, then expressions, then the class.
    targets.sort(key=lambda rule: (rule[0] == "Linear", rule[0].startswith("re:"), rule[0]))
    rules = [*exclusions(config.get("ignore")), *targets]
    return Quantization(
        NAME,
        [("*" if pattern == "Linear" else pattern, setting) for pattern, setting in rules],
        rotation.from_transform_config(config.get("transform_config")),
        [KV_CACHE_NOTE] if config.get("kv_cache_scheme") else [],
    )


def write(contents: Contents) -> dict[str, Any]:
    groups = [_group(contents.usual, ["Linear"])]
    for precision, (layers, blocks) in contents.exceptions.items():
        experts = [rf"re:{re.escape(block)}(\..*)?$" for block in blocks]
        groups.append(_group(precision, [*layers, *experts]))
    unrotated = [
        *contents.excluded,
        *contents.unrotated,
        *[EXPERTS] * (not contents.rotates_experts),
    ]
    return {
        "quant_method": NAME,
        "version": "0.20.1",  # the release whose format this is
        "format": _FORMAT if all(g["format"] == _FORMAT for g in groups) else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": contents.excluded,
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": rotation.to_transform_config(unrotated) if contents.rotated else {},
    }


def _group(precision: Precision, targets: Sequence[str]) -> dict[str, Any]:
    weights, inputs = _specs(precision)
    return {
        "targets": list(targets),
        "format": _FORMAT if isinstance(precision, Operation) else "float-quantized",
        "weights": dict(weights),
        "input_activations": inputs and dict(inputs),
        "output_activations": None,
    }


def _specs(precision: Precision) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Of the weights, and of the inputs."""
    if isinstance(precision, Operation):
        inputs = precision.scheme.entry_in(INPUTS, NAME)
        static = {"strategy": "tensor", "dynamic": False} if precision.static_scale else {}
        return _MXFP4, inputs and inputs | static
    if (block := precision.block) is None:
        return _FP8 | {"strategy": "channel", "dynamic": False}, _FP8
    weights = _FP8 | {"strategy": "block", "block_structure": list(block), "dynamic": False}
    return weights, _FP8 | {"strategy": "group", "group_size": block[1]}


def _setting(group: Mapping[str, Any]) -> Setting:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if outputs := group.get("output_activations"):
        raise MXFP4Error(f"the output activations are {_describe(outputs)}, which is not supported")
    if weights and (label := _other_encoding(weights)):
        by_group = weights.get("group_size") not in (None, -1)
        block = [1, weights["group_size"]] if by_group else weights.get("block_structure")
        by_token = _FP8.items() <= ({"symmetric": True} | (inputs or {})).items()
        return Setting(label, block=block_size(block), by_token=by_token)
    if not _is_mxfp4(weights):
        raise MXFP4Error(
            f"the weights are {_describe(weights)}; only MXFP4, NVFP4, FP8 and INT4/8 can be read"
        )
    if inputs is None:
        return Setting(W4A16.name)
    is_dynamic, strategy = inputs.get("dynamic") is True, inputs.get("strategy", "tensor")
    if _is_mxfp4(inputs) and is_dynamic:
        return Setting(W4A4.name)
    if _is_fp8(inputs) and is_dynamic:
        return Setting(W4A8.name) if strategy == "token" else FP8_BY_GROUP
    if _is_fp8(inputs) and strategy == "tensor":
        return Setting(W4A8.name, static=True)
    raise MXFP4Error(f"the activations are {_describe(inputs)}; {INPUTS_THAT_RUN}")


def _other_encoding(weights: Mapping[str, Any]) -> str | None:
    if _is_fp8(weights):
        return fp8.Fp8.label
    if _is_float(weights, 4) and weights.get("group_size") == nvfp4.GROUP_SIZE:
        return nvfp4.Nvfp4.label
    label = f"{weights.get('type')}{weights.get('num_bits')}"
    return label if label in integer.BITS_OF_LABEL else None


def _is_float(spec: Any, bits: int) -> bool:
    return (
        spec is not None
        and (spec.get("type"), spec.get("num_bits")) == ("float", bits)
        and spec.get("symmetric", True)
    )


def _is_fp8(spec: Any) -> bool:
    return _is_float(spec, 8)


def _is_mxfp4(spec: Any) -> bool:
    return (
        _is_float(spec, 4)
        and (spec.get("strategy", "group"), spec.get("group_size")) == ("group", BLOCK_SIZE)
        and spec.get("scale_dtype") in (None, "torch.uint8", "torch.float8_e8m0fnu")
    )


def _describe(spec: Any) -> str:
    if spec is None:
        return "unquantized"
    keys = ("strategy", "group_size", "scale_dtype", "dynamic")
    details = ", ".join(f"{key} = {spec[key]}" for key in keys if spec.get(key) is not None)
    kind = "fp" if spec.get("type") == "float" else spec.get("type")
    return f"{kind}{spec.get('num_bits')} ({details})"
