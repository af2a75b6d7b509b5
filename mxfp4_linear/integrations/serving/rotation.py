"""A checkpoint's input rotation in an engine. Each layer that has one applies it or is refused."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from mxfp4_linear.checkpoints.formats import Rotation, check_rotation_matrix
from mxfp4_linear.checkpoints.formats.rotation import linear_patterns
from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.serving.linear import frozen
from mxfp4_linear.integrations.serving.settings import USUAL_FUSIONS
from mxfp4_linear.recipe.architectures import NUMBERED_PROJECTIONS

Fusions = Mapping[str, list[str]]


class InputRotation:
    """The rotation that a `quantization_config` records, if any."""

    def __init__(self, rotation: Rotation | None) -> None:
        self.rotation = rotation

    def __bool__(self) -> bool:
        return self.rotation is not None

    def rename(self, to_engine_names: Callable[[list[str]], list[str]]) -> None:
        """Follow a model that gives its layers other names than the checkpoint does."""

        def renamed(patterns: list[str]) -> list[str]:
            classes = [pattern for pattern in patterns if pattern == "Linear"]
            return classes + to_engine_names([p for p in patterns if p != "Linear"])

        if rotation := self.rotation:
            targets, ignore = renamed(rotation.targets), renamed(rotation.ignore)
            self.rotation = dataclasses.replace(rotation, targets=targets, ignore=ignore)

    def expect_matrices(
        self, layer: nn.Module, prefix: str, stacks: Iterable[str], on_load: Callable[[], None]
    ) -> None:
        """Prepare one of our layers for the copies of the matrix that a checkpoint may hold."""
        assert self.rotation is not None
        for stack in stacks:
            name, matrix = stack + self.rotation.matrix_name, _stored_matrix(prefix, on_load)
            child, _, leaf = name.rpartition(".")
            if child:
                layer.register_module(child, nn.Module())
                vars(layer)[name] = matrix  # vLLM's experts look the dotted name up as one
            layer.get_submodule(child).register_parameter(leaf, matrix)

    def refuse_on_linear(self, prefix: str, fusions: Fusions) -> None:
        """For a linear layer that the engine runs itself."""
        if self.rotates(prefix, fusions):
            raise _unrotatable(prefix)

    def refuse_on_head(self, prefix: str) -> None:
        """Configs call the output head `lm_head`, wherever a model puts it."""
        if self.rotates("lm_head", {}):
            self.refuse_on_linear(prefix, {})

    def refuse_on_experts(self, prefix: str) -> None:
        """The engines' own MoE kernels do not rotate."""
        if self.rotates_experts(prefix):
            raise _unrotatable(prefix)

    def rotates_experts(self, prefix: str) -> bool:
        if self.rotation is None:
            return False
        targets, ignore = map(linear_patterns, (self.rotation.targets, self.rotation.ignore))
        spelled = (
            [f"{prefix}.0.{name}" for name in names] for names in NUMBERED_PROJECTIONS.items()
        )
        answers = {
            any(map(targets.matches, names)) and not any(map(ignore.matches, [prefix, *names]))
            for names in spelled
        }
        return _all_or_none(answers, prefix, "an expert's projections")

    def rotates(self, prefix: str, fusions: Fusions) -> bool:
        if self.rotation is None:
            return False
        parent, dot, leaf = prefix.rpartition(".")
        is_stored_fused = prefix in self.rotation.targets or prefix in self.rotation.ignore
        parts = [leaf] if is_stored_fused else {**USUAL_FUSIONS, **fusions}.get(leaf, [leaf])
        answers = {self.rotation.applies_to(parent + dot + part) for part in parts}
        return _all_or_none(answers, prefix, str(parts))


def _all_or_none(answers: set[bool], prefix: str, parts: str) -> bool:
    if len(answers) > 1:
        raise MXFP4Error(
            f"{prefix}: the checkpoint rotates the input of only some of {parts}, which the "
            "engine fuses into one layer; rotate all of them or none"
        )
    return answers.pop()


def _stored_matrix(prefix: str, on_load: Callable[[], None]) -> nn.Parameter:
    """Return a parameter whose loader checks the matrix and keeps nothing."""

    def check(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        with naming(prefix):
            # A model that fuses layers by concatenating their tensors stacks these too.
            for matrix in loaded_weight.split(BLOCK_SIZE):
                check_rotation_matrix(matrix)
        on_load()
        return True

    placeholder: Any = frozen(torch.empty(0))
    placeholder.weight_loader = check
    return placeholder


def _unrotatable(prefix: str) -> MXFP4Error:
    return MXFP4Error(
        f"{prefix}: the checkpoint rotates this layer's input, but {METHOD_NAME} rotates only in "
        "the MXFP4 layers that it runs; quantize the model again with this layer left out of the "
        "rotation"
    )
