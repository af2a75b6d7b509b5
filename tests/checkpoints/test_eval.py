import json

import pytest
import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

from mxfp4_linear import load_model
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SOURCE,
    TOKENS,
    edited_copy,
    logits,
    write_fp8_source,
)

QUANTIZED = CHECKPOINTS / "ct-mxfp4a16"


@pytest.fixture
def options(tmp_path):
    path = tmp_path / "ids.jsonl"
    path.write_text("\n".join(json.dumps({"input_ids": row}) for row in TOKENS.tolist()))
    return ["--text", path, "--context", TOKENS.shape[1]]


@pytest.mark.parametrize(
    ("device", "tolerance"), [("cpu", 1e-4), pytest.param("cuda", 0.15, marks=pytest.mark.gpu)]
)
def test_the_figures_are_those_of_their_definitions(device, tolerance, cli, options):
    command = ["eval", QUANTIZED, "--against", SOURCE, *options, "--device", device]
    found = json.loads(cli(*command, "--json").out)
    model = load_model(QUANTIZED, dtype=torch.float32)
    source = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    ours, theirs = (logits(m)[:, :-1].flatten(0, 1).log_softmax(-1) for m in (model, source))
    expected = {
        "tokens": 22,
        "perplexity": model(TOKENS, labels=TOKENS).loss.exp().item(),
        "source_perplexity": source(TOKENS, labels=TOKENS).loss.exp().item(),
        "mean_kl": kl_div(ours, theirs, reduction="batchmean", log_target=True).item(),
        "top1_agreement": (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item(),
    }
    assert found.pop("scheme") == "w4a16"
    assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)
    row = cli(*command).out.splitlines()[2].split()
    assert row[:3] == ["w4a16", f"{found['perplexity']:.2f}", f"{found['mean_kl']:.4f}"]


def test_plain_text_is_tokenized_up_to_the_limit(cli, source_with_tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("word " * 100)
    options = ["--against", source_with_tokenizer, "--text", tmp_path / "a.txt", "--tokens", 200]
    assert json.loads(cli("eval", QUANTIZED, *options, "--json").out)["tokens"] == 127 + 71


def test_an_fp8_source_calibrates_and_compares_like_its_decoded_values(cli, options, tmp_path):
    values = write_fp8_source(tmp_path / "fp8")
    edited_copy("source-bf16", tmp_path / "float", tensors=lambda t: t.update(values))
    (tmp_path / "text").write_text(
        json.dumps({"input_ids": [i * i % 127 + i % 2 for i in range(300)]})
    )
    results = []
    for name in ("fp8", "float"):
        source, out = tmp_path / name, tmp_path / f"{name}-out"
        assert cli("convert", source, out, "--calibration", tmp_path / "text").status == 0
        results.append(cli("eval", out, "--against", source, *options, "--json").out)
    assert results[0] == results[1] != ""


def test_mistaken_checkpoints(cli, options, tmp_path):
    other = edited_copy("source-bf16", tmp_path / "in", lambda c: c.update(num_hidden_layers=1))
    assert "is not the source" in cli("eval", QUANTIZED, "--against", other, *options).status
    assert "already quantized" in cli("eval", SOURCE, "--against", QUANTIZED, *options).status
    assert "not an MXFP4 checkpoint" in cli("eval", SOURCE, "--against", SOURCE, *options).status
