"""The block rotation, and how compressed-tensors and Quark record it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE, rotate_blocks
from mxfp4_linear.recipe.names import NamePatterns

TRANSFORM_NAME = "rotation"  # of the transform that we write
QUARK_MATRIX = "input_rotation"

_FOLDED_LOCATIONS = ("weight_input", "weight_output")  # already multiplied into the weights


@dataclass(frozen=True)
class Rotation:
    """Layers whose input passes through the Sylvester Hadamard matrix in blocks of 32."""

    name: str
    targets: list[str]
    ignore: list[str]
    matrix_name: str  # the tensor under a rotated layer that holds the matrix, or one for all does

    def applies_to(self, layer: str) -> bool:
        targets, ignore = self._patterns
        return targets.matches(layer) and not ignore.matches(layer)

    @cached_property
    def _patterns(self) -> tuple[NamePatterns, NamePatterns]:
        return linear_patterns(self.targets), linear_patterns(self.ignore)


def linear_patterns(entries: Sequence[str]) -> NamePatterns:
    """Read compressed-tensors' patterns for linear layers, where the class name means all."""
    return NamePatterns("*" if entry == "Linear" else entry for entry in as_list(entries))


def from_transform_config(transform_config: Mapping[str, Any] | None) -> Rotation | None:
    rotations = []
    for name, group in ((transform_config or {}).get("config_groups") or {}).items():
        for step in group.get("apply") or []:
            if step["location"] not in _FOLDED_LOCATIONS:
                _check_online_step(name, group, step["location"])
                targets, ignore = as_list(step["targets"]), as_list(step.get("ignore") or [])
                rotations.append(Rotation(name, targets, ignore, f"{name}_input.weight"))
    if len(rotations) > 1:
        names = ", ".join(rotation.name for rotation in rotations)
        raise MXFP4Error(f"transform_config has several online rotations ({names}); one can run")
    return rotations[0] if rotations else None


def to_transform_config(ignore: Sequence[str]) -> dict[str, Any]:
    layers = {"targets": ["Linear"], "ignore": list(ignore)}
    group = {
        "type": "hadamard",
        "apply": [
            {**layers, "location": "input", "inverse": False},
            {**layers, "location": "weight_input", "inverse": True},
        ],
        "head_dim": BLOCK_SIZE,
        "randomize": False,
        "requires_grad": False,
        "precision": "torch.float32",
    }
    return {"config_groups": {TRANSFORM_NAME: group}}


def from_algorithm(algorithm: Mapping[str, Any]) -> Rotation | None:
    """Read an entry of Quark's `algo_config`. None means that it is folded into the weights."""
    # A config that does not say may be online, so it counts as one.
    r3, r4, r1 = (
        algorithm.get("r3", True),
        algorithm.get("r4", True),
        algorithm.get("online_r1_rotation"),
    )
    if not (r1 or r3 or r4):
        return None
    online = algorithm.get("online_config") or {}
    settings = {
        "rotation_size": (algorithm.get("rotation_size"), BLOCK_SIZE),
        "r3": (bool(r3), False),
        "random_r1": (bool(r1 and algorithm.get("random_r1")), False),
        "trainable": (bool(algorithm.get("trainable")), False),
        "use_input_prescale": (bool(online.get("use_input_prescale")), False),
    }
    _check_settings("algo_config", algorithm["name"], settings)
    targets = as_list(online.get("online_rotation_layers") or [])
    if not targets:
        steps = [s for steps in algorithm["scaling_layers"].values() for s in steps] if r1 else []
        modules = [
            name for step in steps for name in step.get("target_modules") or step["next_modules"]
        ]
        targets = [name.replace("layer_id", "*") for name in modules if "layer_id" in name]
        targets += ["*down_proj"] * bool(r4)
    return Rotation(algorithm["name"], targets, [], QUARK_MATRIX)


def to_algorithm(rotated: Sequence[str]) -> dict[str, Any]:
    """Readers go by the list of layers, but Quark's config also demands the patterns."""
    families = {re.sub(r"(?<=\.)\d+(?=\.)", "layer_id", name, count=1): None for name in rotated}
    steps = [{"target_modules": [family]} for family in families]
    return {
        "name": "rotation",
        "rotation_size": BLOCK_SIZE,
        **dict.fromkeys(("r1", "online_r1_rotation"), True),
        **dict.fromkeys(("r2", "r3", "random_r1", "random_r2", "trainable"), False),
        "r4": any(name.endswith("down_proj") for name in rotated),
        "online_config": {
            "shared_parallel": False,
            "use_input_prescale": False,
            "online_rotation_layers": list(rotated),
        },
        "scaling_layers": {"first_layer": steps, "middle_layers": steps, "last_layer": []},
    }


def sylvester_matrix() -> torch.Tensor:
    """The matrix as it is stored: entries of 1 and -1, not yet normalized."""
    return rotate_blocks(torch.eye(BLOCK_SIZE, device="cpu")).sign()


def check_rotation_matrix(stored: torch.Tensor) -> None:
    if stored.dtype == torch.float4_e2m1fn_x2 or not stored.float().cpu().equal(sylvester_matrix()):
        raise MXFP4Error(
            f"unknown rotation: the stored matrix is not Sylvester's Hadamard matrix of size "
            f"{BLOCK_SIZE}, the only one that the kernels apply"
        )


def _check_online_step(name: str, group: Mapping[str, Any], location: str) -> None:
    settings = {
        "type": (group.get("type"), "hadamard"),
        "location": (location, "input"),
        "head_dim": (group.get("head_dim"), BLOCK_SIZE),
        "randomize": (bool(group.get("randomize")), False),
        "requires_grad": (bool(group.get("requires_grad")), False),
    }
    _check_settings("transform_config", name, settings)


def _check_settings(entry: str, name: str, settings: Mapping[str, tuple[Any, Any]]) -> None:
    for key, (found, supported) in settings.items():
        if found != supported:
            raise MXFP4Error(
                f"{entry} has the unknown rotation {name!r}, with {key} = {found!r}; the "
                f"only one that can run is a fixed Hadamard on the input, in blocks of {BLOCK_SIZE}"
            )


def as_list(entries: Sequence[str]) -> list[str]:
    return [entries] if isinstance(entries, str) else list(entries)
