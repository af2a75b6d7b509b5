"""Past a limit comes a quick refusal, and no file or pattern gives anything but a result or one."""

import contextlib
import copy
import json
import os
import pickle
import re
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save

from mxfp4_linear import MXFP4Error
from mxfp4_linear.checkpoints.files import limits
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.files.tensor_files import read_header
from mxfp4_linear.checkpoints.formats import read_quantization, read_rotation
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.convert import convert
from mxfp4_linear.recipe import names
from mxfp4_linear.recipe.names import NamePatterns
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    ROOT,
    UP,
    edited_copy,
    read_config,
    write_checkpoint,
)

FUZZ = int(os.environ.get("FUZZ", "1"))  # how many times the usual number of examples to try


def seeded(examples):
    return settings(max_examples=examples * FUZZ, derandomize=True, deadline=None, database=None)


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def split_header(raw):
    length = int.from_bytes(raw[:8], "little")
    return json.loads(raw[8 : 8 + length]), raw[8 + length :]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_huge_json_file_is_refused_unread(name, tmp_path):
    folder = edited_copy("ct-modelfree-mxfp4a16", tmp_path / "in")
    if "index" in name:
        (folder / "model.safetensors").unlink()
    os.truncate(folder / name, 1 << 40)
    with pytest.raises(MXFP4Error, match=f"{name}: .*over the limit"):
        Checkpoint.open(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_pipe_in_place_of_a_file_does_not_hang(name, tmp_path):
    folder = edited_copy("source-bf16", tmp_path / "in")
    (folder / name).unlink(missing_ok=True)
    os.mkfifo(folder / name)
    with pytest.raises(MXFP4Error, match=f"{name}: this is not a regular file"):
        convert(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"num_hidden_layers": 10**7}, "num_hidden_layers is 10,000,000"),
        ({"vision_config": {"depth": 5000}}, "depth"),
        ({"text_config": {"n_routed_experts": 10**6}}, "n_routed_experts"),
        ({"head_dim": 2**40}, "head_dim"),
        ({"vocab_size": 1e30}, "vocab_size"),
        ({"deep": json.loads("[" * 200 + "]" * 200)}, "nested"),
    ],
)
def test_a_config_that_claims_too_much(claim, message, tmp_path):
    folder = edited_copy("quark-mxfp4", tmp_path / "in", lambda config: config.update(claim))
    with pytest.raises(MXFP4Error, match=f"config.json: .*{message}.* limit"):
        Checkpoint.open(folder)


