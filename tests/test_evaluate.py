import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

from mxfp4_linear import load_model
from mxfp4_linear.calibration.data import held_out
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from mxfp4_linear.evaluate import mean_and_interval
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    SOURCE,
    TOKENS,
    add_tokenizer,
    edited_copy,
    logits,
    write_fp8_source,
)
from tests.checkpoints.models import tiny_model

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
    assert len(found.pop("worst_layers")) == 5
    assert found.pop("scheme") == "w4a16"
    assert {key: found[key] for key in expected} == pytest.approx(expected, tolerance, tolerance)
    row = cli(*command).out.splitlines()[2].split()
    assert row[1:4] == ["w4a16", f"{found['perplexity']:.2f}", f"{found['mean_kl']:.4f}"]


def test_long_text_goes_in_several_passes_with_the_same_figures(cli, ids_file, monkeypatch):
    command = "eval", QUANTIZED, "--against", SOURCE, "--text", ids_file, "--json"
    monkeypatch.setattr("mxfp4_linear.evaluate._TOKENS_AT_ONCE", 1)
    whole = cli(*command).out
    monkeypatch.setattr("mxfp4_linear.evaluate._TOKENS_IN_A_PASS", 400)
    assert cli(*command).out == whole != ""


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
        results.append(json.loads(cli("eval", out, "--against", source, *options, "--json").out))
        del results[-1]["checkpoint"]
    assert results[0] == results[1]


def test_mistaken_checkpoints(cli, options, tmp_path):
    other = edited_copy("source-bf16", tmp_path / "in", lambda c: c.update(num_hidden_layers=1))
    assert "is not the source" in cli("eval", QUANTIZED, "--against", other, *options).status
    assert "already quantized" in cli("eval", QUANTIZED, "--against", QUANTIZED, *options).status
    assert "not an MXFP4 checkpoint" in cli("eval", SOURCE, "--against", SOURCE, *options).status


def test_no_text_is_needed_and_a_limit_decides_the_status(cli, source_with_tokenizer):
    command = ["eval", QUANTIZED, "--against", source_with_tokenizer, "--tokens", 40, "--json"]
    found = json.loads(cli(*command, "--context", 20).out)
    assert found["tokens"] == 38
    assert cli(*command, "--context", 20, "--max-kl", found["mean_kl"] * 1.01).status == 0
    failed = cli(*command, "--context", 20, "--max-kl", found["mean_kl"] * 0.99)
    assert "is above --max-kl" in failed.status
    assert json.loads(failed.out) == found
    assert "give a number" in cli(*command, "--max-kl", "nan").status


@pytest.mark.parametrize(
    ("kind", "damaged", "named"),
    [
        ("mistral", "0.mlp.up_proj", "0.mlp.up_proj"),
        ("mistral", "1.self_attn.o_proj", "1.self_attn.o_proj"),
        ("qwen2_moe", "0.mlp.experts.", "0.mlp.experts"),
    ],
)
def test_a_damaged_layer_is_named_first(kind, damaged, named, cli, ids_file, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", calibrator=Calibration(ids_file))
    tensors = load_file(path := tmp_path / "out" / "model.safetensors")
    save_file({k: t + (damaged in k and "scale" in k) for k, t in tensors.items()}, path)
    options = ["--against", tmp_path / "in", "--text", ids_file, "--json"]
    worst = json.loads(cli("eval", tmp_path / "out", *options).out)["worst_layers"]
    assert next(iter(worst)) == f"model.layers.{named}"


def test_the_estimate_for_a_single_layer_is_its_kl(cli, ids_file, tmp_path):
    tiny_model("mistral").save_pretrained(tmp_path / "in")
    ignore = ["layers.0", "self_attn", "gate_up_proj"]
    convert(tmp_path / "in", tmp_path / "out", ignore=ignore)
    options = ["--against", tmp_path / "in", "--text", ids_file, "--json"]
    found = json.loads(cli("eval", tmp_path / "out", *options).out)
    expected = {"model.layers.1.mlp.down_proj": pytest.approx(found["mean_kl"], rel=0.25)}
    assert found["worst_layers"] == expected


def test_a_perplexity_that_overflows_and_a_model_without_a_head(cli, options, tmp_path):
    def enlarge(tensors):
        tensors["lm_head.weight"] *= 1e5

    large = edited_copy(QUANTIZED.name, tmp_path / "large", tensors=enlarge)
    assert "overflows" in cli("eval", large, "--against", SOURCE, *options).status
    bare = edited_copy(
        QUANTIZED.name, tmp_path / "bare", lambda c: c.update(architectures=["LlamaModel"])
    )
    assert "not a LlamaModel" in cli("eval", bare, "--against", SOURCE, *options).status


def test_a_config_that_asks_for_tuples_changes_nothing(cli, options, tmp_path):
    tuples = edited_copy(QUANTIZED.name, tmp_path / "in", lambda c: c.update(return_dict=False))
    found, usual = json.loads(
        cli("eval", tuples, QUANTIZED, "--against", SOURCE, *options, "--json").out
    )
    assert found | {"checkpoint": str(QUANTIZED)} == usual


def test_several_checkpoints_share_a_table_and_answer_side_by_side(
    cli, source_with_tokenizer, ids_file
):
    other = CHECKPOINTS / "ct-mxfp4"
    options = ["--against", source_with_tokenizer, "--text", ids_file]
    both = json.loads(cli("eval", QUANTIZED, other, *options, "--json").out)
    assert both[1] == json.loads(cli("eval", other, *options, "--json").out)
    assert both[0]["mean_kl"] < both[1]["mean_kl"]
    assert both[0]["answers"].keys() == both[0]["source_answers"].keys() != set()
    printed = cli("eval", QUANTIZED, other, *options).out
    assert [row.split()[1] for row in printed.splitlines()[2:4]] == ["w4a16", "w4a4"]
    assert all(f"> {question}" in printed for question in both[0]["answers"])
    limit = (both[0]["mean_kl"] + both[1]["mean_kl"]) / 2
    assert str(other) in cli("eval", QUANTIZED, other, *options, "--max-kl", limit).status


def test_an_interval_holds_the_true_mean_about_95_times_in_100():
    draws = torch.randn(400, 64, 1, generator=torch.Generator().manual_seed(0)).double() + 5
    alike = draws.expand(-1, -1, 8).flatten(1)  # as neighbouring tokens are
    intervals = [mean_and_interval(scores, "mean_kl")[1] for scores in alike]
    assert 0.92 < sum(low < 5 < high for low, high in intervals) / len(intervals) < 0.98
    assert mean_and_interval(alike[0, :20], "mean_kl")[1] is None


def test_generated_text_is_reused_until_the_source_changes(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    generate = mock.Mock(wraps=held_out.generate_text)
    monkeypatch.setattr(held_out, "generate_text", generate)
    source = add_tokenizer(edited_copy("source-bf16", tmp_path / "in"))
    command = ["eval", QUANTIZED, "--against", source, "--tokens", 20, "--answers", 0, "--json"]
    assert cli(*command).out == cli(*command).out != ""
    assert generate.call_count == 1
    (source / "config.json").write_text((source / "config.json").read_text() + " ")
    assert cli(*command).status == 0
    assert generate.call_count == 2


def test_a_record_with_an_image_is_not_read_without_it(cli, source_with_tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "A cat. " * 9, "image": "cat.png"}))
    options = ["--against", source_with_tokenizer, "--text", tmp_path / "a.jsonl"]
    assert "image" in cli("eval", QUANTIZED, *options).status
    assert cli("eval", QUANTIZED, *options, "--text-column", "text").status == 0
