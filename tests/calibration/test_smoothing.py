"""Calibration leaves the source's adapters valid: by changing no norm, or by recording how."""

import copy
import shutil
from functools import partial

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from mxfp4_linear import MXFP4Config, MXFP4Error, load_model, quantize_model
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.checkpoints.smoothing_record import is_smoothed
from mxfp4_linear.convert import convert
from tests.calibration.test_calibration import with_outliers
from tests.checkpoints.helpers import logits, mxfp4_layers, read_config, read_tensors
from tests.checkpoints.models import tiny_model

IDS = torch.randint(3, 100, (4, 128), generator=torch.Generator().manual_seed(1))


def smoothed(kind, folder):
    original = with_outliers(tiny_model(kind))
    original.save_pretrained(folder / "in")
    convert(folder / "in", folder / "out", calibrator=Calibration(IDS, smooth=True))
    return original, folder / "out"


def effects(model):
    """What the adapters add to the logits."""
    with model.disable_adapter():
        plain = logits(model)
    return logits(model) - plain


def unrounded(model, original):
    """Give each layer the source's weights, rescaled as recorded. Norms stay as they are."""
    for name, layer in mxfp4_layers(model).items():
        factors, source = vars(layer).get("smoothing_factors", {}), original.get_submodule(name)
        weight = source.base_layer.weight * factors.get("inputs", 1.0)
        if "outputs" in factors:
            weight[-len(factors["outputs"]) :] /= factors["outputs"][:, None]
        layer.forward = partial(torch.nn.functional.linear, weight=weight, bias=layer.bias)
    return model


def test_by_default_only_quantized_weights_change(tmp_path):
    with_outliers(tiny_model("qwen2")).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", scheme="w4a4", calibrator=Calibration(IDS))
    before, after = read_tensors(tmp_path / "in"), read_tensors(tmp_path / "out")
    assert all(torch.equal(t, after[name]) for name, t in before.items() if "proj.w" not in name)
    assert not is_smoothed(read_config(tmp_path / "out"))


@pytest.mark.parametrize("kind", ["qwen2", "phi3"])
def test_an_adapter_of_the_source_fits_the_smoothed_model(kind, tmp_path):
    original, out = smoothed(kind, tmp_path)
    live, backup = copy.deepcopy(original), copy.deepcopy(original.state_dict())
    shared = live.state_dict()
    quantize_model(live, calibration=IDS, smooth=True)
    torch.testing.assert_close(shared, backup, rtol=0, atol=0)
    live.save_pretrained(tmp_path / "saved")
    load = AutoModelForCausalLM.from_pretrained
    configured = load(
        tmp_path / "in", quantization_config=MXFP4Config(calibration=IDS, smooth=True)
    )

    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=1)
    (trained := get_peft_model(original, config)).save_pretrained(tmp_path / "adapter")
    wanted = effects(trained)
    for model in (load_model(out), load(out), live, load_model(tmp_path / "saved"), configured):
        assert "outputs" in model.model.layers[0].input_layernorm.smoothing_factors
        adapted = PeftModel.from_pretrained(unrounded(model, original), tmp_path / "adapter")
        assert (effects(adapted) - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["q_proj"], use_dora=True),
        LoraConfig(target_modules=["q_proj"], bias="all"),
        LoraConfig(target_modules=["q_proj"], modules_to_save=["input_layernorm"]),
        IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    ],
)
def test_an_adapter_that_cannot_be_rescaled_is_refused(config, tmp_path):
    model = load_model(smoothed("qwen2", tmp_path)[1])
    before = list(model.modules())
    with pytest.raises(MXFP4Error, match="is smoothed"):
        get_peft_model(model, config)
    assert list(model.modules()) == before


def test_without_its_factors_a_checkpoint_runs_but_takes_no_adapter(tmp_path):
    _, out = smoothed("qwen2", tmp_path)
    wanted = logits(load_model(out))
    shutil.rmtree(out / "smoothing")
    model = load_model(out)
    assert torch.equal(logits(model), wanted)
    with pytest.raises(MXFP4Error, match=r"factors .* are missing"):
        get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