@pytest.mark.parametrize(
    ("name", "shape"), [("x" * 2000, [0]), ("x", [2**60, 0]), ("x", [0] * 100)], ids=range(3)
)
def test_a_header_that_claims_too_much(name, shape, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(with_header({name: {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}))
    with pytest.raises(MXFP4Error, match="over the limit"):
        read_header(path)


def test_a_stack_of_too_many_experts(tmp_path):
    shapes = {"gate_up_proj": (70_000, 2, 1), "down_proj": (70_000, 1, 1)}
    stacks = {f"h.0.experts.{name}": torch.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(MXFP4Error, match="70,000 experts is over the limit"):
        convert(write_checkpoint(tmp_path / "in", {}, stacks), tmp_path / "out")


def test_a_header_that_is_nested_deeply(tmp_path):
    text = b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(MXFP4Error, match="damaged"):
        read_header(tmp_path / "file")


def test_a_pattern_that_backtracks_is_stopped_and_named(monkeypatch):
    monkeypatch.setattr(names, "SPARE_SECONDS", 0.05)
    with pytest.raises(MXFP4Error, match=r"too long, at the pattern 're:\(\.\|"):
        NamePatterns(["*head", r"re:(.|\w|\w\w)*\d{9}"]).matches("a" * 200)


@pytest.mark.parametrize(
    "patterns", [["re:a{99999999}"], ["re:((a{99}){99}){99}"], [f"*{n:099}" for n in range(6000)]]
)
def test_patterns_that_are_too_large(patterns):
    with pytest.raises(MXFP4Error, match="pass the limit"):
        NamePatterns(patterns)


def test_literal_names_have_no_limit_and_patterns_can_be_pickled():
    patterns = NamePatterns([*(f"{n:099}" for n in range(6000)), "re:a"])
    assert pickle.loads(pickle.dumps(patterns)).first_match("ab") == 6000


def test_the_docs_state_the_limits():
    table = (ROOT / "docs" / "limits.md").read_text()
    sizes = (limits.JSON_BYTES, limits.JSON_DEPTH, limits.NAME_CHARACTERS, names.MAX_REPEATS)
    for number in (*sizes, names.MAX_PATTERN_CHARACTERS, *limits.LARGEST_OF_KEY.values()):
        assert f"{number:,}" in table


PIECES = [*"ab.*?+|()[]{},^$\\-!019", "(?!", "(?:", r"\d", r"\.", ".*", "{2}"]


@seeded(300)
@given(
    st.lists(
        st.tuples(st.sampled_from(["", "re:"]), st.lists(st.sampled_from(PIECES), max_size=6)),
        max_size=3,
    ),
    st.text("ab.01", max_size=5),
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_patterns_match_as_pythons_own_do(spelled, name):
    patterns = [prefix + "".join(pieces) for prefix, pieces in spelled]
    try:
        wanted = [
            bool(re.match(p[3:], name)) if p.startswith("re:") else fnmatchcase(name, p)
            for p in patterns
        ]
    except re.error:
        with pytest.raises(MXFP4Error):
            NamePatterns(patterns)
        return
    assert NamePatterns(patterns).first_match(name) == (wanted.index(True) if any(wanted) else None)


ODD_VALUES = st.sampled_from(
    [
        *(None, True, False, -1, 0, 1, 3, 8, 32, 2**63, 10**400, 0.5, float("nan"), float("inf")),
        *(
            "",
            "x",
            "re:(",
            "\ud800",
            "Linear",
            "float",
            "fp4",
            "F4",
            "I8",
            "I32",
            "F8_E4M3",
            "BOOL",
        ),
        *([], [0], [1, 1], [0, 0], [None], [[]], ["x"], [{}], {}, {"x": 1}, {"name": "rotation"}),
    ]
)


def places(content):
    for key in content if isinstance(content, dict) else range(len(content)):
        yield content, key
        if isinstance(content[key], dict | list):
            yield from places(content[key])


def mutated(content, data):
    content = copy.deepcopy(content)
    for _ in range(data.draw(st.integers(1, 2))):
        if found := list(places(content)):
            parent, key = found[data.draw(st.integers(0, len(found) - 1))]
            if data.draw(st.integers(0, 5)):
                parent[key] = copy.deepcopy(data.draw(ODD_VALUES))
            else:
                del parent[key]
    return content


SMALL_FILE = save({"a": torch.arange(6.0).view(2, 3), "b": torch.arange(4).byte()}, {"k": "v"})


@seeded(200)
@given(st.data())
def test_a_header_reads_as_the_library_reads_it_or_is_refused(tmp_path_factory, data):
    if data.draw(st.booleans()):
        header, values = split_header(SMALL_FILE)
        raw = with_header(mutated(header, data), values)
    else:
        start = data.draw(st.integers(0, len(SMALL_FILE)))
        raw = SMALL_FILE[:start] + data.draw(st.binary(max_size=2)) + SMALL_FILE[start + 1 :]
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    path.write_bytes(raw)
    with contextlib.suppress(MXFP4Error):
        ours = {name: tensor.read() for name, tensor in read_header(path)[0].items()}
        assert save(ours) == save(load(raw))


CONFIGS = [read_config(path.parent) for path in sorted(CHECKPOINTS.glob("*/config.json"))]


@seeded(400)
@given(st.data())
def test_a_quantization_config_is_read_or_refused(data):
    configs = [
        config["quantization_config"] for config in CONFIGS if "quantization_config" in config
    ]
    config = mutated(configs[data.draw(st.integers(0, len(configs) - 1))], data)
    for read in (read_rotation, read_quantization):
        with contextlib.suppress(MXFP4Error):
            found = read(config)
            if read is read_quantization:
                assert found.precision_of(UP) in (None, *found.precisions)
            elif found:
                found.applies_to(UP)


@seeded(40)
@given(
    st.sampled_from(["ct-integer-mxfp8", "moe-gpt-oss", "quark-mixed-fp8attn", "modelopt-fp8"]),
    st.data(),
)
def test_a_checkpoint_with_an_odd_entry_or_tensor_gives_no_traceback(
    tmp_path_factory, fixture, data
):
    def config(content):
        changed = mutated(content, data)
        content.clear()
        content.update(changed)

    def tensors(content):
        name = sorted(content)[data.draw(st.integers(0, len(content) - 1))]
        shape = data.draw(
            st.sampled_from([content[name].shape, (), (0,), (2,), (64, 0), (2, 2, 2)])
        )
        dtypes = [torch.uint8, torch.int8, torch.int32, torch.bool, torch.float8_e4m3fn, torch.half]
        content[name] = torch.ones(shape).to(data.draw(st.sampled_from([*dtypes, torch.complex64])))
        if not data.draw(st.integers(0, 4)):
            del content[name]

    edit = {"config": config} if data.draw(st.booleans()) else {"tensors": tensors}
    folder = edited_copy(fixture, tmp_path_factory.mktemp("odd") / "in", **edit)
    inspect(folder)
    with contextlib.suppress(MXFP4Error):
        convert(folder, folder.with_name("out"), device="cpu")
        inspect(folder.with_name("out"))
