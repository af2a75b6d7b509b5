"""Device code that loads activations, and rotates them bit for bit as `format.py` does."""

import triton
import triton.language as tl

from mxfp4_linear.format import BLOCK_SIZE
from mxfp4_linear.kernels.triton import rounding
from mxfp4_linear.kernels.triton.bits import BLOCK, STEP, as_words

_ROTATION_FACTOR = tl.constexpr(BLOCK_SIZE**-0.5)
_RUN = tl.constexpr(8)  # the columns of one 16-byte load


@triton.jit
def load_blocks(
    x: tl.tensor, rows: tl.tensor, start: tl.tensor, length: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Load `length` columns from `start` as [tokens, blocks, 32], rotated if the layer says so."""
    values = _load_runs(x, rows, start // _RUN + tl.arange(0, length) // _RUN, spec)
    values = values.reshape(rows.shape[0], length // BLOCK, BLOCK)
    if spec.rotate:
        values = _rotate(values)
    return values


@triton.jit
def load_pairs(
    x: tl.tensor, rows: tl.tensor, start: tl.tensor, length: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Load unrotated columns as [tokens, blocks, 16] words of two values."""
    runs = start // _RUN + tl.arange(0, length // 2) // (_RUN // 2)
    pairs = _load_runs(as_words(x), rows, runs, spec)
    return pairs.reshape(rows.shape[0], length // BLOCK, BLOCK // 2)


@triton.jit
def load_floats(
    x: tl.tensor, rows: tl.tensor, start: tl.tensor, length: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Return the [tokens, length] 16-bit floats that the scheme multiplies the weights by."""
    values = load_blocks(x, rows, start, length, spec)
    if spec.round_to_fp4:
        floats = rounding.round_blocks(values).to(tl.bfloat16)  # exact, whatever the input's type
    else:
        floats = values.to(x.dtype.element_ty)
    return floats.reshape(rows.shape[0], length)


@triton.jit
def load_in_lane_order(
    x: tl.tensor, rows: tl.tensor, start: tl.tensor, length: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Return `lane_order(load_floats(...))`, where possible by reordering the addresses."""
    if spec.rotate or spec.round_to_fp4:
        values = lane_order(load_floats(x, rows, start, length, spec))
    else:
        places = tl.arange(0, length) // _RUN
        step, instruction, block = places // 16, places // 4 % 4, places % 4
        values = _load_runs(x, rows, start // _RUN + step * 16 + block * 4 + instruction, spec)
    return values


@triton.jit
def lane_order(values: tl.tensor) -> tl.tensor:
    """Reorder K, as both operands may, so that a lane's decoded block stays in that lane.

    A 16-bit matrix instruction takes 8 columns from a lane, so four in a row take one block.
    """
    # (row, step, block, instruction, column) to (row, step, instruction, block, column)
    steps = values.reshape(values.shape[0], values.shape[1] // STEP, 4, 4, _RUN)
    return steps.permute(0, 1, 3, 2, 4).reshape(values.shape)


@triton.jit
def _load_runs(x: tl.tensor, rows: tl.tensor, runs: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """`runs` names the run of each element. In this form Triton sees that loads are 16 bytes.

    Blocks past K repeat the token's first block. They meet the weights' zero padding, and unlike a
    mask this leaves no branch around the load.
    """
    per_run: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    if spec.k < spec.padded_k:
        runs = tl.where(runs < spec.k // _RUN, runs, runs % (BLOCK // _RUN))
    columns = runs * per_run + tl.arange(0, runs.shape[0]) % per_run
    return tl.load(x + (rows[:, None] * (spec.k // _RUN * per_run) + columns))


@triton.jit
def _rotate(values: tl.tensor) -> tl.tensor:
    rotated = values.to(tl.float32)
    for stage in tl.static_range(5):
        rotated = _butterfly(rotated, 1 << stage)
    return rotated * _ROTATION_FACTOR


@triton.jit
def _butterfly(values: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    groups: tl.constexpr = values.shape[1] * BLOCK // (2 * distance)
    pairs = values.reshape(values.shape[0], groups, 2, distance)
    # a ^ (a ^ b) is b. Unlike a split, this reaches a partner in another lane without using LDS.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (bits ^ tl.xor_sum(bits, 2, keep_dims=True)).to(tl.float32, bitcast=True)
    is_upper = tl.arange(0, 2)[:, None] == 1
    return (partners + tl.where(is_upper, -pairs, pairs)).reshape(values.shape)
