import bz2
import codecs
import gzip
import json
import lzma
import os
import sys
import tracemalloc
from functools import partial

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_linear import MXFP4Error
from mxfp4_linear.calibration.data import files, tokens
from mxfp4_linear.calibration.data.corpus import Corpus
from mxfp4_linear.calibration.data.records import Chat, Ids, passages
from mxfp4_linear.calibration.data.tokens import Encoder, token_sequences
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from tests.checkpoints.helpers import CHECKPOINTS

gzipped = partial(gzip.compress, mtime=0)  # the bytes name a test, so all workers need the same

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
RECORD = b'{"text": "\\u00e9,\\nb"}\n'


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "cache"
    )


def documents(text, **options):
    found = Corpus(text, **options).documents()
    return [each.strip() if isinstance(each, str) else each for each in found]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def encoder(source_with_tokenizer):
    return Encoder.of(Checkpoint.open(source_with_tokenizer))


def ids_of(text, encoder, limit=10**6, seed=None):
    return torch.cat(token_sequences(Corpus(text), encoder, limit, 512, seed), dim=1)[0].tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é,\nb".encode()),
        ("a.txt", codecs.BOM_UTF8 + "\r\né,\r\nb\r\n".encode()),
        ("a.txt", "é,\rb".encode("utf-16")),
        ("a.txt", "é,\nb".encode("utf-32")),
        ("a.txt.gz", gzipped("é,\nb".encode("utf-16"))),
        ("a.txt", b'\n{"text": "\\u00e9,\\nb", "id": 4}\r\n\r\n'),
        ("a.JSONL", b'"\\u00e9,\\nb"\n{"text": null}'),
        ("a.json", b'[\n {"score": NaN, "content":\n "\\u00e9,\\nb"}\n]'),
        ("a.json", b'{"text": ""}\n{\n"text": " "\n}{"Text": "\\u00e9,\\nb"}'),
        ("a.json.gz", gzipped(RECORD)),
        ("a.jsonl.bz2", bz2.compress(RECORD)),
        ("a.jsonl.xz", lzma.compress(RECORD)),
        ("a.csv", 'id,text,label\n1,"é,\nb",0\n'.encode()),
        ("a.csv", 'Notes;\r\n\r\nid; Text\r\n;\r\n1;"é,\r\nb"\r\n'.encode("utf-8-sig")),
        ("a.tsv", 'text\tid\n"é,\nb"\t1\n'.encode("utf-16")),
    ],
)
def test_text_reads_the_same_however_it_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert documents(tmp_path / name) == ["é,\nb"]


@pytest.mark.parametrize("form", [lines, json.dumps, lambda all: json.dumps(all, indent=1)])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": TURNS}, Chat(TURNS)),
        (TURNS, Chat(TURNS)),
        (SHAREGPT, Chat(TURNS)),
        ({"id": "a", "conversations": SHAREGPT}, Chat(TURNS)),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, Chat(TURNS)),
        ({"prompt": "Hi", "completion": "Hello"}, Chat(TURNS)),
        (
            {"instruction": "Hi", "input": "you", "output": "Hello"},
            Chat([{"role": "user", "content": "Hi\n\nyou"}, TURNS[1]]),
        ),
        ({"text": "\udc00\U0001f600\\ud800\ud800"}, "?\U0001f600\\ud800?"),
        ({"text": "a", "conversations": SHAREGPT}, "a"),
        ({"messages": [], "text": " ", "content": "a"}, "a"),
        (
            [{"role": "user", "content": [{"type": "text", "text": t} for t in "Hi"]}],
            Chat(TURNS[:1]),
        ),
        ([{"role": " User", "content": None}], Chat([{"role": "user", "content": ""}])),
        ([5, 6], Ids([5, 6], True)),
        ({"input_ids": [9, 5, 6, 9], "attention_mask": [0, 1, 1, 0]}, Ids([5, 6], False)),
        ({"input_ids": [[5, 6, 9]], "attention_mask": [[1, 1, 0]]}, Ids([5, 6], False)),
    ],
)
def test_each_kind_of_record(record, expected, form, tmp_path):
    (tmp_path / "a.json").write_text(form([record] * 2))
    assert documents(tmp_path / "a.json") == documents([record] * 2) == [expected] * 2


