"""With no flags, a real model still knows things. This downloads SmolLM2-135M-Instruct."""

import pytest
from transformers import AutoModelForCausalLM

from mxfp4_linear import MXFP4Config, load_model, quantize_model
from tests.checkpoints.helpers import SMOLLM2, capital_of_france, mxfp4_layers


def converted(cli, folder):
    assert cli("convert", SMOLLM2, folder).status == 0
    return load_model(folder)


def swapped(*_):
    quantize_model(model := AutoModelForCausalLM.from_pretrained(SMOLLM2))
    return model


def quantized_while_loading(*_):
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, quantization_config=MXFP4Config())


@pytest.mark.parametrize("use", [converted, swapped, quantized_while_loading])
def test_the_capital_of_france(use, cli, tmp_path):
    model = use(cli, tmp_path / "out")
    assert [layer.scheme for layer in mxfp4_layers(model).values()] == ["w4a8"] * 210
    assert "Paris" in capital_of_france(model)
