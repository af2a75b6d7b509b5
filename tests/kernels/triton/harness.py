"""Plans, shapes and data that the emulator's tests and the GPU's share."""

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import triton

from mxfp4_linear.format import quantize
from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Problem, token_bucket
from mxfp4_linear.kernels.triton.plans import TritonPlan
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, W4A4, Operation
from mxfp4_linear.weights.layout import pad_to_multiples, preshuffle_scales
from mxfp4_linear.weights.packed import PackedWeight
from tests import oracle

B200 = Architecture("sm_100", 148)
BENCHMARK_SHAPES = [
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]
CONTEST_SHAPES = [
    *BENCHMARK_SHAPES,
    (8, 2112, 7168),
    (16, 3072, 1536),
    (64, 3072, 1536),
    (256, 2880, 512),
]
SIZES = [32, 96, 256, 512, 576, 704, 1024, 1536, 1856, 2048, 2304, 2880, 4096, 5376, 7168, 8448]
SIZES += [14336, 16384, 28672, 53248, 65792, 128256]


class Variant(NamedTuple):
    """What makes one kernel's code differ from another's, apart from sizes and types."""

    scheme: str
    plan: TritonPlan
    one_tile_row: bool = False
    gated: bool = False

    @classmethod
    def of(cls, problem, plan):
        fewest_splits = replace(plan, splits=min(plan.splits, 2))
        operation, one_tile_row = problem.operation, problem.tokens <= plan.block_m
        return cls(operation.scheme.name, fewest_splits, one_tile_row, operation.gated)

    def __str__(self):
        plan = self.plan
        words = [self.scheme, plan.operands, "staged" if plan.staged else "fused"]
        words += [f"{plan.block_m}x{plan.block_n}x{plan.block_k}", plan.reduction]
        return "-".join(
            [*words, "one_row" if self.one_tile_row else "rows"] + ["gated"] * self.gated
        )

    def ragged_shape(self):
        """A small M, N and K, none of which is whole tiles, and whose last split is short."""
        plan = self.plan
        steps = 2 * plan.splits - 1 if plan.splits > 1 else 512 // plan.block_k + 2
        tokens = plan.block_m - 1 if self.one_tile_row else plan.block_m + 3
        return tokens, plan.block_n + 13, steps * plan.block_k - 96


def every_problem(architecture, gated=False):
    """Above 256 tokens, buckets differ only in their counts of tiles, as sizes do."""
    buckets = [tokens for tokens in TOKEN_BUCKETS if tokens <= 256 or tokens.bit_count() == 1]
    activation = ACTIVATIONS["silu"] if gated else None
    for scheme, tokens, n, k in itertools.product(SCHEMES.values(), buckets, SIZES, SIZES):
        operation = Operation(scheme, activation=activation)
        yield Problem(architecture, operation, tokens, n, k)
        if scheme.scales_tokens and tokens == 16:
            yield Problem(architecture, operation._replace(static_scale=True), tokens, n, k)
            yield Problem(architecture, operation._replace(norm=True), tokens, n, k)


@functools.cache
def dispatched_variants(architecture, gated=False):
    problems = every_problem(architecture, gated)
    return sorted({Variant.of(problem, backend.plan(problem)) for problem in problems}, key=str)


def make_variant(scheme, operands, staged, tile, reduction="none", splits=3):
    splits = 1 if reduction == "none" else splits
    return Variant(scheme, TritonPlan(operands, staged, *tile, 4, 2, splits, reduction))


FUSED = make_variant("w4a4", "fp4", False, (16, 64, 256))
STAGED = make_variant("w4a4", "fp4", True, (32, 64, 256))
WEIGHT_ONLY = make_variant("w4a16", "float", False, (16, 64, 256))
FP8_FUSED = make_variant("w4a8", "fp8", False, (16, 64, 256))
FP8_STAGED = make_variant("w4a8", "fp8", True, (32, 64, 256))
FP8_AS_FLOAT = make_variant("w4a8", "float", True, (16, 64, 256))
ONE_OF_EACH_METHOD = [FUSED, STAGED, WEIGHT_ONLY]


def run(architecture, variant, x, packed, scales, bias=None, rotate=False, input_scale=None):
    """Run one plan, whatever dispatch would choose, and hold its output to the oracle."""
    weight = PackedWeight.from_plain(packed.to(x.device), scales.to(x.device), input_scale)
    bias_dtype = None if bias is None else bias.dtype
    plan = replace(variant.plan, stages=2) if rotate else variant.plan  # as dispatch does
    sizes = token_bucket(len(x)), weight.n, weight.k
    operation = Operation.named(variant.scheme, rotate).with_scale(input_scale)
    problem = Problem(architecture, operation, *sizes, x.dtype, bias_dtype)
    y = backend.prepare(problem, plan, x.device)(x, weight, bias)
    oracle.assert_matches(
        y, x, packed, scales, bias, variant.scheme, rotate, static_scale=input_scale
    )
    return y


def check_variant(architecture, variant, device, dtype, bias_dtype=None, rotate=False):
    m, n, k = variant.ragged_shape()
    bias = None
    if bias_dtype is not None:  # a slice, so that it is not aligned
        bias = oracle.random_input(1, 32 * n, bias_dtype, device=device)[0, 1 : n + 1]
    for make_data in (special_tokens, extreme_scales):
        x, packed, scales = make_data(m, n, k, dtype)
        run(architecture, variant, x.to(device), packed, scales, bias, rotate)


