"""PEFT and Trainer on quantized models, each against the float model of the same values."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from mxfp4_linear import MXFP4Error, MXFP4Linear, quantize_model
from mxfp4_linear.format import rotate_blocks
from mxfp4_linear.integrations.patching import wrap
from tests.checkpoints.helpers import ROOT, TOKENS, logits, mxfp4_layers
from tests.checkpoints.models import TEXT, build_model
from tests.model.helpers import MOE_MODELS, ONE_BLOCK, assert_same_logits, exact_pair, moe_pair

pytestmark = pytest.mark.filterwarnings(
    "ignore:Quantized", "ignore:experts run one by one", "error:.*missing adapter keys"
)
LLAMA = "LlamaForCausalLM", TEXT | ONE_BLOCK
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(model, **options):
    """With factors that are all random, as after training."""
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **options)).eval()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(
            (kind, {"target_modules": ["q_proj"], "target_parameters": STACKS})
            for kind in MOE_MODELS
        ),
        ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[1:], "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": STACKS[:1], "rank_pattern": {"gate_up_proj": 2}}),
        *((kind, {"target_modules": "all-linear"}) for kind in ("mixtral", "qwen2_moe")),
    ],
)
def test_an_adapter_of_the_float_experts_runs_on_ours(kind, options, tmp_path):
    model, reference = moe_pair(kind)
    plain, bare, natively = logits(model), copy.deepcopy(model), copy.deepcopy(model)
    trained = adapted(reference, **options)
    trained.save_pretrained(tmp_path / "float")
    loaded = PeftModel.from_pretrained(model, tmp_path / "float")
    assert (logits(loaded) - plain).abs().max() > 0.05
    assert_same_logits(loaded, trained)
    natively.load_adapter(tmp_path / "float")
    assert_same_logits(natively, trained)
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(PeftModel.from_pretrained(bare, tmp_path / "again")), logits(loaded))


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen2_moe", "mixtral", "gpt_oss"])
def test_an_adapter_on_experts_trains_saves_and_loads(kind, tmp_path):
    model, _ = moe_pair(kind)
    bare, natively = copy.deepcopy(model), copy.deepcopy(model)
    trained = adapted(model, target_modules="all-linear")
    trained(TOKENS, labels=TOKENS).loss.backward()
    assert model.model.layers[0].mlp.experts[0].gate_proj.lora_A.default.weight.grad.any()
    trained.save_pretrained(tmp_path)
    natively.load_adapter(tmp_path)
    for twin in (PeftModel.from_pretrained(bare, tmp_path), natively, copy.deepcopy(trained)):
        assert torch.equal(logits(twin), logits(trained))


@pytest.mark.parametrize("rotate", [False, True])
def test_dora_has_the_float_models_logits_and_gradients(rotate):
    reference = build_model(*LLAMA)
    model = copy.deepcopy(reference)
    quantize_model(model, "w4a16", rotate=rotate)
    for name, layer in mxfp4_layers(model).items():
        weight = layer.dequantize()
        reference.get_submodule(name).weight.data = rotate_blocks(weight) if rotate else weight
    results = []
    for base in (model, reference):
        each = adapted(base, target_modules="all-linear", use_dora=True)
        output = each(TOKENS, labels=TOKENS)
        output.loss.backward()
        results.append([output.logits, *(p.grad for p in each.parameters() if p.requires_grad)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}])
def test_quantizing_under_an_adapter_leaves_the_adapter_to_train(options, tmp_path):
    reference = adapted(exact_pair(*LLAMA)[1], target_modules=["q_proj"], **options)
    model = copy.deepcopy(reference)
    assert len(quantize_model(model, "w4a16").quantized) == 7
    assert isinstance(
        model.get_submodule("model.model.layers.0.self_attn.q_proj.base_layer"), MXFP4Linear
    )
    assert model.get_nb_trainable_parameters()[0] == reference.get_nb_trainable_parameters()[0]
    assert_same_logits(model, reference)
    with pytest.raises(MXFP4Error, match="wrapped in an adapter"):
        model.get_base_model().save_pretrained(tmp_path / "whole")
    assert not (tmp_path / "whole").exists()


def test_a_frozen_layer_in_modules_to_save_is_named():
    with pytest.warns(UserWarning, match=r"mlp\.gate_proj and 2 more, .* will not train"):
        adapted(exact_pair(*LLAMA)[0], target_modules=["q_proj"], modules_to_save=["mlp"])


def test_trainer_asks_for_an_adapter(tmp_path, recwarn):
    model, _ = exact_pair(*LLAMA)
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    with pytest.warns(UserWarning, match="no adapter, so the MXFP4 weights of .*q_proj"):
        transformers.Trainer(model, arguments)
    transformers.Trainer(adapted(model, target_modules=["q_proj"]), arguments)
    assert not any("no adapter" in str(warning.message) for warning in recwarn)


def test_a_function_that_has_moved_is_an_error():
    with pytest.raises(MXFP4Error, match=r"Trainer\.no_such_method, .* is not in this version"):
        wrap(transformers.Trainer, "no_such_method", print)


def test_libraries_are_extended_by_the_first_layer_and_not_by_an_import():
    program = """
from transformers import PreTrainedModel
stock = PreTrainedModel.save_pretrained
from mxfp4_linear import MXFP4Linear, load_model, quantize_model
assert PreTrainedModel.save_pretrained is stock
MXFP4Linear(32, 32)
assert PreTrainedModel.save_pretrained.__wrapped__ is stock
from peft.tuners.lora import dora
assert dora.dequantize_module_weight.__wrapped__
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
