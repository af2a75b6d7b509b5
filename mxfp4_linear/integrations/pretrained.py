"""Saving and counting in Transformers and diffusers, for a model with MXFP4 layers.

The wrappers import nothing more until they meet such a model.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.integrations.patching import wrap
from mxfp4_linear.model.linears import QuantizedLinear, quantized_layers
from mxfp4_linear.nn.experts import MXFP4Experts
from mxfp4_linear.nn.projections import Projection
from mxfp4_linear.recipe.names import summarize

_PUSH_OPTIONS = ("commit_message", "private", "token", "create_pr")


def extend_transformers(modeling: Any) -> None:
    wrap(modeling.PreTrainedModel, "save_pretrained", partial(_save, _write_transformers))
    wrap(modeling.PreTrainedModel, "dequantize", _dequantize)
    wrap(modeling.PreTrainedModel, "num_parameters", _count_packed_too)


def extend_diffusers(modeling: Any) -> None:
    wrap(modeling.ModelMixin, "save_pretrained", partial(_save, _write_diffusers))
    wrap(modeling.ModelMixin, "dequantize", _dequantize_diffusers)
    wrap(modeling.ModelMixin, "num_parameters", _count_packed_too)


def extend_trainer(trainer: Any) -> None:
    """Its own check of quantized models would forbid training the other parameters."""
    wrap(trainer.Trainer, "__init__", _warn_without_adapter)


def _save(write: Callable[..., None], save: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    only_adapter_is_saved = getattr(model, "_hf_peft_config_loaded", False) and (
        write is _write_transformers
    )
    if only_adapter_is_saved or not (layers := quantized_layers(model)):
        return save(model, *args, **kwargs)
    for path in layers:
        if {"base_layer", "original_module"}.intersection(path.split(".")):
            raise MXFP4Error(
                f"cannot save {path}, which is wrapped in an adapter that cannot be merged "
                "into MXFP4 weights; save the adapter alone, and the model after unload()"
            )
    _, *given = inspect.signature(save).bind(model, *args, **kwargs).arguments.items()
    options = dict(given)
    options |= options.pop("kwargs", {})
    for name in ("variant", "distributed_checkpoint", "use_flashpack"):
        if options.get(name):
            raise MXFP4Error(
                f"cannot save MXFP4 layers with {name}=, since the folder's one config describes "
                "them as its usual weights; leave it out, and save to a folder of their own"
            )
    folder, pushes = Path(options.pop("save_directory")), options.pop("push_to_hub", False)
    write(partial(save, model), model, folder, options)
    if pushes and options.get("is_main_process", True):
        hub_options = {name: options[name] for name in _PUSH_OPTIONS if name in options}
        model.push_to_hub(options.get("repo_id", folder.name), **hub_options)
    return None


def _write_transformers(*arguments: Any) -> None:
    from mxfp4_linear.integrations.transformers.saving import write

    write(*arguments)


def _write_diffusers(*arguments: Any) -> None:
    from mxfp4_linear.integrations.diffusers import write

    write(*arguments)


def _dequantize(dequantize: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The method needs a quantizer, which a model has only if `from_pretrained` gave its layers."""
    if getattr(model, "hf_quantizer", None) is None and quantized_layers(model):
        from mxfp4_linear.model.loader.quantizer import LoadingConfig, MXFP4Quantizer

        return MXFP4Quantizer(LoadingConfig()).dequantize(model, *args, **kwargs)
    return dequantize(model, *args, **kwargs)


def _dequantize_diffusers(stock: Any, model: Any) -> Any:
    from mxfp4_linear.integrations.diffusers import dequantize

    return dequantize(model) if quantized_layers(model) else stock(model)


def _count_packed_too(
    count: Any, model: Any, only_trainable: bool = False, *args: Any, **kw: Any
) -> int:
    """Packed weights, and the biases of experts, are not among `parameters()`."""
    packed = 0
    for module in () if only_trainable else model.modules():
        if isinstance(module, MXFP4Experts):
            stacks, biases = module.packed_experts[:3], module.packed_experts[3:]
            packed += sum(len(module) * stack.n * stack.k for stack in stacks if stack)
            packed += sum(bias.numel() for bias in biases if bias is not None)
        elif isinstance(module, QuantizedLinear) and not isinstance(module, Projection):
            packed += module.out_features * module.in_features
    return count(model, only_trainable, *args, **kw) + packed


def _warn_without_adapter(initialize: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    initialize(trainer, *args, **kwargs)
    layers = quantized_layers(trainer.model)
    if layers and not any(hasattr(module, "peft_config") for module in trainer.model.modules()):
        warnings.warn(
            f"the model has no adapter, so the MXFP4 weights of {summarize(layers)} will not "
            "train, only its other parameters; add a LoRA adapter with peft.get_peft_model",
            stacklevel=3,
        )
