"""Float models whose weights MXFP4 holds exactly, so that each is its own reference."""

import copy

import torch

from mxfp4_linear import MXFP4Experts, quantize_model
from tests.checkpoints.helpers import logits
from tests.checkpoints.models import MODELS, MOE, NO_HEAD_DIM, TEXT, build_model, round_in_place

ONE_BLOCK = {"num_hidden_layers": 1}
MOE_MODELS = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", TEXT | MOE),
    "granite": ("GraniteMoeForCausalLM", NO_HEAD_DIM | {"num_local_experts": 4}),
    **{kind: MODELS[kind][:2] for kind in ("mixtral", "qwen2_moe", "llama4", "gpt_oss")},
}


def exact_pair(class_name, settings, scheme="w4a16"):
    """Return a model that `quantize_model` swapped, and a float one of the same values."""
    reference = build_model(class_name, settings)
    model = copy.deepcopy(reference)
    return model, round_in_place(reference, quantize_model(model, scheme).quantized)


def moe_pair(kind):
    class_name, settings = MOE_MODELS[kind]
    return exact_pair(class_name, settings | ONE_BLOCK)


def expert_blocks(model):
    return [module for module in model.modules() if isinstance(module, MXFP4Experts)]


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4, rtol=1e-4)
