"""Accuracy on a real model. These download SmolLM2-135M-Instruct and take minutes on a CPU."""

import json

import pytest
import torch

from mxfp4_linear import load_model
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from mxfp4_linear.evaluate import evaluate
from tests.checkpoints.helpers import DATA, SMOLLM2

pytestmark = pytest.mark.slow

IDS = json.loads((DATA / "smollm2-tokens.json").read_text())


@pytest.mark.parametrize(("scheme", "independent"), [("w4a16", 16.9), ("w4a4", 33.2)])
def test_plain_rounding_agrees_with_an_independent_implementation(scheme, independent, tmp_path):
    convert(SMOLLM2, tmp_path / "out", scheme=scheme)
    model = load_model(tmp_path / "out", dtype=torch.float32)
    with torch.no_grad():
        rows = torch.tensor(IDS["eval_ids"]).split(1)
        perplexity = torch.stack([model(row, labels=row).loss for row in rows]).mean().exp().item()
    print(f"{scheme}: perplexity {perplexity:.2f}")
    assert perplexity == pytest.approx(independent, rel=0.03)


@pytest.mark.parametrize(("scheme", "largest_kl"), [("w4a16", 0.10), ("w4a4", 0.30)])
def test_rotation_and_calibration_on_unrelated_text(scheme, largest_kl, tmp_path):
    for name, rows in IDS.items():
        (tmp_path / name).write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    calibration = Calibration(tmp_path / "calib_ids")
    convert(SMOLLM2, tmp_path / "out", scheme=scheme, rotate=True, calibrator=calibration)
    (result,) = evaluate(
        [tmp_path / "out"], SMOLLM2, tmp_path / "eval_ids", tokens=4096, context=512
    )
    assert result.source_perplexity == pytest.approx(12.1, rel=0.01)
    assert result.mean_kl <= largest_kl


@pytest.mark.parametrize(("options", "largest_kl"), [([], 0.087), (["--bits", 5], 0.065)])
def test_the_recipe_that_needs_no_data(options, largest_kl, cli, tmp_path):
    assert cli("convert", SMOLLM2, tmp_path / "out", "--calibrate", *options).status == 0
    (result,) = evaluate([tmp_path / "out"], SMOLLM2, IDS["eval_ids"], tokens=4096, context=512)
    assert result.mean_kl <= largest_kl
