"""Labs' FP8 releases with MXFP4 experts, beside DeepSeek-V4's, which has tests of its own."""

from contextlib import contextmanager

import pytest
import torch
import transformers

from mxfp4_linear import MXFP4Experts, load_model, quantize
from tests.checkpoints.helpers import read_tensors
from tests.engines.deepseek_v4 import FP8_CONFIG, assert_close
from tests.engines.models import edited_copy
from tests.engines.sweep import tiny

pytestmark = pytest.mark.usefixtures("v4_stand_ins")  # a CPU cannot run their attention either
# Transformers' class, the engines', the config's key, and the name of the scales.
RELEASES = {
    "MiMo": ("MiMoV2FlashForCausalLM", "MiMoV2FlashForCausalLM", "store_dtype", "scale"),
    "MiMo, in DeepSeek's words": (*["MiMoV2FlashForCausalLM"] * 2, "expert_dtype", "scale"),
    "Ling": (
        *("BailingHybridForCausalLM", "BailingMoeV3ForCausalLM"),
        *("routed_experts_quant_method", "scale_inv"),
    ),
}


def write_release(lab, folder, precision="mxfp4"):
    """Its dense layers stay in float."""
    built, served, key, scales_name = RELEASES[lab]
    if not hasattr(transformers, built):  # SGLang's is too old for Ling, and reads its key anywhere
        built, served, *_ = RELEASES["MiMo"]
    tiny.write_model(built, folder / "float")
    names = [name.removesuffix(".weight") for name in read_tensors(folder / "float")]
    dense = [name for name in names if ".experts." not in name]
    stated = FP8_CONFIG | {key: precision, "modules_to_not_convert": dense}
    changes = {"architectures": [served], "quantization_config": stated}
    with edited_copy(folder / "float", folder / "release", **changes) as (_, tensors):
        for name in [name for name in tensors if ".experts." in name]:
            codes, tensors[f"{name}_{scales_name}"] = quantize(tensors[name])
            tensors[name] = codes.view(torch.int8)
    return folder / "release"


@contextmanager
def loaded_experts(driver, release):
    """Yield the one layer that is ours. vLLM's engine does not start with Ling on a CPU."""
    if driver.ENGINE.package == "sglang":
        as_released = '{"rope_scaling": null}'  # Transformers nests it by the kind of layer
        with driver.running(release, json_model_override_args=as_released) as engine:
            (layer,) = (each for each in engine.model.modules() if engine.served(each))
            yield layer, engine.served(layer)
        return
    from tests.engines.sweep.layers import loaded

    with loaded(release, "mxfp4_linear") as model:
        (layer,) = filter(driver.served, model.modules())
        layer.quant_method.process_weights_after_loading(layer)
        yield layer, driver.served(layer)


@pytest.mark.parametrize("lab", RELEASES)
@torch.no_grad()
def test_its_experts_give_what_load_models_do(driver, lab, tmp_path):
    release = write_release(lab, tmp_path)
    (expected,) = (m for m in load_model(release).modules() if isinstance(m, MXFP4Experts))
    x, (weights, slots) = torch.randn(9, tiny.WIDTH).bfloat16(), torch.rand(9, 4).topk(2)
    with loaded_experts(driver, release) as (layer, served):
        assert served.operation.scheme.name == "w4a8"
        found = served.apply(layer, x, slots, weights)
    assert_close(found, expected(x, slots, weights))


def test_a_release_with_fp8_experts_is_refused(driver, tmp_path):
    release = write_release("MiMo", tmp_path, precision="fp8")
    with pytest.raises(ValueError, match="fp8'; drop the flag"), driver.running(release):
        pass


def test_scales_that_are_not_powers_of_two_are_refused(driver, tmp_path):
    with edited_copy(write_release("MiMo", tmp_path), tmp_path / "bad") as (_, tensors):
        name = "model.layers.1.mlp.experts.2.up_proj.weight_scale"
        tensors[name] = torch.full(tensors[name].shape, 0.3)
    with pytest.raises(ValueError, match="powers of two"), loaded_experts(driver, tmp_path / "bad"):
        pass
