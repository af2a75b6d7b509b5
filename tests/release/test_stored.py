"""What users stored with a release opens whole, and gives the outputs that it gave."""

import copy
import pickle
import pkgutil

import pytest
import torch
from diffusers import FluxTransformer2DModel
from peft import PeftModel
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from mxfp4_linear import (
    FusedLinear,
    MXFP4Experts,
    MXFP4Linear,
    load_model,
    quantize_model,
)
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.migrate import mark_rotated
from tests.release import stored
from tests.release.stored import FIRST, INPUT, SECOND, opened, output_of
from tests.release.writing import float_model

pytestmark = pytest.mark.filterwarnings("ignore:Quantized", "ignore:experts run one by one")
OUTPUTS = {folder: load_file(folder / "outputs.safetensors") for folder in (FIRST, SECOND)}
PICKLES = sorted(
    path.with_name(path.name.removesuffix(".pt.gz"))
    for folder in OUTPUTS
    for path in folder.glob("*.pt.gz")
    if ".state." not in path.name
)


def for_each(first, second):
    paths = [*(FIRST / name for name in first), *(SECOND / name for name in second)]
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}-{path.name}"
    )


def assert_gives(module, path):
    wanted = OUTPUTS[path.parent][path.name]
    torch.testing.assert_close(output_of(module), wanted, rtol=1e-4, atol=1e-4)


def loaded(path):
    return load_model(path, dtype=torch.float32)


def unpickled(path):
    return torch.load(opened(f"{path}.pt"), weights_only=False)


def state_of(path):
    return torch.load(opened(f"{path}.state.pt"))


def blanked(model):
    """So that a weight which a state does not replace shows."""
    state = model.state_dict()
    model.load_state_dict({k: v * 0 if v.ndim > 1 else v for k, v in state.items()})
    assert not output_of(model).any()
    return model


@for_each([*stored.CONVERSIONS, "moe-saved"], stored.SECOND_CONVERSIONS)
def test_a_checkpoint_loads_by_either_route_and_has_no_fault(path):
    assert_gives(loaded(path), path)
    assert_gives(AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), path)
    assert inspect(path).faults == []


def test_a_diffusers_model_loads():
    assert_gives(FluxTransformer2DModel.from_pretrained(SECOND / "flux"), SECOND / "flux")


@for_each(stored.LAYERS, [*stored.SECOND_LAYERS, *stored.EXPERTS])
def test_a_module_takes_its_state_from_either_kind_of_file(path):
    for state in (state_of(path), load_file(f"{path}.safetensors")):
        if options := stored.EXPERTS.get(path.name):
            module = MXFP4Experts(3, 64, 32, "static" in path.name, **options)
        else:
            module = MXFP4Linear(64, 40, **(stored.LAYERS | stored.SECOND_LAYERS)[path.name])
        module.load_state_dict(mark_rotated(state, module) if path.parent == FIRST else state)
        assert_gives(module, path)


@for_each(stored.LAYERS, [])
def test_a_layer_opens_from_a_plain_pickle(path):
    assert_gives(pickle.load(opened(f"{path}.pickle")), path)


def test_a_fused_layer_takes_its_state():
    gate, up = MXFP4Linear(64, 32), MXFP4Linear(64, 32)
    fused = FusedLinear(up, gate=gate, activation="silu", norm=nn.RMSNorm(64))
    fused.load_state_dict(state_of(SECOND / "fused"))
    assert_gives(fused, SECOND / "fused")


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_pickle_runs_and_is_copied_and_stored_again(path):
    named = torch.serialization.get_unsafe_globals_in_checkpoint(opened(f"{path}.pt"))
    assert [pkgutil.resolve_name(":".join(n.rsplit(".", 1))) for n in named if "mxfp4_linear" in n]
    module = unpickled(path)
    if path.name == "report":
        assert "model.layers.0.mlp.experts.2.up_proj" in module.quantized
    elif path.name == "projection":
        torch.testing.assert_close(module(torch.ones(1, 32)), OUTPUTS[SECOND]["projection"])
    else:
        module.load_state_dict(module.state_dict())
        for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert_gives(twin, path)


@pytest.mark.parametrize(
    ("path", "base"),
    [
        (FIRST / "loaded-rotated", "rotated"),
        (FIRST / "loaded-moe", "moe-ct"),
        *((SECOND / f"loaded-{name}", name) for name in ("recipe", "moe-w4a8", "moe-biased")),
    ],
)
def test_a_loaded_models_state_replaces_every_weight(path, base):
    model = blanked(loaded(path.with_name(base)))
    state = state_of(path)
    model.load_state_dict(mark_rotated(state, model) if path.parent == FIRST else state)
    assert_gives(model, path)


@pytest.mark.parametrize("kind", ["dense", "phi3", "llama4", "mixtral"])
def test_a_swapped_models_state_replaces_every_weight(kind):
    model = float_model(kind)
    quantize_model(model, ignore=["experts.1"] * (kind == "mixtral") + ["lm_head"])
    blanked(model).load_state_dict(state_of(SECOND / f"swapped-{kind}"))
    assert_gives(model, SECOND / f"swapped-{kind}")


@for_each(stored.ADAPTERS, stored.SECOND_ADAPTERS)
def test_an_adapter_loads_and_counts(path):
    base, _ = (stored.ADAPTERS | stored.SECOND_ADAPTERS)[path.name]
    outputs = OUTPUTS[path.parent]
    assert not torch.allclose(outputs[path.name], outputs[base], atol=0.1)
    assert_gives(PeftModel.from_pretrained(loaded(path.with_name(base)), path), path)


def test_an_adapted_models_state_replaces_every_weight():
    model = blanked(PeftModel.from_pretrained(loaded(SECOND / "moe-w4a8"), SECOND / "lora-all"))
    model.load_state_dict(state_of(SECOND / "adapted"))
    assert_gives(model, SECOND / "adapted")


def test_an_exported_graphs_call_of_the_op_still_runs():
    layer = unpickled(FIRST / "layer-w4a4")
    y = torch.ops.mxfp4_linear.linear(INPUT, layer.bias, *layer.packed_weight[:6], "w4a4", False)
    assert torch.equal(y, layer(INPUT))


def test_a_state_with_layers_that_now_stay_in_float_opens_once_they_are_opted_in():
    model = float_model("qwen2-moe")
    quantize_model(model, scheme_for={"shared_expert_gate": "w4a8"})
    blanked(model).load_state_dict(state_of(SECOND / "swapped-qwen2-moe"))
    assert_gives(model, SECOND / "swapped-qwen2-moe")
