"""Float layers are excluded under the names that engines give them, and quantized ones never."""

import re

import pytest

from mxfp4_linear.checkpoints.exclusions import exclusion_patterns
from mxfp4_linear.recipe.selection import IGNORED

QUANTIZED = ["model.layers.0.self_attn.q_proj", "model.layers.0.mlp.dense"]


def excludes(skipped, model_type, name):
    patterns = exclusion_patterns({skipped: IGNORED}, QUANTIZED, model_type)
    return any(re.match(p[3:], name) if p.startswith("re:") else p == name for p in patterns)


@pytest.mark.parametrize(
    ("skipped", "model_type", "in_engine"),
    [
        ("model.per_layer_proj", "gemma3n", "language_model.model.self_decoder.per_layer_proj"),
        ("model.altup_projections.1", "gemma3n", "model.self_decoder.altup_projections.1"),
        ("model.layers.1.shared_transformer.self_attn.q_proj", "zamba2", "model.qkv_proj"),
    ],
)
def test_a_layer_that_an_engine_renames(skipped, model_type, in_engine):
    assert excludes(skipped, model_type, in_engine)


@pytest.mark.parametrize(
    ("skipped", "in_engine"),
    [
        ("model.pooler.dense", "model.layers.0.mlp.dense"),
        ("model.pooler.qkv_proj", "model.layers.0.self_attn.qkv_proj"),
        ("model.layers.1.mlp.fc", "model.layers.2.mlp.fc"),
        ("model.altup_projections.1", "model.altup_projections.10"),
    ],
)
def test_its_namesakes_are_not_excluded_with_it(skipped, in_engine):
    assert not excludes(skipped, "llama", in_engine)
