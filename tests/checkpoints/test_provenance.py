"""The model card, and the record in the config."""

import pytest
from huggingface_hub import ModelCard

from mxfp4_linear import MXFP4Error, __version__
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import add_tokenizer, edited_copy, read_config

CARD = """---
license: llama3.1
language: [de, en]
extra_gated_prompt: Nur für Forschung
tags: [chat, onnx, 'base_model:adapter:/home/me/base', /home/me]
model_name: /home/me/run
base_model: /home/me/base
datasets: [HuggingFaceH4/ultrachat_200k, ./private/train.jsonl]
model-index: [{name: mine, results: []}]
---
Trained in /home/me.
"""


@pytest.mark.parametrize("saved", [CARD, "\ufeff" + CARD.replace("\n", "\r\n")])
def test_the_card_keeps_the_terms_and_names_its_base(saved, tmp_path):
    source = edited_copy("source-bf16", tmp_path / "models--lab--model" / "snapshots" / "abc123")
    (source / "README.md").write_bytes(saved.encode())
    convert(source, tmp_path / "out", scheme_for={"o_proj": "w4a16"})
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.to_dict() == {
        "license": "llama3.1",
        "language": ["de", "en"],
        "extra_gated_prompt": "Nur für Forschung",
        "tags": ["chat", "mxfp4"],
        "datasets": ["HuggingFaceH4/ultrachat_200k"],
        "base_model": ["lab/model"],
        "base_model_relation": "quantized",
    }
    assert "vllm serve" in card.text
    record = read_config(tmp_path / "out")["mxfp4_linear"]
    assert record["version"] == __version__
    assert record["source"] == {"name": "lab/model", "revision": "abc123"}
    assert record["recipe"]["scheme_for"] == [["o_proj", "w4a16"]]


def test_no_local_path_is_published(cli, ids_file, tmp_path):
    source = add_tokenizer(edited_copy("source-bf16", tmp_path / "in"))
    (source / "README.md").write_text(CARD)
    assert cli("convert", source, tmp_path / "out", "--calibration", ids_file).status == 0
    assert read_config(tmp_path / "out")["mxfp4_linear"]["recipe"]["calibration"]["text"] == "given"
    for path in (tmp_path / "out").iterdir():
        for private in (tmp_path.name, ids_file.name, "/home/me", "private/"):
            assert private.encode() not in path.read_bytes()


def test_a_licence_that_cannot_be_read_is_not_dropped(tmp_path):
    source = edited_copy("source-bf16", tmp_path / "in")
    (source / "README.md").write_text("---\nlicense: [mit\n---\n")
    with pytest.raises(MXFP4Error, match=r"README\.md: .*not valid YAML"):
        convert(source, tmp_path / "out")
