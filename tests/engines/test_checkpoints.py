"""Every kind of checkpoint computes in the engine what it computes through `load_model`."""

import pytest
import torch

from mxfp4_linear import load_model
from mxfp4_linear.kernels import cpu
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.operation import SCHEMES
from tests.checkpoints.helpers import CHECKPOINTS, read_config, read_tensors
from tests.engines import models
from tests.engines.models import PROMPTS, assert_serves, edited_copy, kernel_lines, served_layers


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("quark-mxfp4-bias", "w4a4"),
        ("quark-mxfp4-weight-only", "w4a16"),
        ("quark-mxfp4-kvfp8", "w4a4"),
        ("quark-file2file-mxfp4", "w4a4"),
        ("quark-w4a8-per-token", "w4a8"),
        ("quark-w4a8-static", "w4a8 with static input scales"),
        ("ct-w4a8-per-token", "w4a8"),
        ("ct-mxfp4-bias", "w4a4"),
        ("ct-mxfp4a16", "w4a16"),
        ("ct-modelfree-mxfp4a16", "w4a16"),
    ],
)
def test_other_tools_checkpoints_run_under_the_scheme_they_state(
    driver, logged, name, scheme, tmp_path
):
    checkpoint = CHECKPOINTS / name
    with edited_copy(checkpoint, tmp_path / "weights-only"):
        pass
    with driver.running(tmp_path / "weights-only") as engine:
        assert_serves(engine, checkpoint)
    assert kernel_lines(logged) == [f"mxfp4_linear: scheme {scheme}, backend cpu, on cpu"]


@pytest.mark.parametrize(
    ("scheme", "format_name"),
    [*((scheme, None) for scheme in SCHEMES), ("w4a4", "quark"), ("w4a4", "compressed-tensors")],
)
def test_rotated_checkpoints(driver, llama, logged, scheme, format_name):
    checkpoint = llama.converted(scheme=scheme, rotate=True, format_name=format_name)
    with driver.running(checkpoint) as engine:
        assert_serves(engine, checkpoint)
    assert kernel_lines(logged) == [
        f"mxfp4_linear: scheme {scheme} with rotation, backend cpu, on cpu"
    ]


def test_llm_compressors_rotated_checkpoint(driver, tmp_path):
    """It stores one matrix for all layers. The copy leaves out a file that is not weights."""
    checkpoint = CHECKPOINTS / "rotated-ct-mxfp4a16"
    with edited_copy(checkpoint, tmp_path / "copy"):
        pass
    with driver.running(tmp_path / "copy") as engine:
        assert all(engine.served(layer).rotate for layer in served_layers(engine).values())
        assert_serves(engine, checkpoint)


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_a_float_checkpoint_is_quantized_to_the_bytes_that_convert_writes(
    driver, llama, monkeypatch, scheme
):
    if scheme:
        monkeypatch.setenv("MXFP4_LINEAR_SCHEME", scheme)
    converted = llama.converted(scheme=scheme or "w4a8")
    with driver.running(llama.source) as engine:
        assert_serves(engine, converted)
        layer = engine.model.model.layers[1].mlp.down_proj
        found = engine.served(layer).packed_weight(layer).to_plain()
    expected = load_model(converted).model.layers[1].mlp.down_proj.packed_weight.to_plain()
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    ("name", "asked"), [("quark-mxfp4-bias", "w4a8"), ("quark-w4a8-static", "w4a16")]
)
def test_the_scheme_variable_runs_a_checkpoint_under_another_scheme(
    driver, logged, monkeypatch, tmp_path, name, asked
):
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", asked)
    with edited_copy(CHECKPOINTS / name, tmp_path / "copy"):
        pass
    with driver.running(tmp_path / "copy") as engine:
        assert_serves(engine, CHECKPOINTS / name, scheme=asked)
    assert any(f"layers as {asked}, as MXFP4_LINEAR_SCHEME asks" in line for line in logged)


@pytest.mark.parametrize("is_static", [True, False])
def test_compressed_tensors_fp8_inputs_with_one_scale_or_by_group(
    driver, llama, logged, tmp_path, is_static
):
    with edited_copy(llama.converted(scheme="w4a8"), tmp_path / "copy") as (config, tensors):
        inputs = config["config_groups"]["group_0"]["input_activations"]
        if is_static:
            inputs |= {"strategy": "tensor", "dynamic": False}
            for name in [name for name in tensors if name.endswith("weight_scale")]:
                tensors[name.replace("weight_scale", "input_scale")] = torch.tensor([0.004])
        else:
            inputs |= {"strategy": "group", "group_size": 32}
    with driver.running(tmp_path / "copy") as engine:
        assert_serves(engine, tmp_path / "copy")
    assert any("static input scales" in line for line in logged) == is_static
    assert any("here each token has one" in line for line in logged) != is_static


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_mixed_schemes_and_a_quantized_head(driver, llama, logged, format_name):
    scheme_for = (("down_proj", "w4a16"), ("layers.0.self_attn", "w4a4"), ("lm_head", "w4a16"))
    checkpoint = llama.converted(scheme="w4a8", format_name=format_name, scheme_for=scheme_for)
    with driver.running(checkpoint) as engine:
        assert "lm_head" in served_layers(engine)
        assert_serves(engine, checkpoint)
    assert len(kernel_lines(logged)) == 3


