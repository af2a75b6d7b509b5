import pytest
import torch
from torch import nn

from mxfp4_linear import load_model
from mxfp4_linear.calibration import backward
from mxfp4_linear.calibration.blocks import HOST, Blockwise, replacing_outputs
from mxfp4_linear.calibration.job import Batch
from mxfp4_linear.calibration.live import fit_model
from mxfp4_linear.calibration.methods import fisher, smoothquant
from mxfp4_linear.calibration.methods.regression import Regression
from mxfp4_linear.calibration.objective import Prediction
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.operation import W4A16, Operation
from tests.calibration.own_model import OwnConfig, OwnForCausalLM
from tests.calibration.test_architectures import IDS, UNUSUAL, job_of
from tests.calibration.test_calibration import with_outliers
from tests.checkpoints.helpers import logits
from tests.checkpoints.models import build_model, tiny_model


@pytest.mark.parametrize("kind", ["qwen2", "own", "shared keys", "t5", "no head"])
@torch.no_grad()
def test_gradients_taken_a_block_at_a_time_are_the_whole_models(kind):
    model = build_model(*UNUSUAL[kind]) if kind in UNUSUAL else None
    model = model or (OwnForCausalLM(OwnConfig()) if kind == "own" else tiny_model(kind))
    job, ids, outputs, found = job_of(model), IDS[:2, :64], {}, {}
    for step in backward.pass_back(job, ids.split(1), ""):
        names = [name for name, m in step.block.named_modules() if isinstance(m, nn.Linear)]

        def keep(batch, call, seen):
            found.update({f"{call.prefix}.{name}": s[-1].gradient for name, s in seen.items()})

        step.differentiate(names, keep)

    def record(name, _, output):
        outputs[name] = output
        return output.clone()

    with torch.enable_grad(), replacing_outputs(model, found, record):
        whole = job.objective(model, ids)
    gradient, wanted = whole.drawn_gradient(0, HOST), list(outputs.values())
    gradients = torch.autograd.grad(whole.values, wanted, gradient, materialize_grads=True)
    assert len(found) >= 12
    for name, expected in zip(outputs, gradients, strict=True):
        assert (found[name] - expected).norm() <= 0.1 * expected.norm(), name


@pytest.mark.parametrize("are_logits", [True, False])
def test_the_squares_of_drawn_gradients_give_the_loss_of_a_small_change(are_logits):
    torch.manual_seed(0)
    exact, change = Prediction(torch.randn(4, 1000, 8), are_logits), torch.randn(4, 1000, 8) / 20
    estimate = (exact.drawn_gradient(0, HOST) * change).sum(-1).square().mean() / 2
    loss = Prediction(exact.values + change, are_logits).losses(exact).mean()
    assert estimate.item() == pytest.approx(loss.item(), rel=0.1)


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "phi"])  # tied, capped, and with a bias
@torch.no_grad()
def test_the_head_runs_on_the_device_if_it_fits(kind, device, fits, recwarn, monkeypatch):
    model, calls = tiny_model(kind), []
    expected, forward = logits(model), nn.Linear.forward

    def watch(layer, x):
        calls.append((layer is model.lm_head, x.device.type))
        return forward(layer, x)

    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(nn.Linear, "forward", watch)
    if not fits:
        monkeypatch.setattr("copy.deepcopy", refuse)
    with Blockwise(model, {}, None, torch.device(device)).fast_head():
        torch.testing.assert_close(logits(model), expected, atol=0.03, rtol=0.01)
    assert calls[-1] == ((False, torch.device(device).type) if fits else (True, "cpu"))
    assert sum(each.category is FallbackWarning for each in recwarn) == (not fits)
    assert model.lm_head.weight.device == HOST
    assert "forward" not in vars(model.lm_head)


def test_a_summary_finds_the_shared_direction_and_the_first_tokens_weight():
    torch.manual_seed(0)
    direction = torch.randn(48).sign()
    gradients = torch.randn(8, 100, 48) + torch.randn(8, 100, 1) * direction
    gradients[:, 0] *= 10
    found = fisher._summary(gradients)
    assert found.first_token == pytest.approx(10, rel=0.3)
    main = torch.linalg.svd(found.costs.shared).U[:, 0]
    assert torch.cosine_similarity(main, direction, dim=0).abs() > 0.95


