import copy

import pytest
import torch

from mxfp4_linear import dequantize, load_model, quantize, quantize_model
from mxfp4_linear.calibration.methods import fisher, gptq
from mxfp4_linear.calibration.mixed_precision import Budget
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from mxfp4_linear.model.linears import quantized_layers
from mxfp4_linear.operation import W4A16, Operation
from tests.calibration.test_rounding import regression_of
from tests.checkpoints.helpers import SOURCE, logits, mxfp4_layers, read_tensors, write_fp8_source
from tests.checkpoints.models import tiny_model


def test_bits_go_to_the_group_that_loses_most(cli, ids_file, tmp_path):
    model = tiny_model("mistral")
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")) and "1.mlp" not in name:
            parameter.data /= 100
    model.bfloat16().save_pretrained(tmp_path / "in")

    def spared(bits):
        out, text = tmp_path / str(bits), Calibration(ids_file)
        report = convert(tmp_path / "in", out, high_precision=Budget(bits, text))
        sizes = [t.nbytes for name, t in read_tensors(out).items() if "_proj" in name]
        weights = sum(p.numel() for name, p in model.named_parameters() if "_proj" in name)
        assert 8 * sum(sizes) / weights <= bits
        assert logits(load_model(out)).isfinite().all()
        return set(report.plan.fp8), {
            n for n, why in report.plan.skipped.items() if "--bits" in why
        }

    mlp = {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert spared(4.25) == (set(), set())
    assert spared(5.55) == (mlp, set())
    fp8, floats = spared(12)  # it leaves one group in MXFP4, and has room for some in float
    assert floats >= mlp and 11 <= len(fp8 | floats) < 14
    for bits in ("4", "16", "nan"):
        assert (
            "give at least 4.25" in cli("convert", SOURCE, tmp_path / "no", "--bits", bits).status
        )


def test_bits_and_schemes_by_layer_need_no_text(cli, source_with_tokenizer, tmp_path):
    options = ["--bits", 6, "--scheme-for", "down_proj=w4a8", "--calibration-tokens", 256]
    outcome = cli("convert", source_with_tokenizer, tmp_path / "out", "--calibrate", *options)
    assert "  fp8: " in outcome.out
    layers = mxfp4_layers(load_model(tmp_path / "out"))
    assert [layer.scheme for name, layer in layers.items() if "down" in name] == ["w4a8"] * 2


@pytest.mark.parametrize(("kind", "part"), [("gpt_oss", "experts"), ("gpt2", "c_")])
def test_layers_that_engines_take_in_no_fp8_are_left_in_float(kind, part, ids_file, tmp_path):
    tiny_model(kind).bfloat16().save_pretrained(tmp_path / "in")
    budget = Budget(15, Calibration(ids_file))
    plan = convert(tmp_path / "in", tmp_path / "out", scheme="w4a8", high_precision=budget).plan
    assert not any(part in name for name in plan.fp8)
    assert any(part in name and "--bits" in why for name, why in plan.skipped.items())


# With few tokens held back, one that changes its expert decides the check against RTN.
@pytest.mark.parametrize("ids_file", [32], indirect=True)
@pytest.mark.parametrize(("kind", "pattern"), [("qwen2", "down_proj"), ("mixtral", "1.*experts")])
def test_fp8_layers_are_fitted_too(kind, pattern, ids_file, tmp_path):
    (model := tiny_model(kind)).save_pretrained(tmp_path / "in")
    options, calibration = {"scheme_for": {pattern: "fp8"}}, Calibration(ids_file)
    report = convert(
        tmp_path / "in", tmp_path / "out", calibrator=calibration, device="cpu", **options
    )
    assert report.plan.fp8 and report.plan.fp8.keys() <= set(report.calibrated)
    assert max(map(report.errors.get, report.plan.fp8)) < min(
        map(report.errors.get, report.plan.quantized)
    )
    quantize_model(plain := copy.deepcopy(model), **options)
    quantize_model(live := copy.deepcopy(model), calibration=ids_file, **options)
    stored = load_model(tmp_path / "out")
    assert (logits(stored) - logits(model)).norm() < 0.9 * (logits(plain) - logits(model)).norm()
    for name, layer in quantized_layers(live).items():
        assert torch.equal(layer.dequantize(), quantized_layers(stored)[name].dequantize())


def test_fp8_layers_of_the_source_keep_their_bytes(ids_file, tmp_path):
    write_fp8_source(tmp_path / "in", block=(1, 4096))
    options = {"scheme_for": {"down_proj": "fp8"}, "calibrator": Calibration(ids_file, smooth=True)}
    report = convert(tmp_path / "in", tmp_path / "out", **options)
    assert report.calibrated and report.plan.kept_fp8
    before, after = read_tensors(tmp_path / "in"), read_tensors(tmp_path / "out")
    for name in report.plan.kept_fp8:
        assert torch.equal(before[f"{name}.weight"].float(), after[f"{name}.weight"].float())


def test_a_layers_loss_after_fitting_is_foretold():
    """A few directions have most of the input's energy, so fitting takes much off RTN's loss."""
    torch.manual_seed(0)
    mixing = torch.randn(64, 64) * 0.8 ** torch.arange(64)[:, None]
    weight, inputs, gradients = (
        torch.randn(96, 64),
        torch.randn(8, 500, 64) @ mixing,
        torch.randn(2, 500, 96),
    )
    known, operation = fisher.Fisher(None, 1.0, torch.ones(0, 500, 1)), Operation(W4A16)
    foretold = fisher._fitted_loss(weight, operation, known, inputs, gradients)
    fit = gptq.fit(*regression_of(weight, inputs[:6].flatten(0, 1)).solve())
    fitted, rtn = (
        (inputs[6:] @ (dequantize(*codes) - weight).T * gradients).sum(-1).square().mean() / 2
        for codes in (fit[:2], quantize(weight))
    )
    assert fitted / 1.6 < foretold < min(1.6 * fitted, rtn / 4)
