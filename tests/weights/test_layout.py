import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_linear import MXFP4Error
from mxfp4_linear.weights import (
    preshuffle_scales,
    preshuffle_weight,
    unshuffle_scales,
    unshuffle_weight,
)
from mxfp4_linear.weights.packed import PackedWeight, ScaleSpread
from tests.oracle import random_weight
from tests.test_format import GOLDEN


@pytest.mark.parametrize("case", ["layout_32x256", "layout_48x576", "layout_80x64"])
def test_gives_aiters_bytes(case):
    packed, scales = GOLDEN[f"{case}.packed"], GOLDEN[f"{case}.scales"]
    assert torch.equal(preshuffle_weight(packed), GOLDEN[f"{case}.packed_shuffled"])
    assert torch.equal(preshuffle_scales(scales), GOLDEN[f"{case}.scales_shuffled"])


@given(n=st.integers(1, 600), blocks=st.integers(1, 30))
def test_every_byte_lands_on_its_documented_offset_and_comes_back(n, blocks):
    k = 32 * blocks
    packed, scales = random_weight(n, k, scale_bytes=(1, 254))
    weight = PackedWeight.from_plain(packed, scales)
    padded_k = 2 * weight.codes.shape[1]
    row, byte, block = torch.arange(n)[:, None], torch.arange(k // 2), torch.arange(blocks)

    expected = torch.zeros_like(weight.codes).flatten()
    expected[row // 16 * 8 * padded_k + byte // 16 * 256 + row % 16 * 16 + byte % 16] = packed
    assert torch.equal(weight.codes.flatten(), expected)
    expected = torch.zeros_like(weight.scales).flatten()
    within_tile = block % 4 * 64 + row % 16 * 4 + block % 8 // 4 * 2 + row % 32 // 16
    expected[row // 32 * padded_k + block // 8 * 256 + within_tile] = scales
    assert torch.equal(weight.scales.flatten(), expected)

    assert all(map(torch.equal, weight.to_plain(), (packed, scales)))
    assert torch.equal(unshuffle_weight(preshuffle_weight(packed), n, k), packed)
    assert torch.equal(unshuffle_scales(preshuffle_scales(scales), n, k), scales)


@pytest.mark.parametrize(
    ("top", "bottom", "spread"),
    [
        (120, 106, ScaleSpread.FITS_FLOAT8),
        (254, 239, ScaleSpread.FITS_FLOAT16),
        (120, 96, ScaleSpread.FITS_FLOAT16),
        (120, 95, ScaleSpread.FITS_BFLOAT16),
        (128, 0, ScaleSpread.FITS_BFLOAT16),
        (129, 104, ScaleSpread.EXTREME),
    ],
)
def test_a_rows_spread_ignores_its_blocks_of_zeros(top, bottom, spread):
    packed = torch.full((2, 64), 0x10, dtype=torch.uint8)
    packed[:, 32:] = 0x88
    scales = torch.tensor([[120, 120, 0, 254], [top, bottom, 0, 254]], dtype=torch.uint8)
    weight = PackedWeight.from_plain(packed, scales)
    assert weight.row_ranges[:2].tolist() == [[120, 0], [top, spread]]
    assert weight.spread == spread


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: preshuffle_weight(torch.ones(16, 32)), "matrix of bytes"),
        (lambda: unshuffle_scales(torch.ones(20, 8, dtype=torch.uint8)), "whole tiles"),
        (lambda: unshuffle_weight(torch.ones(16, 32, dtype=torch.uint8), 17, 64), "N = 17"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(MXFP4Error, match=message):
        call()
