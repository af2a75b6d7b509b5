import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model

from mxfp4_linear import load_model, ops, quantize_model, warm_up
from mxfp4_linear.model import fused_mlp as fusion
from tests.checkpoints.helpers import TOKENS, logits
from tests.checkpoints.models import TEXT, tiny_model
from tests.model.helpers import ONE_BLOCK, assert_same_logits, exact_pair


@pytest.fixture
def fused_calls(monkeypatch):
    calls, original = [], ops.fused_linear

    def counted(*args, **kwargs):
        calls.append(args[3].activation.function)
        return original(*args, **kwargs)

    monkeypatch.setattr(ops, "fused_linear", counted)
    return calls


@pytest.fixture
def on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(fusion, "_is_fast", lambda device, dtype: True)


@pytest.mark.parametrize(
    ("class_name", "settings", "functions"),
    [
        ("LlamaForCausalLM", {"mlp_bias": True}, ["silu"]),
        ("Gemma2ForCausalLM", {}, ["gelu_tanh"]),
        ("Qwen3ForCausalLM", {"hidden_act": "gelu"}, ["gelu"]),
        ("Phi3ForCausalLM", {}, ["silu"]),
        ("LlamaForCausalLM", {"hidden_act": "gelu_10"}, []),
        ("BitNetForCausalLM", {}, []),  # it has a norm before its down projection
    ],
)
@pytest.mark.usefixtures("on_the_cpu_too")
def test_only_the_standard_formula_is_fused(class_name, settings, functions, fused_calls):
    model, reference = exact_pair(class_name, TEXT | ONE_BLOCK | settings)
    assert_same_logits(model, reference)
    assert fused_calls == functions
    assert isinstance(model.model.layers[0].mlp, fusion.FusedMLP) == bool(functions)
    assert model.model.layers[0].mlp.config is model.config


@pytest.mark.usefixtures("on_the_cpu_too")
def test_fusion_survives_copies_saving_and_compiling(fused_calls, tmp_path):
    model, _ = exact_pair("LlamaForCausalLM", TEXT | ONE_BLOCK)
    warm_up(model, max_tokens=1)
    wanted = logits(model)
    model.save_pretrained(tmp_path)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), load_model(tmp_path)):
        assert torch.equal(logits(twin), wanted)
    assert len(fused_calls) == 4
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 64)
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x))


def doubled(name):
    def change(model):
        getattr(model.model.layers[0].mlp, name).register_forward_hook(lambda *call: 2 * call[2])

    return change


def adapted(model):
    torch.manual_seed(0)
    get_peft_model(model, LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).eval()


def with_another_activation(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()


@pytest.mark.parametrize(
    "change",
    [
        doubled("gate_proj"),
        doubled("act_fn"),
        adapted,
        with_another_activation,
        lambda m: m.train(),
    ],
)
@pytest.mark.usefixtures("on_the_cpu_too")
def test_fusion_steps_aside(change, fused_calls):
    models = exact_pair("LlamaForCausalLM", TEXT | ONE_BLOCK)
    for model in models:
        change(model)
    assert_same_logits(*models)
    assert not fused_calls


@pytest.mark.usefixtures("on_the_cpu_too")
def test_gradients_pass_through_a_fused_mlp():
    models = exact_pair("LlamaForCausalLM", TEXT | ONE_BLOCK)
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    gradients = (model.model.embed_tokens.weight.grad for model in models)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Quantized", "error::mxfp4_linear.errors.FallbackWarning")
def test_a_model_with_experts_and_fused_mlps_on_the_gpu(fused_calls):
    model = tiny_model("qwen2_moe").bfloat16()
    quantize_model(model, "w4a16", ignore=["lm_head", "shared_expert_gate"])
    wanted = logits(model).float()
    assert not fused_calls
    found = logits(model.cuda()).float().cpu()
    assert len(fused_calls) == 2
    # A token may be routed otherwise once a rounding differs.
    assert ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.03
