"""`convert --format` alone: another spelling of the same bytes."""

import pytest

from mxfp4_linear import MXFP4Error, load_model
from mxfp4_linear.convert import convert
from tests.checkpoints.helpers import (
    CHECKPOINTS,
    FIXTURES,
    SOURCE,
    assert_same,
    logits,
    mxfp4_layers,
    read_config,
    read_tensors,
)


def assert_is_the_same_model(ours, theirs):
    ours, theirs = load_model(ours), load_model(theirs)
    assert {name: layer.operation for name, layer in mxfp4_layers(ours).items()} == {
        name: layer.operation for name, layer in mxfp4_layers(theirs).items()
    }
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(logits(ours), logits(theirs))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "fixture", [*FIXTURES, "auto-round-mixed", "moe-ct-qwen3", "rotated-ct-mxfp4a16"]
)
def test_bytes_and_schemes_stay(fixture, tmp_path):
    other = "compressed-tensors" if "quark" in fixture else "quark"
    convert(CHECKPOINTS / fixture, tmp_path / "out", format_name=other)
    assert read_config(tmp_path / "out")["quantization_config"]["quant_method"] == other
    assert_is_the_same_model(tmp_path / "out", CHECKPOINTS / fixture)


def test_mixed_schemes_and_float_layers_survive_a_round_trip(cli, tmp_path):
    schemes = {"o_proj": "w4a4", "lm_head": "w4a16"}
    convert(SOURCE, tmp_path / "first", scheme_for=schemes, ignore=["down_proj"])
    for source, name in (("first", "quark"), ("quark", "compressed-tensors")):
        assert cli("convert", tmp_path / source, tmp_path / name, "--format", name).status == 0
    assert_is_the_same_model(tmp_path / "quark", tmp_path / "first")
    assert_same(read_tensors(tmp_path / "compressed-tensors"), read_tensors(tmp_path / "first"))
    assert read_config(tmp_path / "compressed-tensors") == read_config(tmp_path / "first")


def test_gpt_oss_goes_to_quark_and_back(tmp_path):
    convert(CHECKPOINTS / "moe-gpt-oss", tmp_path / "quark", format_name="quark")
    convert(tmp_path / "quark", tmp_path / "back", format_name="gpt-oss")
    assert_same(read_tensors(tmp_path / "back"), read_tensors(CHECKPOINTS / "moe-gpt-oss"))


@pytest.mark.parametrize("fixture", ["ct-mxfp4a16", "moe-quark-gpt-oss"])
def test_a_format_that_cannot_hold_it_is_refused(fixture, tmp_path):
    with pytest.raises(MXFP4Error, match="gpt-oss holds only"):
        convert(CHECKPOINTS / fixture, tmp_path / "out", format_name="gpt-oss")
