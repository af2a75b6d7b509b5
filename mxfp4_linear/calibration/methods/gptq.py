"""GPTQ for MXFP4: round a weight so that the layer's outputs change least, not its entries.

After Frantar et al., "GPTQ" (2022): columns are rounded in turn, and each one's error is handed on
to those that remain. Two steps are added. A block's scale is chosen when its turn comes, by trying
both plausible scales, and further passes revisit each block with all the others known.

Where the cost of errors in the outputs is known, error is handed on between outputs too, as in YAQA
(Tseng et al., 2025).
"""

from typing import NamedTuple

import torch

from mxfp4_linear.calibration.methods.replay import replayed
from mxfp4_linear.calibration.methods.rounding import (
    CODES,
    power_of_two_below,
    rotated,
    to_nearest_code_,
)
from mxfp4_linear.errors import MXFP4Error
from mxfp4_linear.format import BLOCK_SIZE, quantize

# Shares of the mean diagonal, tried in turn until the Hessian can be factorized.
_DAMPINGS = (1e-4, 1e-2, 1.0)
# The two scales tried put a block's largest value in (2.5, 5] and in (5, 10].
_TOP_UNDER_LARGER_SCALE = 5.0
_REVISITS, _CHANGES_IN_A_VISIT = 3, 2  # together they take about 7% off the squared error
_OUTPUT_GROUPS = 8  # three times as many gain 2%, in twice the time


class Fit(NamedTuple):
    packed: torch.Tensor
    scales: torch.Tensor
    errors: torch.Tensor  # `[N, 2]`: each output's squared rounding error, and its own square


class OutputCosts(NamedTuple):
    """An error `e` in a layer's `N` outputs costs `|z|^2 + |z @ shared|^2`, for `z = e * own`."""

    own: torch.Tensor  # `[N]`
    shared: torch.Tensor  # `[N, rank]`


def fit(
    weight: torch.Tensor,
    hessian: torch.Tensor,
    rotate: bool = False,
    costs: OutputCosts | None = None,
) -> Fit:
    """Round a float32 `[N, K]` weight, given the sum of `x x^T` over its inputs."""
    if rotate:
        weight, hessian = rotated(weight), rotated(rotated(hessian).T)
    order = _act_order(hessian.diagonal())
    rounding = _Rounding(hessian[order][:, order])
    columns = weight.T[order].contiguous()
    rounded = rounding(columns) if costs is None else _by_output_group(rounding, columns, costs)
    errors = [(rounding.hessian @ each * each).sum(0) for each in (rounded - columns, columns)]
    # Each block is on an MXFP4 grid by now, so this only packs it.
    return Fit(*quantize(rounded[order.argsort()].T), torch.stack(errors, dim=1))


class _Rounding:
    """Rounds the `[K, N]` columns of any outputs that share a Hessian."""

    def __init__(self, hessian: torch.Tensor) -> None:
        self.hessian, factor = _factorize(hessian)
        self.cost = factor.diagonal() ** -2  # of a unit of error, once later columns make up for it
        self.handed_on = (factor / factor.diagonal()[:, None]).triu_(1)
        self.codes = hessian.new_tensor(CODES)

    def __call__(self, columns: torch.Tensor) -> torch.Tensor:
        rounded, scales = self._sweep(columns.clone())
        for _ in range(_REVISITS):
            self._revisit(rounded, scales, columns)
        return rounded

    def _sweep(self, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Round the columns in order, consuming them. Also returns `[K/32, N]` scales."""
        k, n = columns.shape
        rounded, scales = torch.empty_like(columns), columns.new_empty(k // BLOCK_SIZE, n)
        for index in range(len(scales)):
            block, later = _block(index), slice((index + 1) * BLOCK_SIZE, k)
            rounded[block], scales[index], errors = _round_block(
                columns[block], self.handed_on[block, block], self.cost[block], self.codes
            )
            columns[later].addmm_(self.handed_on[block, later].T, errors, alpha=-1)
        return rounded, scales

    def _revisit(self, rounded: torch.Tensor, scales: torch.Tensor, exact: torch.Tensor) -> None:
        """Change the codes that gain most in each block, given the rest. The loss can only fall."""
        errors = exact - rounded
        for index, scale in enumerate(scales):
            block = _block(index)
            pull, within = self.hessian[block] @ errors, self.hessian[block, block]
            (rounded[block],) = _improve_block(rounded[block], scale, pull, within)
            errors[block] = exact[block] - rounded[block]


@replayed
def _round_block(
    columns: torch.Tensor, handed_on: torch.Tensor, cost: torch.Tensor, table: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Return `[32, N]` rounded columns, their scales, and the errors to hand on."""
    n, midpoints = columns.shape[1], (table[1:] + table[:-1]) / 2
    needed = columns.abs().amax(0) / _TOP_UNDER_LARGER_SCALE
    larger = power_of_two_below(needed.clamp_(2.0**-120, 2.0**120)) * 2
    trial_scales = torch.cat((larger, larger / 2))
    aims = columns.repeat(1, 2).div_(trial_scales)
    codes = torch.empty_like(aims)
    # Launches are most of this loop's time on a GPU, and a table takes the fewest.
    for aim, code, shares in zip(aims, codes, handed_on, strict=True):
        torch.index_select(table, 0, torch.bucketize(aim, midpoints), out=code)
        aims.addr_(shares, code - aim)
    errors = aims - codes
    larger_loss, smaller_loss = (cost @ errors.square()).chunk(2)
    best = torch.arange(n, device=columns.device) + n * (smaller_loss < 4 * larger_loss)
    scale = trial_scales[best]
    return codes.index_select(1, best) * scale, scale, errors.index_select(1, best).mul_(scale)


@replayed
def _improve_block(
    rounded: torch.Tensor, scale: torch.Tensor, pull: torch.Tensor, within: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    codes, pull, energy = rounded / scale, pull / scale, within.diagonal()[:, None]
    for _ in range(_CHANGES_IN_A_VISIT):
        steps = to_nearest_code_(codes.addcdiv(pull, energy)).sub_(codes)
        gains = pull.addcmul(steps, energy, value=-0.5).mul_(steps)
        best = gains.max(0, keepdim=True).indices
        steps = torch.zeros_like(steps).scatter_(0, best, steps.gather(0, best))
        codes += steps
        pull.addmm_(within, steps, alpha=-1)
    return (codes * scale,)


def _by_output_group(
    rounding: _Rounding, columns: torch.Tensor, costs: OutputCosts
) -> torch.Tensor:
    """Round the costliest outputs first, and aim those that remain so as to cancel their error."""
    own, shared = costs
    rounded, left = torch.empty_like(columns), columns.new_zeros(len(columns), shared.shape[1])
    remaining = (shared.T @ shared).double() + torch.eye(shared.shape[1], device=shared.device)
    importance = own * columns.square().sum(0).sqrt()
    for group in importance.argsort(descending=True, stable=True).chunk(_OUTPUT_GROUPS):
        directions, exact = shared[group], columns.index_select(1, group)
        response = torch.linalg.solve(remaining, directions.T.double()).float()
        rounded[:, group] = found = rounding(exact - left @ response / own[group])
        left.addmm_((found - exact) * own[group], directions)
        remaining -= directions.T @ directions
    return rounded


def _block(index: int) -> slice:
    return slice(index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE)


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
