"""The numerical contract in float64, sharing no arithmetic with the product."""

from functools import partial

import torch

from mxfp4_linear.operation import scheme_named
from tests import hopper_sums

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
VALUES = torch.cat([MAGNITUDES, -MAGNITUDES])


def decode(packed, scales):
    codes = torch.stack([packed % 16, packed // 16], dim=-1).flatten(-2).long()
    return VALUES.to(packed.device)[codes] * powers_of_two(scales.long() - 127).repeat_interleave(
        32, dim=-1
    )


def powers_of_two(exponents):
    return ((exponents.long() + 1023) << 52).view(torch.float64)


def round_to_mxfp4(x, rule="even", scaled_like=None):
    """Round by searching the eight magnitudes. Blocks with a NaN or an Inf become NaN."""
    blocks = x.double().unflatten(-1, (-1, 32))
    largest = (blocks if scaled_like is None else scaled_like.view_as(blocks)).abs().amax(-1, True)
    fraction, exponent = torch.frexp(largest.nan_to_num(1, 1))
    doubled = {"even": fraction >= 0.875, "rceil": fraction > 0.75, "floor": fraction > 1}[rule]
    doubled &= largest < 1.75 * 2.0**127
    scale = powers_of_two(
        (exponent - 3 + doubled.int()).clamp(min=-126 if rule == "rceil" else -127)
    )
    magnitudes = MAGNITUDES.to(x.device)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    scaled = (blocks.abs() / scale).nan_to_num(0, 0).contiguous()
    down, up = torch.bucketize(scaled, midpoints), torch.bucketize(scaled, midpoints, right=True)
    codes = torch.where(down % 2 == 0, down, up)
    rounded = (magnitudes[codes] * scale).copysign(blocks)
    return torch.where(largest.isfinite(), rounded, torch.nan).flatten(-2)


def rotate(x):
    """The contract fixes float32 butterflies, because one bit can change a 4-bit rounding."""
    blocks = x.float().unflatten(-1, (-1, 32))
    index = torch.arange(32, device=x.device)
    for bit in (1, 2, 4, 8, 16):
        partner = blocks[..., index ^ bit]
        blocks = torch.where(index & bit == 0, blocks + partner, partner - blocks)
    return (blocks * 32**-0.5).flatten(-2)


def round_to_float8(x, static_scale=None, scaled_like=None):
    """The contract fixes `r` and `x * r` in float32. A token with a NaN or an Inf becomes NaN."""
    largest = (x if scaled_like is None else scaled_like).double().abs().amax(-1, keepdim=True)
    top = largest if static_scale is None else (448 * static_scale.to(largest)).float().double()
    top = top.clamp(min=2.0**-100)
    scaled = (x.double() * (torch.tensor(448.0).to(top) / top).float()).float().double()
    scaled = scaled.nan_to_num(0).clamp(-448, 448)
    step = powers_of_two((torch.frexp(scaled)[1] - 4).clamp(min=-9))
    return torch.where(largest.isfinite(), (scaled / step).round() * step * (top / 448), torch.nan)


# By scheme: (values, dtype, static scale, the values that set the scales or None) to float64.
ROUNDINGS = {
    "w4a4": lambda values, dtype, scale, like: round_to_mxfp4(values, scaled_like=like),
    "w4a8": lambda values, dtype, scale, like: round_to_float8(values, scale, like),
    "w4a16": lambda values, dtype, scale, like: values.to(dtype).double(),
}


def rounding_of(scheme):
    """A scheme that has no second definition here yet is held to its reference function."""

    def by_its_definition(values, dtype, scale, like):
        return scheme_named(scheme).round(values.float(), dtype, scale).double()

    return ROUNDINGS.get(scheme, by_its_definition)


def effective_input(x, scheme, rotated=False, static_scale=None):
    return rounding_of(scheme)(rotate(x) if rotated else x, x.dtype, static_scale, None)


def exact_product(inputs, weight, **_):
    return inputs @ weight.T


def product_of(plan, scheme):
    """The sums that a plan should give, before float32's error."""
    if plan.backend != "cuda" or not getattr(plan, "float8", False):
        return exact_product
    return partial(hopper_sums.product, plan, scheme_named(scheme).rounds_to_mxfp4)


def assert_matches(
    y,
    x,
    packed,
    scales,
    bias=None,
    scheme="w4a4",
    rotated=False,
    sum_bits=20,
    product=exact_product,
    static_scale=None,
):
    """Hold every element to one rounding of the exact result, plus float32's error in the sum.

    `sum_bits` is the precision of that sum, relative to the sum of the products' magnitudes.
    """
    assert y.dtype == x.dtype
    assert y.shape == (*x.shape[:-1], len(packed))
    inputs = effective_input(x.detach().reshape(-1, x.shape[-1]), scheme, rotated, static_scale)
    weight = decode(packed.to(x.device), scales.to(x.device))
    exact = product(inputs, weight, static_scale=static_scale)
    magnitude = inputs.abs() @ weight.abs().T
    if bias is not None:
        offsets = bias.detach().to(x.device).double()
        exact, magnitude = exact + offsets, magnitude + offsets.abs()
    assert_within(y, exact, 2.0**-sum_bits * magnitude, inputs.isfinite().all(1, True))


def assert_within(y, exact, doubt, is_finite):
    """Hold `y` to one rounding of `exact` plus or minus `doubt`, in the tokens that are finite."""
    actual, limits = y.detach().reshape(exact.shape).double(), torch.finfo(y.dtype)
    allowed = limits.eps / 2 * exact.abs() + doubt
    allowed += max(limits.smallest_normal * limits.eps, 2.0**-140)
    is_close = (actual - exact).abs() <= allowed
    overflows = (exact.abs() + allowed > limits.max) & (actual == exact.sign() * torch.inf)
    is_right = torch.where(is_finite, is_close | overflows, ~actual.isfinite())
    if not is_right.all():
        token, column = (~is_right).nonzero()[0].tolist()
        raise AssertionError(
            f"{(~is_right).sum()} of {is_right.numel()} outputs are wrong, in "
            f"{(~is_right).any(1).sum()} tokens and {(~is_right).any(0).sum()} columns; first at "
            f"[{token}, {column}]: {actual[token, column]}, expected {exact[token, column]} "
            f"within {allowed[token, column]}"
        )


def random_weight(n, k, seed=0, scale_bytes=(118, 124), device="cpu"):
    """Every code, and scales that differ from block to block."""
    options = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(seed)}
    packed = torch.randint(256, (n, k // 2), **options)
    scales = torch.randint(scale_bytes[0], scale_bytes[1] + 1, (n, k // 32), **options)
    return packed.to(device), scales.to(device)


def random_input(m, k, dtype=torch.bfloat16, seed=1, device="cpu"):
    """Normal values whose size differs from block to block, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2.0 ** torch.randint(-2, 3, (m, k // 32, 1), generator=generator)
    values = torch.randn(m, k // 32, 32, generator=generator) * sizes
    return values.flatten(1).to(device, dtype)


def sum_bits_of(plan, scheme="w4a4"):
    """Hopper's FP8 instructions keep about 14 bits of their sum. This is what a test allows
    them when it may not know their operands, or their order, to the last bit.

    They cut each product, and those of FP8 inputs have more bits to lose than those of FP4 ones.
    """
    if not getattr(plan, "float8", False):
        return 20
    return 13 if scheme_named(scheme).input_bits <= 4 else 12
