"""GPTQ's two inner loops as Triton kernels. In torch, a block of columns takes 150 launches.

Each does what gptq.py's function of its name does. Outputs are independent, so a program takes a
few outputs of one layer.
"""

import torch
import triton
import triton.language as tl

from mxfp4_linear.format import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)
_ROUNDED_OUTPUTS, _IMPROVED_OUTPUTS = 8, 4


def round_block(
    columns: torch.Tensor, handed_on: torch.Tensor, cost: torch.Tensor, top: float
) -> tuple[torch.Tensor, ...]:
    count, _, n = columns.shape
    rounded, errors = columns.new_empty(2, *columns.shape)
    scales = columns.new_empty(count, 1, n)
    with torch.cuda.device_of(columns):
        _round_block[triton.cdiv(n, _ROUNDED_OUTPUTS), count](
            *(columns, handed_on, cost, rounded, scales, errors, n),
            *(*columns.stride(), *handed_on.stride(), *cost.stride(), top, _ROUNDED_OUTPUTS),
            num_warps=1,
        )
    return rounded, scales, errors


def improve_span(
    rounded: torch.Tensor,
    scales: torch.Tensor,
    pull: torch.Tensor,
    within: torch.Tensor,
    changes: int,
    most_blocks: int,
) -> tuple[torch.Tensor, ...]:
    count, width, n = rounded.shape
    improved = rounded.new_empty(rounded.shape)
    with torch.cuda.device_of(rounded):
        _improve_span[triton.cdiv(n, _IMPROVED_OUTPUTS), count](
            *(rounded, scales.contiguous(), pull.contiguous(), within, improved, n, width),
            *(*rounded.stride(), *within.stride(), changes),
            *(triton.next_power_of_2(most_blocks * BLOCK_SIZE), _IMPROVED_OUTPUTS),
        )
    return (improved,)


@triton.jit
def _nearest_code(values: tl.tensor) -> tl.tensor:
    values = tl.minimum(tl.maximum(values, -6.0), 6.0)
    sizes = tl.abs(values)
    step = tl.where(sizes < 2.0, 0.5, tl.where(sizes < 4.0, 1.0, 2.0))
    per_step = tl.where(sizes < 2.0, 2.0, tl.where(sizes < 4.0, 1.0, 0.5))
    return tl.floor(values * per_step + 0.5) * step


@triton.jit
def _reciprocal(power_of_two: tl.tensor) -> tl.tensor:
    """Exact, which Triton's division is not."""
    return (0x7F000000 - power_of_two.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _handed_on(aims: tl.tensor, is_due: tl.tensor, shares: tl.tensor) -> tl.tensor:
    aim = tl.sum(tl.where(is_due, aims, 0.0), 0, keep_dims=True)
    return aims + shares * (_nearest_code(aim) - aim)


# Sizes and strides are left general, so that each kernel is compiled once.
@triton.jit(do_not_specialize=range(15))
def _round_block(
    columns: tl.tensor,
    handed_on: tl.tensor,
    cost: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    errors: tl.tensor,
    n: tl.tensor,
    columns_layer: tl.tensor,
    columns_row: tl.tensor,
    columns_output: tl.tensor,
    handed_layer: tl.tensor,
    handed_from: tl.tensor,
    handed_to: tl.tensor,
    cost_layer: tl.tensor,
    cost_row: tl.tensor,
    top: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    layer, rows = tl.program_id(1).to(tl.int64), tl.arange(0, _BLOCK)[:, None]
    outputs = tl.program_id(0) * tile + tl.arange(0, tile)[None, :]
    places = layer * columns_layer + rows * columns_row + outputs.to(tl.int64) * columns_output
    values = tl.load(columns + places, outputs < n, 0.0)
    needed = tl.max(tl.abs(values), 0, keep_dims=True) / top
    needed = tl.minimum(tl.maximum(needed, 2.0**-120), 2.0**120)
    smaller = (needed.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    fine = values * _reciprocal(smaller)
    coarse = fine * 0.5
    for row in range(_BLOCK):
        shares = tl.load(handed_on + layer * handed_layer + row * handed_from + rows * handed_to)
        coarse = _handed_on(coarse, rows == row, shares)
        fine = _handed_on(fine, rows == row, shares)
    costs = tl.load(cost + layer * cost_layer + rows * cost_row)
    coarse_error, fine_error = coarse - _nearest_code(coarse), fine - _nearest_code(fine)
    coarse_loss = tl.sum(costs * coarse_error * coarse_error, 0, keep_dims=True)
    fine_loss = tl.sum(costs * fine_error * fine_error, 0, keep_dims=True)
    keeps_larger = fine_loss >= 4 * coarse_loss
    scale, aims = tl.where(keeps_larger, 2 * smaller, smaller), tl.where(keeps_larger, coarse, fine)
    codes, places = _nearest_code(aims), (layer * _BLOCK + rows) * n + outputs
    tl.store(rounded + places, codes * scale, outputs < n)
    tl.store(errors + places, (aims - codes) * scale, outputs < n)
    tl.store(scales + layer * n + outputs, scale, outputs < n)


@triton.jit(do_not_specialize=range(13))
def _improve_span(
    rounded: tl.tensor,
    scales: tl.tensor,
    pull: tl.tensor,
    within: tl.tensor,
    improved: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    rounded_layer: tl.tensor,
    rounded_row: tl.tensor,
    rounded_output: tl.tensor,
    within_layer: tl.tensor,
    within_from: tl.tensor,
    within_to: tl.tensor,
    changes: tl.constexpr,
    span: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    layer, rows = tl.program_id(1).to(tl.int64), tl.arange(0, span)[:, None]
    outputs = tl.program_id(0) * tile + tl.arange(0, tile)[None, :]
    is_held, places = (rows < width) & (outputs < n), (layer * width + rows) * n + outputs
    scale = tl.load(
        scales + (rows // _BLOCK * tl.num_programs(1) + layer) * n + outputs, is_held, 1.0
    )
    given = layer * rounded_layer + rows * rounded_row + outputs.to(tl.int64) * rounded_output
    per_scale = _reciprocal(scale)
    codes = tl.load(rounded + given, is_held, 0.0) * per_scale
    left = tl.load(pull + places, is_held, 0.0) * per_scale
    within += layer * within_layer
    energy = tl.load(within + rows * (within_from + within_to), rows < width, 1.0)
    for change in range(width // _BLOCK * changes):
        steps = _nearest_code(codes + left / energy) - codes
        gains = steps * (left - 0.5 * steps * energy)
        gains = tl.where(rows // _BLOCK == change // changes, gains, -1.0)
        is_best = gains == tl.max(gains, 0, keep_dims=True)
        best = tl.min(tl.where(is_best, rows, width - 1), 0, keep_dims=True)
        steps = tl.where(rows == best, steps, 0.0)
        codes += steps
        shares = tl.load(within + best * within_from + rows * within_to, is_held, 0.0)
        left -= shares * (tl.sum(steps * scale, 0, keep_dims=True) * per_scale)
    tl.store(improved + places, codes * scale, is_held)
