"""Latent attention (DeepSeek's MLA), which reads `kv_b_proj.weight` to fold it into attention."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import WEIGHT_LOADER_V2_SUPPORTED
from torch import nn

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations.serving import METHOD_NAME
from mxfp4_linear.integrations.sglang import hooks
from mxfp4_linear.integrations.sglang.linear import MXFP4LinearMethod

LAYER_NAME = "kv_b_proj"
FOLDING_STEP = (
    "sglang.srt.models.deepseek_common.deepseek_weight_loader."
    "DeepseekV2WeightLoaderMixin.post_load_weights"
)


class LatentExpansionMethod(MXFP4LinearMethod):
    """The method of a `kv_b_proj`: it makes sure that the model folded floats, not codes."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.was_folded = False
        hooks.wrap(FOLDING_STEP, _fold_float_weights)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.was_folded:
            raise MXFP4Error(
                f"{self.served.name}: this model's SGLang code needs the layer unquantized; "
                f"convert the checkpoint with --ignore '*{LAYER_NAME}'"
            )
        super().process_weights_after_loading(layer)


WEIGHT_LOADER_V2_SUPPORTED.append(LatentExpansionMethod.__name__)


class _FloatStandIn(nn.Module):
    """What the folding step sees in place of a quantized layer. It decodes only when read."""

    quant_method = None

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.decode = functools.partial(layer.quant_method.dequantize, layer)

    @property
    def weight(self) -> torch.Tensor:
        return self.decode()


def _fold_float_weights(fold: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    layers = {
        parent: layer
        for parent in model.modules()
        if (layer := getattr(parent, LAYER_NAME, None)) is not None
        and isinstance(getattr(layer, "quant_method", None), LatentExpansionMethod)
    }
    config = model.quant_config
    try:
        # Given Quark's config, SGLang with aiter rounds the folded weights and their inputs to
        # MXFP4 again, and knows no float type but bfloat16. That suits only plain w4a4.
        if not all(map(_may_be_rounded, layers.values())):
            model.quant_config = copy.copy(config)  # FP8 layers beside ours need the rest of it
            model.quant_config.get_name = lambda: METHOD_NAME
        for parent, layer in layers.items():
            setattr(parent, LAYER_NAME, _FloatStandIn(layer))
        fold(model, *args, **kwargs)
    finally:
        model.quant_config = config
        for parent, layer in layers.items():
            setattr(parent, LAYER_NAME, layer)
            layer.quant_method.was_folded = True


def _may_be_rounded(layer: Any) -> bool:
    scheme, rotate = layer.quant_method.served.operation[:2]
    return bool(scheme.rounds_to_mxfp4 and not rotate and layer.params_dtype == torch.bfloat16)
