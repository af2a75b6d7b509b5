"""Code that is known to be right on the card must be right in the emulator, on our buffers."""

import pytest
import torch

from mxfp4_linear import MXFP4Linear, quantize
from mxfp4_linear.intmath import round_up
from mxfp4_linear.weights import preshuffle_scales
from mxfp4_linear.weights.layout import pad_to_multiples
from tests import oracle
from tests.emulator import aiter_assembly, emulate
from tests.emulator.aiter_assembly import UNMASKED_TILES

TILES = aiter_assembly.available_tiles()

pytestmark = pytest.mark.skipif(not TILES, reason=f"needs {aiter_assembly.CHECKOUT_VARIABLE}")


def check_gemm(tile, m, n, k):
    packed, scales = oracle.random_weight(n, k)
    weight = MXFP4Linear.from_packed(packed, scales, scheme="w4a4").packed_weight
    x = oracle.random_input(m, k)
    codes, x_scales = quantize(pad_to_multiples(x, 1, 256))
    with emulate():
        out = torch.empty(round_up(m, 32), len(weight.codes), dtype=torch.bfloat16)
        aiter_assembly.run_gemm(
            tile, codes, weight.codes, preshuffle_scales(x_scales), weight.scales, out
        )
    oracle.assert_matches(out[:m, :n], x, packed, scales)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_aiter_assembly_matches_the_reference_on_a_layers_buffers(tile):
    n = 2 * tile[1] if tile in UNMASKED_TILES else tile[1] + 70
    check_gemm(tile, tile[0] + 5, n, 1184)


@pytest.mark.parametrize("tile", UNMASKED_TILES, ids=str)
def test_some_tiles_are_wrong_unless_they_divide_n(tile):
    with pytest.raises(AssertionError, match="outputs are wrong"):
        check_gemm(tile, 8, tile[1] + 64, 1024)
