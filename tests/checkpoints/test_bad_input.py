"""Each fault gets one short message, and leaves the source as it was and no destination."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from mxfp4_linear import MXFP4Error, load_model
from mxfp4_linear.checkpoints.files.shards import TensorFileWriter
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import CHECKPOINTS, ROOT, SOURCE, UP, edited_copy, read_tensors

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def index_pointing_at(shard):
    def damage(folder):
        (folder / WEIGHTS).rename(folder / "part.safetensors")
        weight_map = {"model.norm.weight": "part.safetensors", "absent.weight": shard}
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))

    return damage


def rename_weights(name):
    return lambda folder: (folder / WEIGHTS).rename(folder / name)


DAMAGED_FILES = {
    "truncated": (rewrite(WEIGHTS, lambda b: b[:-10]), f"{WEIGHTS}: truncated at"),
    "cut in the header": (rewrite(WEIGHTS, lambda b: b[:100]), f"{WEIGHTS}: truncated inside"),
    "empty": (rewrite(WEIGHTS, lambda b: b""), f"{WEIGHTS}: truncated at 0"),
    "padded": (rewrite(WEIGHTS, lambda b: b + b"x"), f"{WEIGHTS}: damaged"),
    "garbled": (rewrite(WEIGHTS, lambda b: b[:20] + b"\xff" + b[21:]), f"{WEIGHTS}: damaged"),
    "wrong shape": (rewrite(WEIGHTS, lambda b: b.replace(b"[128,", b"[129,")), "damaged"),
    "oversized": (rewrite(WEIGHTS, lambda b: b"\xff" * 8 + b[8:]), f"{WEIGHTS}: oversized header"),
    "pointer": (rewrite(WEIGHTS, lambda b: LFS_POINTER), f"{WEIGHTS}: this is a Git LFS pointer"),
    "pickle only": (rename_weights("pytorch_model.bin"), "pytorch_model.bin is a pickle"),
    "renamed pickle": (lambda folder: torch.save({}, folder / WEIGHTS), "this is a pickle"),
    "no index": (rename_weights("model-00001-of-00002.safetensors"), f"{INDEX}, which lists"),
    "missing shard": (index_pointing_at("b.safetensors"), "b.safetensors: the file is missing"),
    "missing tensor": (index_pointing_at("part.safetensors"), "absent.weight is missing"),
    "shard above": (index_pointing_at("../b.safetensors"), "lies outside"),
    "shard elsewhere": (index_pointing_at("/b.safetensors"), "lies outside"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "config.json: the file is"),
    "cut config": (rewrite("config.json", lambda b: b[:50]), "config.json: not valid JSON"),
    "list as config": (rewrite("config.json", lambda b: b"[]"), "config.json: holds a JSON list"),
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def refused(cli, tmp_path):
    """Convert, expecting this message and no change to anything under `tmp_path`."""

    def run(message, source, *options, destination=tmp_path / "out"):
        before = contents(tmp_path)
        status = cli("convert", source, destination, *options).status
        assert message in status
        assert "\n" not in status
        assert contents(tmp_path) == before

    return run


@pytest.mark.parametrize("fault", DAMAGED_FILES)
def test_damaged_files(fault, refused, cli, tmp_path):
    damage, message = DAMAGED_FILES[fault]
    for fixture in ("source-bf16", "quark-mxfp4"):
        damage(edited_copy(fixture, tmp_path / fixture))
    refused(message, tmp_path / "source-bf16")
    assert message in cli("inspect", tmp_path / "quark-mxfp4").status
    with pytest.raises(MXFP4Error, match=message):
        load_model(tmp_path / "quark-mxfp4")


def test_a_tokenizer_that_is_a_pointer(refused, tmp_path):
    source = edited_copy("source-bf16", tmp_path / "in")
    (source / "tokenizer.json").write_bytes(LFS_POINTER)
    refused("tokenizer.json: this is a Git LFS pointer", source)


@pytest.mark.parametrize("fixture", ["quark-mxfp4", "rotated-ct-mxfp4a16", "torchao-mxfp4"])
def test_a_source_that_is_already_quantized(fixture, refused, tmp_path):
    refused("already quantized", CHECKPOINTS / fixture)
    no_config = edited_copy(fixture, tmp_path / "in", lambda c: c.pop("quantization_config"))
    refused("already quantized", no_config)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "lm_head.weight"])
def test_non_finite_weights(name, value, refused, tmp_path):
    source = edited_copy(
        "source-bf16", tmp_path / "in", tensors=lambda t: t[name][5, 7].fill_(value)
    )
    refused(f"{name}: non-finite value {value} at [5, 7]", source)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ignore", "qproj"], "'qproj' matches no layer"),
        (["--ignore", "re:("], "not a valid regular expression"),
        (["--ignore", "k_proj"], "engines fuse model.layers.0.self_attn.k_proj, model"),
        (["--ignore", "*"], "no layer is left to quantize"),
        (["--ignore", "re:a{99999999999}"], "counted repeats"),
        (["--scheme-for", "down_proj"], "is not PATTERN=SCHEME"),
        (["--scheme-for", "down_proj=w8a8"], "the schemes are w4a4"),
        (["--scheme-for", "dwn=w4a16"], "'dwn' matches no layer"),
        (["--scheme-for", "embed_tokens=w4a16"], "matches no layer that can be quantized"),
        (["--scheme-for", "k_proj=w4a16"], "cannot be both w4a16 and w4a8"),
        (["--revision", "v2"], "only a hub name has a revision"),
        (["--device", "meta"], "cannot use the device 'meta'"),
        (["--device", "abacus"], "cannot use the device 'abacus'"),
    ],
)
def test_bad_options(options, message, refused):
    refused(message, SOURCE, *options)


def test_bad_places(refused, tmp_path):
    source = edited_copy("source-bf16", tmp_path / "in")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "taken").mkdir()
    (tmp_path / "file").touch()
    refused("is the source", source, destination=source)
    refused("is the source", source, destination=tmp_path / "link")
    refused("lies inside the source", source, destination=source / "mxfp4")
    refused("taken: the destination exists", source, destination=tmp_path / "taken")
    refused("cannot write it", source, destination=tmp_path / "file" / "out")
    refused("absent: no such folder", tmp_path / "absent")
    refused("~nobody-here/x: there is no such user", "~nobody-here/x")
    refused("~nobody-here/x: there is no such user", source, destination="~nobody-here/x")
    refused("name too long", source, destination=tmp_path / ("x" * 300))
    refused("give the folder", source / WEIGHTS)


def test_a_disk_that_is_full_at_the_start(refused, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    refused("out: not enough space on the disk", SOURCE)


def test_a_disk_that_fills_on_the_way(refused, monkeypatch):
    append = TensorFileWriter.append

    def fill_up(self, name, rows):
        if name.startswith("model.layers.1.mlp"):
            raise OSError(errno.ENOSPC, "No space left on device")
        append(self, name, rows)

    monkeypatch.setattr(TensorFileWriter, "append", fill_up)
    refused("out: cannot write it: No space left on device", SOURCE)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_leaves_no_destination_and_the_next_run_tidies_up(stop, tmp_path):
    code = (
        "import os; from mxfp4_linear.cli import main; "
        "from mxfp4_linear import convert;"
        f"convert.Writing._finish = lambda *_: os.kill(os.getpid(), {int(stop)}); main()"
    )
    command = [sys.executable, "-c", code, "convert", SOURCE, tmp_path / "out", "--device", "cpu"]
    assert subprocess.run(command, cwd=ROOT).returncode in (-stop, 128 + stop)
    left = [path.name[:12] for path in tmp_path.iterdir()]
    assert left == ([".out.partial"] if stop == signal.SIGKILL else [])
    convert(SOURCE, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("held", [[], ["lock"], ["checkpoint"]])
def test_whatever_a_kill_left_is_removed_by_any_run_beside_it(held, tmp_path):
    for name in (".other.partial-abcd1234", ".mine.partial-abcd1234"):
        (tmp_path / name).mkdir()
        for child in [*held, "notes.txt"] if "mine" in name else held:
            (tmp_path / name / child).touch()
    (tmp_path / "out").mkdir()
    with pytest.raises(MXFP4Error, match="exists"):
        convert(SOURCE, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial-abcd1234", "out"]


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
@pytest.mark.parametrize("how", ["replaced", "rewritten", "removed"])
@pytest.mark.parametrize("last", [False, True])
def test_a_source_that_changes_on_the_way(name, how, last, tmp_path):
    path = edited_copy("source-bf16", tmp_path / "in") / name
    os.utime(path, (0, 0))  # so that a change shows whatever the clock's grain
    content = path.read_bytes()

    def change(done, total):
        if done == total or not last:
            if how != "rewritten":
                path.unlink(missing_ok=True)
            if how != "removed":
                path.write_bytes(content)

    with pytest.raises(MXFP4Error, match=f"{name}: the file (changed while|is missing)"):
        convert(path.parent, tmp_path / "out", progress=change)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_names_reach_the_terminal_as_text(value, cli, tmp_path):
    extra = {"model.x\x1b[2J\x9b\r\u202e.weight": torch.full((2, 32), value)}
    source = edited_copy("source-bf16", tmp_path / "in", tensors=lambda t: t.update(extra))
    for outcome in (cli("inspect", source), cli("convert", source, tmp_path / "out")):
        printed = "".join(map(str, outcome))
        assert r"model.x\x1b[2J\x9b\r\u202e" in printed
        assert printed.replace("\n", "").isprintable()


def test_of_two_conversions_to_one_place_the_first_to_finish_wins(tmp_path):
    def overtake(done, total):
        if not (tmp_path / "out").exists():
            convert(SOURCE, tmp_path / "out", format_name="compressed-tensors")

    with pytest.raises(MXFP4Error, match="the destination exists"):
        convert(SOURCE, tmp_path / "out", progress=overtake)
    assert f"{UP}.weight_packed" in read_tensors(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def setting(path, value):
    def edit(config):
        *parents, last = path.split("/")
        for key in parents:
            config = config[key]
        config[last] = value

    return edit


def hadamard(**changes):
    step = {"targets": ["Linear"], "location": changes.pop("location", "input")}
    return {"config_groups": {"r": {"type": "hadamard", "head_dim": 32, "apply": [step]} | changes}}


Q = "quantization_config"
QUARK, GROUP = f"{Q}/global_quant_config", f"{Q}/config_groups/group_0"
AO = f"{Q}/quant_type/default/_data"


@pytest.mark.parametrize(
    ("fixture", "path", "value", "message"),
    [
        ("ct-mxfp4", f"{GROUP}/weights/group_size", 16, "config makes it nvfp4"),
        ("ct-mxfp4", f"{GROUP}/weights/type", "int", "int4"),
        ("ct-mxfp4", f"{GROUP}/input_activations/num_bits", 6, "activations are fp6"),
        ("ct-mxfp4", f"{GROUP}/input_activations/dynamic", False, "dynamic = False"),
        ("ct-mxfp4", f"{Q}/transform_config", hadamard(head_dim=128), "rotation.*head_dim = 128"),
        ("ct-mxfp4", f"{Q}/transform_config", hadamard(randomize=True), "rotation.*randomize"),
        ("ct-mxfp4", f"{Q}/transform_config", hadamard(type="random-matrix"), "random-matrix"),
        ("ct-mxfp4", f"{Q}/transform_config", hadamard(location="k_cache"), "rotation.*k_cache"),
        ("ct-mxfp4", f"{Q}/config_groups", None, "wrong form"),
        ("quark-mxfp4", f"{QUARK}/weight/group_size", 16, "weights are fp4 .*group_size = 16"),
        ("quark-mxfp4", f"{QUARK}/input_tensors/dtype", "fp6_e2m3", "activations are fp6_e2m3"),
        ("quark-mxfp4", f"{Q}/algo_config", [{"name": "rotation", "r4": True}], "rotation"),
        ("quark-mxfp4", f"{Q}/exclude", ["*up_proj"], "up_proj: it is stored as MXFP4"),
        ("quark-mxfp4", f"{Q}/quant_method", "mxfp4", "mxfp4 config makes it unquantized"),
        ("quark-mxfp4", Q, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "makes it nvfp4"),
        ("quark-mxfp4", Q, "quark", "wrong form"),
        ("quark-mxfp4", Q, None, "no quantization_config"),
        ("quark-mxfp4", "intermediate_size", 192, r"down_proj.*implies \[64, 192\]"),
        ("quark-mxfp4", "vocab_size", 100, r"weight has shape \[128, 64\]"),
        ("quark-mxfp4", "num_hidden_layers", 3, "lacks model.layers.2"),
        ("quark-mxfp4", "num_hidden_layers", 1, "no place for model.layers.1"),
        ("quark-mxfp4", "attention_bias", True, "lacks .*k_proj.bias"),
        ("quark-mxfp4", "hidden_size", "wide", "config.json: Transformers rejects it"),
        ("quark-mxfp4", "hidden_act", "SILU", "cannot build it from config.json.*SILU"),
        ("quark-mxfp4-bias", "attention_bias", False, "has a bias"),
        ("torchao-mxfp4", f"{AO}/weight_dtype/_data", "float8_e4m3fn", "float8_e4m3fn"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(
    fixture, path, value, message, tmp_path
):
    with pytest.raises(MXFP4Error, match=message):
        load_model(edited_copy(fixture, tmp_path / "in", setting(path, value)))


def adding(member, tensor):
    return lambda tensors: tensors.update({f"{UP}.{member}": tensor})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t[f"{UP}.weight_scale"][3, 1].fill_(255), f"{UP}: scale byte 255"),
        (lambda t: t.pop(f"{UP}.weight_scale"), f"{UP}.weight_scale is missing"),
        (lambda t: t.pop(f"{UP}.weight_packed"), f"{UP}: .* no MXFP4 or FP8 weight"),
        (lambda t: t["model.norm.weight"][3].fill_(torch.nan), "model.norm.weight: non-finite"),
        (adding("weight_scale", torch.ones(160, 4).byte()), f"{UP}: .*need scales of shape"),
        (adding("weight_scale", torch.full((160, 2), 3.0)), f"{UP}: .*scale 3, .*powers of two"),
        (adding("weight_scale", torch.ones(160, 2).int()), f"{UP}: scales have dtype"),
        (adding("weight_global_scale", torch.ones(1)), f"{UP}: .*NVFP4"),
        (adding("r_input.weight", torch.eye(32)), f"{UP}: .*rotation"),
    ],
)
def test_tensors_that_cannot_be_trusted_are_refused_by_name(edit, message, cli, tmp_path):
    folder = edited_copy("ct-mxfp4", tmp_path / "in", tensors=edit)
    with pytest.raises(MXFP4Error, match=message):
        load_model(folder)
    assert message.partition(": ")[0] in cli("inspect", folder).status


def test_a_path_that_is_not_utf_8_is_refused_by_name():
    with pytest.raises(MXFP4Error, match=r"caf.*not UTF-8"):
        convert(os.fsdecode(b"caf\xe9"), "out")
