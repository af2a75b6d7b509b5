"""Blocks of experts run on our kernels, and give the logits of the tools that wrote them."""

import dataclasses
import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from mxfp4_linear import load_model
from mxfp4_linear.checkpoints.smoothing_record import RECORD
from mxfp4_linear.convert import convert
from mxfp4_linear.dequantization import dequantize_checkpoint
from mxfp4_linear.kernels import cpu
from mxfp4_linear.kernels.dispatch import execute
from tests.checkpoints.helpers import CHECKPOINTS, read_config
from tests.engines import deepseek_v4, models
from tests.engines.models import PROMPTS, assert_same_logprobs, edited_copy, served_experts

FIXTURES = ["moe-quark-qwen3", "moe-ct-qwen3", "moe-gpt-oss", "moe-quark-gpt-oss"]
EXPERT = "model.layers.1.mlp.experts.2"


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    """Each one's weights alone, with some prompts and the log-probabilities that follow them."""
    folder, found = tmp_path_factory.mktemp("moe"), {}
    for name in FIXTURES:
        with edited_copy(CHECKPOINTS / name, folder / name, dtype="float32"):
            pass
        stored = load_file(CHECKPOINTS / name / "expected_logits.safetensors")
        tokens, logits = stored["input_ids"][0].tolist(), stored["logits"][0]
        lengths = [1, 5, len(tokens)]
        expected = torch.stack([logits[length - 1] for length in lengths]).log_softmax(-1)
        found[name] = folder / name, [tokens[:length] for length in lengths], expected
    return found


