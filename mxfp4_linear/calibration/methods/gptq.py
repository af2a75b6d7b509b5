"""GPTQ for MXFP4: round a weight so that the layer's outputs change least, not its entries.

After Frantar et al., "GPTQ" (2022): columns are rounded in turn, and each one's error is handed on
to those that remain. Two steps are added. A block's scale is chosen when its turn comes, by trying
both plausible scales, and further passes revisit each block with all the others known.

Where the cost of errors in the outputs is known, error is handed on between outputs too, as in YAQA
(Tseng et al., 2025). An FP8 layer loses so little that the first pass is enough.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from mxfp4_linear.calibration.methods.products import add_product_, operand, product
from mxfp4_linear.calibration.methods.replay import Step, replayed
from mxfp4_linear.calibration.methods.rounding import (
    CODES,
    power_of_two_below,
    rotated,
    to_nearest_code_,
    to_nearest_float8_,
)
from mxfp4_linear.calibration.ranks import ALONE, Ranks
from mxfp4_linear.errors import FallbackWarning, MXFP4Error
from mxfp4_linear.format import (
    BLOCK_SIZE,
    FLOAT8_MAX,
    SMALLEST_TOKEN_TOP,
    dequantize,
    quantize,
    rotate_blocks,
)
from mxfp4_linear.kernels import triton
from mxfp4_linear.kernels.hardware import architecture_of
from mxfp4_linear.operation import FP8, W4A16, Operation

# Shares of the mean diagonal, tried in turn until the Hessian can be factorized.
_DAMPINGS = (1e-4, 1e-2, 1.0)
# The two scales tried put a block's largest value in (2.5, 5] and in (5, 10].
_TOP_UNDER_LARGER_SCALE = 5.0
_REVISITS, _CHANGES_IN_A_VISIT = 3, 2  # together they take about 7% off the squared error
_OUTPUT_GROUPS = 8  # three times as many gain 2%, in twice the time
_MOST_BY_TABLE = 192
_SPAN = 8  # blocks that are revisited with one product, and in one GPU graph
_PLAIN = Operation(W4A16)


class Fit(NamedTuple):
    """Codes and scales, as in `LayerTensors`."""

    packed: torch.Tensor
    scales: torch.Tensor
    errors: torch.Tensor  # `[N, 2]`: each output's squared rounding error, and its own square

    def cpu(self) -> "Fit":
        return Fit(*(tensor.cpu() for tensor in self))

    def weight(self, operation: Operation, device: torch.device) -> torch.Tensor:
        """In float32, and in the basis of the float weight."""
        packed, scales = self.packed.to(device), self.scales.to(device)
        if operation.scheme is FP8:
            return packed.view(torch.float8_e4m3fn).float() * scales
        values = dequantize(packed, scales)
        return rotate_blocks(values) if operation.rotate else values


class OutputCosts(NamedTuple):
    """An error `e` in a layer's `N` outputs costs `|z|^2 + |z @ shared|^2`, for `z = e * own`."""

    own: torch.Tensor  # `[N]`
    shared: torch.Tensor  # `[N, rank]`


Problem = tuple[torch.Tensor, torch.Tensor]  # a float32 `[N, K]` weight, and its inputs' `x x^T`


def fit(
    weight: torch.Tensor,
    hessian: torch.Tensor,
    operation: Operation = _PLAIN,
    costs: OutputCosts | None = None,
    ranks: Ranks = ALONE,
) -> Fit:
    """Round one weight. The ranks deal out its outputs, and each gets the whole result."""
    return fit_together([(weight, hessian)], operation, costs, ranks)[0]


@torch.inference_mode()  # its many small steps are quicker so
def fit_together(
    problems: Sequence[Problem],
    operation: Operation = _PLAIN,
    costs: OutputCosts | None = None,
    ranks: Ranks = ALONE,
) -> list[Fit]:
    """Round weights of one shape in the steps that one would take. `costs` is for one alone."""
    prepared = [_prepared(*problem, operation.rotate, ranks) for problem in problems]
    orders, columns, hessians, factors = map(_stacked, zip(*prepared, strict=True))
    del prepared
    rounding = _Rounding(hessians, factors, ranks)
    if operation.scheme is FP8:
        codes, scales = rounding.to_float8(columns)
        rounded = codes * scales
    else:
        rounded = rounding(columns) if costs is None else _by_output_group(rounding, columns, costs)
    errors = [
        (product(rounding.hessians, each) * each).sum(1) for each in (rounded - columns, columns)
    ]
    back, error = orders.argsort(1)[..., None].expand(columns.shape), torch.stack(errors, dim=-1)
    if operation.scheme is FP8:  # all is on its grid by now
        values = codes.gather(1, back).mT.contiguous().to(torch.float8_e4m3fn)
        return list(map(Fit, values.view(torch.uint8), scales.mT, error))
    return list(map(Fit, *quantize(rounded.gather(1, back).mT), error))


