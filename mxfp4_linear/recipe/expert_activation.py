"""The activation of a model's experts, read from its config. One partly understood is refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.operation import ACTIVATIONS, Activation

_NAME_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
_ALIASES = {
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "swigluoai": "gpt-oss",
}
# Models whose code fixes the function, whatever their config calls it, with its default constants.
_ACTIVATION_OF_MODEL = {
    model_type: activation
    for activation, model_types in (
        (ACTIVATIONS["gpt-oss"], ("gpt_oss", "openai_privacy_filter", "minimax_m3_vl_text")),
        (Activation("silu", limit=10.0), ("deepseek_v4", "glm5_next_text", "hy_v4")),
        (Activation("silu_step"), ("step3p5", "step5", "bailing_hybrid", "gigachat3_5")),
        (Activation("situ", limit=25.0, alpha=4.0), ("inkling2_text", "inkling2_loop_text")),
        (ACTIVATIONS["situ"], ("ernie5_5_moe",)),
        (Activation("relu2"), ("ergo",)),
    )
    for model_type in model_types
}

# The keys that set each field of a gated `Activation`, by its function and offset.
_LIMIT_KEYS = ("swiglu_limit", "swiglu_limits", "expert_swiglu_limit_list")
_CONSTANT_KEYS: dict[tuple[str, float], dict[str, tuple[str, ...]]] = {
    ("silu", 0.0): {"limit": _LIMIT_KEYS},
    ("silu", 1.0): {
        "limit": _LIMIT_KEYS,
        "alpha": ("swiglu_alpha", "hidden_act_alpha"),
        "offset": ("swiglu_beta",),
    },
    ("silu_step", 0.0): {"limit": _LIMIT_KEYS},
    ("situ", 0.0): {
        "limit": ("activation_situ_linear_beta", "mlp_up_softcap"),
        "alpha": ("activation_situ_beta", "mlp_gate_softcap"),
    },
}
# Any key that may be a constant of the routed experts' activation, whether we know it or not.
_ANY_CONSTANT = re.compile(
    r"(?!.*share)(?:(?:\w+_)?(?:swiglu|situ|gegelu|geglu|glu|gemm1|act|activation)_"
    r"|(?:(?:mlp|moe|ffn|experts?)_(?:gate_|up_)?|(?=clamp_limit))(?=clamp|softcap|limit))"
    r"\w*?(?:alpha|beta|limit|param|clamp|softcap|threshold|offset|sparsity)\w*"
)
# Some models clamp before the SiLU and others after it, and a list of limits does not tell which.
_CLAMPS_BEFORE_SILU_BY_BLOCK = ("exaone_moe",)


def experts_activation(config: Mapping[str, Any], block: str, gated: bool = True) -> Activation:
    """Return what follows the gate and up projections in the block of experts of this name."""
    activation = _named_activation(config, gated)
    fields = _CONSTANT_KEYS.get((activation.function, activation.offset), {}) if gated else {}
    stated = {key: _in_block(config, key, block) for key in filter(_ANY_CONSTANT.fullmatch, config)}
    is_plain = activation == ACTIVATIONS["silu"]
    is_order_unknown = is_plain and config.get("model_type") not in _CLAMPS_BEFORE_SILU_BY_BLOCK
    constants: dict[str, Any] = {}
    for key, value in stated.items():
        field = next((field for field, keys in fields.items() if key in keys), None)
        if not value or value == math.inf:  # null and 0 mean that there is none
            activation = activation._replace(limit=math.inf) if field == "limit" else activation
        elif field is None or type(value) not in (int, float) or not value > 0:
            raise _not_understood(f"{key} = {value!r} with {activation.function}")
        elif constants.setdefault(field, float(value)) != value:
            raise _not_understood(f"{key} = {value!r} beside another {field}")
        elif isinstance(config[key], list) and is_order_unknown:
            raise _not_understood(f"{key}, which may apply before or after the SiLU")
    if activation == ACTIVATIONS["situ"] and "alpha" not in constants:
        raise _not_understood("situ without activation_situ_beta")
    activation = activation._replace(**constants)
    return ACTIVATIONS["silu"] if activation == Activation("silu_step") else activation


def _named_activation(config: Mapping[str, Any], gated: bool) -> Activation:
    if fixed := _ACTIVATION_OF_MODEL.get(str(config.get("model_type"))):
        return fixed._replace(gated=gated)
    name = next((str(config[key]) for key in _NAME_KEYS if config.get(key)), "silu")
    activation = ACTIVATIONS.get(_ALIASES.get(name, name) + "_no_mul" * (not gated))
    if activation is None:
        raise MXFP4Error(f"the experts' activation {name!r} is not one that the kernels have")
    return activation


def _in_block(config: Mapping[str, Any], key: str, block: str) -> Any:
    """A list has a value for each decoder layer."""
    value, index = config[key], re.search(r"(?:^|\.)(\d+)\.", block)
    if not isinstance(value, list):
        return value
    if not any(value):
        return None
    if index is None or int(index[1]) >= len(value):
        raise _not_understood(f"{key}, which has no entry for {block}")
    return value[int(index[1])]


def _not_understood(what: str) -> MXFP4Error:
    return MXFP4Error(f"the experts' activation is only partly understood: the config has {what}")
