"""The kernels' one argument, and the scratch memory that it points into."""

import ctypes
from typing import Any

import torch

from mxfp4_linear.intmath import round_up
from mxfp4_linear.kernels.problem import Problem
from mxfp4_linear.weights.packed import PackedWeight

TYPE_NUMBERS = {None: 0, torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}

Matrix = tuple[int, int, int, int]  # the addresses of codes, scales, row ranges and bias
NO_MATRIX = (0, 0, 0, 0)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Call(ctypes.Structure):
    """Call, in common/call.cuh."""

    _fields_ = [
        *_fields(ctypes.c_uint64, "x y"),
        *_fields(ctypes.c_uint64 * 4, "weight gate"),
        *_fields(ctypes.c_uint64, "input_scale norm_weight residual new_residual"),
        *_fields(ctypes.c_uint64, "scratch token_scales has_wide_tokens flags partials"),
        *_fields(ctypes.c_uint64, "top_k_index top_k_weights row_of_pair pair_of_row token_tiles"),
        *_fields(ctypes.c_int, "tokens tile_tokens prepared_rows n k bias_type"),
        *_fields(ctypes.c_int, "split_steps input_steps prefetch_steps prefetch_distance"),
        *_fields(ctypes.c_int, "reads_weights_once follows_our_call flag_count"),
        *_fields(ctypes.c_int, "experts top_k pairs_per_input pairs_per_token"),
        *_fields(ctypes.c_int, "index_bytes router_weight_type"),
        *_fields(ctypes.c_float, "epsilon limit alpha offset"),
    ]


def problem_fields(problem: Problem) -> dict[str, Any]:
    """The fields of a `Call` that the problem alone decides."""
    fields = {"n": problem.n, "k": problem.k, "bias_type": TYPE_NUMBERS[problem.bias_dtype]}
    if routing := problem.routing:
        fields |= {
            "experts": routing.experts,
            "top_k": routing.top_k,
            "pairs_per_input": routing.top_k if problem.operation.activation else 1,
            "index_bytes": routing.index_dtype.itemsize,
            "router_weight_type": TYPE_NUMBERS[routing.weight_dtype],
        }
    if each := problem.operation.activation:
        return fields | {"limit": each.limit, "alpha": each.alpha, "offset": each.offset}
    return fields


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def matrix(weight: PackedWeight | None, bias: torch.Tensor | None) -> Matrix:
    if weight is None:
        return NO_MATRIX
    ranges, offsets = weight.row_ranges.data_ptr(), 0 if bias is None else bias.data_ptr()
    return weight.codes.data_ptr(), weight.scales.data_ptr(), ranges, offsets


def total_bytes(parts: dict[str, int]) -> int:
    return sum(round_up(size, 256) for size in parts.values())


def lay_out(start: int, parts: dict[str, int]) -> dict[str, int]:
    """Turn the sizes of some parts into addresses, one after another."""
    addresses = {}
    for name, size in parts.items():
        addresses[name] = start
        start += round_up(size, 256)
    return addresses