def test_gradients_of_low_rank_are_summarized_whole(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(fisher, "RANK", 16)
    gradients = torch.randn(300, 6) @ torch.randn(6, 48)
    own, shared = fisher._output_costs(gradients.clone())
    wanted = (gradients / own).T @ (gradients / own)
    assert (shared @ shared.T - wanted).norm() < 0.02 * wanted.norm()


def test_an_output_that_the_directions_miss_costs_no_less_than_was_seen(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(fisher, "RANK", 4)
    gradients = torch.randn(300, 48) * torch.logspace(0, 2, 48)
    own, shared = fisher._output_costs(gradients.clone())
    assert (own.square() * (1 + shared.square().sum(1)) > 0.99 * gradients.square().sum(0)).all()


def test_a_token_is_emphasized_by_its_gradient_within_bounds():
    gradients = torch.ones(2, 1000, 8)
    gradients[1, :4] *= torch.tensor([100, 0, 9, 1e6])[:, None]
    second, third = fisher._summary(gradients).emphasis(Batch(torch.ones(2, 1200), 1, 1200))
    assert second[:5, 0].tolist() == pytest.approx([1, 0.76, 2.7, 3.6, 1], rel=0.02)
    assert (second[1000:] == 1).all()
    assert (third == 1).all()


def test_tokens_that_mostly_have_no_gradient_all_still_count():
    emphases = fisher._emphases(torch.tensor([0.0, 0, 0, 5])[:, None])
    assert emphases.min() > 0.3
    assert emphases.square().mean() == pytest.approx(1)


def test_each_sequence_is_fitted_with_its_own_emphases(monkeypatch):
    """Gradients are taken on the start of the first two sequences only."""
    shares, add = {}, Regression.add

    def watch(self, half, inputs, exact, share):
        shares.setdefault(half, share[..., 0])
        add(self, half, inputs, exact, share)

    monkeypatch.setattr(Regression, "add", watch)
    monkeypatch.setattr(backward, "LONGEST_SEQUENCE", 64)
    monkeypatch.setattr(fisher, "TOKENS", 128)
    monkeypatch.setattr(fisher, "_emphases", lambda lengths: torch.arange(128.0).view(2, 64, 1))
    model, operations = tiny_model("qwen2"), {"model.layers.0.mlp.up_proj": Operation(W4A16)}
    fit_model(model, operations, torch.randint(3, 100, (4, 128)))
    expected = torch.ones(3, 128)
    expected[:2, :64] = torch.arange(128.0).view(2, 64)
    torch.testing.assert_close(shares[0][:, 1:], expected[0::2, 1:])
    torch.testing.assert_close(shares[1][:, 1:], expected[1::2, 1:])


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_gradients_that_tell_nothing_are_not_used(value):
    assert fisher._summary(torch.full((1, 4, 8), float(value))) is None


def test_smoothing_enlarges_the_channels_whose_noise_costs_most():
    torch.manual_seed(0)
    inputs, gradients = torch.randn(2, 2000, 32)
    inputs[:, 0] *= 16
    gradients[:, 1] *= 16
    factors = smoothquant.balancing_factors(smoothquant.weighted_sizes(inputs, gradients), 1.0)
    assert factors[:3].tolist() == pytest.approx([4, 1 / 4, 1], rel=0.2)


def test_a_model_without_a_backward_pass_is_still_fitted(ids_file, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("derivative is not implemented")

    original = with_outliers(tiny_model("qwen2"))
    original.save_pretrained(tmp_path / "in")
    monkeypatch.setattr(torch.autograd, "grad", refuse)
    with pytest.warns(FallbackWarning, match=r"no gradients \(derivative is not implemented\)"):
        convert(tmp_path / "in", tmp_path / "fitted", calibrator=Calibration(ids_file))
    convert(tmp_path / "in", tmp_path / "plain")
    fitted, plain = (
        (logits(load_model(tmp_path / name)) - logits(original)).norm()
        for name in ("fitted", "plain")
    )
    assert fitted < 0.9 * plain
