"""What the main loops of dispatch's own choices issue. Run this file to print the table of docs."""

import itertools

import pytest
import torch

from mxfp4_linear.kernels import hip
from mxfp4_linear.kernels.dispatch.choose import choose_plan
from mxfp4_linear.kernels.hardware import MI300X, MI355X
from mxfp4_linear.kernels.hip import experts
from mxfp4_linear.kernels.isa import loops
from mxfp4_linear.kernels.problem import Problem, Routing
from mxfp4_linear.kernels.runtime.binary import spills_of
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, Operation
from tests.emulator import CodeObject, emulate
from tests.emulator.toolchain import compile_hip
from tests.kernels.hip.support import loops_over_lanes, sample

# Other instructions for each MFMA, by the tokens of a dense layer, or of each expert.
LIMITS = {
    4096: {"w4a4": 1.0, "w4a8": 1.6, "w4a16": 1.6},
    256: {"w4a4": 3.3, "w4a8": 4.0, "w4a16": 3.3},
    512: dict.fromkeys(SCHEMES, 3.0),
}
LAYERS = [(8192, 8192), (6144, 4096), (5120, 2880), (2112, 7168), (4096, 14336), (1024, 4096)]
# Experts, top k, H and I.
DEEPSEEK_TP8, DEEPSEEK, GPT_OSS = (257, 9, 7168, 256), (256, 8, 7168, 2048), (128, 4, 2880, 2880)
BLOCKS = [(32, 8, 7168, 2048), (8, 2, 4096, 14336), DEEPSEEK_TP8, GPT_OSS]


def dense(scheme, tokens, layer, card=MI355X, dtype=torch.bfloat16):
    return Problem(card, Operation(SCHEMES[scheme]), tokens, *layer, dtype)


def routed(scheme, tokens, block, card=MI355X):
    count, top_k, hidden, inner = block
    operation = Operation(SCHEMES[scheme], activation=ACTIVATIONS["silu"])
    return Problem(card, operation, tokens, inner, hidden, routing=Routing(count, top_k))


def busy_experts(scheme, block):
    """With 512 tokens for each."""
    return routed(scheme, min(512 * block[0] // block[1], 8192), block)


def plan_for(problem):
    plan = choose_plan(problem, usable=["hip", "triton"])
    assert plan.backend == "hip"
    return plan


def loops_of(problem):
    """Each GEMM's loop, and whether a short K has left it unrolled."""
    with emulate(problem.architecture):
        binaries = hip.binaries(problem, plan_for(problem))
    assert not any(map(spills_of, binaries))
    for binary in binaries:
        if binary.name in ("mxfp4_tiled", "mxfp4_linear"):
            code = CodeObject(binary.image)
            assert not loops_over_lanes(code)
            loop = code.main_loop
            yield loop or loops.unrolled_loop(code.lines), loop is None


def working_workgroups(problem):
    plan = plan_for(problem)
    parts = (
        zip(experts.projections(problem), plan.halves, strict=True)
        if problem.routing
        else [(problem, plan)]
    )
    return [part.tiles(projection) * part.splits for projection, part in parts]


def assert_lean(problem, limit):
    for loop, is_unrolled in loops_of(problem):
        assert loop.others_per_mfma <= limit
        assert loop.lds_write_bytes == 0
        assert is_unrolled or loop.loads_in_flight > 0


@pytest.mark.parametrize(
    "case", sample(35, itertools.product(LAYERS, (4096, 256), SCHEMES)), ids=str
)
def test_a_dense_loop_is_lean(case):
    layer, tokens, scheme = case
    assert_lean(dense(scheme, tokens, layer), LIMITS[tokens][scheme])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_the_loops_of_experts_are_lean(scheme, block):
    assert_lean(busy_experts(scheme, block), LIMITS[512][scheme])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_many_tokens_fill_three_quarters_of_the_card(scheme):
    layers = itertools.product((1024, 1280, 2880, 4096, 7168, 28672), (2048, 2880, 7168))
    problems = [dense(scheme, tokens, layer) for layer in layers for tokens in (256, 1024, 4096)]
    for problem in problems + [busy_experts(scheme, block) for block in BLOCKS]:
        assert min(working_workgroups(problem)) >= 192, problem


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "block", [DEEPSEEK_TP8, (256, 8, 7168, 256), DEEPSEEK, GPT_OSS, (32, 4, 2880, 384)], ids=str
)
def test_one_token_of_experts_takes_three_launches_that_fill_the_card(scheme, block):
    problem = routed(scheme, 1, block)
    assert list(hip.steps(problem, plan_for(problem))) == ["up", "down", "combine"]
    assert min(working_workgroups(problem)) >= 192


@pytest.mark.parametrize("index", ["lane", "0"])
def test_a_descriptor_in_vector_registers_is_noticed(index):
    image = compile_hip(f"""
        extern "C" __attribute__((global)) void planted(int* out, char** starts) {{
          const unsigned lane = __builtin_amdgcn_workitem_id_x();
          const auto buffer = __builtin_amdgcn_make_buffer_rsrc(starts[{index}], 0, 4096, 0x20000);
          out[lane] = __builtin_amdgcn_raw_buffer_load_b32(buffer, 4 * lane, 0, 0);
        }}""")
    assert loops_over_lanes(CodeObject(image)) == (index == "lane")


def valu_a_weight(loop):
    tile = 16 if any("16x16" in opcode for opcode in loop.opcodes) else 32
    return loop.valu * 64 / (loop.products / tile)


@pytest.mark.parametrize(
    "problem",
    sample(
        24,
        [
            *(
                dense(scheme, tokens, layer, MI300X)
                for scheme in SCHEMES
                for tokens in (1, 32)
                for layer in [(28672, 4096), (4096, 4096), (5120, 2880)]
            ),
            *(
                routed(scheme, 1, block, MI300X)
                for scheme in SCHEMES
                for block in (DEEPSEEK_TP8, GPT_OSS)
            ),
        ],
    ),
    ids=lambda each: f"{each.operation.scheme}-{each.tokens}x{each.n}x{each.k}",
)
def test_gfx942_decodes_a_weight_in_two_vector_instructions(problem):
    for loop, _ in loops_of(problem):
        assert valu_a_weight(loop) <= 2


def print_table():
    cases = {
        "4096 tokens": lambda scheme: dense(scheme, 4096, LAYERS[0]),
        "256 tokens": lambda scheme: dense(scheme, 256, LAYERS[0]),
        "experts": lambda scheme: busy_experts(scheme, BLOCKS[0]),
    }
    for (name, problem_of), scheme in itertools.product(cases.items(), SCHEMES):
        plan = plan_for(problem := problem_of(scheme))
        loop, _ = next(loops_of(problem))
        tile = f"{plan.tokens} x {plan.rows * (1 + problem.operation.gated)}"
        counts = [f"{each / loop.mfmas:.2f}" for each in (loop.others, loop.valu, loop.lds)]
        moved = [f"{each / loop.mfmas:.0f}" for each in (loop.global_bytes, loop.lds_read_bytes)]
        print("", f"`{scheme}`, {name}", tile, *counts, *moved, loop.loads_in_flight, "", sep=" | ")


if __name__ == "__main__":
    print_table()
