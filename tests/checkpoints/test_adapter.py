"""`convert --adapter` against PEFT's own merge."""

import json

import peft
import pytest
import torch

from mxfp4_linear import MXFP4Error, load_model
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    UP,
    assert_same,
    read_config,
    read_tensors,
    scheme_of,
)
from tests.checkpoints.models import tiny_model

EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(model, folder, **settings):
    """Save an adapter whose sums are exact, so that any order of merging gives the same bits."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.data = torch.randint(-2, 3, parameter.shape) / 16
        elif parameter.requires_grad:
            parameter.data += torch.rand_like(parameter) / 4
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {}),
        ("mistral", {"use_rslora": True, "rank_pattern": {"o_proj": 16}}),
        ("mistral", {"alpha_pattern": {"layers.1.mlp.up_proj": 32}}),
        ("mistral", {"use_dora": True}),
        ("mistral", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("qwen2", {"bias": "all"}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gemma3", {"target_modules": ["q_proj", "down_proj"]}),  # its tower stays in float
        ("mixtral", EXPERTS),
        ("qwen2_moe", EXPERTS),
        ("gpt_oss", EXPERTS),
        ("llama4", EXPERTS),
    ],
)
def test_it_writes_what_merging_first_does(kind, settings, tmp_path):
    (model := tiny_model(kind)).save_pretrained(tmp_path / "base")
    model = adapted(model, tmp_path / "lora", **settings)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    convert(tmp_path / "base", tmp_path / "ours", adapter=tmp_path / "lora")
    convert(tmp_path / "merged", tmp_path / "theirs")
    assert_same(read_tensors(tmp_path / "ours"), read_tensors(tmp_path / "theirs"))
    assert str(tmp_path) not in json.dumps(read_config(tmp_path / "ours"))


@pytest.fixture
def base(tmp_path):
    (model := tiny_model("mistral")).save_pretrained(tmp_path / "base")
    adapted(model, tmp_path / "lora")
    return tmp_path / "base"


def test_one_beside_the_weights_is_merged_and_not_passed_on(base, cli, ids_file, tmp_path):
    convert(base, tmp_path / "named", adapter=tmp_path / "lora")
    options = ["--against", base, "--text", ids_file, "--json"]
    with_it = cli("eval", tmp_path / "named", *options, "--adapter", tmp_path / "lora")
    without = cli("eval", tmp_path / "named", *options)
    assert json.loads(with_it.out)["mean_kl"] < json.loads(without.out)["mean_kl"]
    assert "--adapter" in without.err

    for path in (tmp_path / "lora").glob("adapter*"):
        path.rename(base / path.name)
    assert "adapter merged" in cli("convert", base, tmp_path / "beside").out
    assert_same(read_tensors(tmp_path / "beside"), read_tensors(tmp_path / "named"))
    assert not list((tmp_path / "beside").glob("adapter*"))


@pytest.mark.parametrize("fixture", ["quark-mxfp4-weight-only", "quark-w4a8-static"])
def test_of_an_mxfp4_source_only_the_adapted_layers_change(fixture, tmp_path):
    source = CHECKPOINTS / fixture
    adapted(load_model(source), tmp_path / "lora", target_modules=[UP])
    convert(source, tmp_path / "out", adapter=tmp_path / "lora")
    before, after = read_tensors(source), read_tensors(tmp_path / "out")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert f"{UP}.weight" in changed <= {f"{UP}.weight", f"{UP}.weight_scale"}
    assert load_model(tmp_path / "out").get_submodule(UP).scheme == scheme_of(fixture)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_dora": True}, "lacks a factor"),
        ({"lora_alpha": None}, "alpha None"),
    ],
)
def test_one_that_computes_something_else_is_refused(changes, message, base, tmp_path):
    path = tmp_path / "lora" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(MXFP4Error, match=message):
        convert(base, tmp_path / "out", adapter=path.parent)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["qwen3", "phi3"])
def test_one_of_another_model_is_refused(kind, base, tmp_path):
    adapted(tiny_model(kind), tmp_path / "other")
    with pytest.raises(MXFP4Error, match="base model"):
        convert(base, tmp_path / "out", adapter=tmp_path / "other")
