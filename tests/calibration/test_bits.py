from mxfp4_linear import load_model
from mxfp4_linear.calibration.mixed_precision import Budget
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import SOURCE, logits, mxfp4_layers, read_tensors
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
        return {name for name, why in report.plan.skipped.items() if "--bits" in why}

    assert spared(4.25) == set()
    assert spared(7.8) == {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}
    for bits in ("4", "16", "nan"):
        assert (
            "give at least 4.25" in cli("convert", SOURCE, tmp_path / "no", "--bits", bits).status
        )


def test_bits_and_schemes_by_layer_need_no_text(cli, source_with_tokenizer, tmp_path):
    options = ["--bits", 9, "--scheme-for", "down_proj=w4a8", "--calibration-tokens", 256]
    outcome = cli("convert", source_with_tokenizer, tmp_path / "out", "--calibrate", *options)
    assert "loses most" in outcome.out
    layers = mxfp4_layers(load_model(tmp_path / "out"))
    assert [layer.scheme for name, layer in layers.items() if "down" in name] == ["w4a8"] * 2
