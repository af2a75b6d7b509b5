from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_linear import MXFP4Error, dequantize, quantize
from mxfp4_linear.calibration.methods import gptq, products
from mxfp4_linear.calibration.methods.products import fast_products
from mxfp4_linear.calibration.methods.regression import Regression, token_shares
from mxfp4_linear.calibration.methods.rounding import rounded_input, rounded_weight
from mxfp4_linear.checkpoints.reader import round_to_nearest
from mxfp4_linear.format import rotate_blocks
from mxfp4_linear.operation import FP8, SCHEMES, W4A8, Operation


def regression_of(weight, inputs, exact=None, shortfall=None):
    regression = Regression(weight, has_shortfall=shortfall is not None)
    for part, rows in enumerate(torch.arange(len(inputs)).chunk(4)):
        wanted = inputs if exact is None else exact
        lacking = None if shortfall is None else shortfall[rows]
        regression.add(part % 2, inputs[rows], wanted[rows], inputs.new_ones(len(rows), 1), lacking)
    return regression


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scheme", [W4A8, FP8], ids=str)
def test_gptq_halves_the_output_error_on_inputs_it_has_not_seen(scheme, device):
    torch.manual_seed(0)
    mixing = torch.randn(96, 96) * 0.9 ** torch.arange(96)[:, None]
    seen, unseen = torch.randn(2, 2000, 96) @ mixing
    weight, hessian = torch.randn(40, 96), seen.T @ seen + 0.1 * torch.diag(seen.square().sum(0))
    fit = gptq.fit(weight.to(device), hessian.to(device), Operation(scheme)).cpu()
    errors = []
    for codes, scales, *_ in (fit, round_to_nearest(weight, Operation(scheme))):
        values = (
            codes.view(torch.float8_e4m3fn).float() * scales
            if scheme is FP8
            else dequantize(codes, scales)
        )
        errors.append((unseen @ (values - weight).T).norm())
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("operation", [Operation(W4A8), Operation(W4A8, True), Operation(FP8)])
def test_a_batch_is_rounded_as_each_alone(operation, device):
    torch.manual_seed(0)
    inputs = (torch.randn(3, 200, 96) @ torch.randn(3, 96, 96)).to(device)
    weights = torch.randn(3, 40, 96).to(device)
    problems = [regression_of(*pair).solve() for pair in zip(weights, inputs, strict=True)]
    for problem, fit in zip(problems, gptq.fit_together(problems, operation), strict=True):
        alone = gptq.fit(*problem, operation)
        assert (fit.packed == alone.packed).float().mean() > 0.92
        torch.testing.assert_close(fit.errors.sum(0), alone.errors.sum(0), rtol=0.02, atol=0)


@pytest.mark.parametrize("before", ["none", "ieee", "tf32"])
def test_tensor_cores_are_allowed_only_for_a_while(before, request):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = before
    with fast_products(torch.device("cuda")):
        assert flags.fp32_precision == "tf32"
    assert flags.fp32_precision == before
    assert before == "tf32" or not flags.allow_tf32  # reading it fails if the two disagree


@given(rank=st.integers(1, 3), exponent=st.integers(-100, 100), seed=st.integers(0, 99))
def test_a_singular_hessian_is_no_worse_than_plain_rounding(rank, exponent, seed):
    torch.manual_seed(seed)
    inputs, unit = torch.randn(rank, 64), torch.randn(16, 64)
    unit[3] = 0
    fit = gptq.fit(*regression_of(unit * 2.0**exponent, inputs).solve())
    fitted, plain = dequantize(*fit[:2]) / 2.0**exponent, dequantize(*quantize(unit))
    assert (inputs @ (fitted - unit).T).norm() <= (inputs @ (plain - unit).T).norm()
    assert (fitted - unit).norm() < 0.2 * unit.norm()
    assert not fitted[3].any()


