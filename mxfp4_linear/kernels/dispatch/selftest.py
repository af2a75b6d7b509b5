"""Check a prepared kernel on random data against the format's own arithmetic."""

import torch

from mxfp4_linear.kernels.dispatch.sample import SUM_TOLERANCE, Sample, typical
from mxfp4_linear.kernels.problem import Launcher, Problem

# Scaling x by 2^shift and the weight by 2^-shift changes no output. These take the scale bytes of
# one side down to 0, with subnormal inputs, and those of the other up near 254.
_EXTREME_SHIFTS = (-124, 120)
# Of what the doubtful values between two steps typically move a token's outputs by.
_DOUBT_TOLERANCE = 3


class WrongResult(RuntimeError):
    """A kernel ran and gave other values than the reference."""


def check(problem: Problem, launch: Launcher, tokens: int, device: torch.device) -> None:
    """Raise `WrongResult` unless ordinary, non-finite and extreme inputs all come out right."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        sample = Sample.draw(problem, tokens, device)
        expected = sample.expected()
        allowed = _allowed_error(sample, expected)
        y = sample.run(launch)
        _compare(y, expected, allowed, problem, "on random data")
        written, residual = sample.fused.new_residual, sample.residual
        if residual is not None and (written is None or not written.equal(sample.x + residual)):
            raise WrongResult("the new residual is not the sum of the input and the old one")
        if not torch.equal(sample.run(launch), y):
            raise WrongResult("two calls with the same input gave different bits")

        poisoned = sample.x.clone()
        poisoned[-1, -1] = torch.nan
        y = launch(poisoned, *sample.operands)
        if y[-1].isfinite().any():
            raise WrongResult("a token with a NaN gave finite outputs")
        _compare(y[:-1], expected[:-1], allowed[:-1], problem, "beside a token with a NaN")

        operation = problem.operation
        is_plain_mxfp4 = operation.scheme.rounds_to_mxfp4 and not operation.features
        if is_plain_mxfp4 and problem.dtype == torch.bfloat16:
            for shift in _EXTREME_SHIFTS:
                y = sample.shifted(shift).run(launch)
                _compare(y, expected, allowed, problem, f"with inputs near 2^{shift}")


def _allowed_error(sample: Sample, expected: torch.Tensor) -> torch.Tensor:
    problem = sample.problem
    allowed = torch.finfo(problem.dtype).eps * expected.abs()
    allowed += _sum_tolerance(problem) * typical(expected)
    if problem.operation.activation or problem.operation.norm:
        for lean in (-1, 1):
            moved = sample.expected(lean) - expected
            allowed += moved.abs() + _DOUBT_TOLERANCE * typical(moved)
    return allowed


def _sum_tolerance(problem: Problem) -> float:
    """NVIDIA's FP8 instructions cut each product, and Hopper's sums stay there for 768 of them.

    On an H200 that moved the worst of a million outputs by 1.5 times `SUM_TOLERANCE`.
    """
    card, scheme = problem.architecture, problem.operation.scheme
    if card.capability == 90 and scheme.rounds_inputs:
        return 4 * SUM_TOLERANCE
    return SUM_TOLERANCE * (2 if card.is_nvidia and scheme.input_bits == 8 else 1)


def _compare(
    y: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor, problem: Problem, occasion: str
) -> None:
    if (y.shape, y.dtype) != (expected.shape, problem.dtype):
        raise WrongResult(f"the output is {y.dtype} of shape {list(y.shape)}")
    is_wrong = ~((y.float() - expected).abs() <= allowed)
    if is_wrong.any():
        token, column = is_wrong.nonzero()[0].tolist()
        raise WrongResult(
            f"{occasion}, {int(is_wrong.sum())} of {is_wrong.numel()} outputs are wrong; "
            f"the first, [{token}, {column}], is {float(y[token, column]):g} "
            f"and should be {float(expected[token, column]):g}"
        )


def describe(problem: Problem, tokens: int | None = None) -> str:
    """Name a problem for a person, as in `w4a4 16x2112x7168 bfloat16 with bias`."""
    dtype = str(problem.dtype).removeprefix("torch.")
    operation, shape = problem.operation, f"{tokens or problem.tokens}x{problem.n}x{problem.k}"
    extras = " with bias" * (problem.bias_dtype is not None) + " rotated" * operation.rotate
    return f"{operation.scheme} {shape} {dtype}{extras} {problem.variant}".rstrip()


def summarize_error(error: Exception) -> str:
    """One line. Of a compiler's log, that is its first error."""
    if isinstance(error, WrongResult):
        return str(error)
    lines = str(error).strip().splitlines() or [""]
    first_error = next((line for line in lines if "error:" in line), lines[0])
    return f"{type(error).__name__}: {first_error.strip()}"
