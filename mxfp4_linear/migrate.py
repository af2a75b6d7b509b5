"""Open what earlier releases stored. Nothing else in the package knows their forms.

The tables here are frozen: they describe what a release wrote, and not today's classes. This
module imports no torch and no later part of the package.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from mxfp4_linear.operation import Operation

# What pickles name, by a module that is gone, with the name of the class that took its place.
_PICKLED = {
    "layer": {"MXFP4Linear": "MXFP4Linear"},
    "experts": {"MXFP4Experts": "MXFP4Experts"},
    "fusion": {"FusedLinear": "FusedLinear"},
    "integrations.experts": {"Experts": "ExpertLoop", "Llama4Experts": "ExpertLoop"},
    "integrations.fusion": {"_Fusion": "Fusion", "_new_fused_mlp": "FusedMLP"},
    "integrations.grouped": dict.fromkeys(
        ("GroupedExperts", "Llama4GroupedExperts"), "MXFP4Experts"
    ),
    "integrations.projections": {
        "Expert": "ModuleDict",
        "Projection": "Projection",
        "Stacks": "MXFP4Experts",
    },
    "integrations.pytorch": {"SwapReport": "SwapReport"},
    "integrations.recipe": {"Calibration": "CalibrationOptions"},
    "integrations.transformers.quantizer": {
        name: name for name in ("MXFP4Config", "MXFP4Quantizer", "StoredConfig")
    },
}

_TRITON = "operands staged block_m block_n block_k warps stages splits reduction"
_HIP = "tile rows fold waves splits depth"
_CUDA = "tokens tiles row_warps k_warps splits depth prefetch overlap"
_WHOLE_TOKENS = f"{_CUDA} chunk_steps blocks_per_sm"

# Version 1 of the tuning file told a backend's kernels apart by the fields of their plans.
_KERNELS_OF_VERSION_1 = (
    ("reference", "reference", ""),
    ("aiter", "gemm", "tokens rows"),
    ("triton", "gemm", _TRITON),
    ("triton", "gemm", f"{_TRITON} write_through"),
    ("triton", "experts", f"{_TRITON} sorts"),
    ("hip", "decode", _HIP),
    ("hip", "decode", f"{_HIP} staged write_through"),
    ("cuda", "decode", f"{_CUDA} chunk_steps"),
    ("cuda", "decode_whole_tokens", _WHOLE_TOKENS),
    ("cuda", "decode_experts", f"{_WHOLE_TOKENS} down_tiles down_row_warps down_k_warps"),
    ("cuda", "gemm", f"{_CUDA} stages float8"),
    ("cuda", "gemm_scratch_split", f"{_CUDA} stages float8 gather_tokens gather_warps"),
    ("cuda", "prefill", f"{_CUDA} stages"),
    ("cuda", "prefill_stream_k", f"{_CUDA} stages blocks"),
    ("cuda", "stream", f"{_CUDA} stages float8 spans decodes_ahead stream_k blocks"),
)


def tuning_file(content: dict[str, Any]) -> dict[str, Any]:
    """Bring a tuning file of version 1 to version 2. Damage is left for the reader to name."""
    if content.get("version") != 1:
        return content
    plans = content.get("plans")
    if isinstance(plans, list):
        plans = [_with_kernel(entry) if isinstance(entry, dict) else entry for entry in plans]
    return content | {"version": 2, "plans": plans}


def stand_in_for_old_modules(find: Callable[[str], Any]) -> None:
    """Let plain `torch.load` import what old pickles name. `find` gives today's class of a name."""

    def stored(names: Mapping[str, str], name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        kind = find(names[name])
        return partial(_new_fused_mlp, kind) if name == "_new_fused_mlp" else kind

    for path, names in _PICKLED.items():
        module = sys.modules[f"{__package__}.{path}"] = ModuleType(f"{__package__}.{path}")
        vars(module)["__getattr__"] = partial(stored, names)


def _new_fused_mlp(kind: Any, replaced_class: type) -> Any:
    mlp = kind.__new__(kind)
    vars(mlp)["_replaced_class"] = replaced_class
    return mlp


def module_state(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Bring the attributes of a pickled layer or block of experts up to date."""
    if "scheme" in state:  # a layer of the first release
        state["operation"] = Operation.named(state.pop("scheme"), state.pop("rotate"))
        state["_buffers"]["input_scale"] = None
        state["_non_persistent_buffers_set"].add("input_scale")
    elif "stacks" in state and "index" in state:  # a projection of the second
        state["block"] = state.pop("stacks")
    elif "stacks" in state:  # its block, which kept the weights in an object apart
        stacks = state.pop("stacks")
        state = vars(stacks) | state
        touched = state.pop("touched")
        state["is_routed_by_position"] = type(state["gating"]).__name__ == "Llama4TextExperts"
        state["_modules"] = {k: v for k, v in state["_modules"].items() if int(k) in touched}
        for part in (part for expert in state["_modules"].values() for part in expert.modules()):
            vars(part).pop("stacks", None)
            if vars(part).get("block") is stacks:
                vars(part)["block"] = module
    return state


def mark_rotated(state: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return a state of version 0.1.0 with the mark of rotation, for the layers that rotate.

    That version did not record it, so this takes the caller's word that the weights were saved
    from a model with the same rotation.
    """
    marked = dict(state)
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if getattr(module, "rotate", None) is True and f"{prefix}weight_scale" in state:
            marked[f"{prefix}input_rotation"] = state[f"{prefix}weight_scale"].new_full((1,), 32)
    return marked


def _with_kernel(entry: dict[str, Any]) -> dict[str, Any]:
    plan: Any = entry.get("plan")
    stored = entry.get("backend"), set(plan) if isinstance(plan, dict) else None
    for backend, kernel, fields in _KERNELS_OF_VERSION_1:
        if stored == (backend, set(fields.split())):
            kept = {name: plan[name] for name in plan if not _is_obsolete(kernel, plan, name)}
            return entry | {"kernel": kernel, "plan": kept}
    return entry | {"kernel": "unknown"}


def _is_obsolete(kernel: str, plan: dict[str, Any], field: str) -> bool:
    """CUDA's GEMM no longer takes FP8, so a plan that asks for it keeps the field, and warns."""
    if kernel.startswith("gemm") and field == "float8":
        return plan[field] is False
    return kernel == "stream" and field in ("spans", "decodes_ahead")