def test_a_layer_corrects_what_is_systematic_and_leaves_what_is_noise():
    torch.manual_seed(0)
    weight, distortion = torch.randn(40, 64), torch.eye(64) + torch.randn(64, 64) / 50
    exact, unseen, noise = torch.randn(3, 1000, 64)

    def error(weight_found):
        return (unseen @ distortion @ weight_found.T - unseen @ weight.T).norm()

    assert error(regression_of(weight, exact @ distortion, exact).solve()[0]) < error(weight) / 3
    lacking = torch.randn(40, 64) / 10
    found = regression_of(weight, exact, shortfall=exact @ lacking.T).solve()[0]
    assert (found - weight - lacking).norm() < lacking.norm() / 3
    least_squares = torch.linalg.lstsq(exact, noise[:, :40]).solution
    found = regression_of(weight, exact, shortfall=noise[:, :40]).solve()[0]
    assert (found - weight).norm() < least_squares.norm() / 10


def test_noisy_inputs_do_not_shrink_a_layer():
    torch.manual_seed(0)
    weight, (exact, noise) = torch.randn(40, 64), torch.randn(2, 4000, 64)
    found = regression_of(weight, exact + noise / 2, exact).solve()[0]
    assert (found * weight).sum() / weight.square().sum() == pytest.approx(1, abs=0.02)


def test_outputs_cancel_one_anothers_errors_where_those_cost_most():
    torch.manual_seed(0)
    weight, costs = torch.randn(128, 64), gptq.OutputCosts(torch.rand(128) + 1, torch.randn(128, 4))

    def cost(given):
        error = (dequantize(*gptq.fit(weight, torch.eye(64), costs=given)[:2]) - weight).T
        error = error * costs.own
        return error.square().sum() + (error @ costs.shared).square().sum()

    assert cost(costs) < cost(None) / 1.8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_revisiting_several_blocks_at_once_is_revisiting_each(device, monkeypatch):
    torch.manual_seed(0)
    inputs = torch.randn(500, 352) + torch.randn(500, 8) @ torch.randn(8, 352)
    problem = torch.randn(24, 352).to(device), (inputs.T @ inputs).to(device)
    monkeypatch.setattr(products, "cpu_has_bfloat16", bool)
    together = gptq.fit(*problem)
    monkeypatch.setattr(gptq, "_SPAN", 1)
    assert (gptq.fit(*problem).packed == together.packed).float().mean() > 0.98
    monkeypatch.setattr(gptq, "_REVISITS", 0)
    assert together.errors[:, 0].sum() < 0.97 * gptq.fit(*problem).errors[:, 0].sum()


def test_the_first_token_counts_for_more_but_no_token_for_too_much():
    rows = torch.tensor([0.5, 1, 1, 1, 30])[:, None]
    assert token_shares(rows, first=4).flatten().tolist() == pytest.approx([4, 1, 1, 1, 0.1])
    assert token_shares(rows, first=40)[0].item() == pytest.approx(6)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
def test_inputs_are_rounded_as_the_format_defines(scheme):
    torch.manual_seed(0)
    x = torch.randn(41, 64) * 2.0 ** torch.arange(-100, 101, 5)[:, None]
    ties = torch.arange(-31, 33)[None] / 4
    for rows in (x, x.bfloat16().float(), ties, ties.clamp(-6.75, 6.75), torch.zeros(1, 64)):
        assert torch.equal(rounded_input(Operation(scheme), rows), scheme.round(rows, rows.dtype))
    x = torch.randn(8, 64)
    expected = rotate_blocks(scheme.round(rotate_blocks(x), x.dtype))
    torch.testing.assert_close(rounded_input(Operation(scheme, rotate=True), x), expected)


@pytest.mark.parametrize("operation", [Operation(W4A8), Operation(W4A8, True), Operation(FP8)])
def test_the_check_rounds_weights_as_convert_does(operation):
    torch.manual_seed(0)
    weight = (torch.randn(64, 21) * 2.0 ** torch.arange(-40, 41, 4)).bfloat16().float().T
    codes, scales, *_ = round_to_nearest(weight, operation)
    if operation.scheme is FP8:
        stored = codes.view(torch.float8_e4m3fn).float() * scales
    else:
        stored = dequantize(codes, scales)
    stored = rotate_blocks(stored) if operation.rotate else stored
    assert torch.equal(rounded_weight(operation, weight), stored)


def test_non_finite_inputs_are_refused():
    with pytest.raises(MXFP4Error, match="not finite"):
        regression_of(torch.ones(1, 32), torch.full((4, 32), torch.nan)).solve()
