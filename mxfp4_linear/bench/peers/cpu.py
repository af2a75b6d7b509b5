"""The peers of the `cpu` backend: torch's own INT4 kernel, and a plain read."""

from functools import partial

import torch

from mxfp4_linear.bench.workloads import Call, Plain, kept
from mxfp4_linear.format import BLOCK_SIZE, dequantize

# INT4 has other values, so the weights are rounded again, which changes a result by about 10%.
INT4_TOLERANCE = 0.2
INT4_BITS = 4 + 32 / BLOCK_SIZE


def int4(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int) -> list[Call]:
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return [
        partial(multiply, x, codes, BLOCK_SIZE, steps)
        for codes, steps in _int4_copies(Plain(packed, scales), copies)
    ]


def read(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int) -> list[Call]:
    return [words.sum for words in _words(Plain(packed, scales), copies)]


@kept
def _int4_copies(weight: Plain, copies: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The kernel computes `(code - 8) * step + zero` for each group of 32."""
    groups = dequantize(*weight).unflatten(1, (-1, BLOCK_SIZE))
    steps = (groups.abs().amax(2, keepdim=True) / 7).clamp(min=1e-30).bfloat16()
    codes = (groups / steps).round().clamp(-8, 7).add(8).flatten(1).int()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    terms = torch.cat([steps, torch.zeros_like(steps)], 2).transpose(0, 1).contiguous()
    return [(packed.clone(), terms.clone()) for _ in range(copies)]


@kept
def _words(weight: Plain, copies: int) -> list[torch.Tensor]:
    every_byte = torch.cat([tensor.flatten() for tensor in weight])
    words = every_byte[: len(every_byte) // 8 * 8].view(torch.int64)
    return [words.clone() for _ in range(copies)]
