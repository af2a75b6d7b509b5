"""What we need to know of an engine's block of experts, in the same terms for both engines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.integrations.serving.settings import LayerFormat
from mxfp4_linear.operation import Activation
from mxfp4_linear.recipe.expert_activation import experts_activation


@dataclass(frozen=True)
class ExpertsBlock:
    """An engine's layer of experts, as this rank sees it."""

    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int  # over all ranks
    tp_rank: int
    tp_size: int
    dtype: torch.dtype
    activation: Activation | None  # None if our kernels lack it
    weighs_input: bool
    has_bias: bool
    is_interleaved: bool  # the checkpoint alternates rows of gate and up, as gpt-oss's does
    has_shared_expert: bool  # as the last of the routed ones
    has_aiter: bool
    obstacle: str | None  # a setting of the engine's under which we cannot run it

    @property
    def halves(self) -> int:
        return 2 if self.activation and self.activation.gated else 1

    @property
    def has_halves(self) -> bool:
        """Whether up's rows surely begin in the middle of the first stack, whoever holds it."""
        return self.halves == 2 and not self.is_interleaved

    @property
    def width(self) -> int:
        """Each rank has room for the same number of whole blocks, and pads its share with zeros."""
        return -(-self.intermediate // (BLOCK_SIZE * self.tp_size)) * BLOCK_SIZE

    @property
    def share(self) -> range:
        return range(self.intermediate)[self.tp_rank * self.width :][: self.width]

    @property
    def weight_count(self) -> int:
        return self.experts * (self.halves + 1) * self.hidden * self.intermediate

    def obstacle_for(self, stored: LayerFormat) -> str | None:
        if self.activation is None:
            return "our kernels lack this model's activation"
        if self.hidden % BLOCK_SIZE or self.intermediate % BLOCK_SIZE:
            return f"their sizes are not multiples of {BLOCK_SIZE}"
        if self.has_bias and stored.codes_name is None:
            return "the engine loads float gpt-oss past any quantizer; convert the model first"
        return self.obstacle


def layer_activation(name: str, gated: bool, constants: Mapping[str, Any]) -> Activation | None:
    """Read an engine's settings of a layer, under a config's keys. None if our kernels lack it."""
    try:
        return experts_activation({**constants, "hidden_act": name}, "", gated)
    except MXFP4Error:
        return None


def config_activation(hf_config: Any, prefix: str) -> Activation:
    """For the engines' Transformers backends, which run SiLU whatever the config says."""
    with naming(prefix):
        return experts_activation(hf_config.to_dict(), prefix)
