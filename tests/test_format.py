from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from mxfp4_linear import MXFP4Error, dequantize, quantize
from mxfp4_linear.format import rotate_blocks, round_activations
from tests import oracle

GOLDEN = load_file(Path(__file__).parent / "data" / "aiter-golden.safetensors")
RULES = ["even", "floor", "rceil"]
GOLDEN_CASES = [
    (key.partition(".")[0], "rceil" if key.endswith("rceil") else "even")
    for key in GOLDEN
    if key.endswith((".packed", ".packed_rceil")) and not key.startswith("huge_top")
]


def block(*values):
    return torch.tensor([[*values, *[0.0] * (32 - len(values))]])


@pytest.mark.parametrize(("case", "rule"), GOLDEN_CASES)
def test_gives_aiters_bytes(case, rule):
    suffix = "_rceil" if rule == "rceil" else ""
    packed, scales = quantize(GOLDEN[f"{case}.input"], scale_rule=rule)
    assert torch.equal(packed, GOLDEN[f"{case}.packed{suffix}"])
    assert torch.equal(scales, GOLDEN[f"{case}.scales{suffix}"])


@pytest.mark.parametrize("rule", RULES)
def test_the_largest_floats_saturate_and_stay_finite(rule):
    packed, scales = quantize(GOLDEN["huge_top.input"], rule)
    assert scales.unique().tolist() == [252]
    assert dequantize(packed, scales).abs().max() == 6 * 2.0**125


@pytest.mark.parametrize(
    ("largest", "expected"),
    [
        (6.0, {"floor": 127, "even": 127, "rceil": 127}),
        (6.5, {"floor": 127, "even": 127, "rceil": 128}),
        (7.0, {"floor": 127, "even": 128, "rceil": 128}),
        (0.0, {"floor": 0, "even": 0, "rceil": 0}),
    ],
)
def test_scale_rules_at_their_boundaries(largest, expected):
    assert {rule: quantize(block(largest), rule)[1].item() for rule in RULES} == expected


def test_the_first_element_is_the_low_nibble():
    assert quantize(block(6.0, -0.5))[0][0, 0] == 0x97


@given(
    seed=st.integers(0, 2**31),
    exponent=st.integers(-140, 124),
    rule=st.sampled_from(RULES),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_matches_a_search_over_the_codes(seed, exponent, rule, dtype):
    values = torch.randn(5, 96, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    values = (values * 2.0**exponent).to(dtype)
    rounded = dequantize(*quantize(values, rule), torch.float64)
    assert torch.equal(rounded, oracle.round_to_mxfp4(values, rule))
    assert torch.equal(round_activations(values).double(), oracle.round_to_mxfp4(values))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_dequantize_gives_every_byte_under_every_scale(dtype):
    packed = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16)
    values = dequantize(packed, scales, dtype)
    assert torch.equal(values[:255], oracle.decode(packed, scales)[:255].to(dtype))
    assert values[255].isnan().all()


def test_slices_leading_dimensions_and_strides_change_nothing():
    values = torch.randn(1024, 3, 200, generator=torch.Generator().manual_seed(0)).permute(2, 1, 0)
    packed, scales = quantize(values)
    assert (packed.shape, scales.shape) == ((200, 3, 512), (200, 3, 32))
    assert torch.equal(dequantize(packed, scales, torch.float64), oracle.round_to_mxfp4(values))


def test_quantizing_leaves_its_input_alone():
    values = oracle.random_input(4, 64, torch.float32)
    before = values.clone()
    quantize(values), round_activations(values)
    assert torch.equal(values, before)


def test_rotation_is_the_orthonormal_sylvester_matrix():
    matrix = torch.ones(1, 1)
    for _ in range(5):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    torch.testing.assert_close(rotate_blocks(torch.eye(32)), matrix / 32**0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(torch.ones(2, 48)), "48, which is not a positive multiple of 32"),
        (lambda: quantize(torch.ones(2, 32), "nearest"), "unknown scale rule 'nearest'"),
        (lambda: quantize(torch.ones(2, 32, dtype=torch.int32)), "dtype torch.int32"),
        (lambda: quantize(block(1, torch.inf)), "non-finite weight inf at row 0, column 1"),
        (lambda: quantize(block(torch.nan), rotate=True), "non-finite weight nan"),
        (lambda: quantize(block(3e38, 3e38), rotate=True), "overflow float32 when rotated"),
        (lambda: dequantize(torch.ones(2, 16), torch.ones(2, 1)), "dtype torch.float32"),
        (lambda: dequantize(*quantize(block(1)), torch.int8), "floating-point"),
        (lambda: dequantize(*quantize(block(1))[:1] * 2), r"need scales of shape \[1, 1\]"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(MXFP4Error, match=message):
        call()
