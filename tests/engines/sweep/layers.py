"""vLLM's model without its engine, so that a CPU can load what only a GPU could run."""

import re
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from mxfp4_linear import dequantize
from tests.checkpoints.helpers import read_config
from tests.engines.sweep import stand_ins
from tests.engines.sweep.settings import OVERRIDES
from tests.engines.vllm_driver import EAGER, SMALL, quick_start, served

_CACHE_SCALE = re.compile(r"\.([qkv]|prob)_(scale|zero_point)$")  # any quantized model has them


@contextmanager
def loaded(checkpoint, quantization=None):
    """Yield the model with its weights as they arrived, before any method has repacked them."""
    model_type = read_config(checkpoint)["model_type"]
    options = {"quantization": quantization, **overrides(checkpoint)}
    with stand_ins.for_loading(model_type), quick_start(), ExitStack() as stack:
        config = EngineArgs(str(checkpoint), **SMALL | EAGER | options).create_engine_config()
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        meeting = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        # What no loader fills must be the same in two models.
        with mock.patch.object(torch, "empty", _zeros_for(torch.empty)):
            model = loader.create_model(config, config.model_config)
        model.load_weights(loader.get_all_weights(config.model_config, model))
        yield model


def overrides(checkpoint):
    return {"hf_overrides": OVERRIDES.get(read_config(checkpoint)["model_type"], {})}


def float_weights(model):
    """Return each parameter, with ours decoded and named as a float model's, and our layers."""
    weights = {n: each.data for n, each in model.named_parameters() if not _CACHE_SCALE.search(n)}
    ours = {name: layer for name, layer in model.named_modules() if served(layer)}
    for name, layer in ours.items():
        block = getattr(served(layer), "block", None)
        for stack in (f"{name}.w13_", f"{name}.w2_") if block else (f"{name}.",):
            codes = weights.pop(stack + "weight_packed", weights.get(stack + "weight"))
            weights[stack + "weight"] = dequantize(codes, weights.pop(stack + "weight_scale"))
            if stack + "weight_bias" in weights:
                weights[stack + "bias"] = weights.pop(stack + "weight_bias")
        if block and block.is_interleaved:
            for key in (f"{name}.w13_weight", f"{name}.w13_bias"):
                weights[key] = torch.stack(weights[key].chunk(2, dim=1), dim=2).flatten(1, 2)
    return weights, ours


def _zeros_for(empty):
    return lambda *args, **kwargs: empty(*args, **kwargs).detach().zero_()
