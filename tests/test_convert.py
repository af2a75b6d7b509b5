"""What the converter writes, and what it leaves alone."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from mxfp4_linear import MXFP4Error, dequantize, load_model, quantize
from mxfp4_linear.checkpoints.files import tensor_files
from mxfp4_linear.checkpoints.files.shards import ShardWriter
from mxfp4_linear.checkpoints.files.tensor_files import TensorSpec
from mxfp4_linear.convert import convert
from mxfp4_linear.recipe.names import NamePatterns
from mxfp4_linear.recipe.recipe import Layers, Recipe
from mxfp4_linear.recipe.selection import default_reasons, default_skip_reason
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    ROOT,
    SOURCE,
    UP,
    digest,
    edited_copy,
    expected_digests,
    is_part_of,
    mxfp4_layers,
    read_config,
    read_tensors,
    write_fp8_source,
)


@pytest.mark.parametrize(
    ("fixture", "format_name", "scheme"),
    [
        ("quark-mxfp4", "quark", "w4a4"),
        ("quark-mxfp4-weight-only", "quark", "w4a16"),
        ("quark-mxfp4-bias", "quark", "w4a4"),
        ("quark-w4a8-per-token", "quark", "w4a8"),
        ("ct-w4a8-per-token", "compressed-tensors", "w4a8"),
        ("ct-mxfp4", "compressed-tensors", "w4a4"),
        ("ct-mxfp4a16", "compressed-tensors", "w4a16"),
        ("ct-mxfp4-bias", "compressed-tensors", "w4a4"),
    ],
)
def test_the_output_is_the_real_tools_output(fixture, format_name, scheme, tmp_path):
    source = CHECKPOINTS / ("source-bf16-bias" if "bias" in fixture else "source-bf16")
    theirs, out = read_config(CHECKPOINTS / fixture)["quantization_config"], tmp_path / "out"
    ignore = theirs.get("exclude") or theirs["ignore"]
    convert(source, out, format_name=format_name, scheme=scheme, ignore=ignore)

    layers = mxfp4_layers(load_model(out))
    assert {n: digest(layer.dequantize()) for n, layer in layers.items()} == expected_digests(
        fixture
    )
    ours, tools = read_tensors(out), read_tensors(CHECKPOINTS / fixture)
    assert {name: (t.dtype, t.shape) for name, t in ours.items()} == {
        name: (t.dtype, t.shape) for name, t in tools.items()
    }
    assert all(torch.equal(ours[name], t) for name, t in tools.items() if t.is_floating_point())
    config = read_config(out)
    assert is_part_of(config.pop("quantization_config"), theirs)
    assert config.pop("mxfp4_linear")["recipe"]["scheme"] == scheme
    assert config == read_config(source)


def test_shards_and_slices_change_no_byte(tmp_path, monkeypatch):
    convert(SOURCE, tmp_path / "whole", scheme="w4a4")
    monkeypatch.setattr(tensor_files, "_SLICE_BYTES", 900)
    convert(SOURCE, tmp_path / "cut", shard_bytes=20_000, scheme="w4a4")
    whole, cut = read_tensors(tmp_path / "whole"), read_tensors(tmp_path / "cut")
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)
    index = json.loads((tmp_path / "cut" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in whole.values())
    for name, shard in index["weight_map"].items():
        assert name in load_file(tmp_path / "cut" / shard)
        assert shard == index["weight_map"][name.removesuffix("_scale")]


@given(
    st.lists(
        st.tuples(
            st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.bool]),
            st.lists(st.integers(0, 5), max_size=3),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_the_safetensors_library_reads_whatever_is_written(tmp_path_factory, kinds):
    folder = tmp_path_factory.mktemp("shards")
    tensors = {f"é.{i}.w": (9 * torch.rand(shape)).to(t) for i, (t, shape) in enumerate(kinds)}
    specs = {name: TensorSpec(t.dtype, tuple(t.shape)) for name, t in tensors.items()}
    ShardWriter(folder, specs, shard_bytes=100).append(tensors)
    torch.testing.assert_close(read_tensors(folder), tensors, rtol=0, atol=0)
    for path in folder.glob("*.safetensors"):
        for name, stored in tensor_files.read_header(path)[0].items():
            assert torch.equal(stored.read(), tensors[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_float_sources(dtype, tmp_path):
    def cast(tensors):
        tensors.update({name: (t.float() * 1.001).to(dtype) for name, t in tensors.items()})

    source = edited_copy("source-bf16", tmp_path / "in", tensors=cast)
    convert(source, tmp_path / "out", scheme="w4a4")
    before, after = read_tensors(source), read_tensors(tmp_path / "out")
    assert torch.equal(after[f"{UP}.weight"], quantize(before[f"{UP}.weight"])[0])
    assert torch.equal(after["lm_head.weight"], before["lm_head.weight"])


@pytest.mark.parametrize("block", [(128, 128), (48, 40)])
def test_a_block_scaled_fp8_source(block, tmp_path, monkeypatch):
    source = tmp_path / "in"
    values = write_fp8_source(source, block)
    monkeypatch.setattr(tensor_files, "_SLICE_BYTES", 3000)
    convert(source, tmp_path / "out", ignore=["o_proj"], scheme="w4a4")
    stored = read_tensors(tmp_path / "out")
    assert not any("scale_inv" in name for name in stored)
    for name, exact in values.items():
        expected = exact.bfloat16() if "o_proj" in name else quantize(exact)[0]
        assert torch.equal(stored[name], expected), name
    assert len(mxfp4_layers(load_model(tmp_path / "out"))) == 12


def test_the_command_carries_side_files_over_and_reports(cli, source_with_tokenizer, tmp_path):
    out = tmp_path / "new parent" / "café"
    outcome = cli("convert", source_with_tokenizer, out, "--ignore", "o_proj")
    assert outcome.status == 0
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (source_with_tokenizer / name).read_bytes()
    assert "ignored on request: model.layers.*.self_attn.o_proj (2)" in outcome.out
    assert "output head: lm_head" in outcome.out

    before, after = read_tensors(SOURCE), read_tensors(out)
    sizes = [sum(t.nbytes for t in tensors.values()) / 1000 for tensors in (before, after)]
    assert f"{sizes[0]:.1f} kB -> {sizes[1]:.1f} kB" in outcome.out
    errors = {
        name: (dequantize(after[f"{name}_packed"], after[f"{name}_scale"]) - w).norm()
        / w.float().norm()
        for name, w in before.items()
        if f"{name}_scale" in after
    }
    worst = max(errors, key=errors.get)
    first_listed = outcome.out.partition("Largest error")[2].splitlines()[1].split()
    assert first_listed == [f"{errors[worst]:.1%}", worst.removesuffix(".weight")]


def test_converting_imports_no_model_code(tmp_path):
    code = (
        "import sys; sys.modules['transformers'] = None; from mxfp4_linear.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "convert", SOURCE, tmp_path / "out"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr == ""
    assert len(read_tensors(tmp_path / "out")) == 35


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("model.layers.3.mlp.gate_proj", None),
        ("model.layers.3.mlp.experts.7.down_proj", None),
        ("model.layers.3.mlp.shared_experts.gate_proj", None),
        ("language_model.model.layers.0.self_attn.q_proj", None),
        ("h.0.attn.c_attn", None),
        ("model.layers.3.mlp.gate", "router"),
        ("model.layers.3.mlp.shared_expert_gate", "router"),
        ("model.layers.3.block_sparse_moe.router.layer", "router"),
        ("model.layers.61.embed_tokens", "embedding"),
        ("model.layers.61.shared_head.head", "head"),
        ("transformer.wte", "embedding"),
        ("vision_tower.encoder.layers.0.mlp.fc1", "tower"),
        ("visual.blocks.0.attn.qkv", "tower"),
        ("model.mm_projector.0", "tower"),
        ("model.sam_model.blocks.0.attn.qkv", "tower"),
        ("rwkv.blocks.0.attention.output", "directly"),
        ("encoder.layer.0.attention.output.dense", None),
        ("score", "outside"),
        ("model.layers.1.self_attn.indexer.wk", "only in float"),
        ("model.layers.1.self_attn.indexer.weights_proj", "only in float"),
        ("model.layers.1.self_attn.indexer.wq_b", None),
        ("layers.2.attn.indexer.compressor.wgate", "only in float"),
        ("model.layers.2.self_attn.compressor.indexer.scorer.weights_proj", "only in float"),
        ("model.layers.1.block_sparse_moe.routed_expert_up_proj", "only in float"),
        ("model.layers.1.mlp_res_proj", "only in float"),
        ("model.layers.1.mlp_hyper_connection.input_mix_weight_down", "only in float"),
        ("layers.1.attention.wk", None),
    ],
)
def test_defaults(name, reason):
    found = default_skip_reason(name, 64)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("pattern", "whole", "loose"),
    [
        ("model.layers.1.self_attn.q_proj", True, True),
        ("*self_attn*", True, True),
        (r"re:model\.layers\.1\.", True, True),
        ("re:layers", False, False),
        ("q_proj", False, True),
        ("qkv_proj", False, True),
        ("model.layers.1", False, True),
        ("layers.1.*", False, True),
        ("*q_proj.*", False, True),
        ("model.layers.10", False, False),
        ("proj", False, False),
    ],
)
def test_patterns(pattern, whole, loose):
    name = "model.layers.1.self_attn.q_proj"
    assert NamePatterns([pattern]).matches(name) == whole
    assert NamePatterns([pattern], loose=True).matches(name) == loose


@pytest.mark.parametrize("ignore", [["qkv_proj"], ["q_proj", "k_proj", "v_proj"], ["[qkv]_proj"]])
def test_a_fused_group_is_ignored_by_its_own_name_or_by_its_parts(ignore, tmp_path):
    convert(SOURCE, tmp_path / "out", ignore=ignore, scheme="w4a4")
    excluded = read_config(tmp_path / "out")["quantization_config"]["exclude"]
    parts = {f"model.layers.{i}.self_attn.{p}_proj" for i in (0, 1) for p in "qkv"}
    assert set(excluded) == {"lm_head", *parts}


def test_layers_stay_in_float_only_where_an_engine_builds_them_so():
    linear_attention = [f"l.1.attention.{part}_proj" for part in "qkvbfg"]
    floats = ["l.0.attention.g_proj", *linear_attention]
    names = [*floats, "l.0.attention.q_proj", "l.1.attention.o_proj"]
    assert list(default_reasons(names, "bailing_hybrid")) == floats
    assert not default_reasons(names, "llama")


def test_experts_are_quantized_all_or_none():
    widths = {f"l.0.experts.{i}.{p}": k for i in (0, 1) for p, k in (("w1", 64), ("w2", 48))}
    skipped = Recipe.of("w4a8", [], None, False).resolve(Layers(widths, {})).skipped
    assert skipped.keys() == widths.keys()
    assert all("K = 48" in reason for reason in skipped.values())
    with pytest.raises(MXFP4Error, match="engines fuse"):
        Recipe.of("w4a8", ["experts.1"], None, False).resolve(Layers(dict.fromkeys(widths, 64), {}))


@pytest.mark.gpu
@pytest.mark.parametrize("rotate", [False, True])
def test_the_gpu_writes_the_same_bytes_as_the_cpu(rotate, tmp_path):
    for device in ("cpu", "cuda"):
        convert(SOURCE, tmp_path / device, device=device, rotate=rotate)
    cpu, gpu = (tmp_path / device / "model.safetensors" for device in ("cpu", "cuda"))
    assert cpu.read_bytes() == gpu.read_bytes()
