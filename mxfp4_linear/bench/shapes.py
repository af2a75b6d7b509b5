"""What is timed: layers, decode steps and blocks of experts, and the named sets of them."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from mxfp4_linear.errors import MXFP4Error, naming
from mxfp4_linear.format import check_width

LARGEST_SIZE = 1 << 24


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    @classmethod
    def parse(cls, text: str) -> Self:
        with naming(f"shape {text!r}"):
            shape = cls(*parse_sizes(text, "MxNxK", "16x4096x4096"))
            check_width(shape.k)
        return shape

    @property
    def layers(self) -> list[tuple[int, int]]:
        return [(self.n, self.k)]

    @property
    def elements(self) -> int:
        return self.n * self.k + self.m * (self.n + self.k)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class StepShape(NamedTuple):
    """One decode step of a model like Llama, without its attention and its output head."""

    m: int
    model: str
    hidden: int
    inner: int
    qkv: int
    blocks: int

    @property
    def layers(self) -> list[tuple[int, int]]:
        """N and K of one block's layers, in order, joined as the engines join them."""
        hidden, inner = self.hidden, self.inner
        return [(self.qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]

    @property
    def elements(self) -> int:
        return sum(Shape(self.m, n, k).elements for n, k in self.layers)

    def __str__(self) -> str:
        return f"{self.m} x {self.model}"


class ExpertShape(NamedTuple):
    m: int
    experts: int
    top_k: int
    hidden: int
    inner: int
    uneven: bool = False  # half of the tokens choose the first expert

    @classmethod
    def parse(cls, text: str) -> Self:
        with naming(f"shape {text!r}"):
            m, experts, top_k, hidden, inner = parse_sizes(
                text, "MxEXPERTSxTOP_KxHIDDENxINNER", "16x32x4x2880x2880"
            )
            if top_k > experts:
                raise MXFP4Error(f"a token cannot choose {top_k} of {experts} experts")
            check_width(hidden)
            check_width(inner)
        return cls(m, experts, top_k, hidden, inner)

    @property
    def layers(self) -> list[tuple[int, int]]:
        return [(2 * self.inner, self.hidden), (self.hidden, self.inner)]

    @property
    def elements(self) -> int:
        rows = self.m * self.top_k * (3 * self.inner + self.hidden)
        return self.experts * (3 * self.hidden * self.inner + self.m) + rows

    def __str__(self) -> str:
        return "x".join(map(str, self[:5])) + ", uneven" * self.uneven


AnyShape = Shape | StepShape | ExpertShape


def parse_sizes(text: str, form: str, example: str) -> list[int]:
    parts = text.lower().split("x")
    if len(parts) != len(form.split("x")) or not all(re.fullmatch(r"0*[1-9]\d*", p) for p in parts):
        raise MXFP4Error(f"write positive numbers as {form}, such as {example}")
    if max(map(float, parts)) > LARGEST_SIZE:
        raise MXFP4Error(f"no size may be above {LARGEST_SIZE:,}")
    return [int(float(part)) for part in parts]


def at_tokens(shapes: Iterable[AnyShape], counts: Iterable[int]) -> tuple[AnyShape, ...]:
    counts = list(counts)
    return tuple(dict.fromkeys(shape._replace(m=m) for shape in shapes for m in counts))


def _layers(sizes: Iterable[tuple[int, int]], counts: tuple[int, ...]) -> tuple[Shape, ...]:
    return tuple(Shape(m, n, k) for n, k in sizes for m in counts)


_8B = StepShape(1, "Llama-3-8B", hidden=4096, inner=14336, qkv=6144, blocks=32)
_70B = StepShape(1, "Llama-3-70B", hidden=8192, inner=28672, qkv=10240, blocks=80)
_GPT_OSS_20B = ExpertShape(1, experts=32, top_k=4, hidden=2880, inner=2880)
_QWEN3_30B_A3B = ExpertShape(1, experts=128, top_k=8, hidden=2048, inner=768)
# N and K of layers in Qwen, Phi, Mistral, DeepSeek and smaller Llama models.
_OTHER_LAYERS = (
    *((896, 4864), (3072, 3072), (2560, 9728), (5120, 5120), (17920, 1536)),
    *((11008, 4096), (4096, 12288), (5120, 13824), (7168, 18432), (27648, 5120)),
)

# GPU MODE's amd-mxfp4-mm contest.
CONTEST = (
    Shape(4, 2880, 512),
    Shape(16, 2112, 7168),
    Shape(32, 4096, 512),
    Shape(32, 2880, 512),
    Shape(64, 7168, 2048),
    Shape(256, 3072, 1536),
)
LLAMA_3_8B = _layers(_8B.layers, (1, 16, 64, 256, 1024, 4096))
LLAMA_3_70B = _layers(_70B.layers, (1, 16, 64, 256, 2048))

SETS: dict[str, tuple[AnyShape, ...]] = {
    "contest": CONTEST,
    "llama-8b": LLAMA_3_8B,
    "llama-70b": LLAMA_3_70B,
    "step": at_tokens((_8B, _70B), (1, 16, 128)),
    "experts": at_tokens((_GPT_OSS_20B, _QWEN3_30B_A3B), (1, 4, 16, 128, 512, 2048)),
    "other": _layers(_OTHER_LAYERS, (3, 24, 100, 700)),
}
CPU_SETS = ("contest", "llama-8b")
DEFAULT_SETS = (*CPU_SETS, "llama-70b", "step", "experts")
