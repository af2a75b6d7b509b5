import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from mxfp4_linear import MXFP4Config, MXFP4Error, quantize_model
from tests.checkpoints.helpers import mxfp4_layers

diffusers = pytest.importorskip("diffusers")


def flux():
    torch.manual_seed(0)
    sizes = dict.fromkeys(("in_channels", "joint_attention_dim", "pooled_projection_dim"), 32)
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads)


@torch.no_grad()
def sample(model):
    torch.manual_seed(1)
    states = (torch.randn(1, *shape).to(model.dtype) for shape in ((16, 32), (8, 32), (32,)))
    return model(*states, torch.tensor([0.5]), torch.zeros(16, 3), torch.zeros(8, 3)).sample


@pytest.mark.parametrize(
    ("options", "max_shard_size"),
    [({"scheme": "w4a8", "rotate": True}, "1GB"), ({"scheme_for": {"ff": "w4a16"}}, "4KB")],
)
def test_a_model_saves_and_loads(options, max_shard_size, tmp_path):
    original = flux().eval()
    model = copy.deepcopy(original)
    quantize_model(model, ignore=["proj_out"], **options)
    assert model.num_parameters() == original.num_parameters()
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder, max_shard_size=max_shard_size)
        loaded = type(model).from_pretrained(folder)
        assert mxfp4_layers(loaded).keys() == mxfp4_layers(model).keys()
        assert torch.equal(sample(loaded), sample(model))
        model = loaded
    half = type(model).from_pretrained(folder, torch_dtype=torch.bfloat16)
    assert torch.equal(sample(half), sample(model.to(torch.bfloat16)))


def test_a_missing_tensor_is_refused(tmp_path):
    model = flux()
    quantize_model(model)
    model.save_pretrained(tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    kept = {k: v.clone() for k, v in load_file(path).items() if k != "proj_out.weight_scale"}
    save_file(kept, path)
    with pytest.raises(MXFP4Error, match=r"lacks proj_out\.weight_scale"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("rotate", [False, True])
def test_the_three_uses_agree_and_the_way_back_works(rotate, cli, tmp_path):
    (model := flux().eval()).save_pretrained(tmp_path / "in")
    load = type(model).from_pretrained
    assert cli("convert", tmp_path / "in", tmp_path / "out", *["--rotate"] * rotate).status == 0
    quantize_model(model, rotate=rotate)
    for other in (
        load(tmp_path / "out"),
        load(tmp_path / "in", quantization_config=MXFP4Config(rotate=rotate)),
    ):
        assert mxfp4_layers(other).keys() == mxfp4_layers(model).keys()
        assert torch.equal(sample(other), sample(model))

    assert cli("dequantize", tmp_path / "out", tmp_path / "float").status == 0
    for layer in mxfp4_layers(model).values():
        layer.scheme = "w4a16"
    expected = sample(model)
    load(tmp_path / "out").dequantize().save_pretrained(tmp_path / "saved")
    for restored in (load(tmp_path / "float"), load(tmp_path / "saved"), model.dequantize()):
        assert not mxfp4_layers(restored)
        torch.testing.assert_close(sample(restored), expected, atol=1e-4, rtol=1e-4)


def test_a_pipelines_folder_is_refused_with_its_parts(cli, tmp_path):
    flux().save_pretrained(tmp_path / "in" / "transformer")
    (tmp_path / "in" / "model_index.json").write_text("{}")
    assert "transformer" in cli("convert", tmp_path / "in", tmp_path / "out").status
