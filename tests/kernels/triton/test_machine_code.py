"""What Triton makes of the kernels. `test_other_tritons.py` runs these on its later releases."""

import re

import pytest
import torch
import triton

from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.hardware import MI300X, MI355X, Architecture
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.kernels.runtime.binary import resources_of, waves_that_fit
from mxfp4_linear.kernels.triton import compiler, steps
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A4, W4A8, W4A16, Operation
from tests.emulator import CodeObject
from tests.kernels.triton import harness

SHARED_MEMORY_BYTES = {
    MI300X: 64 << 10,
    harness.B200: 227 << 10,
    Architecture("sm_120", 170): 99 << 10,
    Architecture("sm_86", 84): 99 << 10,
    Architecture("gfx1201", 64): 64 << 10,
}


def disassemble(problem):
    binaries = backend.binaries(problem, backend.plan(problem))
    return [CodeObject(binary.image) for binary in binaries]


def text_of(code):
    return "\n".join(line.text for line in code.lines.values())


def assert_clean(code):
    assert code.metadata[".vgpr_spill_count"] == code.metadata[".sgpr_spill_count"] == 0
    assert code.metadata[".private_segment_fixed_size"] == 0
    # The one atomic is the integer count of arrivals.
    assert {name for name in code.opcodes if "atomic" in name} <= {
        "global_atomic_add",
        "buffer_atomic_add",
    }
    assert not re.search(r"ds_(pk_)?add\w*_b?f\d|v_pk_fma_f32", text_of(code))


@pytest.mark.parametrize("shape", harness.BENCHMARK_SHAPES, ids=str)
def test_w4a4_uses_fp4_hardware_with_no_spill_or_float_atomic(shape):
    kernels = disassemble(Problem(MI355X, Operation(W4A4), *shape))
    assert kernels[0].opcodes["v_cvt_scalef32_pk_fp4_bf16"]
    (gemm,) = (code for code in kernels if code.name == "mxfp4_gemm")
    products = re.findall(r"v_mfma.*", text_of(gemm))
    assert products
    for line in products:
        assert re.fullmatch(r"v_mfma_scale_f32_16x16x128_f8f6f4 .* cbsz:4 blgp:4", line)
    for code in kernels:
        assert_clean(code)


@pytest.mark.parametrize("shape", harness.BENCHMARK_SHAPES, ids=str)
def test_w4a16_decodes_in_hardware_with_no_spill_or_float_atomic(shape):
    kernels = disassemble(Problem(MI355X, Operation(W4A16), *shape))
    assert kernels[0].opcodes["v_cvt_scalef32_pk_bf16_fp4"]
    assert kernels[0].opcodes["v_mfma_f32_16x16x32_bf16"]
    for code in kernels:
        assert_clean(code)


@pytest.mark.parametrize(
    "shape",
    [harness.slow_if(shape[0] != 16, shape) for shape in harness.BENCHMARK_SHAPES],
    ids=str,
)
def test_w4a8_multiplies_fp8_by_fp4_with_no_spill_or_float_atomic(shape):
    kernels = disassemble(Problem(MI355X, Operation(W4A8), *shape))
    assert kernels[0].opcodes["v_cvt_pk_fp8_f32"]
    products = re.findall(r"v_mfma.*", "\n".join(map(text_of, kernels)))
    assert products
    for line in products:
        assert re.fullmatch(r"v_mfma_scale_f32_16x16x128_f8f6f4 .*\] cbsz:4", line)
    for code in kernels:
        assert_clean(code)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_skip_lds_in_the_small_tiles(scheme):
    problem = Problem(MI355X, Operation.named(scheme), 16, 2112, 7168)
    *_, binary = backend.binaries(problem, backend.plan(problem))
    activation_bytes, weight_bytes = 16 * 512 * SCHEMES[scheme].input_bits // 8, 64 * 512 // 2
    assert binary.dynamic_lds < 2 * activation_bytes + weight_bytes / 2


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_largest_tiles_do_not_spill(scheme):
    for code in disassemble(Problem(MI355X, Operation.named(scheme), 4096, 4096, 4096)):
        assert_clean(code)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
@pytest.mark.parametrize("architecture", [MI355X, MI300X], ids=lambda each: each.name)
def test_large_calls_of_every_kind_do_not_spill(architecture, scheme):
    plain = Operation(scheme)
    gated = plain._replace(activation=ACTIVATIONS["gpt-oss"])
    for operation, n, k, routing in [
        (plain, 2880, 2880, None),
        (plain, 28672, 576, None),
        (gated._replace(rotate=True), 4096, 4096, None),
        (gated._replace(norm=True, residual=True), 14336, 4096, None),
        (gated, 2880, 2880, Routing(32, 4)),
    ]:
        sizes = 4096, n, k, torch.bfloat16, torch.bfloat16
        problem = Problem(architecture, operation, *sizes, routing=routing)
        for code in disassemble(problem):
            assert_clean(code)


@pytest.mark.parametrize("scheme", [W4A4, W4A8], ids=str)
def test_tiles_of_32_tokens_repeat_no_mfma_and_reserve_no_idle_registers(scheme):
    operation = Operation(scheme, activation=ACTIVATIONS["silu"])
    problem = Problem(MI355X, operation, 64, 256, 7168, routing=Routing(257, 9))
    plan = backend.plan(problem)
    by_role = steps.steps_of(problem, plan)
    up, down = (compiler.binary_of(by_role[role].kernel, 1) for role in ("up", "down"))
    needed = 2 * plan.block_m * plan.block_n * plan.block_k
    assert plan.block_m == 32 and plan.warps * CodeObject(up.image).main_loop.products == needed
    for needs in (resources_of(binary, "gfx950") for binary in (up, down)):
        assert needs.waves_per_simd == waves_that_fit(needs.vgprs) > 2


