"""Each row of the table of wait states, planted one short, and the paths that the scan walks."""

import pytest

from mxfp4_linear.kernels.isa.disassembly import Line
from mxfp4_linear.kernels.isa.wait_states import scan
from tests.emulator import CodeObject, MissingWait, compile_hip

HALF = "v_mfma_f32_16x16x32_bf16 v[0:3], v[32:35], v[36:39], v[16:19]"
SCALED = "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[32:39], v[40:43], v[16:19], v50, v51"
WIDE = "v_mfma_scale_f32_32x32x64_f8f6f4 v[0:15], v[32:39], v[40:43], v[16:31], v50, v51"
BY_PASSES = {
    4: [HALF, f"{SCALED} cbsz:4 blgp:4"],
    8: [f"{SCALED} blgp:4", f"{WIDE} cbsz:4 blgp:4"],
    16: [f"{WIDE} blgp:4"],
}
USES_OF_A_RESULT = [
    "v_add_f32_e32 v60, v1, v61",
    "v_cvt_scalef32_pk_bf16_fp4 v1, v60, 1.0",
    "global_store_dword v60, v1, s[0:1]",
    "ds_write_b32 v60, v1",
    "ds_read_b32 v1, v60",
    "buffer_load_dword v1, v60, s[0:3], 0 offen",
    "v_mfma_f32_16x16x32_bf16 v[60:63], v[0:3], v[36:39], 0",
    SCALED.replace("v[0:3]", "v[60:63]").replace("v51", "v1"),
]
OVERLAPPING = "v_mfma_f32_16x16x32_bf16 v[60:63], v[32:35], v[36:39], v[2:5]"
COMPARE, TO_SGPR = "v_cmpx_eq_u32_e32 vcc, 0, v60", "v_readfirstlane_b32 s4, v60"
DPP = "v_mov_b32_dpp v61, v32 row_shr:1 row_mask:0xf bank_mask:0xf"
SWAP, READLANE = "v_permlane32_swap_b32_e32 v61, v32", "v_readfirstlane_b32 s9, v32"
MOVE, USE = "v_mov_b32_e32 v32, 0", "v_and_b32_e32 v61, 1, v32"
TABLE = [
    *(
        row
        for passes, mfmas in BY_PASSES.items()
        for mfma in mfmas
        for row in [
            *((mfma, use, passes + 4) for use in USES_OF_A_RESULT),
            (mfma, OVERLAPPING, passes + 2),
            (mfma, "v_mov_b32_e32 v17, 0", passes - 1),
            (mfma, "ds_read_b32 v17, v60", passes - 1),
        ]
    ),
    (HALF.replace("v[0:3]", "a[0:3]"), "v_accvgpr_read_b32 v60, a1", 8),
    ("v_mfma_f32_16x16x4_f32 v[0:3], v32, v33, v[0:3]", USES_OF_A_RESULT[0], 10),
    *((f"v_mov_b32_e32 v{index}, 0", SCALED, 2) for index in (16, 32, 40, 50)),
    ("v_accvgpr_write_b32 a16, 0", HALF.replace("v[16:19]", "a[16:19]"), 2),
    *((COMPARE, second, 4) for second in (HALF, SWAP, READLANE)),
    (COMPARE, DPP, 5),
    ("s_mov_b32 m0, s4", "buffer_load_dwordx4 v60, s[0:3], 0 offen lds", 1),
    ("s_add_i32 m0, s4, 16", "global_load_lds_dwordx4 v[60:61], off", 1),
    (TO_SGPR, "buffer_load_dword v1, v60, s[0:3], s4 offen", 5),
    (TO_SGPR, "v_readlane_b32 s9, v32, s4", 4),
    (TO_SGPR, "v_add_u32_e32 v61, s4, v61", 2),
    ("v_add_co_u32_e32 v1, vcc, v2, v3", "v_cndmask_b32_e32 v4, v5, v6, vcc", 2),
    ("v_div_scale_f32 v1, vcc, v2, v3, v2", "v_div_fmas_f32 v4, v5, v6, v7", 4),
    *((MOVE, second, count) for second, count in [(DPP, 2), (SWAP, 2), (READLANE, 1)]),
    ("v_cvt_scalef32_pk_fp4_bf16 v32, v60, 1.0 op_sel:[0,0,1,0]", USE, 1),
    ("v_cvt_scalef32_pk_fp4_f32 v32, v60, v61, 1.0 op_sel:[0,0,0,1]", USE, 1),
    ("v_cvt_pk_fp8_f32 v32, v60, v61 op_sel:[0,0,1]", USE, 1),
    ("v_or_b32_sdwa v32, v1, v2 dst_sel:WORD_1 dst_unused:UNUSED_PAD", USE, 1),
    ("v_exp_f32_e32 v32, v60", USE, 1),
    ("v_dot2_f32_bf16 v32, v1, v2, v32", USE, 3),
    ("global_store_dwordx4 v60, v[32:35], s[0:1]", MOVE, 2),
    ("buffer_store_dwordx4 v[32:35], v60, s[0:3], 0 offen", MOVE, 2),
    ("buffer_store_dwordx4 v[32:35], v60, s[0:3], s4 offen", MOVE, 1),
]


