"""A kernel that only reads its input: what memory alone costs one launch."""

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from mxfp4_linear.bench.workloads import Block, Call, Choices, Plain, kept

_WORDS_PER_PROGRAM = 4096


@triton.jit
def _read_kernel(words: tl.tensor, checksums: tl.tensor, count: int, WORDS: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    tl.store(checksums + tl.program_id(0), tl.sum(tl.load(words + offsets, offsets < count, 0)))


def _read(words: torch.Tensor) -> torch.Tensor:
    checksums = words.new_empty(triton.cdiv(len(words), _WORDS_PER_PROGRAM))
    _read_kernel[(len(checksums),)](words, checksums, len(words), _WORDS_PER_PROGRAM)
    return checksums


def layer(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, copies: int) -> list[Call]:
    return [partial(_read, words) for words in _words((Plain(packed, scales),), copies)]


def step(
    x: torch.Tensor, residual: torch.Tensor, norm_weight: torch.Tensor, block: Block, copies: int
) -> list[Call]:
    return [partial(_read, words) for words in _words(block, copies)]


def experts(
    x: torch.Tensor, gate_up: Plain, down: Plain, routings: list[Choices], copies: int
) -> list[Call]:
    """Each call reads as many bytes as its experts hold, from where the last one stopped."""
    words = torch.cat(_words((gate_up, down), copies))
    of_one_expert = len(words) // (copies * len(down.packed)) // 16 * 16  # keeps loads wide
    calls: list[Call] = []
    start = 0
    for routing in routings:
        count = of_one_expert * len(routing.experts.unique())
        start = start if start + count <= len(words) else 0
        calls.append(partial(_read, words[start : start + count]))
        start += count
    return calls


@kept
def _words(weights: tuple[Plain, ...], copies: int) -> list[torch.Tensor]:
    every_byte = torch.cat([tensor.flatten() for weight in weights for tensor in weight])
    words = F.pad(every_byte, (0, -len(every_byte) % 64)).view(torch.int32)
    return [words.clone() for _ in range(copies)]
