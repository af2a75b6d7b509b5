"""`save_pretrained` leaves a folder with the old model or the new one, whatever happens."""

import itertools
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
import transformers

from mxfp4_linear import MXFP4Error, MXFP4Linear, load_model, quantize_model
from mxfp4_linear.checkpoints.inspection import inspect
from tests.checkpoints.helpers import logits, read_config
from tests.checkpoints.models import TEXT, build_model
from tests.model.helpers import ONE_BLOCK

load = transformers.AutoModelForCausalLM.from_pretrained


def llama():
    return build_model("LlamaForCausalLM", TEXT | ONE_BLOCK)


@pytest.fixture
def model():
    quantize_model(model := llama())
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def is_killed_saving(model, folder, step, **options):
    """End a child, with no unwinding, just before its `step`-th change to the file system."""
    if (child := os.fork()) == 0:
        steps, changes = itertools.count(), ("os.rename", "os.symlink", "os.link", "os.remove")
        sys.addaudithook(lambda event, _: event in changes and next(steps) == step and os._exit(9))
        try:
            model.save_pretrained(folder, **options)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("before", "after"), [("1GB", "60KB"), ("120KB", "1GB")])
def test_a_kill_at_any_step_leaves_one_whole_model(before, after, model, tmp_path):
    llama().save_pretrained(tmp_path / "old", max_shard_size=before)
    (tmp_path / "old" / "notes.txt").write_text("the user's")
    model.save_pretrained(tmp_path / "new", max_shard_size=after)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new") | {"notes.txt": b"the user's"}
    seen = []
    for step in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        is_killed = is_killed_saving(model, folder, step, max_shard_size=after)
        seen.append([old, new].index(contents(folder)))
        assert inspect(folder).faults == []
        if not is_killed:
            break
    assert seen == sorted(seen) and {*seen} == {0, 1}

    halfway = tmp_path / str(seen.index(1))
    assert torch.equal(logits(load(halfway)), logits(model))
    model.save_pretrained(halfway, max_shard_size=after)
    assert {path.name for path in halfway.iterdir() if not path.is_symlink()} == new.keys()


@pytest.mark.parametrize("failing", ["transformers.modeling_utils.safe_save_file", "os.link"])
def test_a_full_disk_leaves_the_folder_as_it_was(failing, model, tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="120KB")
    before = contents(tmp_path)
    with (
        mock.patch(failing, side_effect=OSError(28, "No space left on device")),
        pytest.raises(MXFP4Error, match=r"No space left.*holds what it held"),
    ):
        model.save_pretrained(tmp_path)
    assert (contents(tmp_path), len(list(tmp_path.iterdir()))) == (before, len(before))


def test_the_working_directory_can_be_saved_over(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama().save_pretrained(".")
    model.save_pretrained(".")
    assert torch.equal(logits(load_model(".")), logits(model))


def test_a_given_state_is_saved_or_refused(model, tmp_path):
    other = llama()
    for parameter in other.parameters():
        parameter.data *= 2
    float_state = other.state_dict()
    quantize_model(other)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits(load_model(tmp_path)), logits(other))
    with pytest.raises(MXFP4Error, match=r"state_dict=, which does not fit .*q_proj"):
        model.save_pretrained(tmp_path, state_dict=float_state)


def test_a_variant_is_refused_and_another_rank_writes_nothing(model, tmp_path):
    with pytest.raises(MXFP4Error, match="variant="):
        model.save_pretrained(tmp_path, variant="mxfp4")
    model.save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())


def test_pushing_follows_saving(model, tmp_path):
    with mock.patch.object(type(model), "push_to_hub") as push:
        model.save_pretrained(tmp_path, push_to_hub=True, repo_id="a/b", private=True)
    push.assert_called_once_with("a/b", private=True)
    assert inspect(tmp_path).faults == []


def test_a_model_swapped_by_hand_saves_and_a_shared_config_stays(tmp_path):
    settings = TEXT | ONE_BLOCK | {"tie_word_embeddings": True}
    baseline = build_model("LlamaForCausalLM", settings)
    by_hand, swapped = (type(baseline)(baseline.config).eval() for _ in range(2))
    by_hand.lm_head = MXFP4Linear.from_linear(by_hand.lm_head)
    quantize_model(swapped, scheme_for={"lm_head": "w4a16"})
    for model in (by_hand, swapped):
        model.save_pretrained(tmp_path)
        assert not read_config(tmp_path)["tie_word_embeddings"]
        assert torch.equal(logits(load_model(tmp_path)), logits(model))
    assert baseline.config.tie_word_embeddings
    assert not hasattr(baseline.config, "quantization_config")