def test_parquet_and_a_named_column(tmp_path, monkeypatch):
    table = datasets.Dataset.from_dict({"text": ["a", None, "b"], "dialogue": [TURNS, None, None]})
    table.to_parquet(tmp_path / "a.parquet")
    path = (tmp_path / "a.parquet").rename(tmp_path / "a [1].parquet")
    table.save_to_disk(tmp_path / "arrow")
    assert documents(path) == documents(tmp_path / "arrow") == ["a", "b"]
    assert documents(path, column="dialogue") == [Chat(TURNS)]
    (tmp_path / "b.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(MXFP4Error, match=r"b\.parquet: not valid Parquet"):
        documents(tmp_path / "b.parquet")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(MXFP4Error, match="pip install datasets"):
        documents(path)


@pytest.mark.parametrize("form", [lines, json.dumps, lambda all: json.dumps(all, indent=1)])
@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_json_reads_the_same_wherever_a_chunk_ends(form, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", chunk)
    records = [{"text": f'{n}], "{{' * n} for n in range(1, 30)] + ["a", TURNS, [5, 600]]
    (tmp_path / "a.json").write_text(form(records))
    assert documents(tmp_path / "a.json") == documents(records)


def test_a_long_chat_in_a_bare_list_stays_one_chat(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([TURNS * 3000]))
    assert documents(tmp_path / "a.jsonl") == [Chat(TURNS * 3000)]


def test_a_huge_record_is_refused_before_it_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_CHARACTERS", 100_000)
    (tmp_path / "a.jsonl").write_text(lines([{"text": "a"}, {"text": "a" * 10**6}]))
    with pytest.raises(MXFP4Error, match=r"line 2 .* over 100,000 characters"):
        documents(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "a.txt: too little text"),
        ("a.txt", b"Only a few words.", "a.txt: too little text: 19 tokens"),
        ("a.txt", "ok\ncafé ".encode("latin-1"), "caf\\xe9' is not utf-8"),
        ("a.txt", b"PK\x03\x04\x00\x00", "it is binary"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.txt", b'{"text": "a"}\n\n{"id": 1, "body": "b"}', "its columns are 'id', 'body'"),
        (
            "a.csv",
            b"id;body\n1;b\n",
            "record 1 has no column that is clearly its text; its columns",
        ),
        ("a.csv", b"id,text\n1,one, two\n", "line 2 is not valid CSV (it has 3 cells"),
        ("a.tsv", b'id\ttext\n1\ta\n2\t"b\n3\tc\n', "line 3 is not valid CSV"),
        ("a.csv", b'id,text\n1,"a\n2,b\n3,"c\n', "starts with a quote"),
        (
            "a.json",
            b'[{"role": "user", "content": [{"type": "image"}]}]',
            "parts that are not text",
        ),
        ("a.json", b"[" + b'"word",' * 20_000, "not valid JSON"),
        ("a.jsonl", b'{"input_ids": [1, 128]}', "token id 128 is outside the vocabulary"),
        ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [1]}', "as long as input_ids"),
        ("a.json.gz", gzipped(RECORD * 99)[:-9], "cannot decompress it"),
        ("a.txt.gz", b"not compressed", "a.txt.gz: cannot read it"),
        ("a.txt", None, "a.txt: the file is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text(name, content, message, cli, source_with_tokenizer, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    options = ["--calibration", tmp_path / name]
    assert message in cli("convert", source_with_tokenizer, tmp_path / "out", *options).status
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_padding_without_a_mask_is_left_out_with_a_warning(encoder):
    encoder.config.pad_token_id, encoder.config.eos_token_id = 0, 2
    with pytest.warns(UserWarning, match="padding"):
        found = ids_of([[5, 0, 0, 6, 0, 0], [2, 2, 2, 7], [8, 2], [9, 9]], encoder)
    assert found == [5, 0, 0, 6, 7, 8, 2, 9, 9]


def test_chats_go_through_the_template_if_there_is_one(encoder):
    assert bytes(ids_of([TURNS], encoder)) == b"HiHello"
    encoder.tokenizer.chat_template = None
    assert bytes(ids_of([TURNS], encoder)) == b"Hi\n\nHello\n\n"


@given(st.lists(st.text("ab \n", max_size=30), max_size=8))
def test_passages_do_not_depend_on_how_the_text_arrives(pieces):
    found, text = list(passages(pieces, size=8)), "".join(pieces)
    assert found == list(passages([text], size=8))
    assert "".join("".join(found).split()) == "".join(text.split())
    assert all(len(passage) <= 8 + 2 for passage in found)


def test_a_seed_draws_from_all_over_a_text_even_from_a_pipe(encoder):
    rows = [[n] * 50 for n in range(5, 105)]
    out, into = os.pipe()
    with open(into, "w") as pipe:  # noqa: PTH123
        pipe.write(lines({"input_ids": row} for row in rows))
    found = ids_of(f"/dev/fd/{out}", encoder, limit=60, seed=3)
    os.close(out)
    whole = ids_of(rows, encoder, seed=3)
    assert found == whole[:60] and whole != sorted(whole)
    assert sorted(whole) == [token for row in rows for token in row]


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", lines), ("a.json", json.dumps), ("a.txt", lambda r: str(r)[1:])]
)
def test_a_large_file_is_not_held_in_memory(name, form, encoder, tmp_path):
    (tmp_path / name).write_text(form([{"text": "word " * 2000}] * 2000))
    assert encoder.tokenizer
    tracemalloc.start()
    try:
        assert len(ids_of(tmp_path / name, encoder, limit=300, seed=0)) == 300
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_no_more_is_read_than_is_needed(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_MAX_SCANNED", 1000)
    (tmp_path / "a.jsonl").write_text(lines([{"text": "word"}] * 500) + "damaged")
    for seed in (None, 0):
        assert bytes(ids_of(tmp_path / "a.jsonl", encoder, 12, seed)) == b"word\n\n" * 2


def write_named(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))


def test_a_folder_has_splits_only_if_most_of_its_files_say_so(tmp_path):
    essays = ["a.md", "b.txt", "blood-test.txt"]
    write_named(tmp_path, [*essays, "LICENSE.txt"])
    assert documents(tmp_path, held_out=True) == essays
    write_named(tmp_path, ["train-0.jsonl", "train-1.jsonl"])
    assert documents(tmp_path) == ["train-0.jsonl", "train-1.jsonl"]
    assert documents(tmp_path, held_out=True) == ["blood-test.txt"]


def test_the_command_says_what_it_read(cli, source_with_tokenizer, tmp_path):
    write_named(tmp_path / "texts", ["test.jsonl", "train.jsonl", "notes.pdf"])
    options = ["--against", source_with_tokenizer, "--text", tmp_path / "texts"]
    said = cli("eval", CHECKPOINTS / "quark-mxfp4", *options).err
    assert f"12 tokens from {tmp_path}/texts (test.jsonl), but not notes.pdf, train.jsonl" in said


def test_a_data_set_on_the_hub(tmp_path, monkeypatch):
    """A folder stands for the hub's repository, which `datasets` reads by the same rules."""
    names = ["en/test.jsonl", "en/train-0.jsonl", "en/train-1.jsonl", "fr/train.jsonl"]
    write_named(tmp_path, names)
    configs = [{"config_name": name, "data_dir": name[:2]} for name in ("english", "french")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    with pytest.raises(MXFP4Error, match="the hub gave no such data set"):
        documents("owner/name")
    for name in ("load_dataset", "get_dataset_config_names"):
        real = getattr(datasets, name)
        monkeypatch.setattr(datasets, name, lambda _, real=real, **kw: real(str(tmp_path), **kw))
    assert documents("owner/name:english") == names[1:3]
    assert documents("owner/name:english", held_out=True) == names[:1]
    assert documents("owner/name:en/train-1.jsonl") == names[2:3]
    with pytest.raises(MXFP4Error, match=r"english.*french"):
        documents("owner/name")
    (tmp_path / "README.md").unlink()
    assert documents("owner/name:fr") == names[3:]
