"""Every format of experts reads as the same stacks, and float ones convert for the engines."""

import pytest
import torch
from safetensors.torch import save_file

from mxfp4_linear import MXFP4Error, quantize
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.checkpoints.reader import QuantizedCheckpoint
from mxfp4_linear.checkpoints.served_shapes import served_experts
from mxfp4_linear.checkpoints.stored_experts import read_experts
from mxfp4_linear.convert import convert
from mxfp4_linear.operation import ACTIVATIONS
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    assert_same,
    count_calls,
    edited_copy,
    read_config,
    read_tensors,
    write_checkpoint,
)

BLOCK = "model.layers.0.mlp.experts"
GRANITE = "model.layers.0.block_sparse_moe"
ATTENTION = "model.layers.0.self_attn.o_proj"
E, H, INNER = 3, 64, 96


def gate_first(interleaved):
    return torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], dim=1)


def random_stacks(experts=E):
    torch.manual_seed(0)
    return torch.randn(experts, 2 * INNER, H).bfloat16(), torch.randn(experts, H, INNER).bfloat16()


def float_checkpoint(folder, model_type, tensors, **config):
    tensors = {f"{ATTENTION}.weight": torch.ones(H, H)} | tensors
    return write_checkpoint(folder, {"model_type": model_type} | config, tensors)


def granite(folder):
    names = (f"{GRANITE}.{leaf}.weight" for leaf in ("input_linear", "output_linear"))
    return float_checkpoint(folder, "granitemoe", dict(zip(names, random_stacks(), strict=True)))


def gpt_oss(folder):
    gate_up, down = random_stacks()
    tensors = {"gate_up_proj": gate_up.mT, "down_proj": down.mT}
    tensors |= {"gate_up_proj_bias": gate_up[..., 0], "down_proj_bias": down[..., 0]}
    return float_checkpoint(folder, "gpt_oss", {f"{BLOCK}.{k}": t for k, t in tensors.items()})


@pytest.mark.parametrize("fixture", ["moe-gpt-oss", "moe-quark-gpt-oss"])
@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_gpt_oss_is_read_with_its_gate_rows_first(fixture, file):
    own = read_tensors(CHECKPOINTS / "moe-gpt-oss")
    read, activation, weighs_input = read_experts(CHECKPOINTS / fixture / file, BLOCK)
    stacks = {
        projection: [own[f"{BLOCK}.{projection}_proj_{m}"] for m in ("blocks", "scales", "bias")]
        for projection in ("gate_up", "down")
    }
    codes, scales, bias = map(gate_first, stacks["gate_up"])
    assert_same([read.gate_up, read.gate_up_scales], [codes.flatten(2), scales])
    codes, scales, down_bias = stacks["down"]
    assert_same([read.down, read.down_scales], [codes.flatten(2), scales])
    assert_same([read.gate_up_bias, read.down_bias], [bias, down_bias])
    assert (activation, weighs_input) == (ACTIVATIONS["gpt-oss"], False)
    if "quark" in fixture:
        stored = read_tensors(CHECKPOINTS / fixture)
        static = [stored[f"{BLOCK}.{e}.down_proj.input_scale"].item() for e in range(4)]
        assert (read.scheme, read.down_input_scale.tolist()) == ("w4a8", static)
    else:
        assert (read.scheme, read.down_input_scale) == ("w4a16", None)


@pytest.mark.parametrize(
    ("fixture", "codes"), [("moe-quark-qwen3", "weight"), ("moe-ct-qwen3", "weight_packed")]
)
def test_experts_stored_one_by_one_are_stacked_in_order(fixture, codes):
    stored, (read, *_) = (
        read_tensors(CHECKPOINTS / fixture),
        read_experts(CHECKPOINTS / fixture, BLOCK),
    )
    for index, gate_up in enumerate(read.gate_up):
        parts = [stored[f"{BLOCK}.{index}.{p}_proj.{codes}"] for p in ("gate", "up", "down")]
        assert_same([gate_up, read.down[index]], [torch.cat(parts[:2]), parts[2]])


