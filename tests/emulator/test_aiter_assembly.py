"""Code that is known to be right on the card must be right in the emulator, on our buffers."""

import pytest
import torch

from mxfp4_linear import MXFP4Linear, quantize
from mxfp4_linear.weights import preshuffle_scales
from mxfp4_linear.weights.layout import pad_to_multiples, round_up
from tests import oracle
from tests.emulator import aiter_assembly, emulate

TILES = aiter_assembly.available_tiles()


@pytest.mark.skipif(not TILES, reason=f"set {aiter_assembly.CHECKOUT_VARIABLE} to run it")
@pytest.mark.parametrize("tile", TILES or [None], ids=str)
def test_aiter_assembly_matches_the_reference_on_a_layers_buffers(tile):
    m, n, k = tile[0] + 5, tile[1] + 100, 1184
    packed, scales = oracle.random_weight(n, k)
    weight = MXFP4Linear.from_packed(packed, scales).packed_weight
    x = oracle.random_input(m, k)
    codes, x_scales = quantize(pad_to_multiples(x, 1, 256))

    with emulate():
        out = torch.empty(round_up(m, 32), len(weight.codes), dtype=torch.bfloat16)
        aiter_assembly.run_gemm(
            tile, codes, weight.codes, preshuffle_scales(x_scales), weight.scales, out
        )

    oracle.assert_matches(out[:m, :n], x, packed, scales)
