"""Instructions against what they must compute, with no reference to the emulator's own tables."""

import ctypes
import functools

import pytest
import torch

from tests import oracle
from tests.emulator import CodeObject, MissingWait, compile_hip, emulate
from tests.emulator.toolchain import run_tool

# Of the unsigned 32-bit a, b and c, and the floats x, y and z. No operation here is undefined.
EXPRESSIONS = [
    "a + b * c - (a ^ ~b)",
    "(a & b) | (~a & c) | (b << 3)",
    "(a >> (b & 31)) + (u32)((i32)b >> (c & 31)) + (c << (a & 31))",
    "(a >> 5 & 0x7f) + (u32)((i32)(b << 9) >> 20) + (i8)c + (i16)(a >> 16)",
    "(u32)((u64)a * b + ((u64)c << 29 | a) >> 23)",
    "(u32)((i64)(i32)a * (i32)b + (i32)c >> 37)",
    "(u32)(((u64)a << 32 | b) - ((u64)c << 32 | a) >> (c & 63))",
    "(i64)((u64)a << 32 | b) < (i64)((u64)c << 32 | a) ? a : b",
    "a / (b >> 12 | 1) + (u32)((i32)a % (i32)(c >> 20 | 1))",
    "(a & 0xffffff) * (b >> 8) + (u32)((i32)c >> 17) * (u32)((i32)a >> 17)",
    "max(min(a, b), min(max(a, b), c)) + max((i32)a, min((i32)b, (i32)c))",
    "__builtin_elementwise_sub_sat(a, b) ^ __builtin_elementwise_add_sat(b, c)",
    "__builtin_bswap32(a) + __builtin_bitreverse32(b) + __builtin_rotateright32(c, a)",
    "__builtin_popcount(a) + __builtin_clzg(b >> (c & 31), 32) + __builtin_ctzg(c << (a & 31), 32)",
    "(u16)((u16)a * (u8)(b >> 8) + (c >> 16)) + max((i16)a, (i16)(b >> 16))",
    "as(u32, max(as(u16x2, a), as(u16x2, b).yx) - (as(u16x2, c) >> (u16)3))",
    "as(u32, __builtin_shufflevector(as(u8x4, b), as(u8x4, c), 5, 0, 7, 2))",
    "as(u32, __builtin_fmaf(-x, __builtin_fabsf(y), z) - 0.5f)",
    "as(u32, x / y + __builtin_floorf(z) + __builtin_rintf(x))",
    "as(u32, max(max(x, y), z) * (float)(i32)a + (float)b)",
    "(u32)(i32)(x * 1000) + (x < y) + 2 * !(y >= z) + 4 * __builtin_isnormal(as(float, a >> 7))",
    "as(u32, __builtin_reduce_max((f32x2{x, y} * f32x2{z, x}).yx - f32x2{y, z}))",
    "as(u16, (f16)((f16)x * (f16)y)) | as(u16, (f16)z) << 16",
    "as(u32, (float)(f16)x + (float)(f16)y)",
]
PRELUDE = """
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long u64; typedef signed char i8; typedef short i16; typedef int i32;
typedef long i64; typedef _Float16 f16;
#define VECTOR(name, type, count) typedef type name __attribute__((ext_vector_type(count)));
VECTOR(u8x4, u8, 4) VECTOR(u16x2, u16, 2) VECTOR(f32x2, float, 2)
VECTOR(f16x2, f16, 2) VECTOR(bf16x2, __bf16, 2)
#define as __builtin_bit_cast
#define min __builtin_elementwise_min
#define max __builtin_elementwise_max
#define KERNEL extern "C" __attribute__((global)) void
#define GROUP __builtin_amdgcn_workgroup_id_x()
#define THREAD (GROUP * 64 + __builtin_amdgcn_workitem_id_x())
"""
CASES = 256


def expression_source(signature, index):
    stores = "".join(
        f"out[i * {len(EXPRESSIONS)} + {column}] = {expression};"
        for column, expression in enumerate(EXPRESSIONS)
    )
    return f"""{PRELUDE} {signature} {{
        const int i = {index};
        const u32 a = in[3 * i], b = in[3 * i + 1], c = in[3 * i + 2];
        const float x = (i32)a * 0x1p-25f, y = (i32)(b | 1) * 0x1p-27f, z = (i32)c * 0x1p-23f;
        {stores} }}"""


@pytest.fixture(scope="module")
def inputs():
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-(2**31), 2**31, (CASES, 3), generator=generator, dtype=torch.int32)
    edges = torch.tensor([0, 1, -1, 2**31 - 1, -(2**31)], dtype=torch.int32)
    values[:125] = torch.cartesian_prod(edges, edges, edges)
    return values


@pytest.fixture(scope="module")
def host_results(inputs, tmp_path_factory):
    library = tmp_path_factory.mktemp("host") / "expressions.so"
    source = expression_source('extern "C" void run(const u32* in, u32* out, int row)', "row")
    options = ["-x", "c++", "-shared", "-fPIC", "-ffp-contract=off", "-w", "-o", str(library), "-"]
    run_tool("clang", *options, "-lm", stdin=source.encode())
    results = torch.zeros(CASES, len(EXPRESSIONS), dtype=torch.int32)
    for row in range(CASES):
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (inputs, results))
        ctypes.CDLL(str(library)).run(*pointers, row)
    return results