@pytest.fixture(scope="module")
def on_two_ranks(driver, fixtures, qwen_moe, v4_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    cases = {name: (path, prompts) for name, (path, prompts, _) in fixtures.items()}
    cases["uneven"] = qwen_moe.source, PROMPTS
    cases["deepseek-v4"] = v4_checkpoint, None  # it cannot take prompts
    runs = {
        f"{name}-{kind}": (str(path), kind == "experts", prompts)
        for name, (path, prompts) in cases.items()
        for kind in ("tensors", "experts")
    }
    (folder / "runs.json").write_text(json.dumps(runs))
    variables = os.environ | {"MXFP4_LINEAR_SCHEME": "w4a16"}
    command = [sys.executable, "-m", "tests.engines.two_ranks", driver.__name__]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        ranks = [
            subprocess.Popen([*command, rank, folder], env=variables, stdout=log, stderr=log)
            for rank in "01"
        ]
        for rank in ranks:
            stack.callback(rank.kill)
        codes = [rank.wait(timeout=900) for rank in ranks]
    assert codes == [0, 0], (folder / "log").read_text()[-6000:]
    return {name: torch.load(folder / name / "0.pt") for name in runs}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_gives_its_logits(driver, fixtures, logged, monkeypatch, name):
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a16")
    checkpoint, prompts, expected = fixtures[name]
    with driver.running(checkpoint, dtype="float32") as engine:
        assert len(served_experts(engine)) == 2
        assert_close(engine.next_logprobs(prompts), expected)
    assert "mxfp4_linear: experts in scheme w4a16, backend cpu, on cpu" in logged


@pytest.mark.parametrize("kind", ["tensors", "experts"])
@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_gives_its_logits_on_two_ranks(fixtures, on_two_ranks, name, kind):
    assert_close(on_two_ranks[f"{name}-{kind}"], fixtures[name][2])


@pytest.mark.parametrize("kind", ["tensors", "experts"])
def test_float_experts_that_two_ranks_cannot_halve_in_whole_blocks(qwen_moe, on_two_ranks, kind):
    model = load_model(qwen_moe.converted(scheme="w4a16"), dtype=torch.float32)
    assert_close(on_two_ranks[f"uneven-{kind}"], models.next_logprobs(model))


@pytest.mark.parametrize("kind", ["tensors", "experts"])
def test_deepseek_v4s_blocks_on_two_ranks(v4_checkpoint, on_two_ranks, kind):
    expected = deepseek_v4.expected_outputs(v4_checkpoint, scheme="w4a16")
    deepseek_v4.assert_close(on_two_ranks[f"deepseek-v4-{kind}"], expected)


@pytest.mark.parametrize(
    ("name", "line"),
    [("moe-quark-qwen3", "w4a4"), ("moe-quark-gpt-oss", "w4a8 with static input scales")],
)
def test_a_fixture_runs_under_the_scheme_that_it_states(driver, fixtures, logged, name, line):
    checkpoint = fixtures[name][0]
    with driver.running(checkpoint, dtype="float32") as engine:
        assert_same_logprobs(engine, checkpoint)
    assert f"mxfp4_linear: experts in scheme {line}, backend cpu, on cpu" in logged


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_experts_under_a_scheme_of_their_own(driver, qwen_moe, format_name):
    scheme_for = (("layers.1.mlp.experts", "w4a8"),)
    checkpoint = qwen_moe.converted(scheme="w4a16", format_name=format_name, scheme_for=scheme_for)
    with driver.running(checkpoint, dtype="float32") as engine:
        schemes = [engine.served(layer).operation.scheme.name for layer in served_experts(engine)]
        assert schemes == ["w4a16", "w4a8"]
        assert_same_logprobs(engine, checkpoint)


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_rotated_experts(driver, qwen_moe, tmp_path, format_name):
    """`convert` leaves experts unrotated for stock engines' sake, but other tools need not."""
    checkpoint = qwen_moe.converted(scheme="w4a16", format_name=format_name, rotate=True)
    with edited_copy(checkpoint, tmp_path / "copy") as (config, tensors):
        dense = "model.layers.0.self_attn.o_proj"
        (matrix,) = (name for name in tensors if name.startswith(dense) and "rotation" in name)
        names = [
            n.removesuffix(".weight_scale") for n in tensors if "experts" in n and "scale" in n
        ]
        tensors |= {matrix.replace(dense, name): tensors[matrix].clone() for name in names}
        if format_name == "quark":
            config["algo_config"][0]["online_config"]["online_rotation_layers"] += names
        for group in config.get("transform_config", {}).get("config_groups", {}).values():
            for step in group["apply"]:
                step["ignore"] = [each for each in step["ignore"] if "experts" not in each]
    with driver.running(tmp_path / "copy", dtype="float32") as engine:
        assert [engine.served(layer).operation.rotate for layer in served_experts(engine)] == [1, 1]
        assert_same_logprobs(engine, tmp_path / "copy")


@pytest.mark.parametrize("is_saved", [False, True], ids=["converted", "saved"])
def test_gpt_oss_as_we_write_it_in_its_own_format(driver, fixtures, tmp_path, is_saved):
    release, prompts, expected = fixtures["moe-gpt-oss"]
    if is_saved:
        load_model(release, dtype=torch.float32).save_pretrained(tmp_path / "ours")
    else:
        dequantize_checkpoint(release, tmp_path / "float")
        convert(tmp_path / "float", tmp_path / "ours")
        assert "recipe" in read_config(tmp_path / "ours")[RECORD]
    assert read_config(tmp_path / "ours")["quantization_config"]["quant_method"] == "mxfp4"
    with driver.running(tmp_path / "ours", dtype="float32") as engine:
        assert len(served_experts(engine)) == 2
        assert_close(engine.next_logprobs(prompts), expected)


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_granite(driver, tmp_path, format_name):
    checkpoint = models.Family(models.tiny_granite(), tmp_path).converted(
        scheme="w4a16", format_name=format_name
    )
    with driver.running(checkpoint, dtype="float32") as engine:
        assert len(served_experts(engine)) == 2
        assert_same_logprobs(engine, checkpoint)


@pytest.mark.parametrize("format_name", ["quark", "compressed-tensors"])
def test_granites_float_experts_are_excluded_by_the_names_of_their_stacks(
    driver, tmp_path, monkeypatch, format_name
):
    method = driver.UnquantizedFusedMoEMethod
    monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)  # needs kernels
    family = models.Family(models.tiny_granite(), tmp_path)
    checkpoint = family.converted(
        scheme="w4a16", format_name=format_name, ignore=["block_sparse_moe"]
    )
    with edited_copy(checkpoint, tmp_path / "copy") as (config, _):
        excluded = config["exclude" if format_name == "quark" else "ignore"]
        excluded[:] = [name for name in excluded if "experts" not in name]
        excluded += [f"model.layers.{i}.block_sparse_moe.input_linear" for i in (0, 1)]
    with driver.running(tmp_path / "copy") as engine:
        stacks = [each.w13_weight for each in engine.model.modules() if hasattr(each, "w13_weight")]
        assert [stack.dtype for stack in stacks] == [torch.bfloat16] * 2


