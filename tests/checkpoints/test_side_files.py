"""A copy of a checkpoint has the files that the model needs, and nothing else of its folder."""

import codecs
import json
import re
from pathlib import Path

import pytest
import transformers

from mxfp4_linear import MXFP4Error, load_model, quantize_model
from mxfp4_linear.checkpoints.files.side_files import LOADED_BY_NAME
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import edited_copy, read_config

ALWAYS = {"config.json", "generation_config.json", "model.safetensors"}
NEEDED = {
    "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": ".."}, {"type": "st.Own"}]',
    "1_Pooling/config.json": "{}",
    "st.py": "",
    "own.py": "from .parts import (\n  a,\n)\nfrom . import third\nTABLE = 'table.bin'",
    "parts/__init__.py": "from ..fourth import x",
    "third.py": "",
    "fourth.py": "",
    "table.bin": "",
    "LICENSE": "",
}
TOKENIZER = {
    "tokenizer_config.json": '{"vocab_file": "words", "train_file": "train.json"}',
    "words": "",
    "additional_chat_templates/tools.jinja": "",
    "speech_tokenizer/model.safetensors": "",
}
PRIVATE = [
    *("train.json", "train.py", "hf_token.txt", "trainer_state.json", "README.md"),
    *("1_Pooling/notes.txt", "data/train.jsonl", "wandb/run/config.json", "best/model.safetensors"),
]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    entries = {"auto_map": {"AutoModel": "own.Model"}, "_name_or_path": "best"}
    folder = edited_copy("source-bf16", tmp_path / "in", lambda config: config.update(entries))
    write(folder, NEEDED | TOKENIZER | dict.fromkeys([*PRIVATE, ".env"], "private"))
    return folder


def test_convert_copies_what_is_needed_and_lists_both_kinds(source, cli, tmp_path):
    outcome = cli("convert", source, tmp_path / "out")
    assert files_in(tmp_path / "out") == {*ALWAYS, *NEEDED, *TOKENIZER, "README.md"}
    assert "_name_or_path" not in read_config(tmp_path / "out")
    copied, _, left_out = outcome.out.partition("Copied from")[2].partition("Left out")
    assert all(name in copied for name in NEEDED | TOKENIZER)
    assert all(name.partition("/")[0] in left_out for name in PRIVATE)


def test_save_pretrained_does_so_too(source, tmp_path, caplog):
    model = transformers.LlamaForCausalLM.from_pretrained(source)
    quantize_model(model)
    model.save_pretrained(tmp_path / "out")
    assert {*ALWAYS, *NEEDED} <= files_in(tmp_path / "out") <= {*ALWAYS, *NEEDED, *TOKENIZER}
    assert re.search(r"Copied to .*own\.py.*Left out of .*wandb/", caplog.text, re.DOTALL)


@pytest.mark.parametrize("name", ["LICENSE", "1_Pooling", "table.bin", "parts"])
def test_no_link_is_followed_out_of_the_source(name, source, tmp_path):
    (source / name).symlink_to((source / name).rename(tmp_path / "elsewhere"))
    report = convert(source, tmp_path / "out")
    assert not (tmp_path / "out" / name).exists()
    assert any(key.startswith(name) and "link" in why for key, why in report.left_out.items())


def test_a_link_inside_the_source_is_followed_and_a_loop_ends(source, tmp_path):
    (source / "LICENSE").symlink_to((source / "LICENSE").rename(source / "data" / "terms"))
    (source / "speech_tokenizer" / "a_0_Loop").symlink_to(source / "speech_tokenizer")
    assert "LICENSE" in convert(source, tmp_path / "out").copied


def test_a_byte_order_mark_is_not_passed_on(source, tmp_path):
    path = source / "tokenizer_config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    convert(source, tmp_path / "out")
    assert json.loads((tmp_path / "out" / path.name).read_text())["vocab_file"] == "words"


def test_every_vocabulary_file_of_transformers_is_known():
    sources = Path(transformers.__file__).parent.glob("**/tokenization_*.py")
    tables = (
        re.search(r"^VOCAB_FILES_NAMES = \{(.*?)\}", p.read_text(), re.M | re.S) for p in sources
    )
    names = {name for table in tables if table for name in re.findall(r': "([\w.-]+)"', table[1])}
    assert len(names) > 20 and names <= set(LOADED_BY_NAME)


def test_an_adapter_beside_the_weights_is_never_dropped(source, tmp_path):
    convert(source, tmp_path / "out")
    for folder in (source, tmp_path / "out"):
        write(folder, {"adapter_config.json": "{}", "adapter_model.bin": ""})
    with pytest.raises(MXFP4Error, match=r"adapter_model\.bin"):
        convert(source, tmp_path / "again")
    with pytest.raises(MXFP4Error, match=r"adapter beside the weights would be dropped"):
        load_model(tmp_path / "out")
