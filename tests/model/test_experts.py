"""Blocks of experts in whole models: on the grouped kernels, and still made of layers."""

import copy
import gc
import math
import pickle
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from mxfp4_linear import MXFP4Config, MXFP4Linear, load_model, quantize, quantize_model
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.convert import convert
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.kernels.reference import activate
from mxfp4_linear.model.activations import activation_of
from mxfp4_linear.operation import ACTIVATIONS, Activation
from tests.checkpoints.helpers import CHECKPOINTS, TOKENS, logits, read_tensors
from tests.checkpoints.models import MOE, TEXT, build_model
from tests.model.helpers import (
    MOE_MODELS,
    ONE_BLOCK,
    assert_same_logits,
    expert_blocks,
    moe_pair,
)

OTHER_ACTIVATIONS = [
    *(ACTIVATIONS[name] for name in ("gelu", "gelu_tanh", "relu2_no_mul", "swiglustep")),
    Activation("situ", limit=25.0, alpha=4.0),
    Activation("silu", limit=100.0),
]

pytestmark = pytest.mark.filterwarnings(
    "ignore:Quantized", "error::mxfp4_linear.errors.FallbackWarning"
)


@pytest.mark.parametrize("kind", MOE_MODELS)
def test_every_way_in_gives_grouped_experts_that_save_as_convert_writes(kind, tmp_path):
    swapped, reference = moe_pair(kind)
    reference.save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "converted", scheme="w4a16")
    config = MXFP4Config("w4a16")
    while_loading = type(reference).from_pretrained(tmp_path / "in", quantization_config=config)
    for model in (swapped, while_loading, load_model(tmp_path / "converted")):
        (block,) = expert_blocks(model)
        assert isinstance(block.get_submodule("1.up_proj"), MXFP4Linear)
        assert block.top_k
        assert model.num_parameters() == reference.num_parameters()
        assert_same_logits(model, reference)
        model.save_pretrained(tmp_path / "saved")
        assert inspect(tmp_path / "saved").faults == []
        assert torch.equal(logits(load_model(tmp_path / "saved")), logits(model))
    saved, converted = (read_tensors(tmp_path / name) for name in ("saved", "converted"))
    torch.testing.assert_close(saved, converted, rtol=0, atol=0)


@pytest.mark.parametrize("fixture", sorted(path.name for path in CHECKPOINTS.glob("moe-*")))
def test_checkpoints_of_other_tools_give_their_logits(fixture, tmp_path):
    expected = load_file(CHECKPOINTS / fixture / "expected_logits.safetensors")
    model = load_model(CHECKPOINTS / fixture, dtype=torch.float32, scheme="w4a16")
    assert expert_blocks(model)
    found = model(expected["input_ids"]).logits
    torch.testing.assert_close(found, expected["logits"], atol=1e-4, rtol=1e-4)
    as_stored = load_model(CHECKPOINTS / fixture)
    as_stored.save_pretrained(tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), logits(as_stored))


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4"])
def test_gradients_pass_through_the_block(kind):
    gradients = []
    for model in moe_pair(kind):
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_a_projection_reads_and_writes_the_blocks_own_weights():
    model, reference = moe_pair("qwen3_moe")
    (block,), stacked = expert_blocks(model), reference.model.layers[0].mlp.experts
    assert torch.equal(block[2].up_proj.dequantize(), stacked.gate_up_proj[2, 32:])
    address = block.packed_experts.down.codes.data_ptr()
    for expert, weight in zip(block, stacked.down_proj.data, strict=True):
        expert.down_proj.load_packed(*quantize(weight.mul_(-2)))
    assert block.packed_experts.down.codes.data_ptr() == address
    assert_same_logits(model, reference)
    alone = copy.deepcopy(block[2].up_proj)
    assert type(alone) is MXFP4Linear
    assert torch.equal(alone.dequantize(), block[2].up_proj.dequantize())


