"""Time our experts beside the aiter kernels that an engine would run in their place."""

import importlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F

from mxfp4_linear.bench import aiter_peer, ours
from mxfp4_linear.bench.contenders import AITER, Contender
from mxfp4_linear.bench.measure import ShapeResult, measure
from mxfp4_linear.bench.shapes import ExpertShape
from mxfp4_linear.bench.workloads import Call, Choices, Plain
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.kernels import aiter
from mxfp4_linear.kernels.dispatch import planning
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.operation import ACTIVATIONS, W4A4, W4A16, Operation
from mxfp4_linear.weights.layout import pad_to_multiples
from mxfp4_linear.weights.packed import K_MULTIPLE

OURS = "ours"
TOKENS = (1, 8, 64, 512, 4096)  # one owner serves decode and prefill


def has_aiter(problem: Problem) -> bool:
    return problem.architecture.name == "gfx950" and aiter.is_installed()


def peer_of(problem: Problem) -> Contender | None:
    """aiter's kernels for this very function, if `tune` knows how to call them."""
    build = {
        Operation(W4A4, activation=ACTIVATIONS["silu"]): aiter_peer.experts,
        Operation(W4A16, activation=ACTIVATIONS["gpt-oss"]): _gpt_oss_experts,
    }.get(problem.operation)
    if build is None or problem.dtype != torch.bfloat16:
        return None
    return Contender(AITER, ExpertShape, build, problem.operation, aiter_peer.TOLERANCE)


def timings(problem: Problem, peer: Contender, device: torch.device) -> Iterator[ShapeResult]:
    """Ours run the plans that are in force. The workload has no bias."""
    assert problem.routing
    for tokens in TOKENS:
        plan = planning.plan_for(replace(problem, tokens=tokens))
        sized = replace(problem, tokens=tokens, bias_dtype=None)
        build = partial(ours.launched_experts, planning.prepare(sized, device, plan))
        contender = Contender(OURS, ExpertShape, build, problem.operation)
        shape = ExpertShape(tokens, *problem.routing[:2], problem.k, problem.n)
        yield measure(shape, [contender, peer], device)


def _gpt_oss_experts(
    x: torch.Tensor, gate_up: Plain, down: Plain, routings: list[Choices], copies: int
) -> list[Call]:
    """`fused_moe` as vLLM calls it for gpt-oss: 16-bit inputs, and gate and up interleaved."""
    library = importlib.import_module("aiter")
    fused_moe = importlib.import_module("aiter.fused_moe").fused_moe
    padded_x, (hidden, half_inner) = pad_to_multiples(x, 1, K_MULTIPLE), down.packed.shape[1:]

    def call(block: tuple[torch.Tensor, ...], routing: Choices) -> torch.Tensor:
        y: torch.Tensor = fused_moe(
            hidden_states=padded_x,
            **dict(zip(("w1", "w1_scale", "w2", "w2_scale"), block, strict=True)),
            topk_weight=routing.weights,
            topk_ids=routing.experts,
            activation=library.ActivationType.Swiglu,
            quant_type=library.QuantType.per_1x32,
            hidden_pad=-hidden % K_MULTIPLE // 128 * 128,
            intermediate_pad=-2 * half_inner % K_MULTIPLE // 64 * 64 * 2,
            bias1=biases[0],
            bias2=biases[1],
            gate_mode="interleave",
        )
        return y[:, :hidden]

    halves = Plain(*(each.unflatten(1, (2, -1)) for each in gate_up))
    blocks = cycle([(*_interleaved(halves), *_interleaved(down)) for _ in range(copies)])
    # Zeros: without a bias, aiter cannot skip the padding.
    biases = [x.new_zeros(codes.shape[:2], dtype=torch.float32) for codes in next(blocks)[::2]]
    return [partial(call, next(blocks), Choices(ids.int(), weights)) for ids, weights in routings]


def _interleaved(stack: Plain) -> tuple[torch.Tensor, torch.Tensor]:
    shuffle = importlib.import_module("aiter.ops.shuffle")
    count, (n, half_k), is_gate_up = len(stack.packed), stack.packed.shape[-2:], stack[0].ndim == 4
    more_n, more_k = -n % K_MULTIPLE, -2 * half_k % K_MULTIPLE
    packed = F.pad(stack.packed, (0, more_k // 2, 0, more_n)).flatten(1, -2)
    scales = F.pad(stack.scales, (0, more_k // BLOCK_SIZE, 0, more_n)).flatten(0, -2)
    codes = shuffle.shuffle_weight_a16w4(packed.view(torch.float4_e2m1fn_x2), 16, is_gate_up)
    vars(codes)["is_shuffled"] = True
    return codes, shuffle.shuffle_scale_a16w4(scales, count, is_gate_up)