@pytest.mark.parametrize("is_quantized", [True, False])
def test_new_experts_load_into_the_same_storage(
    driver, qwen_moe, tmp_path, monkeypatch, is_quantized
):
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a16")
    other = models.Family(models.tiny_qwen_moe(seed=1), tmp_path)
    first, second = (
        family.converted(scheme="w4a16") if is_quantized else family.source
        for family in (qwen_moe, other)
    )

    def addresses(engine):
        stacks = (engine.served(layer).packed_experts(layer) for layer in served_experts(engine))
        return [t.data_ptr() for each in stacks for weight in each[:3] for t in weight.tensors]

    with driver.running(first, dtype="float32") as engine:
        before = addresses(engine)
        engine.reload(second)
        assert addresses(engine) == before
        assert_same_logprobs(engine, other.converted(scheme="w4a16"))


def test_dummy_experts_run_and_no_kernel_is_prepared_while_serving(driver, fixtures, monkeypatch):
    execute.forget_launchers()
    with driver.running(fixtures["moe-quark-gpt-oss"][0], load_format="dummy") as engine:
        monkeypatch.setattr(cpu, "prepare", lambda *_: pytest.fail("compiled a kernel"))
        assert len(served_experts(engine)) == 2
        assert engine.next_logprobs(PROMPTS).isfinite().all()


@pytest.mark.parametrize(
    ("name", "missing", "message"),
    [
        ("moe-ct-qwen3", "up_proj.weight_packed", "no weights were loaded for 1 of its 8 experts"),
        ("moe-quark-qwen3", "down_proj.weight_scale", "no scales were loaded for 1 of its 4"),
        ("moe-quark-gpt-oss", "gate_up_proj.bias", "no bias was loaded"),
        ("moe-quark-gpt-oss", "down_proj.input_scale", "its static input scale was not loaded"),
    ],
)
def test_an_experts_missing_tensor_is_refused(driver, tmp_path, name, missing, message):
    with edited_copy(CHECKPOINTS / name, tmp_path / "bad") as (_, tensors):
        del tensors[f"{EXPERT}.{missing}"]
    with (
        pytest.raises(ValueError, match=f"1.mlp.experts: {message}"),
        driver.running(tmp_path / "bad"),
    ):
        pass


def test_who_gets_the_experts(driver, qwen_moe, logged, monkeypatch):
    """As on an MI355X with aiter, where Quark's w4a4 has native kernels."""
    name = "model.layers.0.mlp.experts"
    changes = {}
    with driver.running(qwen_moe.converted(scheme="w4a4")) as engine:
        layer = served_experts(engine)[0]
        config, block = layer.quant_config, engine.served(layer).block
        monkeypatch.setattr(config, "engine_method", lambda *_: None)
        monkeypatch.setattr(config, "selects_aiter", lambda *_: True)
        monkeypatch.setattr(
            config, "experts_block", lambda *_: dataclasses.replace(block, **changes)
        )

        def is_ours(**variables):
            with monkeypatch.context() as patch, engine.configured():
                for variable, value in variables.items():
                    patch.setenv(f"MXFP4_LINEAR_{variable}", value)
                return layer.quant_config.get_quant_method(layer, name) is not None

        assert is_ours() and not is_ours(EXPERTS="engine")
        changes["has_aiter"] = True
        assert not is_ours() and is_ours(EXPERTS="ours") and is_ours(SCHEME="w4a8")
        assert any("to the engine: it has aiter's kernels" in line for line in logged)
        changes["activation"] = None
        with pytest.raises(ValueError, match="=ours cannot be met: our kernels lack"):
            is_ours(EXPERTS="ours")


def test_the_transformers_backend_runs_the_configs_activation(driver, qwen_moe, tmp_path):
    """By itself it would run SiLU."""
    with edited_copy(qwen_moe.converted(scheme="w4a16"), tmp_path / "gelu", hidden_act="gelu"):
        pass
    with driver.running(tmp_path / "gelu", dtype="float32", model_impl="transformers") as engine:
        assert len(served_experts(engine)) == 2
        assert_same_logprobs(engine, tmp_path / "gelu")
