"""vLLM's two ways to load new weights into a running model."""

import pytest

from tests.checkpoints.helpers import CHECKPOINTS
from tests.engines import models
from tests.engines.models import assert_same_logprobs, assert_serves, edited_copy
from tests.engines.vllm_driver import running

PARTS = ["0.self_attn.k_proj.weight_scale", "1.mlp.experts.3.up_proj.weight"]


@pytest.fixture(autouse=True, params=["direct", "layerwise"])
def mode(request, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)
    return request.param


def without(checkpoint, part, folder):
    with edited_copy(checkpoint, folder / part) as (_, tensors):
        del tensors[f"model.layers.{part}"]
    return folder / part


@pytest.mark.parametrize("part", PARTS)
def test_a_reload_that_lacks_part_of_a_layer_is_refused(qwen_moe, tmp_path, part):
    checkpoint = qwen_moe.converted(scheme="w4a16")
    with running(checkpoint) as engine, pytest.raises(ValueError, match=r"only \d of the \d parts"):
        engine.reload(without(checkpoint, part, tmp_path))


@pytest.mark.parametrize("mode", ["direct"], indirect=True)
def test_a_refused_reload_hides_no_later_one_and_a_whole_one_repairs_it(qwen_moe, tmp_path):
    checkpoint = qwen_moe.converted(scheme="w4a16")
    with running(checkpoint, dtype="float32") as engine:
        for part in PARTS:
            with pytest.raises(ValueError, match=rf"layers.{part[0]}.* parts"):
                engine.reload(without(checkpoint, part, tmp_path))
        engine.reload(checkpoint)
        assert_same_logprobs(engine, checkpoint)


@pytest.mark.parametrize("name", ["moe-ct-qwen3", "moe-gpt-oss", "moe-quark-gpt-oss"])
def test_each_format_of_experts_reloads(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MXFP4_LINEAR_SCHEME", "w4a16")
    with edited_copy(CHECKPOINTS / name, tmp_path / "copy", dtype="float32"):
        pass
    with running(tmp_path / "copy", dtype="float32") as engine:
        before = engine.next_logprobs(models.PROMPTS)
        engine.reload(tmp_path / "copy")
        assert engine.next_logprobs(models.PROMPTS).equal(before)


def test_a_reload_keeps_the_storage(llama, other_llama):
    options = {"scheme": "w4a16", "rotate": True, "scheme_for": (("lm_head", "w4a16"),)}
    with running(llama.converted(**options)) as engine:
        addresses = models.addresses(engine)
        engine.reload(other_llama.converted(**options))
        assert models.addresses(engine) == addresses
        assert_serves(engine, other_llama.converted(**options))
