"""Bit tricks and comparisons that the scalar and vector units share."""

import operator

import numpy as np

COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lg": lambda left, right: (left < right) | (left > right),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def reverse_bits(value):
    octets = np.ascontiguousarray(value, np.uint32).view(np.uint8)
    return (
        np.packbits(np.unpackbits(octets, axis=-1), axis=-1, bitorder="little")
        .view(np.uint32)
        .byteswap()
    )


def bit_field(value, offset, width):
    """Sign-extended if `value` is signed."""
    offset, width = offset.astype(np.int64), width.astype(np.int64)
    field = value.astype(np.int64) >> offset & (1 << width) - 1
    if value.dtype.kind == "i":
        field = field - ((field << 1) & (1 << width))
    return field.astype(value.dtype)


def leading_zeros(value):
    """-1 for zero."""
    return np.where(value == 0, -1, 32 - np.frexp(value.astype(np.float64))[1]).astype(np.int32)


def trailing_zeros(value):
    """-1 for zero."""
    below_lowest_bit = ~value & (value - 1)
    return np.where(value == 0, -1, np.bitwise_count(below_lowest_bit).astype(np.int32))


def high_product(left, right):
    wide = np.int64 if left.dtype.kind == "i" else np.uint64
    return (left.astype(wide) * right.astype(wide) >> 32).astype(left.dtype)
