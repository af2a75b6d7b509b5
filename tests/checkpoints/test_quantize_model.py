import pytest
import torch
from torch import nn

from mxfp4_linear import MXFP4Error, MXFP4Linear, quantize_model
from tests.checkpoints.helpers import mxfp4_layers


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def two_layers():
    return nn.Sequential(nn.Linear(32, 64), nn.Sequential(nn.Linear(64, 5, bias=False)))


@pytest.mark.parametrize("scheme", ["w4a4", "w4a16"])
@pytest.mark.parametrize("rotate", [False, True])
def test_each_layer_becomes_what_from_linear_gives(scheme, rotate):
    model, x = two_layers().eval(), torch.randn(3, 32)
    first, second = (
        MXFP4Linear.from_linear(linear, scheme, rotate=rotate) for linear in (model[0], model[1][0])
    )
    assert quantize_model(model, scheme, rotate=rotate).quantized == ["0", "1.0"]
    assert torch.equal(model(x), second(first(x)))
    assert not any(module.training for module in model.modules())


def test_layers_that_cannot_be_swapped_stay_and_are_listed_with_the_reason():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(10, 32),
            "lm_head": nn.Linear(32, 10),
            "narrow": nn.Linear(48, 32),
            "precise": nn.Linear(32, 32, dtype=torch.float64),
            "custom": Doubling(32, 32),
            "hooked": nn.Linear(32, 32),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
            "attention": nn.MultiheadAttention(32, 2),
            "plain": nn.Linear(32, 32),
        }
    )
    model.lm_head.weight = model.embed.weight
    model.hooked.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="K = 48 is not a multiple of 32: narrow"):
        report = quantize_model(model, ignore=[])
    assert list(mxfp4_layers(model)) == report.quantized == ["plain"]
    assert model.lm_head.weight is model.embed.weight
    words = ["tied", "K = 48", "float64", "Doubling", "hooks", "parametrizations", "directly"]
    assert all(word in why for word, why in zip(words, report.skipped.values(), strict=True))


def test_a_layer_used_twice_stays_one_layer():
    linear = nn.Linear(32, 32)
    block = nn.Sequential(linear)
    model = nn.Sequential(linear, block, block)
    quantize_model(model)
    assert isinstance(model[0], MXFP4Linear)
    assert model[0] is model[1][0] is model[2][0]


def test_a_second_call_changes_nothing():
    model = two_layers()
    assert quantize_model(model, ignore="1").skipped == {"1.0": "ignored on request"}
    first = model[0]
    assert quantize_model(model).skipped == {"0": "already quantized"}
    assert model[0] is first


def test_a_model_on_the_meta_device_takes_its_weights_later():
    model = two_layers()
    with torch.device("meta"):
        empty = two_layers()
    quantize_model(model)
    quantize_model(empty)
    empty.load_state_dict(model.state_dict(), assign=True)
    x = torch.randn(2, 32)
    assert torch.equal(empty(x), model(x))


def test_after_an_error_nothing_has_changed():
    model = two_layers()
    with pytest.raises(MXFP4Error, match="'typo' matches no layer"):
        quantize_model(model, ignore=["typo"])
    with pytest.raises(MXFP4Error, match="bare layer"):
        quantize_model(model[0])
    model[1][0].weight.data[2, 3] = torch.inf
    with pytest.raises(MXFP4Error, match=r"1\.0\.weight: non-finite value inf at \[2, 3\]"):
        quantize_model(model)
    assert not mxfp4_layers(model)