@pytest.mark.parametrize("stated", [{"expert_dtype": "fp4"}, {}])
def test_deepseek_v4s_signed_codes_are_read_as_bytes(stated, tmp_path):
    gate_up, down = random_stacks(experts=11)
    tensors = {}
    for e in range(11):
        for leaf, weight in (
            ("w1", gate_up[e, :INNER]),
            ("w3", gate_up[e, INNER:]),
            ("w2", down[e]),
        ):
            codes, scales = quantize(weight)
            tensors[f"layers.0.ffn.experts.{e}.{leaf}.weight"] = codes.view(torch.int8)
            tensors[f"layers.0.ffn.experts.{e}.{leaf}.scale"] = scales.view(torch.float8_e8m0fnu)
    tensors["layers.0.attn.wo_b.weight"] = torch.ones(H, H).to(torch.float8_e4m3fn)
    tensors["layers.0.attn.wo_b.scale"] = torch.full((2, 2), 2.0).to(torch.float8_e8m0fnu)
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    config = {"model_type": "deepseek_v4", "swiglu_limit": 10, "quantization_config": fp8}
    source = write_checkpoint(tmp_path / "in", config | stated, tensors)
    convert(source, tmp_path / "out", scheme="w4a8")
    for folder in (source, tmp_path / "out"):
        read, activation, _ = read_experts(folder, "layers.0.ffn.experts")
        assert_same(read[:4], (*quantize(gate_up), *quantize(down)))
        assert (read.scheme, activation.limit, inspect(folder).faults) == ("w4a8", 10, [])
    assert "expert_dtype" not in read_config(tmp_path / "out")
    attention = read_tensors(tmp_path / "out")["layers.0.attn.wo_b.weight_packed"]
    assert_same(attention, quantize(torch.full((H, H), 2.0))[0])


def test_granites_stacks_are_written_as_engines_seek_them(tmp_path):
    convert(granite(tmp_path / "in"), tmp_path / "out")
    gate_up, down = random_stacks()
    read, *_ = read_experts(tmp_path / "out", f"{GRANITE}.experts")
    assert_same(read[:4], (*quantize(gate_up), *quantize(down)))
    written = read_tensors(tmp_path / "out")
    assert f"{GRANITE}.experts.2.up_proj.weight_scale" in written
    assert len(written) == 2 * (3 * E + 1)


def test_granites_float_experts_are_excluded_by_the_name_that_engines_give_them(tmp_path):
    convert(granite(tmp_path / "in"), tmp_path / "out", ignore=["experts"], scheme="w4a4")
    assert f"{GRANITE}.experts" in read_config(tmp_path / "out")["quantization_config"]["exclude"]
    assert_same(
        read_tensors(tmp_path / "out")[f"{GRANITE}.input_linear.weight"], random_stacks()[0]
    )


@pytest.mark.parametrize("options", [{"scheme": "w4a8"}, {"scheme": "w4a4"}, {"rotate": True}])
def test_float_gpt_oss_is_written_as_quark_writes_it(options, tmp_path):
    report = convert(gpt_oss(tmp_path / "in"), tmp_path / "out", **options)
    (gate_up, down), written = random_stacks(), read_tensors(tmp_path / "out")
    for projection, stack in (("gate_up_proj", gate_up), ("down_proj", down)):
        for e in range(E):
            names = (f"{BLOCK}.{e}.{projection}.{m}" for m in ("weight", "weight_scale", "bias"))
            assert_same(
                [written.pop(name) for name in names], [*quantize(stack[e]), stack[e, :, 0]]
            )
    assert report.output.format_name == ("mxfp4_linear" if "rotate" in options else "quark")
    assert not any("experts" in name for name in written)


def test_gpt_oss_experts_stay_float_in_a_format_that_engines_cannot_load_them_from(tmp_path):
    report = convert(gpt_oss(tmp_path / "in"), tmp_path / "out", format_name="compressed-tensors")
    assert "--format quark" in report.plan.skipped[f"{BLOCK}.0.up_proj"]
    assert f"{BLOCK}.gate_up_proj_bias" in read_tensors(tmp_path / "out")


