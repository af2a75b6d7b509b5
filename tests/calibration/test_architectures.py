"""Models whose blocks do not simply feed one another, or that are not causal, or not built in."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from mxfp4_linear import load_model, quantize_model
from mxfp4_linear.calibration.data.tokens import Encoder
from mxfp4_linear.calibration.job import Job
from mxfp4_linear.calibration.live import _blockwise
from mxfp4_linear.calibration.objective import Objective
from tests.checkpoints.models import MOE, NO_HEAD_DIM, TEXT, build_model

THREE = NO_HEAD_DIM | {"num_hidden_layers": 3, "num_key_value_heads": 2}
T5 = {"vocab_size": 128, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BART = {"vocab_size": 128, "d_model": 64, "max_position_embeddings": 128, "init_std": 0.1} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 96}.items()
}
UNUSUAL = {
    "shared index": (
        "GlmMoeDsaForCausalLM",
        THREE
        | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
        | {"v_head_dim": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": MOE["moe_intermediate_size"], "first_k_dense_replace": 2}
        | {"index_head_dim": 32, "index_n_heads": 2, "index_topk": 128}
        | {"indexer_types": ["full", "shared", "shared"]},
    ),
    "skipped block": ("MllamaForCausalLM", THREE | {"cross_attention_layers": [1]}),
    "shared keys": (
        "Gemma3nForCausalLM",
        TEXT
        | {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 3}
        | {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 32, "laurel_rank": 32}
        | {"activation_sparsity_pattern": [0.0] * 3},
    ),
    "one block, used again": ("AlbertForMaskedLM", THREE | {"embedding_size": 32}),
    "masked": ("BertForMaskedLM", NO_HEAD_DIM),
    # Two classes would see the error along one direction, where either rounding can be lucky.
    "classifier": ("BertForSequenceClassification", NO_HEAD_DIM | {"num_labels": 64}),
    "no head": ("BertModel", NO_HEAD_DIM),
    "t5": ("T5ForConditionalGeneration", T5),
    "bart": ("BartForConditionalGeneration", BART),
}
IDS = torch.randint(3, 100, (16, 128), generator=torch.Generator().manual_seed(2))


def job_of(model):
    objective = Objective(type(model), Encoder(model.config, lambda: None, ""))
    return Job(_blockwise(model, {}), objective)


@pytest.fixture
def texts(tmp_path):
    for name, rows in {"fitted": IDS[:12], "other": IDS[12:]}.items():
        lines = (json.dumps({"input_ids": row}) for row in rows.tolist())
        (tmp_path / name).write_text("\n".join(lines))
    return tmp_path / "fitted", tmp_path / "other"


@pytest.mark.parametrize("kind", UNUSUAL)
@torch.no_grad()
def test_a_block_at_a_time_gives_what_the_whole_model_does(kind):
    job = job_of(model := build_model(*UNUSUAL[kind]))
    batches = job.batches([IDS[:1, :40], IDS[1:2, :40], IDS[2:3, :24]], 4096)
    with job.stream(batches) as stream:
        for prefix in stream:
            with job.model.taken(prefix) as block:
                stream.run(block, 1)  # a trial leaves no trace
                stream.advance(block)
        for index, batch in enumerate(batches):
            wanted = job.objective(model, batch.ids).values
            torch.testing.assert_close(stream.result(index).values, wanted, rtol=0, atol=0)


def calibrated_and_rtn_reports(model, device, cli, texts, tmp_path):
    """From `eval`. The checkpoints stay in `out` and `rtn`."""
    model.save_pretrained(source := tmp_path / "in")
    assert cli("convert", source, tmp_path / "rtn").status == 0
    outcome = cli(
        "convert", source, tmp_path / "out", "--calibration", texts[0], "--device", device
    )
    assert (outcome.status, "no gradients" in outcome.err) == (0, False)
    command = "eval", tmp_path / "out", tmp_path / "rtn", "--against", source, "--text", texts[1]
    return json.loads(cli(*command, "--context", 16, "--json", "--device", "cpu").out)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", UNUSUAL)
def test_calibration_beats_rtn_and_eval_shows_it(kind, device, cli, texts, tmp_path):
    model = build_model(*UNUSUAL[kind])
    ours, rtn = calibrated_and_rtn_reports(model, device, cli, texts, tmp_path)
    figure = "squared_error" if kind == "no head" else "mean_kl"
    assert ours[figure] < 0.8 * rtn[figure]
    assert len(ours["worst_layers"]) == 5
    objective = job_of(model).objective
    with torch.no_grad():
        ids = IDS[12:].view(-1, 16)  # short, so that a classifier too makes many predictions
        whole = objective(load_model(tmp_path / "out"), ids).losses(objective(model, ids))
    assert ours[figure] == pytest.approx(whole.mean().item(), rel=0.02)


def test_two_classes_are_fitted_by_hidden_states_and_measured_by_class(cli, texts, tmp_path):
    model = build_model("BertForSequenceClassification", NO_HEAD_DIM)
    reports = calibrated_and_rtn_reports(model, "cpu", cli, texts, tmp_path)
    ids, errors = IDS[12:].view(-1, 16), []
    with torch.no_grad():
        wanted = model(ids).logits.double().log_softmax(-1)
        for folder, report in zip(("out", "rtn"), reports, strict=True):
            stored = load_model(tmp_path / folder)
            found = stored(ids).logits.double().log_softmax(-1)
            kl = (wanted.exp() * (wanted - found)).sum(-1).mean().item()
            assert report["mean_kl"] == pytest.approx(kl, rel=0.02)
            errors.append((stored.bert(ids)[0] - model.bert(ids)[0]).square().sum())
    assert errors[0] < 0.8 * errors[1]


def test_a_model_that_cannot_write_asks_for_text_and_one_in_memory_takes_it(cli, texts, tmp_path):
    model, source, out = build_model(*UNUSUAL["no head"]), tmp_path / "in", tmp_path / "out"
    model.save_pretrained(source)
    assert "give some with --calibration" in cli("convert", source, out, "--calibrate").status
    cli("convert", source, out)
    assert "give some with --text" in cli("eval", out, "--against", source).status
    outcome = cli("eval", out, "--against", source, "--text", texts[1], "--max-kl", 1)
    assert "squared error" in outcome.out and "no KL" in outcome.status
    errors = []
    for options in ({}, {"calibration": IDS[:12]}):
        quantize_model(twin := copy.deepcopy(model), **options)
        errors.append((twin(IDS[12:])[0] - model(IDS[12:])[0]).norm())
    assert errors[1] < 0.9 * errors[0]


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    from tests.calibration.own_model import OwnConfig, OwnForCausalLM

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    torch.manual_seed(0)
    classes = {"AutoConfig": OwnConfig, AutoModelForCausalLM.__name__: OwnForCausalLM}
    config = OwnConfig(auto_map={key: f"own.{kind.__name__}" for key, kind in classes.items()})
    OwnForCausalLM(config).save_pretrained(tmp_path / "in")
    shutil.copy(Path(__file__).with_name("own_model.py"), tmp_path / "in" / "own.py")
    return tmp_path / "in"


def test_a_models_own_code_runs_only_when_trusted(own_code, cli, texts, tmp_path):
    convert = "convert", own_code, tmp_path / "out", "--calibration", texts[0]
    measure = "eval", tmp_path / "out", tmp_path / "rtn", "--against", own_code, "--text", texts[1]
    assert "--trust-remote-code" in cli(*convert).status
    assert cli("convert", own_code, tmp_path / "rtn").status == 0
    assert not (tmp_path / "modules").exists()
    outcome = cli(*convert, "--trust-remote-code")
    assert (outcome.status, "not reached" in outcome.out) == (0, False)
    assert re.search(r"Quantized 18 layers", outcome.out)
    assert "--trust-remote-code" in cli(*measure).status
    ours, rtn = json.loads(cli(*measure, "--trust-remote-code", "--json").out)
    assert ours["mean_kl"] < 0.9 * rtn["mean_kl"]
    assert any(name.endswith("experts") for name in ours["worst_layers"])
