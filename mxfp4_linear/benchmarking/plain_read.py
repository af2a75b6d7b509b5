"""A kernel that only reads its input: what memory alone costs one launch."""

import torch
import triton
import triton.language as tl

_WORDS_PER_PROGRAM = 4096


@triton.jit
def _read_kernel(words: tl.tensor, checksums: tl.tensor, count: int, WORDS: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    tl.store(checksums + tl.program_id(0), tl.sum(tl.load(words + offsets, offsets < count, 0)))


def read(words: torch.Tensor) -> torch.Tensor:
    checksums = words.new_empty(triton.cdiv(len(words), _WORDS_PER_PROGRAM))
    _read_kernel[(len(checksums),)](words, checksums, len(words), _WORDS_PER_PROGRAM)
    return checksums