def test_gpt_oss_keeps_its_bytes_when_its_attention_is_converted(tmp_path):
    convert(CHECKPOINTS / "moe-gpt-oss", tmp_path / "out", scheme="w4a16")
    ours, quarks = read_tensors(tmp_path / "out"), read_tensors(CHECKPOINTS / "moe-quark-gpt-oss")
    assert_same(
        {name: tensor for name, tensor in ours.items() if "experts" in name},
        {n: t for n, t in quarks.items() if "experts" in n and not n.endswith("input_scale")},
    )
    assert ours[f"{ATTENTION}.weight"].dtype == torch.uint8


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_experts_are_decoded(transposed, tmp_path):
    tensors, values = {}, []
    for name, stack in zip(("gate_up_proj", "down_proj"), random_stacks(), strict=True):
        stack = (stack.mT if transposed else stack).to(torch.float8_e4m3fn)
        scales = torch.rand(E, stack.shape[1] // 32, stack.shape[2] // 32) + 0.5
        tensors |= {f"{BLOCK}.{name}": stack, f"{BLOCK}.{name}_scale_inv": scales}
        exact = stack.float() * torch.kron(scales, torch.ones(1, 32, 32))
        values += quantize(exact.mT if transposed else exact)
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    convert(
        float_checkpoint(tmp_path / "in", "any", tensors, quantization_config=fp8), tmp_path / "out"
    )
    assert_same(read_experts(tmp_path / "out", BLOCK)[0][:4], tuple(values))
    assert len(read_tensors(tmp_path / "out")) == 2 * (3 * E + 1)


def without(*endings):
    def edit(tensors):
        for name in [name for name in tensors if name.startswith(BLOCK)]:
            if name.removeprefix(BLOCK).startswith(endings):
                del tensors[name]

    return edit


def halving(name):
    return lambda tensors: tensors.update({name: tensors[name][:2].clone()})


@pytest.mark.parametrize(
    ("fixture", "edit", "message"),
    [
        ("moe-ct-qwen3", without(".3.up_proj"), "expert 3 has no MXFP4 up_proj"),
        ("moe-ct-qwen3", without(".0."), "expert 0 has no MXFP4 gate_proj"),
        ("moe-gpt-oss", without(".down_proj_scales"), "down_proj_scales is missing"),
        ("moe-gpt-oss", without(".down_proj_bias"), "differ in scheme, rotation, bias"),
        ("moe-gpt-oss", halving(f"{BLOCK}.gate_up_proj_scales"), "have shapes"),
        ("moe-quark-gpt-oss", halving(f"{BLOCK}.1.gate_up_proj.bias"), "do not make one gate"),
        ("moe-quark-gpt-oss", without(".2.down_proj.input_scale"), "input_scale is missing"),
    ],
)
def test_a_block_that_is_not_whole_is_refused(fixture, edit, message, tmp_path):
    folder = edited_copy(fixture, tmp_path / "in", tensors=edit)
    with pytest.raises(MXFP4Error, match=message):
        read_experts(folder, BLOCK)
    assert message in inspect(folder).faults[0]


def test_a_wrong_prefix_is_answered_with_the_blocks_that_exist():
    with pytest.raises(MXFP4Error, match=r"under model\.layers\.\*\.mlp\.experts"):
        read_experts(CHECKPOINTS / "moe-gpt-oss", "experts")


def test_a_file_without_a_config_says_nothing_of_how_it_runs(tmp_path):
    save_file(read_tensors(CHECKPOINTS / "moe-quark-gpt-oss"), tmp_path / "block.safetensors")
    read, activation, _ = read_experts(tmp_path / "block.safetensors", BLOCK)
    assert (read.scheme, activation) == (None, None)
    assert_same(read.gate_up, read_experts(CHECKPOINTS / "moe-gpt-oss", BLOCK)[0].gate_up)


def test_the_work_of_reading_grows_with_the_number_of_experts(tmp_path):
    def calls(count):
        tensors = {}
        for name in (f"{BLOCK}.{e}.{p}" for e in range(count) for p in ("w1", "w2", "w3")):
            tensors[f"{name}.weight"] = torch.zeros(32, 16, dtype=torch.uint8)
            tensors[f"{name}.weight_scale"] = torch.zeros(32, 1, dtype=torch.uint8)
        config = read_config(CHECKPOINTS / "moe-quark-qwen3")
        quark = config["quantization_config"]
        quark["layer_quant_config"] = {
            n[:-7]: quark["global_quant_config"] for n in [*tensors][::2]
        }
        folder = write_checkpoint(tmp_path / str(count), config, tensors)
        return count_calls(lambda: read_experts(folder, BLOCK))

    calls(1)
    assert calls(64) < 8.5 * calls(8)


@pytest.mark.parametrize(
    ("ranks", "expert_parallel", "experts", "inner"),
    [(1, False, 4, 96), (2, False, 4, 64), (2, True, 2, 96)],
)
def test_the_experts_that_a_rank_holds(ranks, expert_parallel, experts, inner):
    stored = QuantizedCheckpoint(Checkpoint.open(CHECKPOINTS / "moe-quark-gpt-oss"))
    ((operation, *sizes),) = served_experts(stored, ranks, expert_parallel)
    assert sizes == [experts, 2, 64, inner, True]
    assert operation.static_scale and operation.activation == ACTIVATIONS["gpt-oss"]
