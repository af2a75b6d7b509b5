import itertools

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

from mxfp4_linear import MXFP4Error, MXFP4Experts, MXFP4Linear, quantize, quantize_model
from mxfp4_linear.model import swap
from mxfp4_linear.operation import SCHEMES
from mxfp4_linear.quantization import CalibrationOptions
from tests.checkpoints.helpers import logits, mxfp4_layers
from tests.checkpoints.models import tiny_model


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def two_layers():
    return nn.Sequential(nn.Linear(32, 64), nn.Sequential(nn.Linear(64, 5, bias=False)))


@pytest.mark.parametrize("scheme", SCHEMES)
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
    words = [
        "output head",
        "K = 48",
        "float64",
        "Doubling",
        "hooks",
        "parametrizations",
        "directly",
    ]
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


def float64_bias(layer):
    layer.bias.data = layer.bias.data.double()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda layer: layer.weight.data.fill_(3e38), r"2\.weight"),
        (lambda layer: layer.bias.data.fill_(torch.nan), "2: .*bias"),
    ],
)
def test_a_late_error_leaves_the_earlier_layers_alone(spoil, cause):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    spoil(model[2])
    before = list(model)
    with pytest.raises(MXFP4Error, match=cause):
        quantize_model(model, rotate=True)
    assert list(model) == before


def test_an_error_leaves_experts_stacked():
    model = tiny_model("mixtral")
    before = list(model.modules())
    model.model.layers[1].mlp.experts.down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(MXFP4Error, match=r"layers\.1\.mlp\.experts\.3\.down_proj"):
        quantize_model(model)
    assert list(model.modules()) == before


@pytest.mark.parametrize(
    ("attach", "reason"),
    [
        (lambda layer: layer.register_full_backward_hook(print), "hooks"),
        (lambda layer: layer.register_full_backward_pre_hook(print), "hooks"),
        (lambda layer: layer.register_state_dict_pre_hook(print), "hooks"),
        (lambda layer: setattr(layer, "forward", abs), "patched forward"),
        (lambda layer: layer.register_buffer("mask", torch.ones(32)), "also holds mask"),
        (
            lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.data.to_sparse())),
            "sparse",
        ),
        (float64_bias, "bias is torch.float64"),
    ],
)
def test_a_layer_stays_if_a_new_one_would_lose_something(attach, reason):
    model = two_layers()
    attach(model[0])
    with pytest.warns(UserWarning, match=reason):
        assert quantize_model(model).quantized == ["1.0"]


def test_hooked_experts_stay():
    model = tiny_model("mixtral")
    hooked = model.model.layers[0].mlp.experts
    hooked.register_forward_hook(print)
    with pytest.warns(UserWarning, match=r"hooks.*layers\.\*\.mlp\.experts"):
        quantize_model(model)
    assert model.model.layers[0].mlp.experts is hooked
    assert isinstance(model.model.layers[1].mlp.experts, MXFP4Experts)


def test_accelerates_hook_moves_to_the_new_layer():
    model, calls = two_layers(), []

    class Counting(ModelHook):
        def post_forward(self, module, output):
            calls.append(type(module))
            return output

    add_hook_to_module(model[0], Counting())
    quantize_model(model)
    model(torch.randn(1, 32))
    assert calls == [MXFP4Linear]


def test_a_model_that_reads_a_weight_gets_an_error_that_names_the_layer():
    class Reads(nn.Sequential):
        def forward(self, x):
            return self[0](x.to(self[0].weight.dtype)) @ self[1].weight.T

    model = Reads(nn.Linear(32, 32), nn.Linear(32, 32))
    assert quantize_model(model).quantized == ["0", "1"]
    with pytest.raises(MXFP4Error, match=r"^1: \.weight holds no values.*unquantized"):
        model(torch.randn(2, 32))


def test_a_calibration_supplies_codes_and_new_parameters(monkeypatch):
    model, zeros = two_layers(), quantize(torch.zeros(64, 32))
    fitted = swap.FittedModel({"0": zeros}, {"0.bias": torch.ones(64)}, {})
    monkeypatch.setattr(CalibrationOptions, "fit", lambda *_: fitted)
    rounded = MXFP4Linear.from_linear(model[1][0])
    quantize_model(model, calibrate=True)
    assert torch.equal(model(torch.randn(1, 32)), rounded(torch.ones(1, 64)))
    with pytest.raises(MXFP4Error, match="need calibrate=True"):
        quantize_model(two_layers(), calibration_tokens=512)


def test_schemes_by_pattern():
    model = two_layers()
    quantize_model(model, "w4a8", scheme_for={"1": "w4a16"})
    assert (model[0].scheme, model[1][0].scheme) == ("w4a8", "w4a16")
    with pytest.raises(MXFP4Error, match="'typo' matches no layer"):
        quantize_model(two_layers(), scheme_for={"typo": "w4a16"})
    with pytest.raises(MXFP4Error, match="engines fuse"):
        quantize_model(tiny_model("mistral"), scheme_for={"k_proj": "w4a16"})


@pytest.mark.filterwarnings("ignore:Quantized")
@pytest.mark.parametrize("step", ["_install", "_untie", "group_experts", "attach_factors"])
def test_an_interruption_at_any_step_undoes_all(step, monkeypatch):
    model = tiny_model("qwen2_moe")
    before = [(module, type(module)) for module in model.modules()], logits(model)
    original, calls = getattr(swap, step), itertools.count()

    def interrupted(*arguments):
        original(*arguments)
        if step != "_install" or next(calls) == 12:
            raise KeyboardInterrupt

    monkeypatch.setattr(swap, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize_model(model, calibration=torch.randint(3, 100, (2, 128)), smooth=True)
    assert [(module, type(module)) for module in model.modules()] == before[0]
    assert torch.equal(logits(model), before[1])
    assert not any(hasattr(module, "smoothing_factors") for module in model.modules())


@pytest.mark.parametrize("failures", [1, 100])
def test_without_memory_float_weights_are_offloaded_or_all_is_undone(failures, monkeypatch):
    model, x = two_layers(), torch.randn(2, 32)
    wanted, install, calls = model(x), swap._install, itertools.count()

    def scarce(*arguments):
        if 0 < next(calls) <= failures:
            raise torch.OutOfMemoryError
        install(*arguments)

    monkeypatch.setattr(swap, "_install", scarce)
    if failures == 1:
        assert quantize_model(model).quantized == list(mxfp4_layers(model))
    else:
        with pytest.raises(torch.OutOfMemoryError):
            quantize_model(model)
        assert torch.equal(model(x), wanted)