# A value that is the same in every lane is computed by the scalar unit.
@pytest.mark.parametrize(("index", "workgroups"), [("THREAD", CASES // 64), ("GROUP", CASES)])
def test_compiled_arithmetic_equals_the_hosts(inputs, host_results, index, workgroups):
    source = expression_source("KERNEL run(const u32* in, u32* __restrict out)", index)
    with emulate() as device:
        results = torch.empty_like(host_results)
        code = CodeObject(compile_hip(source, "-ffp-contract=off", "-w"))
        device.launch(code, [workgroups], 64, [inputs, results])
    differs = (results != host_results).any(0).tolist()
    assert [text for text, wrong in zip(EXPRESSIONS, differs, strict=True) if wrong] == []


@functools.cache
def lanewise_kernel(expression):
    body = f"const u32 a = in[THREAD]; out[THREAD] = {expression};"
    return CodeObject(compile_hip(f"{PRELUDE} KERNEL run(const u32* in, u32* out) {{ {body} }}"))


def run_lanewise(expression, values, **options):
    words = values.contiguous().view(-1).view(torch.int32)
    with emulate(**options) as device:
        results = torch.empty_like(words)
        device.launch(lanewise_kernel(expression), [len(words) // 64], 64, [words, results])
    return results


def to_fp4(kind, scale, byte=0):
    return f"__builtin_amdgcn_cvt_scalef32_pk_fp4_{kind}(~0u, as({kind}x2, a), {scale}, {byte})"


@pytest.mark.parametrize(("kind", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_conversion_to_fp4_rounds_like_the_oracle(kind, dtype):
    blocks = (torch.arange(-49, 47) / 4).view(3, 32).repeat(4, 1).to(dtype)
    blocks[:, 0] = 13  # It makes the scale 2, and saturates.
    results = run_lanewise(to_fp4(kind, "2.5f", byte=2), blocks)
    assert torch.equal(results | 0xFF0000, torch.full_like(results, -1))
    packed = (results >> 16).to(torch.uint8).view(-1, 16)
    decoded = oracle.decode(packed, torch.full((len(packed), 1), 128))
    assert torch.equal(decoded, oracle.round_to_mxfp4(blocks))


@pytest.mark.parametrize(("kind", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_conversion_from_fp4_gives_every_code(kind, dtype):
    every_byte = torch.arange(256, dtype=torch.int32)
    expression = f"as(u32, __builtin_amdgcn_cvt_scalef32_pk_{kind}_fp4(a, 0.25f, 1))"
    values = run_lanewise(expression, every_byte << 8).view(dtype)
    assert torch.equal(values.double(), oracle.decode(every_byte, torch.full((16,), 125)))


@pytest.mark.parametrize(("value", "scale"), [(torch.nan, "1"), (1, "0"), (2**-127, "0x1p-126f")])
def test_conversions_that_are_not_established_give_junk(value, scale):
    values = torch.full((128,), value, dtype=torch.bfloat16)
    first, second = (run_lanewise(to_fp4("bf16", scale), values, seed=seed) for seed in (0, 1))
    assert not torch.equal(first, second)


def test_a_conversion_to_fp4_needs_a_wait_state():
    code = "v_cvt_scalef32_pk_fp4_bf16 %0, %1, 1.0 op_sel:[0,0,1,0]\\nv_and_b32 %0, 255, %0"
    with pytest.raises(MissingWait, match="wait state"):
        run_lanewise(f'({{ u32 r; asm("{code}" : "=v"(r) : "v"(a)); r; }})', torch.ones(64))


def dpp(control, row_mask=15):
    return f"__builtin_amdgcn_update_dpp(-1, a, {control}, {row_mask}, 15, false)"


LANE_MOVES = {
    dpp(0b00_01_10_11): lambda lane: lane ^ 3,
    dpp(0x102): lambda lane: lane + 2 if lane % 16 < 14 else -1,
    dpp(0x113): lambda lane: lane - 3 if lane % 16 >= 3 else -1,
    dpp(0x124): lambda lane: lane - 4 if lane % 16 >= 4 else lane + 12,
    dpp(0x142, row_mask=0b1010): lambda lane: {1: 15, 3: 47}.get(lane // 16, -1),
    "__builtin_amdgcn_ds_bpermute(4 * (a * 5), a)": lambda lane: lane * 5 % 64,
    "__builtin_amdgcn_ds_permute(4 * (a + 1), a)": lambda lane: (lane - 1) % 64,
    "__builtin_amdgcn_ds_swizzle(a, 0x401f)": lambda lane: lane ^ 16,
    "__builtin_amdgcn_ds_swizzle(a, 0x0c3e)": lambda lane: (lane | 1) ^ 3,
    "__builtin_amdgcn_permlane32_swap(a, a + 64, 0, 0)[0]": lambda lane: lane + lane // 32 * 32,
    "__builtin_amdgcn_readlane(a, 37)": lambda lane: 37,
}


@pytest.mark.parametrize("expression", LANE_MOVES)
def test_values_move_between_lanes(expression):
    moved = run_lanewise(expression, torch.arange(64, dtype=torch.int32))
    assert moved.tolist() == [LANE_MOVES[expression](lane) for lane in range(64)]


def test_a_fused_multiply_add_rounds_once():
    """The exact sum lies so near a tie that float64 would round it onto the tie."""
    expression = "as(u32, __builtin_fmaf(as(float, 0xb37ffffe), as(float, a), as(float, a)))"
    values = torch.full((64,), 0x3F000001, dtype=torch.int32)
    assert torch.equal(run_lanewise(expression, values), values)
