"""The benchmark set."""

from typing import NamedTuple, Self

from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import check_width


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    @classmethod
    def parse(cls, text: str) -> Self:
        with naming(f"shape {text!r}"):
            parts = text.lower().split("x")
            if len(parts) != 3 or not all(part.isdecimal() and int(part) for part in parts):
                raise MXFP4Error("write three positive numbers as MxNxK, such as 16x4096x4096")
            shape = cls(*map(int, parts))
            check_width(shape.k)
        return shape

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


# GPU MODE's amd-mxfp4-mm contest.
CONTEST = (
    Shape(4, 2880, 512),
    Shape(16, 2112, 7168),
    Shape(32, 4096, 512),
    Shape(32, 2880, 512),
    Shape(64, 7168, 2048),
    Shape(256, 3072, 1536),
)
LLAMA_3_8B = tuple(
    Shape(m, n, k)
    for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
    for m in (1, 16, 64, 256, 1024, 4096)
)
