"""The counts of a main loop."""

import pytest

from mxfp4_linear.kernels.isa.disassembly import Line
from mxfp4_linear.kernels.isa.loops import main_loop, unrolled_loop
from tests.emulator import aiter_assembly

SMALL = "v_mfma_f32_16x16x32_bf16 v[0:3], v[32:35], v[36:39], v[0:3]"
LARGE = "v_mfma_f32_32x32x16_bf16 v[0:15], v[32:35], v[36:39], v[0:15]"


def loop_of(*code, find=main_loop):
    """A line that ends with a colon is a label."""
    lines = [text for text in code if not text.endswith(":")]
    labels = [text[:-1] for text in code if text.endswith(":")]
    places = {name: code.index(f"{name}:") - before for before, name in enumerate(labels)}
    listing = {}
    for index, text in enumerate([*lines, "s_endpgm"]):
        opcode, _, label = text.partition(" ")
        text = f"{opcode} {(places[label] - index - 1) % 65536}" if label in places else text
        listing[4 * index] = Line(text, 4)
    return find(listing)


def test_each_kind_of_instruction_is_counted():
    loop = loop_of(
        *(SMALL, "s_waitcnt vmcnt(0)", "top:"),
        *("buffer_load_dwordx4 v60, s[0:3], 0 offen lds", "global_load_ubyte v1, v[2:3], off"),
        *("ds_read2_b64 v[4:7], v8", "ds_read_b64_tr_b8 v[4:5], v8", "ds_write_b32 v8, v9"),
        *("s_waitcnt vmcnt(3) lgkmcnt(0)", "s_barrier", "s_waitcnt vmcnt(5)", "s_nop 1"),
        *(SMALL, LARGE, "v_mov_b32_e32 v1, 0", "s_cbranch_scc1 top", "ds_write_b32 v8, v9"),
    )
    assert (loop.mfmas, loop.others, loop.valu, loop.lds) == (3, 11, 1, 3)
    assert (loop.global_bytes, loop.lds_read_bytes, loop.lds_write_bytes) == (1088, 1536, 256)
    assert (loop.waits, loop.barriers, loop.loads_in_flight) == (2, 1, 3)


def test_the_main_loop_is_the_innermost_that_multiplies_most():
    slow = ["v_mfma_f32_16x16x4_f32 v[0:3], v32, v33, v[0:3]"] * 4
    loop = loop_of(
        *("tiles:", SMALL, "inner:", SMALL, SMALL, "s_cbranch_scc1 inner"),
        *("slow:", *slow, "s_cbranch_scc1 slow", "s_cbranch_scc0 tiles"),
    )
    assert (loop.mfmas, loop.others) == (2, 1)


def test_a_block_that_lies_outside_the_loop_but_runs_in_it_counts():
    loop = loop_of(
        *("top:", SMALL, "s_cbranch_scc0 aside", "back:", "s_cbranch_scc1 top", "s_endpgm"),
        *("aside:", "s_waitcnt vmcnt(0)", "s_branch back"),
    )
    assert loop.loads_in_flight == 0


def test_unrolled_code_is_counted_without_its_path_for_rare_values():
    code = "s_nop 0", SMALL, "s_barrier", LARGE, "rare:", SMALL, "s_cbranch_scc1 rare"
    unrolled = loop_of(*code, find=unrolled_loop)
    assert loop_of(*code) is None and (unrolled.mfmas, unrolled.others) == (3, 1)


def test_a_jump_backwards_need_not_be_a_loop():
    assert (
        loop_of("s_branch later", "early:", SMALL, "s_endpgm", "later:", "s_branch early") is None
    )


@pytest.mark.skipif(not aiter_assembly.available_tiles(), reason="needs aiter's checkout")
@pytest.mark.parametrize(
    ("tile", "row"),
    [((256, 256), (0.76, 0.31, 136, 272, 10)), ((64, 128), (2.95, 0.62, 416, 544, 13))],
)
def test_aiters_loops_have_the_counts_that_the_docs_give(tile, row):
    loop = aiter_assembly.code_of(*tile).main_loop
    totals = loop.others - loop.opcodes["s_nop"], loop.lds, loop.global_bytes, loop.lds_read_bytes
    assert (*(round(total / loop.mfmas, 2) for total in totals), loop.loads_in_flight) == row
    assert loop.valu == loop.lds_write_bytes == 0
