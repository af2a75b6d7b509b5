"""Who runs which of our outputs, with and without the flag: the table in docs/serving.md."""

import os
import subprocess
import sys

import pytest

from tests.checkpoints.helpers import CHECKPOINTS, ROOT
from tests.engines import models
from tests.engines.models import assert_serves, edited_copy, served_layers

RELEASED = ["first/rotated", "second/recipe", "second/rotated-quark"]


def assert_rotates(engine, checkpoint):
    assert all(engine.served(layer).rotate for layer in served_layers(engine).values())
    assert_serves(engine, checkpoint)


def test_without_our_plugin_the_engine_refuses_our_format(driver, llama):
    script = (
        f"import sys; from {driver.ModelConfig.__module__} import ModelConfig as C; C(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, llama.converted(rotate=True)]
    variables = os.environ | {"VLLM_PLUGINS": "", "SGLANG_PLUGINS": "none"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode and "Unknown quantization method: mxfp4_linear" in result.stderr


@pytest.mark.parametrize(
    ("format_name", "flag"),
    [
        (None, None),
        *((name, flag) for name in ("quark", "compressed-tensors") for flag in (None, name)),
    ],
)
def test_a_rotated_checkpoint_is_ours_unasked(driver, llama, format_name, flag):
    checkpoint = llama.converted(scheme="w4a8", rotate=True, format_name=format_name)
    with driver.running(checkpoint, quantization=flag) as engine:
        assert_rotates(engine, checkpoint)


@pytest.mark.parametrize("name", RELEASED)
def test_so_are_those_that_the_releases_wrote(driver, name):
    checkpoint = ROOT / "tests" / "release" / name
    with driver.running(checkpoint, quantization=None) as engine:
        assert_rotates(engine, checkpoint)


def test_a_flag_that_would_take_it_from_us_is_refused(driver, llama):
    checkpoint = llama.converted(rotate=True, format_name="compressed-tensors")
    with pytest.raises(ValueError, match="drop --quantization fp8"):
        driver.ModelConfig(str(checkpoint), quantization="fp8")


@pytest.mark.parametrize("scheme", ["w4a4", "w4a8", "w4a16"])
def test_an_unrotated_checkpoint_stays_with_the_engine(driver, llama, scheme):
    config = driver.ModelConfig(str(llama.converted(scheme=scheme)))
    assert config.quantization in ("quark", "compressed-tensors")


def test_so_does_a_rotated_one_that_is_not_mxfp4(driver, llama, tmp_path):
    checkpoint = llama.converted(scheme="w4a16", rotate=True, format_name="compressed-tensors")
    with edited_copy(checkpoint, tmp_path / "int4") as (config, _):
        config["format"] = config["config_groups"]["group_0"]["format"] = "pack-quantized"
        config["config_groups"]["group_0"]["weights"] |= {"type": "int", "scale_dtype": None}
    assert driver.ModelConfig(str(tmp_path / "int4")).quantization == "compressed-tensors"


def test_a_layer_rotates_if_its_matrix_comes_though_the_config_names_it_otherwise(
    driver, llama, tmp_path
):
    """As in a model that strips a prefix from each name while it loads."""
    checkpoint = llama.converted(scheme="w4a16", rotate=True)
    with edited_copy(checkpoint, tmp_path / "renamed") as (config, _):
        names = config["algo_config"][0]["online_config"]["online_rotation_layers"]
        names[:] = [f"language_model.{name}" for name in names]
    with driver.running(tmp_path / "renamed", quantization=None) as engine:
        assert_rotates(engine, checkpoint)


def test_gpt_oss_finds_its_loader_under_our_formats_name(driver, tmp_path):
    source = CHECKPOINTS / "moe-quark-gpt-oss"
    with edited_copy(source, tmp_path / "ours", dtype="float32") as (config, _):
        config["quant_method"] = "mxfp4_linear"
    with driver.running(tmp_path / "ours", quantization=None, dtype="float32") as engine:
        models.assert_same_logprobs(engine, tmp_path / "ours")


@pytest.mark.parametrize("change", [{"r3": True}, {"name": "svdquant"}])
def test_an_algorithm_that_nobody_would_apply_is_refused(driver, llama, tmp_path, change):
    with edited_copy(llama.converted(rotate=True), tmp_path / "bad") as (config, _):
        config["algo_config"][0] |= change
    with pytest.raises(ValueError, match="algo_config has"), driver.running(tmp_path / "bad"):
        pass
