"""Fused calls and blocks of experts under a given plan, for the emulator's tests and the GPU's."""

import functools
import itertools
from typing import NamedTuple

import torch

from mxfp4_linear.kernels import triton as backend
from mxfp4_linear.kernels.problem import Fused, Problem, Routing, token_bucket
from mxfp4_linear.kernels.triton.grouped_plans import GroupedPlan
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES, Activation, Operation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts
from tests import oracle, oracle_fused

EVERY_ACTIVATION = [*ACTIVATIONS.values(), Activation("situ", limit=2.5, alpha=1.5, offset=0.5)]
GATED = [activation for activation in EVERY_ACTIVATION if activation.gated]


def check_fused(architecture, plan, operation, shape, device, dtype, bias_dtype=None, edit=None):
    """With `plan` None, the rule chooses. `edit(x, up, gate)` may change the data in place."""
    m, n, k = shape
    x = oracle.random_input(m, k, dtype)
    x[m // 2, k - 1] = torch.nan if m > 1 else 1
    up, gate = (
        oracle_fused.random_projection(n, k, seed, bias_dtype, operation.static_scale)
        for seed in range(2)
    )
    if edit:
        edit(x, up, gate)
    x, up, gate = x.to(device), up.to(device), gate.to(device) if operation.gated else None
    norm_weight = oracle.random_input(1, k, dtype, 2, device)[0] if operation.norm else None
    residual = oracle.random_input(m, k, dtype, 3, device) if operation.residual else None
    norm = norm_weight, 0.25, residual, None if residual is None else torch.empty_like(x)
    fused = Fused(gate and PackedWeight.from_plain(*gate[:2]), gate and gate.bias, *norm)
    problem = Problem(architecture, operation, token_bucket(m), n, k, dtype, bias_dtype)
    launch = backend.prepare(problem, plan or backend.plan(problem), x.device)
    y = launch(x, PackedWeight.from_plain(*up[:2], up.input_scale), up.bias, fused)
    oracle_fused.assert_fused_matches(
        y, x, up, operation.scheme.name, operation.activation, gate, *norm, operation.rotate
    )


class GroupedVariant(NamedTuple):
    scheme: str
    plan: GroupedPlan

    def __str__(self):
        plan = self.plan
        tile = f"{plan.block_m}x{plan.block_n}x{plan.block_k}"
        return f"{self.scheme}-{tile}-{'sorted' if plan.sorts else 'unsorted'}"


@functools.cache
def grouped_variants(architecture):
    """All that the rule or `tune` can choose, since a small problem accepts them all."""
    problems = (
        Problem(architecture, Operation(scheme), 16, 64, 64, routing=Routing(8, 2))
        for scheme in SCHEMES.values()
    )
    return [
        GroupedVariant(problem.operation.scheme.name, plan)
        for problem in problems
        for plan in backend.candidates(problem)
    ]


class Block:
    """Random experts, whose sizes fill no tile."""

    def __init__(self, operation, device, count=5, hidden=352, inner=288, bias_dtype=None):
        self.operation, self.bias_dtype, self.sizes = operation, bias_dtype, (inner, hidden)
        gate, self.up, self.down = (
            oracle_fused.random_stack(count, n, k, seed, bias_dtype, operation.static_scale).to(
                device
            )
            for seed, (n, k) in enumerate([self.sizes, self.sizes, (hidden, inner)])
        )
        self.gate = gate if operation.gated else None

    def packed(self):
        stacks = self.gate, self.up, self.down
        return PackedExperts(
            *(
                w and PackedWeight.from_plain_stack(w.packed, w.scales, w.input_scale)
                for w in stacks
            ),
            *(stack and stack.bias for stack in stacks),
        )

    def launcher(self, architecture, plan, x, index, weights):
        routing = Routing(len(self.up.packed), index.shape[1], index.dtype, weights.dtype)
        sizes = token_bucket(len(x)), *self.sizes
        problem = Problem(
            architecture, self.operation, *sizes, x.dtype, self.bias_dtype, routing=routing
        )
        return backend.prepare(problem, plan or backend.plan(problem), x.device)

    def check(self, architecture, plan, x, index, weights):
        y = self.launcher(architecture, plan, x, index, weights)(x, self.packed(), index, weights)
        self.assert_matches(y, x, index, weights)
        return y

    def assert_matches(self, y, x, index, weights):
        stacks, each = (self.gate, self.up, self.down), self.operation
        function = each.scheme.name, each.activation, each.weighs_input, each.rotate
        oracle_fused.assert_experts_match(y, x, *stacks, index, weights, *function)


def awkward_routing(tokens, index_dtype=torch.int64, weight_dtype=torch.float32):
    """Of five experts, 1 has every token and 2 has none. Some ids repeat, and some name none."""
    generator = torch.Generator().manual_seed(tokens)
    index = torch.tensor([0, 3, 4])[torch.randint(3, (tokens, 3), generator=generator)]
    index[:, 1] = 1
    weights = 0.25 + torch.rand(tokens, 3, generator=generator)
    strays = [-1, 5, -(2**31), 2**32 + 1 if index_dtype == torch.int64 else 2**31 - 1]
    for token, stray in zip(range(0, tokens, 2), itertools.cycle(strays)):
        index[token, token % 4], weights[token, token % 4] = stray, torch.nan
    index[3] = -1
    return index.to(index_dtype), weights.to(weight_dtype)


def check_grouped_variant(architecture, variant, device, number):
    """`number` deals out the options. One expert needs two tiles."""
    scheme = SCHEMES[variant.scheme]
    operation = Operation(
        scheme,
        rotate=number % 5 == 3,
        static_scale=scheme.scales_tokens and number % 2 == 0,
        activation=GATED[number % len(GATED)],
        weighs_input=number % 3 == 1,
    )
    dtype = torch.float16 if number % 7 in (2, 5) else torch.bfloat16
    block = Block(operation, device, bias_dtype=(dtype, None, torch.float32)[number // 2 % 3])
    tokens = variant.plan.block_m + 3
    x = oracle.random_input(tokens, 352, dtype)
    x[1, 351], x[3, 0] = torch.inf, torch.nan
    types = (torch.int32, dtype) if number // 3 % 2 else ()
    routed = (tensor.to(device) for tensor in awkward_routing(tokens, *types))
    block.check(architecture, variant.plan, x.to(device), *routed)
