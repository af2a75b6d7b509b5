"""Accuracy on a real model. These download SmolLM2-135M-Instruct and take minutes on a CPU."""

import json

import pytest
import torch

from mxfp4_linear import load_model
from mxfp4_linear.weights.convert import convert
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
