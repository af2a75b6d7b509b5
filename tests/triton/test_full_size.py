"""The contest's shapes and a real decoder layer, whole, in the emulator."""

import pytest
import torch

from mxfp4_linear import MXFP4Linear, load_model
from mxfp4_linear.weights.convert import convert
from tests import oracle
from tests.checkpoints.helpers import SMOLLM2, mxfp4_layers
from tests.emulator import emulate
from tests.triton import harness

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("scheme", ["w4a4", "w4a16"])]


@pytest.mark.parametrize("shape", harness.CONTEST_SHAPES, ids=str)
def test_contest_shape(triton_backend, shape, scheme):
    m, n, k = shape
    x, (packed, scales) = oracle.random_input(m, k), oracle.random_weight(n, k)
    with emulate():
        y = MXFP4Linear.from_packed(packed, scales, scheme=scheme)(x)
    oracle.assert_matches(y, x, packed, scales, scheme=scheme)


def test_a_decoder_layer_of_smollm2(monkeypatch, tmp_path, scheme):
    """Each projection is held to the oracle on the input that the emulated ones before it made."""
    from transformers import AutoTokenizer

    convert(SMOLLM2, tmp_path / "model", scheme=scheme)
    model = load_model(tmp_path / "model", device="cpu")
    del model.model.layers[1:]
    checked = []

    def check(layer, inputs, y):
        oracle.assert_matches(y, inputs[0], *layer.packed_weight.to_plain(), layer.bias, scheme)
        checked.append(layer)

    for layer in mxfp4_layers(model).values():
        layer.register_forward_hook(check)
    text = "The quick brown fox jumps over the lazy dog, and then it runs home. " * 5
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids
    monkeypatch.setenv("MXFP4_LINEAR_BACKEND", "triton")
    with emulate() as device, torch.no_grad():
        for tokens in (ids, ids[:, :1]):  # prefill, then decode
            assert model(tokens).logits.isfinite().all()
    gemms = [launch for launch in device.launches if launch.code.name == "mxfp4_gemm"]
    assert len(gemms) == len(checked) == 2 * 7
