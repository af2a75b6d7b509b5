"""Intel's AutoRound, in its own format: `<layer>.weight_packed` and `<layer>.weight_scale`."""

from collections.abc import Mapping
from typing import Any

from mxfp4_linear.checkpoints.encodings import fp8
from mxfp4_linear.checkpoints.formats.description import (
    FP8_BY_GROUP,
    INPUTS_THAT_RUN,
    Quantization,
    Rule,
    Setting,
    scale_rule_note,
)
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.operation import W4A4, W4A16

NAME = "auto-round"

_TRANSFORMS = ("rotation_config", "hadamard_config", "spinquant_config", "transform_config")
_FLOAT_BITS = 16


def read(config: Mapping[str, Any]) -> Quantization:
    if transform := next(filter(config.get, _TRANSFORMS), None):
        raise MXFP4Error(f"AutoRound's {transform} rotates inputs in a way that cannot run here")
    names: list[Rule] = []
    expressions: list[Rule] = []
    for key, changes in (config.get("extra_config") or {}).items():
        with naming(f"layers {key!r}"):
            setting = _setting({**config, **changes})
        if set(key) & set("*+?^$()[]{}|\\"):  # the tool searches a name for such a key
            expressions.append((f"re:.*?(?:{key})", setting))
        else:
            names.append((f"{key}.*" if key.endswith("experts") else key, setting))
    return Quantization(NAME, [*names, *expressions, ("*", _setting(config))])


def _setting(entry: Mapping[str, Any]) -> Setting | None:
    bits, kind, group = entry["bits"], str(entry.get("data_type", "int")), entry.get("group_size")
    if bits >= _FLOAT_BITS:
        return None
    if not (_is_mx(kind, group) and bits in (4, 8)):
        raise MXFP4Error(
            f"the weights are {kind} of {bits} bits in groups of {group}; "
            "only MXFP4 and MXFP8 can be read"
        )
    if bits == 8:
        return Setting(fp8.Fp8.label, block=fp8.MX_BLOCK)
    bits, kind = entry.get("act_bits") or _FLOAT_BITS, str(entry.get("act_data_type") or kind)
    if bits >= _FLOAT_BITS:
        return Setting(W4A16.name)
    if _is_mx(kind, entry.get("act_group_size") or group) and entry.get("act_dynamic") is not False:
        if bits == 4:
            rule = "rceil" if kind.endswith("rceil") else "floor"
            return Setting(W4A4.name, note=scale_rule_note(rule))
        if bits == 8:
            return FP8_BY_GROUP
    raise MXFP4Error(f"the activations are {kind} of {bits} bits; {INPUTS_THAT_RUN}")


def _is_mx(kind: str, group: object) -> bool:
    return kind.startswith("mx_fp") and group == BLOCK_SIZE
