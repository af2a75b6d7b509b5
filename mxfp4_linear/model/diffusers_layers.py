"""Which weights of a diffusers checkpoint are linear layers, found by building its model empty."""

import torch

from mxfp4_linear.checkpoints.conversion_plan import without_quantization
from mxfp4_linear.checkpoints.source import Source
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.model.scan import scan
from mxfp4_linear.recipe.selection import Reasons


def unquantizable_layers(source: Source) -> Reasons:
    config = without_quantization(source.checkpoint.config)
    try:
        import diffusers

        with torch.device("meta"):
            model = getattr(diffusers, config["_class_name"]).from_config(config)
    except Exception as error:  # a model meets a bad config with whatever error comes
        raise MXFP4Error(
            f"{source.checkpoint.folder}: diffusers cannot build its {config['_class_name']!r} "
            f"({error!r}); install or upgrade diffusers, or load the model and use quantize_model"
        ) from error
    widths, reasons, _ = scan(model)
    if missing := sorted(widths.keys() - source.layers.keys()):
        raise MXFP4Error(f"{source.checkpoint.folder}: the checkpoint lacks {missing[0]}.weight")
    return dict.fromkeys(source.layers.keys() - widths.keys(), "not a linear layer") | dict(reasons)
