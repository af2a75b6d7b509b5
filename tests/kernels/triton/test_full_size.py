"""The contest's shapes, a real decoder layer and random shapes, whole, in the emulator."""

import random
from dataclasses import replace

import pytest
import torch

from mxfp4_linear import MXFP4Linear, load_model
from mxfp4_linear.convert import convert
from mxfp4_linear.kernels.hardware import MI300X, MI355X
from mxfp4_linear.operation import SCHEMES
from tests import oracle
from tests.checkpoints.helpers import SMOLLM2, mxfp4_layers
from tests.emulator import emulate
from tests.kernels.triton import harness

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("scheme", SCHEMES)]


@pytest.mark.parametrize("shape", harness.CONTEST_SHAPES, ids=str)
def test_contest_shape(triton_backend, shape, scheme):
    m, n, k = shape
    x, (packed, scales) = oracle.random_input(m, k), oracle.random_weight(n, k)
    with emulate():
        y = MXFP4Linear.from_packed(packed, scales, scheme=scheme)(x)
    oracle.assert_matches(y, x, packed, scales, scheme=scheme)


def test_a_decoder_layer_of_smollm2(triton_backend, tmp_path, scheme):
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
    with emulate() as device, torch.no_grad():
        for tokens in (ids, ids[:, :1]):  # prefill, then decode
            assert model(tokens).logits.isfinite().all()
    gemms = [launch for launch in device.launches if launch.code.name == "mxfp4_gemm"]
    assert len(gemms) == len(checked) == 2 * 7


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_options(triton_backend, scheme, seed):
    """N and K are constants, so every shape is a new program for the compiler to get wrong."""
    chance = random.Random(f"{scheme} {seed}")
    m, n = round(2 ** chance.uniform(0, 9)), round(2 ** chance.uniform(2, 9.5))
    k = 32 * round(2 ** chance.uniform(0, 7.5))
    architecture = replace(chance.choice([MI355X, MI355X, MI300X]), compute_units=2 ** (seed % 6))
    options = harness.options_for(chance.randrange(60))
    x, (packed, scales) = oracle.random_input(m, k, options["dtype"]), oracle.random_weight(n, k)
    bias = options["bias_dtype"] and torch.linspace(-1, 1, n, dtype=options["bias_dtype"])
    with emulate(architecture, seed=seed):
        y = MXFP4Linear.from_packed(packed, scales, bias, scheme, rotate=options["rotate"])(x)
    oracle.assert_matches(y, x, packed, scales, bias, scheme, options["rotate"])
