"""Prepare kernels before the calls that need them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from mxfp4_linear.kernels.cuda.plans import CudaPlan
from mxfp4_linear.kernels.cuda.programs import compile_in_parallel, programs_for
from mxfp4_linear.kernels.dispatch import autotune, execute, planning
from mxfp4_linear.kernels.problem import TOKEN_BUCKETS, Plan, Routing, token_bucket
from mxfp4_linear.operation import Operation
from mxfp4_linear.weights.packed import PackedWeight
from mxfp4_linear.weights.packed_experts import PackedExperts


class CallSettings(NamedTuple):
    """All that selects a kernel but the token count. With a gate, the weight and bias are up's."""

    dtype: torch.dtype  # of the input
    weight: PackedWeight
    bias: torch.Tensor | None
    operation: Operation
    routing: Routing | None = None

    @classmethod
    def of_experts(
        cls, dtype: torch.dtype, weights: PackedExperts, operation: Operation, routing: Routing
    ) -> "CallSettings":
        return cls(dtype, weights.leader, weights.up_bias, operation, routing)


def prepare_all(layers: Iterable[CallSettings], max_tokens: int) -> list[Plan]:
    """Return the plans that calls of up to `max_tokens` will use.

    On a card that the rules were not measured on, this first times the backends.
    """
    buckets = [bucket for bucket in TOKEN_BUCKETS if bucket <= token_bucket(max_tokens)]
    kinds = (CallSettings(*each) for each in layers)
    calls = [
        (bucket, dtype, weight, bias, operation.with_scale(weight.input_scale), routing)
        for dtype, weight, bias, operation, routing in kinds
        if routing or execute.can_fuse(operation)
        for bucket in buckets
    ]
    problems = dict.fromkeys(execute.problem_for(*call) for call in calls)
    # NVRTC, unlike Triton, lets other threads run, so its kernels go into the cache together.
    # An engine asks for every layer, and naming a shape's kernels is slow.
    compile_in_parallel(
        program
        for problem in problems.keys() - execute.prepared_problems
        if isinstance(plan := planning.plan_for(problem), CudaPlan)
        for program in programs_for(problem, plan)
    )
    for device in dict.fromkeys(call[2].codes.device for call in calls):
        own = [call for call in calls if call[2].codes.device == device]
        with execute.current(device):
            autotune.tune_new((execute.problem_for(*call) for call in own), device)
    for call in calls:
        execute.launcher_for(*call)
    return [planning.plan_for(problem) for problem in problems]  # the guard may have changed them
