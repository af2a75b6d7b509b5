"""The contract of fused calls and of experts, in float64.

A value that is rounded between two steps may land on either side of a boundary. So each step gives
its exact result with a doubt, and only elements that lie near a boundary widen the next step's.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tests import oracle

_FUNCTION_BITS = 18  # of exp, tanh and erf in a kernel
_NORM_BITS = 19


class Weight(NamedTuple):
    """A projection in the plain layout. For experts each tensor has E in front."""

    packed: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None

    def to(self, device):
        return Weight(*(None if each is None else each.detach().to(device) for each in self))

    def expert(self, index):
        return Weight(*(None if each is None else each[index] for each in self))


def random_stack(experts, n, k, seed=0, bias_dtype=None, static=False):
    """Sums of `oracle.random_input` come out near 1, where activations bend and reach limits."""
    top = 126 - k.bit_length() // 2
    packed, scales = oracle.random_weight(experts * n, k, seed, (top - 3, top))
    generator = torch.Generator().manual_seed(seed)
    bias = torch.randn(experts, n, generator=generator).to(bias_dtype) if bias_dtype else None
    scale = (4 + 4 * torch.rand(experts, 1, generator=generator)) / 448 if static else None
    return Weight(packed.view(experts, n, -1), scales.view(experts, n, -1), bias, scale)


def random_projection(n, k, seed=0, bias_dtype=None, static=False):
    return random_stack(1, n, k, seed, bias_dtype, static).expert(0)


def random_routing(tokens, experts, top_k, seed=0):
    generator = torch.Generator().manual_seed(seed)
    index = torch.rand(tokens, experts, generator=generator).argsort(1)[:, :top_k].contiguous()
    return index, 0.25 + torch.rand(tokens, top_k, generator=generator)


def assert_fused_matches(
    y,
    x,
    up,
    scheme,
    activation=None,
    gate=None,
    norm_weight=None,
    epsilon=0.0,
    residual=None,
    new_residual=None,
    rotated=False,
    sum_bits=20,
    product=oracle.exact_product,
):
    """`up` and `gate` are `Weight`s or tuples, and `activation` is an `Activation`."""
    up, gate = (each and Weight(*each).to(x.device) for each in (up, gate))
    assert (y.dtype, y.shape) == (x.dtype, (*x.shape[:-1], len(up.packed)))
    dtype, values = x.dtype, x.detach().flatten(0, -2).double()
    if residual is not None:
        values = (values + residual.detach().reshape(values.shape)).to(dtype).double()
        total = new_residual.detach().reshape(values.shape).double()
        torch.testing.assert_close(total, values, rtol=0, atol=0, equal_nan=True)
    is_finite, doubt = values.isfinite().all(1, True), torch.zeros_like(values)
    if norm_weight is not None:
        values = values / (values.square().mean(1, True) + epsilon).sqrt() * norm_weight.detach()
        doubt = 2.0**-_NORM_BITS * values.abs()
    layer = _Layer(scheme, rotated, dtype, sum_bits, product)
    oracle.assert_within(y, *layer.activated(values, doubt, up, gate, activation), is_finite)


def assert_experts_match(
    y,
    x,
    gate,
    up,
    down,
    top_k_index,
    top_k_weights,
    scheme,
    activation,
    weighs_input=False,
    rotated=False,
    sum_bits=20,
    product=oracle.exact_product,
):
    """`gate` (or None), `up` and `down` are stacked `Weight`s or tuples."""
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    gate, up, down = (each and Weight(*each).to(x.device) for each in (gate, up, down))
    values = x.detach().double()
    exact, doubt = torch.zeros_like(values), torch.zeros_like(values)
    is_real = (top_k_index >= 0) & (top_k_index < len(up.packed))
    loads = top_k_index[is_real].bincount().tolist()
    for expert in top_k_index[is_real].unique().tolist():
        layer = _Layer(
            scheme, rotated, x.dtype, sum_bits, partial(product, experts=(loads, expert))
        )
        tokens, slots = torch.where(top_k_index == expert)
        rows, factor = values[tokens], top_k_weights.detach()[tokens, slots, None].double()
        if weighs_input:
            rows, factor = (rows * factor).float().double(), torch.ones_like(factor)
        first = up.expert(expert), gate and gate.expert(expert)
        inner = layer.activated(rows, torch.zeros_like(rows), *first, activation)
        last = down.expert(expert)
        term, term_doubt = layer.rounded(*layer.sums(*layer.inputs(*inner, last), last))
        exact.index_add_(0, tokens, term * factor)
        doubt.index_add_(0, tokens, (term_doubt + 2.0**-21 * term.abs()) * factor.abs())
    is_finite = values.isfinite().all(1, True) | ~is_real.any(1, True)
    oracle.assert_within(y, exact, doubt, is_finite)


def activate(activation, gate, up):
    function, _, limit, alpha, offset = activation
    g = up if gate is None else gate
    if gate is not None and function not in ("silu_step", "situ"):
        g = g.clamp(max=limit)
    bent = {
        "silu": lambda: g / (1 + (-alpha * g).exp()),
        "gelu": lambda: g * (-g / math.sqrt(2)).erfc() / 2,
        "gelu_tanh": lambda: g / (1 + (-math.sqrt(8 / math.pi) * (g + 0.044715 * g**3)).exp()),
        "relu2": lambda: g.clamp(min=0) ** 2,
        "silu_step": lambda: (g / (1 + (-g).exp())).clamp(max=limit),
        "situ": lambda: alpha * (g / alpha).tanh() / (1 + (-g).exp()),
    }[function]()
    if gate is None:
        return bent
    is_soft = function == "situ" and limit < math.inf
    return bent * ((limit * (up / limit).tanh() if is_soft else up.clamp(-limit, limit)) + offset)


class _Layer(NamedTuple):
    """Each method takes values and their doubts, and returns the same."""

    scheme: str
    rotated: bool
    dtype: torch.dtype
    sum_bits: int
    product: Callable

    def rounded(self, values, doubt):
        low, middle, high = ((values + lean * doubt).to(self.dtype).double() for lean in (-1, 0, 1))
        return middle, torch.maximum(high - middle, middle - low)

    def inputs(self, values, doubt, weight):
        values, doubt = self.rounded(values, doubt)
        if self.rotated:
            values = oracle.rotate(values).double()
            doubt = doubt.unflatten(1, (-1, 32)).sum(2).repeat_interleave(32, 1) / math.sqrt(32)
            doubt = doubt + (doubt > 0) * 2.0**-22 * values.abs()

        def by_scheme(values, scaled_like=None):
            rounding = oracle.rounding_of(self.scheme)
            return rounding(values, self.dtype, weight.input_scale, scaled_like)

        middle, sizes = (
            by_scheme(values),
            ((values.abs() - doubt).clamp(min=0), values.abs() + doubt),
        )
        corners = [by_scheme(values + lean * doubt, size) for lean in (-1, 1) for size in sizes]
        # A token's scale may lie between its two ends, which moves a flipped element a bit further.
        return middle, 1.25 * (torch.stack(corners) - middle).abs().amax(0)

    def sums(self, inputs, doubt, weight, partner=None):
        matrix = oracle.decode(weight.packed, weight.scales).T
        bias = 0 if weight.bias is None else weight.bias.double()
        # Flips meet weights of random sign, so many of them add up as noise does.
        flips = torch.minimum(doubt @ matrix.abs(), 4 * (doubt.square() @ matrix.square()).sqrt())
        magnitude = inputs.abs() @ matrix.abs() + abs(bias)
        partner = partner and oracle.decode(partner.packed, partner.scales)
        sums = self.product(inputs, matrix.T, static_scale=weight.input_scale, partner=partner)
        return sums + bias, flips + 2.0**-self.sum_bits * magnitude

    def activated(self, values, doubt, up, gate, activation):
        inputs = self.inputs(values, doubt, up)
        u, u_doubt = self.sums(*inputs, up, gate)
        if activation is None:
            return u, u_doubt
        g, g_doubt = (
            self.sums(*inputs, gate._replace(input_scale=up.input_scale), up)
            if gate
            else (None, None)
        )
        exact = activate(activation, g, u)
        corners = [
            activate(activation, g + g_lean * g_doubt if gate else None, u + u_lean * u_doubt)
            for g_lean in (-1, 0, 1)
            for u_lean in (-1, 1)
        ]
        # As 1 + erf(g) does, a formula may cancel.
        size = exact.abs() + (u.abs() + 1) * (g.abs() + 1 if gate else 1) / 4
        return exact, (torch.stack(corners) - exact).abs().amax(0) + 2.0**-_FUNCTION_BITS * size
