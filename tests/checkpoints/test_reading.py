"""Checkpoints that the real tools wrote load with those tools' own values."""

import codecs
import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mxfp4_linear import MXFP4Error, MXFP4Linear, dequantize, load_model
from mxfp4_linear.checkpoints.reader import read_layer
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    FIXTURES,
    SOURCE,
    UP,
    digest,
    edited_copy,
    expected_digests,
    logits,
    mxfp4_layers,
    read_config,
    read_tensors,
    scheme_of,
    weight_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(FP8|rceil)")


@pytest.mark.parametrize("fixture", FIXTURES)
def test_every_fixture_loads_with_its_tools_values(fixture):
    model = load_model(CHECKPOINTS / fixture)
    expected, stored = expected_digests(fixture), read_tensors(CHECKPOINTS / fixture)
    assert {name: digest(weight_of(model.get_submodule(name))) for name in expected} == expected
    assert set(mxfp4_layers(model)) == {
        n for n in expected if "fp8attn" not in fixture or "mlp" in n
    }
    assert {layer.scheme for layer in mxfp4_layers(model).values()} == {scheme_of(fixture)}
    state = model.state_dict()
    for name, tensor in stored.items():
        if tensor.dtype == torch.bfloat16 and not name.endswith("scale"):
            assert torch.equal(state[name], tensor), name
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert is_tied == read_config(CHECKPOINTS / fixture)["tie_word_embeddings"]
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("fixture", FIXTURES)
@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_one_layer_is_read_from_a_folder_or_a_file(fixture, file):
    layer = read_layer(CHECKPOINTS / fixture / file, UP)
    assert digest(dequantize(layer.packed, layer.scales)) == expected_digests(fixture)[UP]
    assert layer.scheme == scheme_of(fixture)


def test_a_layer_is_read_from_its_own_state_dict_and_from_typed_storage(tmp_path):
    state = MXFP4Linear.from_linear(nn.Linear(96, 12)).state_dict()
    typed = {
        "a.weight": state["weight"].clone().view(torch.float4_e2m1fn_x2),
        "a.weight_scale": state["weight_scale"].clone().view(torch.float8_e8m0fnu),
    }
    save_file(state | typed, tmp_path / "layer.safetensors")
    for prefix in ("", "a"):
        layer = read_layer(tmp_path / "layer.safetensors", prefix)
        assert torch.equal(layer.packed, state["weight"])
        assert torch.equal(layer.scales, state["weight_scale"])
        assert layer.scheme is None
    assert torch.equal(read_layer(tmp_path / "layer.safetensors").bias, state["bias"])


@pytest.mark.parametrize(
    ("prefix", "fault"), [("lm_head", "not stored as MXFP4"), ("up_proj", "is not there")]
)
def test_a_wrong_prefix_is_answered_with_the_layers_that_exist(prefix, fault):
    with pytest.raises(MXFP4Error, match=rf"{fault}.*model\.layers\.\*\.mlp\.up_proj"):
        read_layer(CHECKPOINTS / "quark-mxfp4", prefix)


@pytest.mark.parametrize(
    ("fixture", "note"),
    [("auto-round-mixed", "FP8 layers"), ("quark-mxfp4-kvfp8", "KV"), ("torchao-mxfp4", "rceil")],
)
def test_any_departure_from_the_config_is_announced(fixture, note):
    with pytest.warns(UserWarning, match=note):
        load_model(CHECKPOINTS / fixture)


def test_loading_makes_no_float_copy_of_a_quantized_layer():
    from torch.utils._python_dispatch import TorchDispatchMode

    class FloatShapes(TorchDispatchMode):
        seen = set()  # noqa: RUF012

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                self.seen.add(tuple(result.shape))
            return result

    with FloatShapes(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the mode sees only this thread
        load_model(CHECKPOINTS / "quark-mxfp4", dtype=torch.float32)
    assert (128, 64) in FloatShapes.seen
    assert not FloatShapes.seen & {(160, 64), (64, 160), (64, 64)}


@pytest.mark.parametrize("pattern", ["*o_proj", "re:.*self_attn.o_proj", "model.layers.?.*.o_*"])
def test_exclusions_are_globs_or_expressions_and_a_tied_head_needs_none(pattern, tmp_path):
    def config(content):
        content["quantization_config"]["exclude"] = [pattern]
        content["tie_word_embeddings"] = True

    folder = edited_copy(
        "quark-file2file-mxfp4", tmp_path / "in", config, lambda t: t.pop("lm_head.weight")
    )
    model = load_model(folder)
    assert len(mxfp4_layers(model)) == 12
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_first_matching_layer_config_gives_the_scheme(tmp_path):
    def config(content):
        quark = content["quantization_config"]
        both = quark["global_quant_config"]
        quark["layer_quant_config"] = {"*.0.mlp*": both, "*mlp*": both | {"input_tensors": None}}

    layers = mxfp4_layers(load_model(edited_copy("quark-mxfp4", tmp_path / "in", config)))
    weight_only = {name for name, layer in layers.items() if layer.scheme == "w4a16"}
    assert weight_only == {name for name in layers if ".1.mlp" in name}


def test_dtype_and_scheme_can_be_chosen():
    model = load_model(CHECKPOINTS / "quark-mxfp4-bias", dtype=torch.float16, scheme="w4a16")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert {layer.scheme for layer in mxfp4_layers(model).values()} == {"w4a16"}
    assert logits(model.float()).dtype == torch.float32


def test_byte_order_marks_crlf_spaces_accents_and_stray_files(tmp_path):
    folder = tmp_path / "modèle [v2] *"
    convert(SOURCE, folder, shard_bytes=20_000)
    expected = logits(load_model(folder))
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    save_file({f"{UP}.weight": torch.ones(3)}, folder / "expected.safetensors")
    assert torch.equal(logits(load_model(str(folder))), expected)


def test_the_checkpoints_code_is_never_run(tmp_path):
    def config(content):
        content["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}

    folder = edited_copy("quark-mxfp4", tmp_path / "in", config)
    (folder / "own.py").write_text("raise SystemExit('the code ran')")
    assert type(load_model(folder)).__name__ == "LlamaForCausalLM"
    (folder / "config.json").write_text(json.dumps(read_config(folder) | {"model_type": "own"}))
    with pytest.raises(MXFP4Error, match="own code is never run"):
        load_model(folder)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_loading_onto_the_gpu(device):
    folder = CHECKPOINTS / "ct-mxfp4a16"
    model = load_model(folder, device=device)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"cuda"}
    torch.testing.assert_close(
        logits(model).cpu(), logits(load_model(folder)), atol=0.02, rtol=0.02
    )


def test_further_arguments_go_to_from_pretrained():
    folder = CHECKPOINTS / "ct-mxfp4"
    model = load_model(folder, attn_implementation="eager", use_cache=False, torch_dtype="float32")
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert (model.dtype, load_model(folder, dtype="auto").dtype) == (torch.float32, torch.bfloat16)
    for name in ("attention", "variant"):
        with pytest.raises(MXFP4Error, match=name):
            load_model(folder, **{name: "other"})