def missing(*code, target="gfx950"):
    listing = {4 * index: Line(text, 4) for index, text in enumerate([*code, "s_endpgm"])}
    return [violation.missing for violation in scan(listing, target)]


def idle(count):
    return [f"s_nop {min(count, 8) - 1}", *["s_mov_b32 s90, 0"] * (count - 8)] if count else []


def test_each_hazard_needs_exactly_its_wait_states():
    for first, second, count in TABLE:
        assert missing(first, *idle(count), second) == [], (first, second)
        assert missing(first, *idle(count - 1), second) == [1], (first, second)


@pytest.mark.parametrize(
    "code",
    [
        (HALF, HALF.replace("v[16:19]", "v[0:3]")),
        (SCALED, MOVE, "v_mov_b32_e32 v50, 0"),
        ("buffer_load_dwordx4 v60, s[0:3], 0 offen lds", "s_mov_b32 m0, s4"),
        ("v_cvt_scalef32_pk_fp4_bf16 v32, v60, 1.0", USE),
        ("v_exp_f32_e32 v32, v60", "v_rcp_f32_e32 v33, v32"),
    ],
)
def test_some_neighbours_need_none(code):
    assert missing(*code) == []


def test_gfx942_needs_one_fewer_after_an_mfma():
    mfma = "v_mfma_f32_16x16x16_bf16 v[0:3], v[32:33], v[36:37], 0"
    assert missing(mfma, USES_OF_A_RESULT[0], target="gfx942") == [7]


def test_the_shorter_arm_of_a_branch_counts():
    assert missing(HALF, "s_cbranch_scc1 1", "s_nop 7", USES_OF_A_RESULT[0]) == [7]


def test_a_hazard_across_the_end_of_a_loop_counts():
    assert missing(USES_OF_A_RESULT[0], HALF, "s_cbranch_scc1 65533") == [7]


def test_a_branch_on_no_lanes_is_taken_only_once_exec_has_changed():
    skipping = "s_cbranch_execz 1", "s_nop 7", USES_OF_A_RESULT[0]
    assert missing(HALF, *skipping) == []
    assert missing(HALF, "s_and_saveexec_b64 s[0:1], vcc", *skipping) == [6]


def test_inline_assembly_that_no_launch_reaches_fails_when_the_code_is_opened():
    source = f"""extern "C" __attribute__((global)) void planted(int never) {{
        if (never) asm volatile("{HALF}\\ns_nop IDLE\\n{USES_OF_A_RESULT[0]}" ::: "v63"); }}"""
    CodeObject(compile_hip(source.replace("IDLE", "7")))
    with pytest.raises(MissingWait, match="an MFMA's result 1 wait state"):
        CodeObject(compile_hip(source.replace("IDLE", "6")))
