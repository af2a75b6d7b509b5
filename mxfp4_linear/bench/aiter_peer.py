"""aiter as a peer: its own HIP quantizer, and the kernels that its tuning tables name."""

import importlib
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F

from mxfp4_linear.bench.workloads import Call, Choices, Plain
from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.weights.layout import pad_to_multiples, preshuffle_scales, preshuffle_weight
from mxfp4_linear.weights.packed import K_MULTIPLE, PackedWeight

# That quantizer rounds scales up where w4a4 rounds them to even, so some blocks get another scale.
TOLERANCE = 0.2


def build(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int) -> list[Call]:
    """Return a call for each copy of the weight. The padding that aiter needs is not timed."""
    aiter = importlib.import_module("aiter")
    weight = PackedWeight.from_plain(packed, scales)
    padded_x = pad_to_multiples(x, 1, K_MULTIPLE)

    def call(codes: torch.Tensor, weight_scales: torch.Tensor) -> torch.Tensor:
        x_codes, x_scales = aiter.per_1x32_f4_quant_hip(padded_x, shuffle=True)
        y: torch.Tensor = aiter.gemm_a4w4(
            A=x_codes, B=codes, A_scale=x_scales, B_scale=weight_scales, bpreshuffle=True
        )
        return y[:, : weight.n]

    return [
        partial(
            call,
            weight.codes.clone().view(torch.float4_e2m1fn_x2),
            weight.scales.clone().view(torch.float8_e8m0fnu),
        )
        for _ in range(copies)
    ]


def experts(
    x: torch.Tensor, gate_up: Plain, down: Plain, routings: list[Choices], copies: int
) -> list[Call]:
    """`fused_moe`, sorting included, with H and I padded to 256 as vLLM pads them."""
    aiter = importlib.import_module("aiter")
    fused_moe = importlib.import_module("aiter.fused_moe").fused_moe
    padded_x = pad_to_multiples(x, 1, K_MULTIPLE)

    def call(block: tuple[torch.Tensor, ...], routing: Choices) -> torch.Tensor:
        first, first_scales, second, second_scales = block
        y: torch.Tensor = fused_moe(
            hidden_states=padded_x,
            w1=first,
            w2=second,
            topk_weight=routing.weights,
            topk_ids=routing.experts,
            quant_type=aiter.QuantType.per_1x32,
            w1_scale=first_scales,
            w2_scale=second_scales,
        )
        return y[:, : x.shape[1]]

    halves = Plain(*(each.unflatten(1, (2, -1)) for each in gate_up))
    blocks = cycle([(*_shuffled(halves), *_shuffled(down)) for _ in range(copies)])
    return [partial(call, next(blocks), Choices(ids.int(), weights)) for ids, weights in routings]


def _shuffled(stack: Plain) -> tuple[torch.Tensor, torch.Tensor]:
    count, (n, half_k) = len(stack.packed), stack.packed.shape[-2:]
    more_n, more_k = -n % K_MULTIPLE, -2 * half_k % K_MULTIPLE
    packed = F.pad(stack.packed, (0, more_k // 2, 0, more_n)).flatten(0, -2)
    scales = F.pad(stack.scales, (0, more_k // BLOCK_SIZE, 0, more_n)).flatten(0, -2)
    codes = preshuffle_weight(packed).unflatten(0, (count, -1)).view(torch.float4_e2m1fn_x2)
    vars(codes)["is_shuffled"] = True
    return codes, preshuffle_scales(scales).unflatten(0, (count, -1)).view(torch.float8_e8m0fnu)