def _prepared(
    weight: torch.Tensor, hessian: torch.Tensor, rotate: bool, ranks: Ranks
) -> tuple[torch.Tensor, ...]:
    """The order of the columns, and in it the columns, the Hessian and its factor."""
    if rotate:
        weight, hessian = rotated(weight), rotated(rotated(hessian).T)
    order = ranks.copy_(_act_order(hessian.diagonal()))  # a last bit could change it
    return order, weight.T[order].contiguous(), *_factorize(hessian[order][:, order])


def _stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


class _Rounding:
    """Rounds `[E, K, N]` columns: of any outputs of `E` layers, each with its own Hessian."""

    def __init__(self, hessians: torch.Tensor, factors: torch.Tensor, ranks: Ranks) -> None:
        self.hessians, self.ranks = operand(hessians), ranks
        diagonals = factors.diagonal(dim1=1, dim2=2).clone()
        self.cost = diagonals**-2  # of a unit of error, once later columns make up for it
        self.handed_on = factors.div_(diagonals[..., None]).triu_(1)
        self.round_block, self.improve_span = _inner_loops(hessians.device)

    def __call__(self, columns: torch.Tensor) -> torch.Tensor:
        return self._dealt(self._to_mxfp4, columns)

    def to_float8(self, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return E4M3 values as floats, and `[E, 1, N]` scales."""
        tops = columns.abs().amax(1, keepdim=True).clamp_(min=SMALLEST_TOKEN_TOP)
        scales = self.ranks.copy_(tops / FLOAT8_MAX)
        return self._dealt(lambda own: self._sweep(own, _round_float8)[0], columns / scales), scales

    def _dealt(
        self, rounded: Callable[[torch.Tensor], torch.Tensor], columns: torch.Tensor
    ) -> torch.Tensor:
        own, result = self.ranks.share(columns.shape[-1]), columns.new_zeros(columns.shape)
        if own.start < own.stop:
            result[..., own] = rounded(columns[..., own].contiguous())
        return self.ranks.add_(result)

    def _to_mxfp4(self, exact: torch.Tensor) -> torch.Tensor:
        rounded, scales = self._sweep(exact.clone(), self.round_block)
        for _ in range(_REVISITS):
            self._revisit(rounded, scales, exact)
        return rounded

    def _sweep(self, columns: torch.Tensor, round_block: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """Round the columns in order, consuming them. Also returns `[K/32, E, 1, N]` scales."""
        count, k, n = columns.shape
        rounded, scales = torch.empty_like(columns), columns.new_empty(k // BLOCK_SIZE, count, 1, n)
        for index in range(len(scales)):
            block, later = _block(index), slice((index + 1) * BLOCK_SIZE, k)
            rounded[:, block], scales[index], errors = round_block(
                columns[:, block], self.handed_on[:, block, block], self.cost[:, block]
            )
            if later.start < k:
                columns[:, later].baddbmm_(self.handed_on[:, block, later].mT, errors, alpha=-1)
        return rounded, scales

    def _revisit(self, rounded: torch.Tensor, scales: torch.Tensor, exact: torch.Tensor) -> None:
        """Change the codes that gain most in each block, given the rest. The loss can only fall."""
        errors = operand(exact - rounded)
        for first in range(0, len(scales), _SPAN):
            span, own = _block(first, _SPAN), scales[first : first + _SPAN]
            rows = self.hessians[:, span]
            pull, within = product(rows, errors), rows[..., span].float()
            (improved,) = self.improve_span(rounded[:, span], own, pull, within)
            rounded[:, span], errors[:, span] = improved, exact[:, span] - improved


@cache
def _inner_loops(device: torch.device) -> tuple[Step, Step]:
    """What rounds a block, and what improves a span."""
    if device.type == "cuda":
        if not (lacking := triton.missing(architecture_of(device))):
            return _kernels()
        warnings.warn(
            f"{lacking}; so calibration rounds more slowly", FallbackWarning, stacklevel=1
        )
    table = torch.tensor(CODES, device=device)
    return lambda *tensors: _round_block(*tensors, table), _improve_span


def _kernels() -> tuple[Step, Step]:
    from mxfp4_linear.calibration.methods import gptq_kernels

    return (
        partial(gptq_kernels.round_block, top=_TOP_UNDER_LARGER_SCALE),
        partial(gptq_kernels.improve_span, changes=_CHANGES_IN_A_VISIT, most_blocks=_SPAN),
    )


@replayed
def _round_block(
    columns: torch.Tensor, handed_on: torch.Tensor, cost: torch.Tensor, table: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Return `[E, 32, N]` rounded columns, their scales, and the errors to hand on."""
    count, midpoints = len(columns), (table[1:] + table[:-1]) / 2
    needed = columns.abs().amax(1, keepdim=True) / _TOP_UNDER_LARGER_SCALE
    larger = power_of_two_below(needed.clamp_(2.0**-120, 2.0**120)) * 2
    trials = torch.cat((columns / larger, columns / (larger / 2)), dim=-1)
    aims = trials.transpose(0, 1).contiguous()
    codes = torch.empty_like(aims)
    # A table takes the fewest steps, which count most on a GPU, but takes long for each value.
    by_table = columns.is_cuda or count * columns.shape[2] <= _MOST_BY_TABLE
    by_column = handed_on.permute(1, 2, 0)[..., None]
    for aim, code, shares in zip(aims.flatten(1), codes.flatten(1), by_column, strict=True):
        if by_table:
            torch.index_select(table, 0, torch.bucketize(aim, midpoints), out=code)
        else:
            to_nearest_code_(code.copy_(aim))
        aims.addcmul_(shares, (code - aim).view(count, -1))
    errors = (aims - codes).transpose(0, 1)
    larger_loss, smaller_loss = (cost[:, None] @ errors.square()).chunk(2, dim=-1)
    keeps_larger = smaller_loss >= 4 * larger_loss
    scale = torch.where(keeps_larger, larger, larger / 2)
    pairs = (each.chunk(2, dim=-1) for each in (codes.transpose(0, 1), errors))
    codes, errors = (torch.where(keeps_larger, first, second) for first, second in pairs)
    return codes.mul_(scale), scale, errors.mul_(scale).contiguous()


@replayed
def _round_float8(
    columns: torch.Tensor, handed_on: torch.Tensor, *_: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """As `_round_block`, for columns that are scaled already."""
    aims, codes = columns.clone(), columns.new_empty(columns.shape)
    for aim, code, shares in zip(*(t.unbind(1) for t in (aims, codes, handed_on)), strict=True):
        aims.addcmul_(shares[..., None], (to_nearest_float8_(code.copy_(aim)) - aim)[:, None])
    return codes, torch.ones_like(codes[:, :1]), aims - codes


@replayed
def _improve_span(
    rounded: torch.Tensor, scales: torch.Tensor, pull: torch.Tensor, within: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    moves = torch.empty_like(rounded)
    for index, scale in enumerate(scales):
        block, earlier = _block(index), _block(0, index)
        own = pull[:, block]
        if index:
            own = own.baddbmm(within[:, block, earlier], moves[:, earlier], alpha=-1)
        steps = _best_steps(rounded[:, block] / scale, own / scale, within[:, block, block])
        torch.mul(steps, scale, out=moves[:, block])
    return (rounded + moves,)


def _best_steps(codes: torch.Tensor, pull: torch.Tensor, within: torch.Tensor) -> torch.Tensor:
    """For each output, move the code of a block that gains most, a few times."""
    energy, moves = within.diagonal(dim1=1, dim2=2)[..., None], torch.zeros_like(codes)
    for change in range(_CHANGES_IN_A_VISIT):
        now = codes + moves if change else codes
        left = pull.baddbmm(within, moves, alpha=-1) if change else pull
        steps = to_nearest_code_(now.addcdiv(left, energy)).sub_(now)
        best = left.addcmul(steps, energy, value=-0.5).mul_(steps).max(1, keepdim=True).indices
        moves.scatter_add_(1, best, steps.gather(1, best))
    return moves


def _by_output_group(
    rounding: _Rounding, stacked: torch.Tensor, costs: OutputCosts
) -> torch.Tensor:
    """Round the costliest outputs first, and aim those that remain so as to cancel their error."""
    (own, shared), (columns,) = costs, stacked
    rounded, left = torch.empty_like(columns), columns.new_zeros(len(columns), shared.shape[1])
    importance = rounding.ranks.copy_(own * columns.square().sum(0).sqrt())
    groups = importance.argsort(descending=True, stable=True).chunk(_OUTPUT_GROUPS)
    remaining, responses = torch.eye(shared.shape[1], device=shared.device), []
    for group in reversed(groups):  # so that each group's sum is over itself and those after it
        remaining.addmm_(shared[group].T, shared[group])
        responses.append(torch.cholesky_solve(shared[group].T, torch.linalg.cholesky(remaining)))
    for group in groups:
        exact = columns.index_select(1, group)
        aims = exact - product(left, responses.pop()) / own[group]
        rounded[:, group] = found = rounding(aims[None])[0]
        add_product_(left, (found - exact) * own[group], shared[group])
    return rounded[None]


def _block(index: int, count: int = 1) -> slice:
    return slice(index * BLOCK_SIZE, (index + count) * BLOCK_SIZE)


def _act_order(energy: torch.Tensor) -> torch.Tensor:
    """Order the blocks, and the columns within each, since early columns get the most help."""
    columns = torch.arange(len(energy), device=energy.device).view(-1, BLOCK_SIZE)
    blocks = energy.view(-1, BLOCK_SIZE)
    within = columns.gather(1, blocks.argsort(dim=1, descending=True, stable=True))
    return within[blocks.sum(1).argsort(descending=True, stable=True)].flatten()


def _factorize(hessian: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the damped Hessian, and the upper triangular `U` with `U^T U` as its inverse."""
    identity = torch.eye(len(hessian), device=hessian.device)
    hessian = hessian / hessian.diagonal().mean().clamp(min=torch.finfo().tiny)
    for damping in _DAMPINGS:
        damped = hessian.add(identity, alpha=damping)
        lower, failure = torch.linalg.cholesky_ex(damped.flip(0, 1))
        if not failure:
            return damped, torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    raise MXFP4Error("its Hessian is singular even when damped; give more, and more varied, text")
