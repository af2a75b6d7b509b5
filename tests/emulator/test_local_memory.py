"""Races on LDS and bank conflicts, planted in a few lines of assembly."""

import pytest
import torch

from tests.emulator import CodeObject, MissingWait, compile_hip, emulate

READ, WAIT, BARRIER = "ds_read_b128 v[20:23], %0", "s_waitcnt lgkmcnt(0)", "s_barrier"
REFILL = "s_mov_b32 m0, 0; s_nop 0; global_load_lds_dwordx4 %1, off"
WRITE = "ds_write_b128 %0, v[24:27]"


def run(*code, address="16 * lane", waves=1, seed=0):
    text = "\\n".join(part for line in code for part in line.split("; "))
    source = f"""extern "C" __attribute__((global)) void planted(const char* data) {{
        const int lane = __builtin_amdgcn_workitem_id_x() % 64;
        asm volatile("{text}" :: "v"({address}), "v"(data + 16 * lane)
                     : "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "memory"); }}"""
    with emulate(seed=seed) as device:
        data = torch.zeros(1024, dtype=torch.uint8)
        return device.launch(CodeObject(compile_hip(source)), [1], 64 * waves, [data], 16384)


def test_a_refill_must_wait_for_the_waves_own_read():
    run(READ, WAIT, REFILL)
    run(f"{READ} offset:1024", REFILL, WAIT)
    run(READ, WRITE, WAIT)  # LDS keeps one wave's instructions in order
    with pytest.raises(MissingWait, match="unwaited ds_read"):
        run(READ, REFILL, WAIT)


@pytest.mark.parametrize("overwrite", [REFILL, WRITE], ids=["load", "ds_write"])
def test_a_read_must_end_before_the_barrier_that_frees_its_buffer(overwrite):
    run(READ, WAIT, BARRIER, overwrite, waves=2)
    for seed in range(2):
        with pytest.raises(MissingWait, match="unwaited ds_read"):
            run(READ, BARRIER, WAIT, overwrite, waves=2, seed=seed)


@pytest.mark.parametrize(
    ("instruction", "address", "lost_cycles"),
    [
        (READ, "16 * lane", 0),
        (READ, "0", 0),
        (READ, "256 * lane", 4 * 15),
        (READ, "128 * (lane % 16) + 16 * (lane / 16)", 4 * 3),  # a tile's rows, unswizzled
        (READ, "128 * (lane % 16) + 16 * (lane / 16 ^ lane % 16 / 2)", 0),
        ("ds_read_b64 v[20:21], %0", "16 * lane", 2),
        ("ds_read_b32 v20, %0", "256 * lane", 63),
        (WRITE, "32 * lane", 4),
    ],
)
def test_bank_conflicts_are_counted(instruction, address, lost_cycles):
    assert run(instruction, WAIT, address=address).bank_conflicts.total() == lost_cycles