def check_static_scale(architecture, variant, device, dtype, rotate=False):
    """The scale is so small that some inputs saturate."""
    x, packed, scales = special_tokens(*variant.ragged_shape(), dtype)
    run(architecture, variant, x.to(device), packed, scales, None, rotate, torch.tensor([0.013]))


def check_rounding_to_float8(architecture, variant, device, dtype):
    """An identity matrix hands back what every finite value of the type was rounded to."""
    x = torch.cat([_finite_values(dtype).view(-1, 256), _float8_ties(dtype)])
    packed, scales = quantize(torch.eye(256))
    y = run(architecture, variant, x.to(device), packed, scales)
    assert (y.cpu() != x).any()


def _float8_ties(dtype):
    """Tokens whose largest value is 448, with every E4M3 value, every tie and its neighbours."""
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).to(dtype)
    ties = torch.cat([(grid[1:] + grid[:-1]) / 2, grid[-1:]])
    neighbours = [(ties.view(torch.int16) + step).view(dtype).clamp(max=448) for step in (-1, 1)]
    rows = torch.nn.functional.pad(torch.stack([grid, ties, *neighbours]), (0, 1), value=448)
    return torch.cat([rows, -rows], dim=1)


def special_tokens(m, n, k, dtype):
    """Ordinary data, with a NaN, an Inf, a token of zeros, and zero blocks of any scale."""
    x = oracle.random_input(m, k, dtype)
    x[1, k - 1], x[2, 5], x[3], x[4, 32:64] = torch.nan, -torch.inf, 0, 0
    packed, scales = oracle.random_weight(n, k)
    packed[::3, 16:32] = 0
    scales[::3, 1] = torch.arange(len(scales[::3])) % 2 * 254
    return x, packed, scales


def extreme_scales(m, n, k, dtype):
    """Weights at both ends of the scales, with inputs that make every block count in the sum."""
    ends = [0, 1, 2, 3, 127, 251, 252, 253, 254] if dtype == torch.bfloat16 else [112, 127, 141]
    scale_of_block = torch.tensor(ends).repeat(k)[: k // 32]
    packed, _ = oracle.random_weight(n, k)
    sizes = oracle.powers_of_two((123 - scale_of_block).clamp(max=120)).repeat_interleave(32)
    x = (oracle.random_input(m, k, torch.float64) * sizes).to(dtype)
    return x, packed, scale_of_block.repeat(n, 1).to(torch.uint8)


def check_every_scale_and_code(architecture, variant, device, dtype):
    """Row i has scale byte i, so no row spreads. A token picks one code, at one of four sizes."""
    codes = torch.arange(16, dtype=torch.uint8).view(8, 2)
    packed = (codes[:, 0] + 16 * codes[:, 1]).repeat(255, 32)
    scales = torch.arange(255, dtype=torch.uint8)[:, None].repeat(1, 16)
    exponents = (-127, -20, 0, 127) if dtype == torch.bfloat16 else (-24, -10, 0, 15)
    x = torch.cat([torch.eye(16, 512, dtype=torch.float64) * 2.0**power for power in exponents])
    run(architecture, variant, x.to(device, dtype), packed, scales)


def check_quantize_kernel(architecture, x, rotate=False):
    """Its bytes are the reference quantizer's in aiter's layout, with zeros as padding."""
    problem = Problem(architecture, Operation(W4A4), token_bucket(len(x)), 32, x.shape[1], x.dtype)
    codes, scales = backend.prepare_quantize(
        replace(problem, operation=Operation(W4A4, rotate)), x.device
    )(x)
    expected_codes, expected_scales = quantize(x, rotate=rotate)
    assert torch.equal(codes, pad_to_multiples(expected_codes, 1, 128))
    assert torch.equal(scales, preshuffle_scales(expected_scales))


def every_value(dtype):
    """Every finite value among its neighbours, and then beside one up to 16 times as large."""
    values = _finite_values(dtype)
    per_binade = 256 if dtype == torch.bfloat16 else 2048
    blocks = [values.view(-1, 32)]
    for binades in (1, 2, 3, 4):
        padded = torch.nn.functional.pad(values, (0, -len(values) % 31)).view(-1, 31)
        larger = (torch.arange(len(padded)) * 31 + binades * per_binade).clamp(max=len(values) - 1)
        blocks.append(torch.cat([padded, values[larger, None]], dim=1))
    flat = torch.cat(blocks).flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % 2048)).view(-1, 2048)


def _finite_values(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()]
    return values[values.abs().argsort(stable=True)]


def slow_if(condition, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] * condition)


def assert_no_spills(device):
    """These tests force their plans, whose tiles were sized on Triton 3.6.

    A later one may spill in some, which dispatch then does not build: see test_machine_code.py.
    """
    if not triton.__version__.startswith("3.6."):
        return
    for launch in device.launches:
        metadata = launch.code.metadata
        assert metadata[".vgpr_spill_count"] == metadata[".sgpr_spill_count"] == 0, launch.code.name


def options_for(index):
    """Deal the input types, bias types and rotation out among a list of variants."""
    return {
        "dtype": torch.float16 if index % 3 == 2 else torch.bfloat16,
        "bias_dtype": (None, torch.bfloat16, torch.float32, torch.float16)[index % 4],
        "rotate": index % 5 == 3,
    }
