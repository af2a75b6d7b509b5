import re

import pytest

from mxfp4_linear.checkpoints.files.tensor_files import StoredTensor
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import SOURCE, add_tokenizer, edited_copy
from tests.checkpoints.models import tiny_model


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "qwen2_moe", "gpt_oss", "llava"])
def test_it_reads_no_weight_and_foretells_the_result(kind, cli, monkeypatch, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "in")
    add_tokenizer(tmp_path / "in")
    with monkeypatch.context() as patch:
        patch.setattr(StoredTensor, "read", lambda self: pytest.fail(f"{self.name} was read"))
        planned = convert(tmp_path / "in", tmp_path / "out", dry_run=True)
        outcome = cli("convert", tmp_path / "in", tmp_path / "out", "--dry-run", "--calibrate")
    assert outcome.status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert re.search(r"Calibration on [\d,]+ tokens needs about", outcome.out)

    done = convert(tmp_path / "in", tmp_path / "out")
    found = inspect(tmp_path / "out")
    assert planned.destination_bytes == found.total_bytes
    assert planned.plan.quantized.keys() == done.errors.keys()
    assert f"sizes that fit: {', '.join(map(str, found.tensor_parallel_sizes))}\n" in outcome.out


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ["--ignore", "q_proj"], "engines fuse"),
        ({}, ["--calibration", "absent/text.txt"], "absent"),
        ({}, ["--bits", 3], "--bits"),
        ({"num_hidden_layers": 3}, ["--calibration", "IDS"], "lacks"),
        ({"model_type": "unheard_of"}, ["--calibration", "IDS"], "unheard_of"),
        ({"quantization_config": {"load_in_4bit": True}}, [], "bitsandbytes"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "'awq'"),
    ],
)
def test_it_refuses_what_the_real_run_does(changes, flags, message, cli, ids_file, tmp_path):
    source = edited_copy("source-bf16", tmp_path / "in", lambda config: config.update(changes))
    command = ["convert", source, tmp_path / "out", *(ids_file if f == "IDS" else f for f in flags)]
    assert message in cli(*command, "--dry-run").status
    assert message in cli(*command).status


@pytest.mark.parametrize(
    ("name", "advice"),
    [("adapter_config.json", "--adapter"), ("model.fp16.safetensors", "to model.safetensors")],
)
def test_a_folder_without_the_usual_weights_gets_advice(name, advice, cli, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).touch()
    assert advice in cli("convert", tmp_path / "in", tmp_path / "out", "--dry-run").status


def test_a_destination_that_is_taken_is_refused(cli, tmp_path):
    (tmp_path / "kept").touch()
    assert "exists" in cli("convert", SOURCE, tmp_path, "--dry-run").status


@pytest.mark.parametrize(("name", "kind"), [("m.Q4_0.gguf", "GGUF"), ("model.onnx", "ONNX")])
def test_another_kind_of_file_is_refused_by_its_name(name, kind, cli, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).touch()
    for source in (tmp_path / "in", tmp_path / "in" / name):
        assert kind in cli("convert", source, tmp_path / "out", "--dry-run").status
