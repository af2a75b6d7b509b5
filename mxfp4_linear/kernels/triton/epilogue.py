"""Device code that adds split-K's partial sums in order, adds the bias and stores the output.

Partial sums are float32 [tokens, splits, N up to whole tiles].
"""

import triton
import triton.language as tl

from mxfp4_linear.kernels.triton import tiles
from mxfp4_linear.kernels.triton.bits import skip_rows
from mxfp4_linear.kernels.triton.tiles import Tile


@triton.jit
def finish(
    sums: tl.tensor,
    bias: tl.tensor | None,
    y: tl.tensor,
    partials: tl.tensor | None,
    counters: tl.tensor | None,
    tile: Tile,
    spec: tl.constexpr,
) -> None:
    if spec.splits == 1:
        _store_output(sums, bias, y, tile, spec)
    else:
        padded_n: tl.constexpr = (spec.n + spec.block_n - 1) // spec.block_n * spec.block_n
        token_stride: tl.constexpr = spec.splits * padded_n
        rows, columns = tl.arange(0, spec.block_m)[:, None], tl.arange(0, spec.block_n)
        partials = skip_rows(partials, tile.first_token, token_stride) + tile.first_output
        targets = partials + tile.split * padded_n + (rows * token_stride + columns)
        # Another XCD may read these, so they are written through to memory at once.
        tl.store(targets, sums, mask=rows <= tile.last_token, cache_modifier=".wt")
        if spec.last_arriver:  # noqa: SIM102 - the first test is decided at compile time
            if _arrives_last(counters + tile.number, spec):
                offsets = tiles.token_rows(tile, spec)[:, None] * token_stride + columns
                total = _add_in_order(partials, offsets, padded_n, spec.splits)
                _store_output(total, bias, y, tile, spec)


@triton.jit
def mxfp4_reduce(
    partials: tl.tensor, bias: tl.tensor | None, y: tl.tensor, spec: tl.constexpr
) -> None:
    """Finish `block_n` outputs of one token, with the loads of all its splits in flight at once."""
    pieces: tl.constexpr = (spec.n + spec.block_n - 1) // spec.block_n
    token = (tl.program_id(0) // pieces).to(tl.int64)
    columns = tl.program_id(0) % pieces * spec.block_n + tl.arange(0, spec.block_n)
    # Lanes past the end read the first columns again, which keeps loads whole and unmasked.
    offsets = tl.max_contiguous(tl.multiple_of(columns % spec.padded_n, 4), 4)
    partials += token * (spec.splits * spec.padded_n)
    total = _add_in_order(partials, offsets, spec.padded_n, spec.splits)
    if bias is not None:
        total += tl.load(bias + tl.minimum(columns, spec.n - 1)).to(tl.float32)
    tl.store(y + token * spec.n + columns, total.to(y.dtype.element_ty), mask=columns < spec.n)


@triton.jit
def _arrives_last(counter: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Publish this split's sums. The last split to do so sees them all, and clears the counter."""
    if spec.is_amd:
        # Triton makes only the wave that runs the atomic wait for its stores.
        tl.inline_asm_elementwise(
            "s_waitcnt vmcnt(0)", "=v,~{memory}", [], tl.int32, is_pure=False, pack=1
        )
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == spec.splits - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit
def _add_in_order(
    partials: tl.tensor, offsets: tl.tensor, split_stride: tl.constexpr, splits: tl.constexpr
) -> tl.tensor:
    total = tl.load(partials + offsets, cache_modifier=".cg")
    for split in tl.static_range(1, splits):
        total += tl.load(partials + split * split_stride + offsets, cache_modifier=".cg")
    return total


@triton.jit
def _store_output(
    sums: tl.tensor, bias: tl.tensor | None, y: tl.tensor, tile: Tile, spec: tl.constexpr
) -> None:
    if bias is not None:
        sums += tl.load(bias + tile.first_output + tiles.output_rows(tile, spec)).to(tl.float32)
    rows, columns = tl.arange(0, spec.block_m)[:, None], tl.arange(0, spec.block_n)
    is_output = rows <= tile.last_token
    if spec.n % spec.block_n:
        is_output &= tile.first_output + columns < spec.n
    y = skip_rows(y, tile.first_token, spec.n) + tile.first_output
    tl.store(y + (rows * spec.n + columns), sums.to(y.dtype.element_ty), mask=is_output)
