import json

import pytest
import torch

from mxfp4_linear import MXFP4Error, quantize
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.checkpoints.served_shapes import served_shapes, tensor_parallel_sizes
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    FIXTURES,
    SOURCE,
    UP,
    edited_copy,
    read_config,
    read_tensors,
    scheme_of,
    write_checkpoint,
)


@pytest.mark.parametrize("fixture", FIXTURES)
def test_the_real_tools_checkpoints_have_no_fault(fixture, cli):
    folder = CHECKPOINTS / fixture
    outcome = cli("inspect", folder, "--json")
    found = json.loads(outcome.out)
    assert (outcome.status, found["faults"]) == (0, [])
    assert found["dialect"] == read_config(folder)["quantization_config"]["quant_method"]
    assert found["scheme"] == scheme_of(fixture)
    assert found["total_bytes"] == sum(tensor.nbytes for tensor in read_tensors(folder).values())
    assert found["tensor_parallel_sizes"] == [1]  # half of down_proj's K = 160 is 2.5 blocks


def test_the_table(cli):
    printed = cli("inspect", CHECKPOINTS / "quark-mixed-fp8attn").out
    assert "2 bfloat16, 6 w4a4, 8 fp8" in printed
    assert "fp8: model.layers.*.self_attn.k_proj (2)" in printed
    assert "not quantized" in cli("inspect", SOURCE).out


def test_every_fault_is_listed(cli, tmp_path):
    key = "model.layers.1.self_attn.k_proj.weight"

    def damage(tensors):
        tensors[f"{UP}.weight_scale"][0] = 255
        tensors[key] = read_tensors(SOURCE)[key]
        del tensors[f"{key}_scale"]

    outcome = cli("inspect", edited_copy("quark-mxfp4", tmp_path / "in", tensors=damage), "--json")
    nan, unlisted, fused = json.loads(outcome.out)["faults"]
    assert nan == f"{UP}: scale byte 255, which means NaN, in 2 of its blocks"
    assert "k_proj: stored in float, but not excluded" in unlisted
    assert "mixed precision" in fused
    assert "3 faults" in outcome.status


@pytest.mark.parametrize("fixture", [path.name for path in sorted(CHECKPOINTS.glob("moe-*"))])
def test_the_real_tools_experts_have_no_fault(fixture):
    found = inspect(CHECKPOINTS / fixture)
    assert (found.faults, found.tensor_parallel_sizes) == ([], [1, 2])


@pytest.mark.parametrize(
    ("fixture", "key", "value"),
    [
        ("quark-mxfp4", "hidden_size", 128),
        ("quark-mxfp4", "intermediate_size", 320),
        ("quark-mxfp4", "num_hidden_layers", 3),
        ("quark-mxfp4", "num_hidden_layers", 1),
        ("ct-mxfp4", "vocab_size", 100),
        ("ct-mxfp4", "num_attention_heads", 8),
        ("ct-mxfp4", "num_key_value_heads", 8),
        ("source-bf16", "head_dim", 128),
        ("moe-gpt-oss", "num_local_experts", 8),
        ("moe-gpt-oss", "intermediate_size", 64),
        ("moe-ct-qwen3", "moe_intermediate_size", 32),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_a_fault(fixture, key, value, tmp_path):
    folder = edited_copy(fixture, tmp_path / "in", lambda config: config.update({key: value}))
    assert f"{key} = {value}" in inspect(folder).faults[0]


def test_a_model_that_loops_may_count_more_blocks_than_it_stores(tmp_path):
    looped = {"num_hidden_layers": 4, "n_recurrent_loops": 2}
    assert not inspect(edited_copy("ct-mxfp4", tmp_path / "in", lambda c: c.update(looped))).faults


def test_an_fp8_layer_that_the_config_calls_mxfp4_is_a_fault(tmp_path):
    edit = lambda config: config["quantization_config"]["layer_quant_config"].clear()  # noqa: E731
    (fault,) = inspect(edited_copy("quark-mixed-fp8attn", tmp_path / "in", edit)).faults
    assert "stored as fp8" in fault


def test_an_unreadable_checkpoint_is_a_fault_too(tmp_path):
    assert "there is no model.safetensors" in inspect(tmp_path).faults[0]


@pytest.mark.parametrize(
    ("hidden", "inner", "heads", "kv_heads", "sizes"),
    [
        (576, 1536, 9, 3, [1, 3]),
        (4096, 14336, 32, 8, [1, 2, 4, 8, 16, 32]),
        (2880, 2880, 12, 12, [1, 2, 3, 6]),
        (3584, 18944, 28, 4, [1, 2, 4]),
    ],
)
def test_tensor_parallel_sizes(hidden, inner, heads, kv_heads, sizes):
    shapes = {"o_proj": (hidden, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    config = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    assert tensor_parallel_sizes(shapes, config) == sizes


@pytest.mark.parametrize(
    ("leaf", "on_each_rank"),
    [
        *((leaf, (192, 32)) for leaf in ("o_proj", "wo", "c_proj", "fc_out", "output.dense")),
        *((leaf, (48, 128)) for leaf in ("q_proj", "c_fc", "intermediate.dense")),
        ("k_proj", (96, 128)),  # each of two key heads is on two ranks
        ("q_a_proj", (192, 128)),
    ],
)
def test_inspect_and_tune_cut_a_layer_alike(leaf, on_each_rank, tmp_path):
    names = (f"h.0.{leaf}.{member}" for member in ("weight", "weight_scale"))
    tensors = dict(zip(names, quantize(torch.ones(192, 128)), strict=True))
    quark = read_config(CHECKPOINTS / "quark-mxfp4")["quantization_config"]
    config = {"num_key_value_heads": 2, "quantization_config": quark}
    folder = write_checkpoint(tmp_path / "in", config, tensors)
    stored, sizes = (
        QuantizedCheckpoint(Checkpoint.open(folder)),
        inspect(folder).tensor_parallel_sizes,
    )
    assert served_shapes(stored, fused=True, ranks=4)[0][1:3] == on_each_rank
    for ranks in range(1, 9):
        if ranks in sizes:
            assert served_shapes(stored, fused=True, ranks=ranks)
        else:
            with pytest.raises(MXFP4Error, match="cannot be cut"):
                served_shapes(stored, fused=True, ranks=ranks)


def test_a_quantized_layer_that_engines_build_in_float_is_a_fault(tmp_path):
    name = "model.layers.0.self_attn.indexer.weights_proj"
    codes, scales = quantize(torch.ones(4, 64))
    config = {
        "quantization_config": read_config(CHECKPOINTS / "quark-mxfp4")["quantization_config"]
    }
    tensors = {f"{name}.weight": codes, f"{name}.weight_scale": scales}
    (fault,) = inspect(write_checkpoint(tmp_path / "old", config, tensors)).faults
    assert name in fault and "only in float" in fault


@pytest.mark.parametrize(
    "lost", ["1.mlp.down_proj", "0.self_attn.k_proj", "0.mlp.gate_proj", "lm_head", "embed"]
)
def test_a_lost_layer_is_a_fault(lost, tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if lost in name]:
            del tensors[name]

    (fault,) = inspect(edited_copy("ct-mxfp4a16", tmp_path / "in", tensors=drop)).faults
    assert lost in fault or "missing" in fault
