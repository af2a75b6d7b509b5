"""The sums that Hopper's FP8 instructions give under a plan, cut for cut, in float64."""

import torch
import torch.nn.functional as F

RUN_CHUNKS = 3  # of 256 products, that stay in the tensor cores


def product(plan, rounds_to_mxfp4, inputs, weight, static_scale=None, partner=None, experts=None):
    """`partner` is the other weight of a gated call, whose outputs are repaired whole.

    `experts` is the number of tokens of each, and which of them has this weight.
    """
    exact, gated = inputs @ weight.T, partner is not None
    if rounds_to_mxfp4 and has_wide_token(inputs):
        return exact
    unit = 1
    if not rounds_to_mxfp4:  # the cuts fall on the FP8 values, before their token's scale
        top = inputs.abs().amax(1, True) if static_scale is None else 448 * static_scale.to(exact)
        unit = top.float().double().clamp(min=2.0**-100) / 448
        inputs = (inputs / unit).to(torch.float8_e4m3fn).double()
    starts = run_starts(plan, *exact.shape, weight.shape[1], gated, experts).to(exact.device)
    cut_sums = sum_in_runs(inputs, weight, starts, plan.k_warps) * unit
    return torch.where(is_repaired(weight) | (gated and is_repaired(partner)), exact, cut_sums)


def has_wide_token(inputs):
    tops = leading_bit(inputs.abs().unflatten(1, (-1, 32)).amax(2))
    return bool((tops.amax(1) > 2.0**28 * tops.where(tops > 0, torch.inf).amin(1)).any())


def is_repaired(weight):
    """Rows that E4M3 cannot hold get an exact sum."""
    tops = leading_bit(weight.abs().unflatten(1, (-1, 32)).amax(2))
    return tops.amax(1) > 2.0**14 * tops.where(tops > 0, torch.inf).amin(1)


def leading_bit(values):
    return (values.contiguous().view(torch.int64) & 0x7FF << 52).view(torch.float64)


def sum_in_runs(inputs, weight, starts, teams=1):
    """`starts[chunk]` says which outputs begin a run there. Each team has 256 of a chunk's inputs.

    An instruction takes one word of each of a step's four blocks. It lines those 32 products and
    its running sum up with the largest, and keeps 14 bits, cutting towards zero.
    """

    def words(matrix):  # [chunk][instruction][team][row][element]
        padded = F.pad(matrix, (0, -matrix.shape[1] % (256 * teams)))
        by_word = padded.unflatten(1, (-1, teams, 2, 4, 4, 8)).permute(1, 3, 5, 2, 0, 4, 6)
        return by_word.flatten(5).flatten(1, 2)

    def cut(values, top):
        return values - values.fmod(top.clamp(min=2.0**-300) / 2**13)

    total = running = inputs.new_zeros(teams, len(inputs), len(weight))
    for is_start, *chunk in zip(starts, words(inputs), words(weight), strict=True):
        total, running = total + running * is_start, running * ~is_start
        for tokens, rows in zip(*chunk, strict=True):
            left, right = tokens[:, :, None], rows[:, None]
            top = (leading_bit(left) * leading_bit(right)).amax(3).maximum(leading_bit(running))
            running = cut(running, top) + cut(left * right, top[..., None]).sum(3)
            running = cut(running, leading_bit(running))
    return (total + running).sum(0)


def run_starts(plan, tokens, n, k, gated, experts):
    """As [chunk][token][column]. A run also ends where one block's share of K does."""
    chunks = -(-k // (256 * plan.k_warps))
    tile, tiles = tile_numbers(plan, tokens, n, gated, experts)
    cuts = torch.zeros(tiles, chunks, dtype=torch.bool)
    cuts[:, [split * chunks // plan.splits for split in range(plan.splits)]] = True
    if plan.stream_k and tiles % plan.blocks:
        shared = cuts[-min(tiles, tiles % plan.blocks + plan.blocks) :].view(-1)
        workers = min(plan.blocks, len(shared))
        shared[[worker * len(shared) // workers for worker in range(workers)]] = True
    chunk = torch.arange(chunks)
    since_cut = chunk - (cuts * chunk).cummax(1).values
    return (since_cut % RUN_CHUNKS == 0)[tile].permute(2, 0, 1)


def tile_numbers(plan, tokens, n, gated, experts):
    """Return the tile of each output, in the order in which blocks take them, and their count."""
    column = torch.arange(n) // (plan.rows // (1 + gated))
    columns, count = int(column[-1]) + 1, -(-tokens // plan.tokens)
    row = torch.arange(tokens)[:, None] // (8 * -(-tokens // (8 * count)))
    if experts:
        loads, own = experts
        counts = [-(-load // plan.tokens) for load in loads]
        return (sum(counts[:own]) + row) * columns + column, sum(counts) * columns
    band = 1024 // plan.tokens
    first = row // band * band
    return first * columns + column * (count - first).clamp(max=band) + row - first, count * columns
