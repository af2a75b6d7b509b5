"""A random block of experts, with the tensors that the oracle needs."""

from dataclasses import dataclass

import torch

from mxfp4_linear import Activation, MXFP4Experts
from mxfp4_linear.operation import ACTIVATIONS, SCHEMES
from tests import oracle, oracle_fused
from tests.oracle_fused import random_routing, random_stack


@dataclass
class Case:
    scheme: str = "w4a16"
    count: int = 5
    hidden: int = 160
    inner: int = 96
    top_k: int = 2
    activation: Activation = ACTIVATIONS["silu"]
    bias: bool = True
    static: bool = False
    rotate: bool = False
    weighs_input: bool = False
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"
    seed: int = 0

    def __post_init__(self):
        self.static &= SCHEMES[self.scheme].scales_tokens
        sizes = [(self.inner, self.hidden)] * 2 + [(self.hidden, self.inner)]
        gate, self.up, self.down = (
            random_stack(self.count, n, k, seed, self.dtype if self.bias else None, self.static)
            for seed, (n, k) in enumerate(sizes, 3 * self.seed)
        )
        self.gate = gate if self.activation.gated else None
        parts = zip(*(each[:3] for each in (self.gate, self.up) if each), strict=True)
        packed, scales, bias = (None if each[0] is None else torch.cat(each, 1) for each in parts)
        self.tensors = (packed, scales, *self.down[:2], bias, self.down.bias)
        self.module = MXFP4Experts.from_packed(
            *(*self.tensors, self.scheme, self.activation),
            gate_up_input_scale=self.up.input_scale,
            down_input_scale=self.down.input_scale,
            rotate=self.rotate,
            weighs_input=self.weighs_input,
            dtype=self.dtype,
            name="mlp.experts",
        ).to(self.device)

    def inputs(self, tokens, seed=0):
        x = oracle.random_input(tokens, self.hidden, self.dtype, seed)
        routing = random_routing(tokens, self.count, self.top_k, seed)
        return [each.to(self.device) for each in (x, *routing)]

    def check(self, x, index, factors, y=None):
        y = self.module(x, index, factors) if y is None else y
        plan = self.module.plan(max(len(x), 1), top_k=self.top_k)
        oracle_fused.assert_experts_match(
            *(y, x, self.gate, self.up, self.down, index, factors, self.scheme, self.activation),
            *(self.weighs_input, self.rotate, oracle.sum_bits_of(plan, self.scheme)),
            oracle.product_of(plan, self.scheme),
        )
        return y
