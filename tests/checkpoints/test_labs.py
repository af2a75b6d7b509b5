"""MXFP4 experts under the labs' own configs."""

import pytest
import torch

from mxfp4_linear import MXFP4Error, MXFP4Experts, load_model, quantize
from mxfp4_linear.checkpoints.formats.labs import EXPERTS_KEYS
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.checkpoints.reader import read_layer
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import assert_same, edited_copy, logits, read_tensors
from tests.checkpoints.models import round_in_place, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*FP8")

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
EXPERT = "model.layers.1.mlp.experts.3.down_proj"
SCALES = {
    "uint8": lambda bytes_: bytes_,
    "int8": lambda bytes_: bytes_.view(torch.int8),
    "e8m0": lambda bytes_: bytes_.view(torch.float8_e8m0fnu),
    "bfloat16": lambda bytes_: torch.exp2(bytes_ - 127.0).bfloat16(),
    "float32": lambda bytes_: torch.exp2(bytes_ - 127.0),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny_model("deepseek_v3").save_pretrained(folder := tmp_path_factory.mktemp("float"))
    return folder


def release(source, folder, stated, scales="uint8"):
    def quantized(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            codes, exponents = quantize(tensors[name])
            tensors[name], tensors[f"{name}_scale_inv"] = (
                codes.view(torch.int8),
                SCALES[scales](exponents),
            )

    return edited_copy(
        source, folder, lambda c: c.update(quantization_config=FP8 | stated), quantized
    )


@pytest.mark.parametrize(
    ("key", "scales"),
    [
        *((key, "uint8") for key in EXPERTS_KEYS),
        *(("store_dtype", name) for name in list(SCALES)[1:]),
    ],
)
def test_each_spelling_loads_inspects_and_converts(key, scales, source, tmp_path):
    folder = release(source, tmp_path / "in", {key: "mxfp4"}, scales)
    model = load_model(folder, scheme="w4a16")
    assert isinstance(model.get_submodule("model.layers.1.mlp.experts"), MXFP4Experts)
    expected = round_in_place(tiny_model("deepseek_v3"), [EXPERT])
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4, rtol=1e-4)
    found = inspect(folder)
    assert (found.faults, found.layer_counts["w4a8"]) == ([], 12)
    convert(folder, tmp_path / "out")
    codes = quantize(read_tensors(source)[f"{EXPERT}.weight"])
    assert_same(read_layer(tmp_path / "out", EXPERT)[:2], codes)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"routed_experts_quant_method": "mxfp4", "routed_experts_group_size": 16}, "groups of 16"),
        ({"store_dtype": "int4"}, "store_dtype is 'int4'"),
        ({}, "config makes it fp8"),
    ],
)
def test_what_is_not_mxfp4_is_refused_by_name(stated, message, source, tmp_path):
    with pytest.raises(MXFP4Error, match=message):
        load_model(release(source, tmp_path / "in", stated))
