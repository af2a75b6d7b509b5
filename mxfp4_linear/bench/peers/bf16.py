"""The bf16 layers that ours replace: torch's own GEMMs."""

from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F

from mxfp4_linear.bench.workloads import Call, Choices, Layer, Plain, kept
from mxfp4_linear.format import dequantize


def layers(weight: Plain, tokens: int, copies: int) -> list[Layer]:
    return [partial(F.linear, weight=each) for each in _copies(weight, copies)]


def experts(
    x: torch.Tensor, gate_up: Plain, down: Plain, routings: list[Choices], copies: int
) -> list[Call]:
    from mxfp4_linear.bench.peers.between import experts_call

    def bind(stacks: tuple[torch.Tensor, ...], routing: Choices) -> Call:
        ends = routing.experts.flatten().bincount(minlength=len(down.packed)).cumsum(0).int()
        first, second = (partial(F.grouped_mm, mat_b=stack.mT, offs=ends) for stack in stacks)
        return experts_call(first, second, x, routing)

    blocks = zip(_copies(gate_up, copies), _copies(down, copies), strict=True)
    return list(map(bind, cycle(blocks), routings))


@kept
def _copies(weight: Plain, copies: int) -> list[torch.Tensor]:
    values = dequantize(*weight, torch.bfloat16)
    return [values, *(values.clone() for _ in range(copies - 1))]
