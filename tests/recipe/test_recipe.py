"""`convert`, `quantize_model` and `MXFP4Config` quantize the same layers, to the same bytes."""

import contextlib
import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from mxfp4_linear import MXFP4Config, load_model, quantize_model
from mxfp4_linear.convert import convert
from mxfp4_linear.model.linears import is_linear
from mxfp4_linear.model.scan import scan
from tests.checkpoints.helpers import assert_same, mxfp4_layers
from tests.checkpoints.models import MODELS, NO_HEAD_DIM, VISION, build_model, tiny_model
from tests.model.weight_reads import layers_read_directly

pytestmark = pytest.mark.filterwarnings("ignore:Quantized")
T5 = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1}
WAVLM = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16}
ARCHITECTURES = {kind: entry[:2] for kind, entry in MODELS.items()} | {
    "bert": ("BertForSequenceClassification", NO_HEAD_DIM),
    "mamba": ("MambaForCausalLM", NO_HEAD_DIM | {"time_step_rank": 32}),
    "t5": ("T5ForConditionalGeneration", T5),
    "vit": ("ViTForImageClassification", VISION),
    "wavlm": ("WavLMModel", NO_HEAD_DIM | WAVLM),
}


def quantized(model):
    layers = mxfp4_layers(model)
    weights = {name: layer.packed_weight.to_plain() for name, layer in layers.items()}
    return {name: layer.operation for name, layer in layers.items()}, weights


def assert_all_three_agree(model, folder, **options):
    model.save_pretrained(folder / "in")
    convert(folder / "in", folder / "out", **options)
    loaded = type(model).from_pretrained(folder / "in", quantization_config=MXFP4Config(**options))
    quantize_model(model, **options)
    operations, weights = quantized(load_model(folder / "out"))
    for other in map(quantized, (loaded, model)):
        assert other[0] == operations
        assert_same(other[1], weights)
    return operations


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_defaults_agree(kind, tmp_path):
    assert assert_all_three_agree(build_model(*ARCHITECTURES[kind]), tmp_path, rotate=True)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("qwen2", "lm_head"), ("qwen2_moe", "shared_expert_gate"), ("gemma3", "vision_tower")],
)
def test_a_layer_that_stays_by_default_is_opted_in_by_name(kind, pattern, tmp_path):
    options = {"scheme_for": {"*": "w4a4", pattern: "w4a16"}, "ignore": ["o_proj"], "rotate": True}
    operations = assert_all_three_agree(tiny_model(kind), tmp_path, **options)
    assert {pattern in name for name, op in operations.items() if op.scheme.name == "w4a16"} == {
        True
    }
    assert not any(op.rotate for name, op in operations.items() if name == "lm_head")


def test_names_mean_something_only_inside_transformers_models():
    own = nn.ModuleDict({"gate": nn.Linear(32, 32), "vision_model": tiny_model("qwen2_moe")})
    twin = copy.deepcopy(own.vision_model)
    names = [f"vision_model.{name}" for name in quantize_model(twin).quantized]
    assert quantize_model(own).quantized == ["gate", *names]


def unlisted_reads(model):
    read, reasons = layers_read_directly(model), scan(model).reasons
    return [n for n, m in model.named_modules() if m in read and is_linear(m) and n not in reasons]


@pytest.mark.parametrize("kind", ["wavlm", "mamba", "deepseek_v3", "falcon"])
def test_every_weight_that_a_model_reads_is_listed(kind):
    model = build_model(*ARCHITECTURES[kind])
    assert not unlisted_reads(model)
    assert layers_read_directly(model) or kind != "wavlm"


@pytest.mark.slow
def test_so_it_is_in_all_of_transformers():
    found = {}
    for model_type in MODEL_MAPPING_NAMES:
        with contextlib.suppress(Exception), torch.device("meta"):  # some have no default config
            model = transformers.AutoModel.from_config(
                transformers.AutoConfig.for_model(model_type)
            )
            found[model_type] = unlisted_reads(model)
    assert len(found) > 400
    assert {model_type: names for model_type, names in found.items() if names} == {}
