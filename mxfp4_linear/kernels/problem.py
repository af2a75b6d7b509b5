"""What a call asks for, and what a backend must offer to answer it."""

import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch

from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.kernels.hardware import Architecture
from mxfp4_linear.operation import (
    Operation,
    Scheme,
)
from mxfp4_linear.weights.packed import PackedWeight, ScaleSpread

# A bucket serves every token count above the previous bucket, and the last one has no upper end.
TOKEN_BUCKETS = (
    *(1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224),
    *range(256, 1024, 64),
    *(1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096, 8192),
)
# A table, because every call looks its bucket up.
_BUCKET_OF = [TOKEN_BUCKETS[bisect.bisect_left(TOKEN_BUCKETS, n)] for n in range(TOKEN_BUCKETS[-1])]


class Routing(NamedTuple):
    """The sizes and types that make a problem a block of experts."""

    experts: int
    top_k: int
    index_dtype: torch.dtype = torch.int64  # or int32
    weight_dtype: torch.dtype = torch.float32  # any of format.FLOAT_DTYPES


@dataclass(frozen=True)
class Problem:
    """Everything that a plan or a compiled kernel may depend on."""

    architecture: Architecture
    operation: Operation
    tokens: int  # one of TOKEN_BUCKETS
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16  # of the input and the output
    bias_dtype: torch.dtype | None = None  # any of format.FLOAT_DTYPES; added in float32
    spread: ScaleSpread = ScaleSpread.FITS_FLOAT8  # the widest among the weights
    routing: Routing | None = None  # for experts, whose N is I and whose K is H

    @property
    def variant(self) -> str:
        """What sets it apart from a plain or rotated layer, as in `gated norm`. Files store it."""
        features = self.operation.features - {"rotate"}
        if self.operation.gated:
            features ^= {"activation", "gated"}
        routing = self.routing
        sizes = [f"experts={routing.experts}", f"top_k={routing.top_k}"] if routing else []
        return " ".join([*sizes, *sorted(features)])


@dataclass(frozen=True)
class Plan:
    """A backend's choices for one problem. Subclasses add fields of int, bool and str.

    A field that is added later needs a default, which plans in older tuning files then get.
    """

    backend: ClassVar[str]
    kernel: ClassVar[str]  # what tuning files call this kind of plan; unique in its backend


class Unsupported(MXFP4Error):
    """A backend cannot compute a problem. The message says why."""


@dataclass(frozen=True)
class Support:
    """The operations that a backend computes. Dispatch refuses any other in its name."""

    schemes: Collection[Scheme]
    features: Collection[str] = ()  # fields of `Operation`
    experts: bool = False

    def check(self, problem: Problem) -> None:
        operation = problem.operation
        if problem.routing and not self.experts:
            raise Unsupported("its kernels are for dense layers, not experts")
        if operation.scheme not in self.schemes:
            known = ", ".join(scheme.name for scheme in self.schemes)
            raise Unsupported(f"its kernels compute only {known}, not {operation.scheme}")
        if lacking := operation.features.difference(self.features):
            raise Unsupported(f"its kernels do not offer {', '.join(sorted(lacking))}")


class Fused(NamedTuple):
    """The further tensors of a dense call whose operation has a gate or a norm."""

    gate: PackedWeight | None = None  # of the same N and K as the weight, which is then `up`
    gate_bias: torch.Tensor | None = None  # like the bias
    norm_weight: torch.Tensor | None = None  # [K], of the input's dtype and 16-byte aligned
    epsilon: float = 0.0
    residual: torch.Tensor | None = None  # like the input
    new_residual: torch.Tensor | None = None  # fresh memory for their sum, which the kernel writes


UNFUSED = Fused()

# A dense one takes `(x, weight, bias, fused=UNFUSED)`, and returns a fresh [M, N] tensor. One for
# experts takes `(x, PackedExperts, top_k_index, top_k_weights)`, and returns a fresh [M, K] tensor.
# x is [M, K] with M >= 1 and 16-byte aligned, every tensor is contiguous, and their device is
# current. It runs on the current stream, and never compiles, synchronizes or reads the routing.
# One with a true `takes_both_halves` needs no `fused.gate`, if the weight and the bias hold the
# gate's rows and then up's. Views of the two cost the host more than the launches do.
Launcher = Callable[..., torch.Tensor]


class Backend(Protocol):
    """What a backend's module holds. Importing it must not import an optional package."""

    SUPPORT: Support
    PLANS: tuple[type[Plan], ...]  # one for each kernel

    def plan(self, problem: Problem) -> Plan:
        """Choose by rule, with no GPU and no timing. Raise `Unsupported` if nothing fits."""

    def candidates(self, problem: Problem) -> Sequence[Plan]:
        """List the plans worth timing, the most promising first."""

    def accepts(self, problem: Problem, plan: Plan) -> bool:
        """Whether a plan with any values in its fields is safe and right for a supported problem.

        Tuning files are checked by this. For a plan that it no longer accepts, the rules choose.
        """

    def missing(self, architecture: Architecture) -> str | None:
        """Say what this machine lacks to run the backend, or None."""

    def prepare(self, problem: Problem, plan: Plan, device: torch.device) -> Launcher:
        """Compile and load all that any token count of the problem's bucket needs."""


def token_bucket(tokens: int) -> int:
    if tokens >= TOKEN_BUCKETS[-1]:
        return TOKEN_BUCKETS[-1]
    return _BUCKET_OF[tokens] if tokens > 0 else TOKEN_BUCKETS[0]