def test_autorounds_format(driver, llama, tmp_path):
    checkpoint = llama.converted(scheme="w4a4", format_name="compressed-tensors", ignore=["o_proj"])
    mxfp4 = {"bits": 4, "group_size": 32, "sym": True, "data_type": "mx_fp"}
    floats = {"bits": 16, "data_type": "float", "act_bits": 16, "act_data_type": "float"}
    with edited_copy(checkpoint, tmp_path / "copy") as (config, _):
        config.clear()
        config |= mxfp4 | {f"act_{key}": value for key, value in mxfp4.items()}
        config |= {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}
        config["extra_config"] = {f"model.layers.{i}.self_attn.o_proj": floats for i in (0, 1)}
        config["extra_config"]["model.layers.1.mlp.down_proj"] = {"act_bits": 16}
    with driver.running(tmp_path / "copy") as engine:
        assert_serves(engine, tmp_path / "copy")
        assert len(served_layers(engine)) == 6


def test_the_start_up_line_gives_our_share_of_the_weights(driver, llama, logged):
    with driver.running(llama.converted(scheme="w4a16", ignore=["mlp"])):
        pass
    sizes = {
        name: t.numel() for name, t in read_tensors(llama.source).items() if "proj.weight" in name
    }
    share = sum(size for name, size in sizes.items() if "self_attn" in name) / sum(sizes.values())
    assert f"mxfp4_linear runs {share:.1%} of the quantizable weights (dense layers: 4)" in logged


def test_the_scheme_variable_never_rounds_a_checkpoints_activations_to_4_bits(
    driver, llama, logged, monkeypatch
):
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a4")
    with driver.running(llama.converted(scheme="w4a16")) as engine:
        assert {engine.served(x).scheme for x in served_layers(engine).values()} == {"w4a16"}
    assert any("ignores MXFP4_LINEAR_SCHEME" in line for line in logged)


@pytest.mark.parametrize(
    ("tensor", "change", "warning"),
    [
        ("weight", {"dtype": "fp8_e4m3"}, "has nothing to run"),
        ("input_tensors", {"dtype": "fp6_e2m3"}, "leaves part of this checkpoint to the engine"),
        ("input_tensors", {"scale_calculation_mode": "floor"}, "by the 'floor' rule"),
    ],
)
def test_a_config_that_we_do_not_follow_in_full_is_announced(
    driver, llama, logged, tensor, change, warning
):
    scheme = "w4a16" if tensor == "weight" else "w4a4"
    config = read_config(llama.converted(scheme=scheme))["quantization_config"]
    config["global_quant_config"][tensor] |= change
    driver.ENGINE.load_adapter().checkpoint_config(config)
    (line,) = logged
    assert warning in line


@pytest.mark.parametrize(
    ("format_name", "rotate"), [("quark", False), ("compressed-tensors", True)]
)
def test_excluded_layers_stay_with_the_engine(driver, llama, format_name, rotate):
    ignore = ["q_proj", "k_proj", "v_proj", "layers.1.mlp"]
    checkpoint = llama.converted(
        scheme="w4a16", format_name=format_name, rotate=rotate, ignore=ignore
    )
    with driver.running(checkpoint) as engine:
        assert len(served_layers(engine)) == 4
        assert_serves(engine, checkpoint)


def test_codes_and_scales_may_be_stored_under_their_own_types(driver, llama, tmp_path):
    checkpoint = llama.converted(scheme="w4a16")
    with edited_copy(checkpoint, tmp_path / "typed") as (_, tensors):
        for name, tensor in tensors.items():
            if tensor.dtype == torch.uint8:
                is_scale = name.endswith("_scale")
                dtype = torch.float8_e8m0fnu if is_scale else torch.float4_e2m1fn_x2
                tensors[name] = tensor.view(dtype)
    with driver.running(tmp_path / "typed") as engine:
        assert_serves(engine, checkpoint)


def test_dummy_weights_run(driver, llama):
    with driver.running(llama.converted(scheme="w4a4"), load_format="dummy") as engine:
        assert len(served_layers(engine)) == 8
        assert engine.next_logprobs(PROMPTS).isfinite().all()


def test_no_kernel_is_prepared_while_serving(driver, llama, monkeypatch):
    execute.forget_launchers()
    with driver.running(llama.converted(scheme="w4a4")) as engine:
        monkeypatch.setattr(cpu, "prepare", lambda *_: pytest.fail("compiled a kernel"))
        for length in (1, 2, 17, 33, 100):
            assert engine.next_logprobs([[5] * length]).isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "w4a16", "rotate": True, "format_name": name}
        for name in (None, "compressed-tensors")
    ]
    + [None],
    ids=["ours", "compressed-tensors", "float"],
)
def test_new_weights_load_into_the_same_storage(driver, llama, other_llama, monkeypatch, options):
    if options:
        first, second = llama.converted(**options), other_llama.converted(**options)
    else:
        monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a16")
        first, second = llama.source, other_llama.source
    with driver.running(first) as engine:
        addresses = models.addresses(engine)
        engine.reload(second)
        for layer in served_layers(engine).values():  # a second time must change nothing
            layer.quant_method.process_weights_after_loading(layer)
        assert models.addresses(engine) == addresses
        assert_serves(engine, other_llama.converted(**options or {"scheme": "w4a16"}))
