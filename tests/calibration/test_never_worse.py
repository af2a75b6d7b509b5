import copy
import re

import pytest
import torch

from mxfp4_linear import load_model, quantize_model
from mxfp4_linear.calibration.data.corpus import Corpus
from mxfp4_linear.calibration.data.sampling import Sampling
from mxfp4_linear.calibration.methods.regression import Regression
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from mxfp4_linear.errors import FallbackWarning
from tests.calibration.test_architectures import IDS, job_of
from tests.checkpoints.helpers import SOURCE, assert_same, logits, read_config, read_tensors
from tests.checkpoints.models import tiny_model


@pytest.mark.parametrize("scheme", ["w4a8", "w4a4"])
@torch.no_grad()
def test_the_reported_losses_are_those_of_the_checkpoints(scheme, tmp_path):
    (model := tiny_model("qwen2")).save_pretrained(tmp_path / "in")
    calibration, options = Calibration(IDS, smooth=True), {"scheme": scheme, "rotate": True}
    report = convert(tmp_path / "in", tmp_path / "calibrated", calibrator=calibration, **options)
    convert(tmp_path / "in", tmp_path / "rtn", **options)
    objective, text = job_of(model).objective, calibration.text(report.plan, torch.device("cpu"))
    for check, sequences in zip(calibration.checks, text.checked.values(), strict=True):
        for name in ("calibrated", "rtn"):
            ours = load_model(tmp_path / name)
            losses = [objective(ours, ids).losses(objective(model, ids)) for ids in sequences]
            assert getattr(check, name) == pytest.approx(torch.cat(losses).mean().item(), rel=0.15)


@pytest.mark.parametrize("lengths", [[256], [128, 128, 3], [512] * 5, [40] * 9])
def test_no_token_is_both_fitted_and_held_back(lengths):
    sequences = [part[None] for part in torch.arange(sum(lengths)).split(lengths)]
    sampling = Sampling(job_of(tiny_model("qwen2")).objective, Corpus([]), 64, False, None, 0)
    text = sampling.divided(sequences)
    fitted = torch.cat(text.fitted, dim=1).flatten().tolist()
    held = torch.cat([ids[:, 1:] for ids in text.checked["held back"]], dim=1).flatten().tolist()
    assert not set(fitted) & set(held)
    assert len(held) > 55 and len(fitted) >= 0.74 * sum(lengths)


@pytest.fixture
def overfitting(monkeypatch):
    """Damages each weight in the directions that the text never takes."""
    solve = Regression.solve

    def damaged(self, *args):
        unused = torch.linalg.eigh(self.hessian).eigenvectors[:, :8]
        weight, hessian = solve(self, *args)
        return weight + 4 * weight @ unused @ unused.T, hessian

    monkeypatch.setattr(Regression, "solve", damaged)


def test_text_that_passes_a_check_on_itself_is_caught_by_other_text(
    overfitting, cli, source_with_tokenizer, tmp_path
):
    (tmp_path / "a.txt").write_text("ha " * 400)
    options = "--calibration", tmp_path / "a.txt", "--smooth"
    outcome = cli("convert", source_with_tokenizer, tmp_path / "out", *options)
    held, general = re.findall(r"tokens .*: (\S+) calibrated, (\S+) rounded", outcome.out)
    assert float(held[0]) < float(held[1]) and float(general[0]) > float(general[1])
    assert "did worse than RTN" in outcome.err
    convert(SOURCE, tmp_path / "rtn")
    assert_same(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "rtn"))
    record = read_config(tmp_path / "out")["mxfp4_linear"]
    assert record["recipe"]["calibration"] is None and "smoothing" not in record


def test_a_model_in_memory_keeps_the_better_weights_too(overfitting):
    model = tiny_model("qwen2")
    quantize_model(plain := copy.deepcopy(model))
    with pytest.warns(FallbackWarning, match="did worse than RTN"):
        quantize_model(model, calibration=IDS, smooth=True)
    assert torch.equal(logits(model), logits(plain))
