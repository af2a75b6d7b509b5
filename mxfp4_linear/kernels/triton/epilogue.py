"""Device code that adds split-K's partial sums in order, applies the bias and the activation, and
stores the output.

Partial sums are float32 [tokens, splits, up and then any gate, N up to whole tiles].
"""

import triton
import triton.language as tl

from mxfp4_linear.kernels.triton import nonlinearity, tiles
from mxfp4_linear.kernels.triton.bits import skip_rows
from mxfp4_linear.kernels.triton.tiles import Tile


@triton.jit
def finish(
    sums: tl.tensor,
    gate_sums: tl.tensor,
    bias: tl.tensor | None,
    gate_bias: tl.tensor | None,
    y: tl.tensor,
    partials: tl.tensor | None,
    counters: tl.tensor | None,
    tile: Tile,
    spec: tl.constexpr,
) -> None:
    output: tl.constexpr = spec.output
    rows, columns = tl.arange(0, spec.block_m), tl.arange(0, spec.block_n)
    if output.splits == 1:
        store_tile(sums, gate_sums, bias, gate_bias, y, rows, tile, spec)
    else:
        split_stride: tl.constexpr = (1 + output.gated) * output.padded_n
        token_stride: tl.constexpr = output.splits * split_stride
        partials = skip_rows(partials, tile.first_token, token_stride) + tile.first_output
        targets = partials + tile.split * split_stride + (rows[:, None] * token_stride + columns)
        is_token = rows[:, None] <= tile.last_token
        # Another XCD may read these, so they are written through to memory at once.
        tl.store(targets, sums, mask=is_token, cache_modifier=".wt")
        if output.gated:
            tl.store(targets + output.padded_n, gate_sums, mask=is_token, cache_modifier=".wt")
        if spec.last_arriver:  # noqa: SIM102 - the first test is decided at compile time
            if _arrives_last(counters + tile.number, spec):
                offsets = tiles.token_rows(tile, spec)[:, None] * token_stride + columns
                total, gate_total = _add_splits(partials, offsets, output)
                store_tile(total, gate_total, bias, gate_bias, y, rows, tile, spec)


@triton.jit
def store_tile(
    sums: tl.tensor,
    gate_sums: tl.tensor,
    bias: tl.tensor | None,
    gate_bias: tl.tensor | None,
    y: tl.tensor,
    rows: tl.tensor,
    tile: Tile,
    spec: tl.constexpr,
) -> None:
    """`rows` are those of `y`, counted from the tile's first token."""
    n: tl.constexpr = spec.output.n
    outputs = tile.first_output + tiles.output_rows(tile, spec)
    values = _results(sums, gate_sums, bias, gate_bias, outputs, spec.output)
    columns = tl.arange(0, spec.block_n)
    is_output = tl.arange(0, spec.block_m)[:, None] <= tile.last_token
    if n % 4:
        # Outputs are stored singly. Two masks combined for each would spill scalar registers.
        is_output = columns < tl.where(is_output, n - tile.first_output, 0)
    elif n % spec.block_n:
        is_output &= tile.first_output + columns < n
    y = skip_rows(y, tile.first_token, n) + tile.first_output
    targets = y + (rows[:, None] * n + columns)
    tl.store(targets, values.to(y.dtype.element_ty), is_output, cache_modifier=spec.output.cache)


@triton.jit
def mxfp4_reduce(
    partials: tl.tensor,
    bias: tl.tensor | None,
    gate_bias: tl.tensor | None,
    y: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Finish `block_n` outputs of one token, with the loads of all its splits in flight at once."""
    output: tl.constexpr = spec.output
    pieces: tl.constexpr = (output.n + spec.block_n - 1) // spec.block_n
    token = (tl.program_id(0) // pieces).to(tl.int64)
    columns = tl.program_id(0) % pieces * spec.block_n + tl.arange(0, spec.block_n)
    # Lanes past the end read the first columns again, which keeps loads whole and unmasked.
    offsets = tl.max_contiguous(tl.multiple_of(columns % output.padded_n, 4), 4)
    partials += token * (output.splits * (1 + output.gated) * output.padded_n)
    total, gate_total = _add_splits(partials, offsets, output)
    values = _results(total, gate_total, bias, gate_bias, tl.minimum(columns, output.n - 1), output)
    targets = y + token * output.n + columns
    tl.store(
        targets, values.to(y.dtype.element_ty), columns < output.n, cache_modifier=output.cache
    )


@triton.jit
def _arrives_last(counter: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Publish this split's sums. The last split to do so sees them all, and clears the counter."""
    if spec.store_wait != "":
        # Triton makes only the wave that runs the atomic wait for its stores.
        tl.inline_asm_elementwise(
            spec.store_wait, "=v,~{memory}", [], tl.int32, is_pure=False, pack=1
        )
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == spec.output.splits - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit
def _add_splits(
    partials: tl.tensor, offsets: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    total = _add_in_order(partials, offsets, spec)
    return total, _add_in_order(partials + spec.padded_n, offsets, spec) if spec.gated else total


@triton.jit
def _add_in_order(partials: tl.tensor, offsets: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    split_stride: tl.constexpr = (1 + spec.gated) * spec.padded_n
    total = tl.load(partials + offsets, cache_modifier=".cg")
    for split in tl.static_range(1, spec.splits):
        total += tl.load(partials + split * split_stride + offsets, cache_modifier=".cg")
    return total


@triton.jit
def _results(
    sums: tl.tensor,
    gate_sums: tl.tensor,
    bias: tl.tensor | None,
    gate_bias: tl.tensor | None,
    outputs: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)
    if gate_bias is not None:
        gate_sums += tl.load(gate_bias + outputs).to(tl.float32)
    if spec.activation is not None:
        sums = nonlinearity.activate(sums, gate_sums, spec.activation)
    return sums
