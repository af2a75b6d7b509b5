import copy

import pytest
import torch

from mxfp4_linear import load_model
from mxfp4_linear.calibration.blocks import HOST, Stream
from mxfp4_linear.calibration.data.generation import no_progress
from mxfp4_linear.calibration.live import fit_model
from mxfp4_linear.calibration.methods import fisher, smoothquant
from mxfp4_linear.calibration.methods.regression import Regression
from mxfp4_linear.calibration.methods.sensitivity import _outputs_and_gradients
from mxfp4_linear.calibration.streamed import Calibration
from mxfp4_linear.convert import convert
from mxfp4_linear.errors import FallbackWarning
from mxfp4_linear.operation import W4A16, Operation
from tests.calibration.test_calibration import with_outliers
from tests.checkpoints.helpers import logits
from tests.checkpoints.models import tiny_model


@torch.no_grad()
def test_gradients_taken_a_block_at_a_time_are_the_whole_models(monkeypatch):
    torch.manual_seed(0)
    model, ids, measured = tiny_model("qwen2"), torch.randint(3, 100, (1, 64)), []
    blocks = {f"model.layers.{n}": block for n, block in enumerate(model.model.layers)}
    layers = [f"{prefix}.mlp.down_proj" for prefix in blocks]
    monkeypatch.setattr(fisher, "_summary", lambda seen, *_: measured.append(seen[0].gradients))
    fisher.measure_fisher(
        model, blocks, layers, [ids], lambda prefix: copy.deepcopy(blocks[prefix]), no_progress
    )
    whole = _outputs_and_gradients(model, layers, ids, torch.Generator().manual_seed(0))
    for name, gradients in zip(reversed(layers), measured, strict=True):
        expected = whole[name][0][1][0]
        assert (gradients - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "phi"])  # tied, capped, and with a bias
@torch.no_grad()
def test_the_head_gives_its_gradients_on_the_device_if_it_fits(kind, device, fits, recwarn):
    model, calls = tiny_model(kind), []
    stream = Stream(model, list(model.model.layers), torch.randint(3, 100, (3, 16)).split(1))
    expected = fisher._last_gradients(stream, HOST, torch.Generator().manual_seed(0))

    def watch(head, args):
        if head is not model.lm_head:
            if not fits:
                raise torch.OutOfMemoryError
            calls.append(args[0].device.type)

    model.lm_head.register_forward_pre_hook(watch)
    found = fisher._last_gradients(stream, torch.device(device), torch.Generator().manual_seed(0))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert calls == [torch.device(device).type] * 2 * fits
    assert sum(each.category is FallbackWarning for each in recwarn) == (not fits)
    assert model.lm_head.weight.device == HOST
    assert "forward" not in vars(model.lm_head)


def test_a_summary_finds_the_shared_direction_and_the_first_tokens_weight():
    torch.manual_seed(0)
    direction, inputs = torch.randn(48).sign(), torch.randn(8, 100, 32)
    gradients = torch.randn(8, 100, 48) + torch.randn(8, 100, 1) * direction
    gradients[:, 0] *= 10
    seen = [fisher._Seen(x, x, g) for x, g in zip(inputs, gradients, strict=True)]
    found = fisher._summary(seen, torch.device("cpu"), torch.Generator().manual_seed(0))
    assert found.first_token == pytest.approx(10, rel=0.3)
    main = torch.linalg.svd(found.costs.shared).U[:, 0]
    assert torch.cosine_similarity(main, direction, dim=0).abs() > 0.95


def test_a_token_is_emphasized_by_its_gradient_within_bounds():
    gradients = torch.ones(2, 1000, 8)
    gradients[1, :4] *= torch.tensor([100, 0, 9, 1e6])[:, None]
    seen = [fisher._Seen(torch.ones(1000, 32), torch.ones(1000, 32), g) for g in gradients]
    found = fisher._summary(seen, torch.device("cpu"), torch.Generator().manual_seed(0))
    emphasis = found.emphasis(1, 1200).flatten()
    assert emphasis[:5].tolist() == pytest.approx([1, 0.76, 2.7, 3.6, 1], rel=0.02)
    assert (emphasis[1000:] == 1).all()
    assert (found.emphasis(2, 5) == 1).all()


def test_tokens_that_mostly_have_no_gradient_all_still_count():
    emphases = fisher._emphases(torch.tensor([0.0, 0, 0, 5])[:, None])
    assert emphases.min() > 0.3
    assert emphases.square().mean() == pytest.approx(1)


def test_each_sequence_is_fitted_with_its_own_emphases(monkeypatch):
    """Gradients are taken on the start of the first two sequences only."""
    shares, add = [], Regression.add

    def watch(self, inputs, exact, share, shortfall):
        shares.append(share.flatten())
        add(self, inputs, exact, share, shortfall)

    monkeypatch.setattr(Regression, "add", watch)
    monkeypatch.setattr(fisher, "LONGEST_SEQUENCE", 64)
    monkeypatch.setattr(fisher, "TOKENS", 128)
    monkeypatch.setattr(fisher, "_emphases", lambda lengths: torch.arange(128.0)[:, None])
    model, operations = tiny_model("qwen2"), {"model.layers.0.mlp.up_proj": Operation(W4A16)}
    fit_model(model, operations, torch.randint(3, 100, (3, 128)))
    expected = torch.ones(3, 128)
    expected[:2, :64] = torch.arange(128.0).view(2, 64)
    torch.testing.assert_close(torch.stack(shares[:3])[:, 1:], expected[:, 1:])


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_gradients_that_tell_nothing_are_not_used(value):
    seen = fisher._Seen(torch.ones(4, 32), torch.ones(4, 32), torch.full((4, 8), value))
    assert fisher._summary([seen], torch.device("cpu"), torch.Generator()) is None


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