@pytest.mark.parametrize(
    ("name", "wait"),
    [
        ("gfx1100", "s_waitcnt_vscnt"),
        ("gfx1201", "s_wait_storecnt"),
        ("gfx1250", "s_wait_storecnt"),
    ],
)
def test_split_k_waits_for_its_stores_in_each_generations_words(name, wait):
    if name == "gfx1250" and triton.__version__.startswith(("3.6.", "3.7.")):
        pytest.skip("Triton supports it from 3.8 on")
    problem = Problem(Architecture(name, 64), Operation(W4A16), 16, 512, 4096)
    kernel = steps.steps_of(problem, backend.plan(problem))["gemm"].kernel
    assert kernel.spec.last_arriver
    assert re.search(rf"ASMSTART\s+{wait}", compiler.compile_kernel(kernel).asm["amdgcn"])


def test_only_the_rules_plan_gives_way_when_it_spills(monkeypatch):
    monkeypatch.setattr(compiler, "spills", lambda kernel: getattr(kernel.spec, "block_m", 0) > 128)
    problem = Problem(MI355X, Operation(W4A4), 4096, 4096, 4096)
    chosen, tuned = backend.candidates(problem)[:2]
    built = backend.without_spills(problem, chosen)
    assert (chosen.block_m, built.block_m, built.block_n) == (256, 128, 256)
    assert backend.accepts(problem, built)
    assert backend.without_spills(problem, tuned) == tuned


def test_a_write_through_plan_stores_its_output_past_the_cache():
    problem = Problem(MI355X, Operation(W4A4), 4, 2880, 512)
    for plan, passes in zip(backend.candidates(problem), (False, True), strict=False):
        (binary,) = backend.binaries(problem, plan)
        stores = re.findall(r"(?:buffer|global)_store.*", text_of(CodeObject(binary.image)))
        assert {"sc0 sc1" in store for store in stores} == {passes}


def test_split_k_streams_weights_and_fences_its_counter():
    (gemm,) = disassemble(Problem(MI355X, Operation(W4A4), 16, 2112, 7168))
    text = text_of(gemm)
    assert re.search(r"load_dwordx4 .* nt", text)
    order = [r"store_dwordx4 [^\n]* sc0 sc1", r"s_waitcnt vmcnt\(0\)", "s_barrier"]
    order += ["buffer_wbl2 sc1", "atomic_add", "buffer_inv sc1", "s_barrier", "load_dwordx4"]
    assert re.search(".*?".join(order), text, re.DOTALL)


def compile_for(architecture, scheme, tokens, rotate=False):
    problem = Problem(
        architecture,
        Operation.named(scheme, rotate),
        tokens,
        4096,
        4096,
        bias_dtype=torch.bfloat16,
    )
    by_role = steps.steps_of(problem, backend.plan(problem))
    kernels = {role: compiler.compile_kernel(step.kernel) for role, step in by_role.items()}
    for kernel in kernels.values():
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES[architecture]
    return kernels["gemm"]


@pytest.mark.parametrize("tokens", [16, 4096])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_gfx942_decodes_to_bfloat16_without_spills(scheme, tokens):
    gemm = compile_for(MI300X, scheme, tokens)
    assert "v_mfma_f32_16x16x16_bf16" in gemm.asm["amdgcn"]
    binary = backend.Binary(gemm.name, gemm.kernel, 64 * gemm.metadata.num_warps, 1)
    assert resources_of(binary, "gfx942").spills == 0


@pytest.mark.parametrize(
    "architecture",
    [harness.slow_if(each != harness.B200, each) for each in SHARED_MEMORY_BYTES],
    ids=lambda each: each.name,
)
@pytest.mark.parametrize("routing", [None, Routing(8, 2)], ids=["dense", "experts"])
def test_the_largest_gated_tiles_compile_and_fit_on_other_gpus(architecture, routing):
    operation = Operation(W4A4, activation=ACTIVATIONS["silu"])
    problem = Problem(architecture, operation, 4096, 4096, 4096, routing=routing)
    kernel, _ = steps.steps_of(problem, backend.plan(problem))["up" if routing else "gemm"]
    assert compiler.compile_kernel(kernel).metadata.shared <= SHARED_MEMORY_BYTES[architecture]


def test_a_rotated_tile_fits_the_smallest_shared_memory_of_nvidia():
    compile_for(Architecture("sm_86", 84), "w4a16", 4096, rotate=True)


@pytest.mark.parametrize(
    ("name", "scheme", "tokens", "instruction"),
    [
        ("sm_100", "w4a4", 16, r"mma.*(bf16|kind::f16)"),
        ("sm_100", "w4a4", 4096, r"tcgen05\.mma.*mxf4"),
        ("sm_100", "w4a16", 4096, r"mma.*(bf16|kind::f16)"),
        ("sm_120", "w4a4", 4096, r"mma\.sync.*e2m1"),
        ("sm_86", "w4a16", 4096, r"mma\.sync.*bf16"),
        ("gfx1201", "w4a4", 16, r"v_wmma_f32_16x16x16_bf16"),
    ],
)
def test_other_gpus_get_matrix_instructions(name, scheme, tokens, instruction):
    (architecture,) = (known for known in SHARED_MEMORY_BYTES if known.name == name)
    gemm = compile_for(architecture, scheme, tokens)
    assert re.search(instruction, gemm.asm["amdgcn" if architecture.is_amd else "ptx"])