def test_state_copies_pickles_and_casts():
    model, _ = moe_pair("gpt_oss")
    assert "model.layers.0.mlp.experts.3.gate_proj.bias" in model.state_dict()
    wanted = logits(model)
    zeroed, on_meta = copy.deepcopy(model), copy.deepcopy(model)
    expert_blocks(zeroed)[0][1].down_proj.reset_parameters()
    assert not torch.equal(logits(zeroed), wanted)
    zeroed.load_state_dict(model.state_dict())
    on_meta.model.layers.to("meta")
    on_meta.load_state_dict(model.state_dict(), assign=True)
    for twin in (model, zeroed, on_meta, pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), wanted)
    assert expert_blocks(model.half())[0][0].up_proj.bias.dtype == torch.float16


def test_deleting_the_model_frees_the_experts_at_once():
    model, _ = moe_pair("mixtral")
    codes = weakref.ref(expert_blocks(model)[0].packed_experts.up.codes)
    gc.collect()
    gc.disable()
    try:
        del model
        assert codes() is None
    finally:
        gc.enable()


def hook(block):
    handles = [each.down_proj.register_forward_hook(lambda *call: -call[2]) for each in block]
    return lambda: [handle.remove() for handle in handles]


def wrap(block):
    for expert in block:
        expert["down_proj"] = nn.Sequential(expert.down_proj)
        expert.down_proj.register_forward_hook(lambda *call: -call[2])
    return lambda: [setattr(expert, "down_proj", expert.down_proj[0]) for expert in block]


def patch(block):
    for expert in block:
        expert.down_proj.forward = lambda x, own=expert.down_proj.forward: -own(x)
    return lambda: [delattr(expert.down_proj, "forward") for expert in block]


@pytest.mark.parametrize("negate", [hook, wrap, patch])
@pytest.mark.parametrize("kind", ["mixtral", "llama4"])
def test_the_loop_runs_for_as_long_as_a_projection_is_intercepted(kind, negate):
    model, reference = moe_pair(kind)
    before = logits(model)
    undo = negate(expert_blocks(model)[0])
    next(p for n, p in reference.named_parameters() if n.endswith("experts.down_proj")).data.neg_()
    with pytest.warns(FallbackWarning, match="one by one.*adapter, a hook"):
        assert_same_logits(model, reference)
    undo()
    assert torch.equal(logits(model), before)


def test_a_blocks_scheme_reaches_its_projections():
    (block,) = expert_blocks(moe_pair("mixtral")[0])
    block.scheme = "w4a8"
    assert block[0].up_proj.scheme == "w4a8"


def test_a_block_that_the_kernels_cannot_run_takes_the_loop_and_says_why():
    settings = TEXT | MOE | ONE_BLOCK
    with pytest.warns(FallbackWarning, match="lack the activation of Qwen3MoeExperts"):
        quantize_model(build_model("Qwen3MoeForCausalLM", settings | {"hidden_act": "tanh"}))
    model = build_model("Qwen3MoeForCausalLM", settings)
    with pytest.warns(FallbackWarning, match="not plain MXFP4 layers"):
        quantize_model(model, ignore=["experts.1"])
    quantize_model(model)
    assert expert_blocks(model)


@pytest.mark.parametrize("activation", [ACTIVATIONS["gpt-oss"], *OTHER_ACTIVATIONS])
def test_an_activation_is_recognized_with_its_constants(activation):
    holder = SimpleNamespace(limit=activation.limit, alpha=activation.alpha, cap=3)
    found = activation_of(partial(activate, activation), activation.gated, [holder])
    assert found == activation
    if activation.limit < math.inf:
        assert activation_of(partial(activate, activation), activation.gated) is None


def test_a_block_compiles_whole():
    (block,) = expert_blocks(moe_pair("qwen3_moe")[0])
    call = torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2)
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*call), block(*call))


def test_the_work_of_loading_grows_as_the_experts_do(tmp_path):
    def calls(count):
        settings = TEXT | MOE | ONE_BLOCK | {"num_experts": count}
        build_model("Qwen3MoeForCausalLM", settings).save_pretrained(tmp_path / f"in{count}")
        convert(tmp_path / f"in{count}", tmp_path / f"out{count}")
        made = []
        sys.settrace(lambda *_: made.append(None))
        try:
            load_model(tmp_path / f"out{count}")
        finally:
            sys.settrace(None)
        return len(made)

    calls(3)  # imports and caches
    few, some, many = map(calls, (2, 10, 50))
    assert (many - some) / 40 < 1.2 * (some - few) / 8
