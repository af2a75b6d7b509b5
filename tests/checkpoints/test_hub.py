"""Hub names, against a hub that is a folder and a cache laid out as the real one is."""

import shutil
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from mxfp4_linear import MXFP4Error
from mxfp4_linear.checkpoints.files.checkpoint import Checkpoint
from mxfp4_linear.checkpoints.inspection import inspect
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import SOURCE, add_tokenizer, edited_copy

NAME = "someone/model"


class Hub:
    """Each folder under `remote` is a revision."""

    def __init__(self, root):
        self.remote, self.cache = root / "remote", root / "cache"
        self.is_online = True

    def snapshot(self, revision):
        return self.cache / "models--someone--model" / "snapshots" / revision

    def list_repo_files(self, name, revision):
        if not self.is_online:
            raise LocalEntryNotFoundError("offline")
        folder = self.remote / (revision or "main")
        assert name == NAME and folder.exists(), "no such revision"
        return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

    def snapshot_download(self, name, revision, allow_patterns):
        files, revision = self.list_repo_files(name, revision), revision or "main"
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            link = self.snapshot(revision) / file
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            blob = (
                self.snapshot(revision).parents[1]
                / "blobs"
                / f"{revision}-{file}".replace("/", "-")
            )
            blob.parent.mkdir(exist_ok=True)
            link.symlink_to(shutil.copy(self.remote / revision / file, blob))
        return str(self.snapshot(revision))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    return hub


def test_only_the_files_that_are_needed_are_downloaded(hub):
    convert(SOURCE, hub.remote / "main", shard_bytes=50_000)
    needed = {path.name for path in (hub.remote / "main").iterdir()} - {"README.md"}
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (hub.remote / "main" / name).touch()
    assert inspect(NAME).layer_counts["w4a8"] == 14
    assert {path.name for path in hub.snapshot("main").iterdir()} == needed


def test_converting_also_fetches_side_folders_and_lists_what_it_did_not(hub, tmp_path):
    remote = edited_copy("source-bf16", hub.remote / "main")
    for name in ("2_Dense/model.safetensors", "onnx/model.onnx"):
        (remote / name).parent.mkdir()
        (remote / name).write_text(name)
    (remote / "modules.json").write_text('[{"path": "2_Dense"}]')
    assert list(convert(NAME, tmp_path / "out").left_out) == ["onnx/"]
    assert (tmp_path / "out" / "2_Dense" / "model.safetensors").exists()
    assert not (hub.snapshot("main") / "onnx").exists()


def test_a_revision_is_an_option_or_follows_the_name(hub, cli, tmp_path):
    edited_copy("source-bf16", hub.remote / "v1")
    edited_copy("ct-mxfp4", hub.remote / "main")
    assert cli("convert", NAME, tmp_path / "out", "--revision", "v1").status == 0
    assert "not quantized" in cli("inspect", NAME, "--revision", "v1").out
    assert (inspect(f"{NAME}@v1").dialect, inspect(NAME).dialect) == (None, "compressed-tensors")
    assert "at the revision 'v3'" in inspect(f"{NAME}@v3").faults[0]
    assert "give one" in inspect(f"{NAME}@v1", "main").faults[0]


def test_a_model_that_is_partly_cached_opens_offline(hub):
    edited_copy("ct-mxfp4", hub.remote / "main")
    hub.is_online = False
    with pytest.raises(MXFP4Error, match="offline"):
        Checkpoint.open(NAME)
    hub.is_online = True
    hub.snapshot_download(NAME, None, ["config.json", "model.safetensors"])
    hub.is_online = False
    with pytest.warns(UserWarning, match="only its cached files"):
        assert len(Checkpoint.open(NAME).tensors) == 35


def test_a_gated_model_is_named_as_such(monkeypatch):
    error = GatedRepoError(
        "401 Client Error.\n\nCannot access gated repo", response=mock.MagicMock()
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(MXFP4Error, match=r"is gated; .*HF_TOKEN"):
        Checkpoint.open(NAME)


def test_an_adapter_beside_the_weights_on_the_hub_is_not_dropped(hub, tmp_path):
    remote = edited_copy("source-bf16", hub.remote / "main")
    for name in ("adapter_config.json", "adapter_model.bin"):
        (remote / name).write_text("{}")
    with pytest.raises(MXFP4Error, match="adapter"):
        convert(NAME, tmp_path / "out")


def test_a_dry_run_fetches_no_weights(hub, cli, monkeypatch, tmp_path):
    remote = add_tokenizer(edited_copy("source-bf16", hub.remote / "main"))
    headers = huggingface_hub.get_local_safetensors_metadata(remote)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", lambda *_, **__: headers)
    found, local = (
        cli("convert", source, tmp_path / "out", "--dry-run", "--calibrate")
        for source in (NAME, remote)
    )
    assert (found.status, found.out) == (0, local.out)
    assert not list(hub.cache.rglob("*.safetensors"))
