"""What a call asks for, and what a backend must offer to answer it."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import Scheme
from mxfp4_linear.weights.packed import PackedWeight, ScaleSpread

# A bucket serves every token count above the previous bucket, and the last one has no upper end.
TOKEN_BUCKETS = (
    *(1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224),
    *range(256, 1024, 64),
    *(1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096, 8192),
)


@dataclass(frozen=True)
class Architecture:
    name: str  # "gfx950", "sm_90", or a device type such as "cpu"
    compute_units: int  # CUs on AMD, multiprocessors on NVIDIA

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, and 0 for other makers."""
        return int(self.name.removeprefix("sm_")) if self.is_nvidia else 0


CPU = Architecture("cpu", 1)
MI355X = Architecture("gfx950", 256)
MI300X = Architecture("gfx942", 304)
H100 = Architecture("sm_90", 132)


@dataclass(frozen=True)
class Problem:
    """Everything that a plan or a compiled kernel may depend on."""

    architecture: Architecture
    scheme: Scheme
    tokens: int  # one of TOKEN_BUCKETS
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16  # of the input and the output
    bias_dtype: torch.dtype | None = None  # any of format.FLOAT_DTYPES; added in float32
    # Apply format.rotate_blocks to the input first. w4a4 quantizes its float32 result, and w4a16
    # rounds it to `dtype`.
    rotate: bool = False
    spread: ScaleSpread = ScaleSpread.FITS_FLOAT8


@dataclass(frozen=True)
class Plan:
    """A backend's choices for one problem. Subclasses add fields of int, bool and str."""

    backend: ClassVar[str]


class Unsupported(MXFP4Error):
    """A backend cannot compute a problem. The message says why."""


# Takes a contiguous, 16-byte aligned [M, K] input with M >= 1, the weight and a contiguous bias,
# and returns a fresh [M, N] tensor. The input's device is current. It runs on the current stream,
# and never compiles or synchronizes.
Launcher = Callable[[torch.Tensor, PackedWeight, torch.Tensor | None], torch.Tensor]


class Backend(Protocol):
    """The functions of a backend's module. Importing it must not import an optional package."""

    def plan(self, problem: Problem) -> Plan:
        """Choose by rule, with no GPU and no timing. Raise `Unsupported` if nothing fits."""

    def candidates(self, problem: Problem) -> Sequence[Plan]:
        """List the plans that can run the problem, the most promising first.

        Tuning files name these, so a later release must still list each one, field for field.
        """

    def missing(self, architecture: Architecture) -> str | None:
        """Say what this machine lacks to run the backend, or None."""

    def prepare(self, problem: Problem, plan: Plan, device: torch.device) -> Launcher:
        """Compile and load all that any token count of the problem's bucket needs."""


def token_bucket(tokens: int) -> int:
    return TOKEN_BUCKETS[bisect.bisect_left(TOKEN_BUCKETS, tokens, hi=len(TOKEN_BUCKETS) - 1)]


@functools.cache
def architecture_of(device: torch.device) -> Architecture:
    if device.type != "cuda":
        return Architecture(device.type, 1)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = properties.gcnArchName.partition(":")[0]
    else:
        name = f"sm_{properties.major}{properties.minor}"
    return Architecture(name, properties.multi_processor_count)
