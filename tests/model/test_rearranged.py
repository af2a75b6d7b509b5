"""Models whose checkpoints hold other layers than they do: cut, merged, reordered or transposed."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    Interleave,
    Transpose,
    WeightConverter,
)

from mxfp4_linear import MXFP4Config, MXFP4Error, load_model, quantize_model
from mxfp4_linear.convert import convert
from mxfp4_linear.model.loader.rearranging import Rows, scatter, trace
from tests.checkpoints.helpers import logits, mxfp4_layers, read_tensors
from tests.checkpoints.models import NO_HEAD_DIM, TEXT, build_model

NO_MODEL = SimpleNamespace(config=None)


def traced(sources, targets, *operations, **heights):
    converter = WeightConverter(
        [f"{name}.weight" for name in sources],
        [f"{name}.weight" for name in targets],
        [*operations],
    )
    return trace(NO_MODEL, [converter], heights)


def test_rows_are_followed_through_cuts_merges_and_reorderings():
    cut = traced("w", "gu", Interleave(0), Chunk(0), w=6, other=3).results
    assert {name: rows.index.tolist() for name, rows in cut.items()} == {
        "g": [0, 2, 4],
        "u": [1, 3, 5],
    }
    merged = traced("ab", "c", Concatenate(0), b=1, a=2).results["c"]
    tensors = {"a": torch.tensor([1, 2]), "b": torch.tensor([3])}
    assert merged.gather([tensors[name] for name in merged.sources]).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("sources", "targets", "operation"),
    [
        ("a", "b", Transpose()),
        ("a", "b", Interleave(1)),
        ("a", "bc", Chunk(1)),
        ("ab", "c", Concatenate(0)),  # with a layer that is not among those traced
    ],
)
def test_anything_but_moving_whole_rows_is_untraceable(sources, targets, operation):
    tracing = traced(sources, targets, operation, a=32)
    assert (tracing.results, tracing.untraceable) == ({}, ["a"])


@given(order=st.permutations(range(7)), cut=st.integers(1, 6))
def test_scatter_undoes_gather(order, cut):
    stored = {"a": torch.arange(6).view(3, 2), "b": torch.arange(6, 14).view(4, 2)}
    layers = [Rows(("a", "b"), index) for index in torch.tensor(order).tensor_split([cut])]
    stacked = torch.cat([rows.gather(list(stored.values())) for rows in layers])
    torch.testing.assert_close(scatter(layers, {"a": 3, "b": 4}, stacked), stored)
    with pytest.raises(MXFP4Error, match="different inputs"):
        scatter(layers[:1], {"a": 3, "b": 4}, stacked[:cut])


def two_stacks():
    """HRM's checkpoints merge its gate, query, key and value layers."""
    return build_model("HrmTextForCausalLM", TEXT | {"num_key_value_heads": 2, "L_cycles": 1})


@pytest.mark.parametrize("rotate", [False, True])
def test_merged_layers_are_converted_loaded_and_saved_alike(rotate, tmp_path):
    live = two_stacks()
    live.save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "converted", rotate=rotate)
    loaded = load_model(tmp_path / "converted")
    quantize_model(live, rotate=rotate)
    assert mxfp4_layers(loaded).keys() == mxfp4_layers(live).keys()
    assert torch.equal(logits(loaded), logits(live))
    converted = read_tensors(tmp_path / "converted")
    assert "model.H_module.layers.0.attn.gqkv_proj.weight_scale" in converted
    for model in (live, loaded):
        model.save_pretrained(tmp_path / "saved")
        torch.testing.assert_close(read_tensors(tmp_path / "saved"), converted, rtol=0, atol=0)


def test_half_of_a_merged_layer_is_not_saved(tmp_path):
    model = two_stacks()
    quantize_model(model, ignore=["lm_head", "self_attn.gate_proj"])
    with pytest.raises(MXFP4Error, match=r"cannot save .*q_proj.*merged"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:Quantized")
def test_layers_that_checkpoints_transpose_stay_in_float_or_are_not_saved(tmp_path):
    widths = ("first_dense_intermediate_size", "moe_intermediate_size", "shared_intermediate_size")
    settings = (
        NO_HEAD_DIM | dict.fromkeys(widths, 32) | {"num_experts": 4, "num_experts_per_tok": 2}
    )
    live = build_model("ErgoForCausalLM", settings)
    live.save_pretrained(tmp_path / "in")
    model = type(live).from_pretrained(tmp_path / "in", quantization_config=MXFP4Config())
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_model(tmp_path / "saved")), logits(model))
    assert quantize_model(live).quantized == list(mxfp4_layers(live))
    assert mxfp4_layers(live).keys() == mxfp4_layers(model).keys()
    quantize_model(live.model.layers)
    with pytest.raises(MXFP4Error, match=r"cannot save .*shared_experts.*transposed"):
        live.save_pretrained(tmp_path / "refused")
