"""Options that make a config name layers, which vLLM must find under names of its own."""

import re

import torch

from mxfp4_linear.convert import convert
from mxfp4_linear.recipe.architectures import EXPERT_NAME, Cut, role_of
from tests.checkpoints.helpers import read_tensors
from tests.engines.sweep import layers
from tests.engines.sweep.limits import FAILING_OPTIONS, FP8, IGNORE, QUARK, ROTATE
from tests.engines.vllm_driver import served


def assert_takes_options(architecture, source, quantized):
    """Patterns name every dense layer, or all but one if the model has no experts."""
    dense = [name for name in quantized if not EXPERT_NAME.fullmatch(name)]
    if len(dense) == len(quantized):
        dense.remove([name for name in dense if role_of(name).cut is Cut.INPUTS][-1])
    patterns = [f"re:{re.escape(name)}$" for name in dense]
    in_fp8, in_float = {"scheme_for": dict.fromkeys(patterns, "fp8")}, {"ignore": patterns}
    quark = {"format_name": "quark"}
    variants = {
        (ROTATE, QUARK): {"rotate": True},  # our own format is Quark's
        (FP8,): in_fp8,
        (FP8, QUARK): in_fp8 | quark,
        (IGNORE,): in_float,
        (IGNORE, QUARK): in_float | quark,
    }
    failing, _ = FAILING_OPTIONS.get(architecture, ((), None))
    for index, (flags, options) in enumerate(variants.items()):
        if set(flags).isdisjoint(failing):
            converted = source.with_name(f"variant-{index}")
            convert(source, converted, scheme="w4a8", **options)
            _assert_loads(converted, rotate=ROTATE in flags)


def _assert_loads(converted, rotate):
    with layers.loaded(converted, "mxfp4_linear") as model:
        # vLLM may hold a weight twice.
        assert _fp8_count(model.parameters()) >= _fp8_count(read_tensors(converted).values())
        for name, layer in model.named_modules():
            if served(layer) or "Fp8" in type(vars(layer).get("scheme")).__name__:
                layer.quant_method.process_weights_after_loading(layer)  # which checks the load
            if served(layer) and not hasattr(served(layer), "block"):
                assert served(layer).rotate == rotate, name


def _fp8_count(tensors):
    return sum(tensor.numel() for tensor in tensors if tensor.dtype == torch.float8_e4m3fn)
