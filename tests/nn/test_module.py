"""`MXFP4Linear` behaves like a module, and refuses bad input by name."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mxfp4_linear import MXFP4Error, MXFP4Linear, quantize
from mxfp4_linear.kernels.dispatch import execute
from mxfp4_linear.operation import W4A4, Operation
from tests import oracle
from tests.oracle import random_input, random_weight

X = random_input(3, 96)
BIAS = random_input(1, 64, seed=2)[0, :40]


@pytest.fixture
def layer():
    return MXFP4Linear.from_packed(*random_weight(40, 96), BIAS, "w4a16", name="mlp.up_proj")


def addresses(module):
    return [tensor.data_ptr() for tensor in (*module.buffers(), *module.parameters())]


def test_from_linear_quantizes_a_copy(scheme):
    linear = nn.Linear(96, 40, dtype=torch.bfloat16)
    layer = MXFP4Linear.from_linear(linear, scheme=scheme)
    oracle.assert_matches(layer(X), X, *quantize(linear.weight), linear.bias, scheme)
    assert not set(addresses(layer)) & set(addresses(linear))
    assert (
        repr(layer) == f"MXFP4Linear(in_features=96, out_features=40, bias=True, scheme={scheme})"
    )


def test_a_rotated_layer_approximates_the_same_function():
    torch.manual_seed(0)
    linear, x = nn.Linear(96, 40), X.float()
    error = MXFP4Linear.from_linear(linear, "w4a16", rotate=True)(x) - linear(x)
    assert error.norm() < 0.2 * linear(x).norm()


def test_holds_four_and_a_quarter_bits_a_weight():
    layer = MXFP4Linear.from_packed(*random_weight(512, 4096))
    layer(random_input(1, 4096))
    held = sum(tensor.untyped_storage().nbytes() for tensor in layer.buffers())
    assert held == 512 * 4096 * 4.25 / 8 + 2 * 512
    assert not any(isinstance(value, torch.Tensor) for value in vars(layer).values())


def test_state_dict_is_the_plain_layout(layer):
    state = layer.state_dict()
    assert list(state) == ["weight", "weight_scale", "bias"]
    assert all(map(torch.equal, state.values(), (*random_weight(40, 96), BIAS)))
    assert all(tensor.is_contiguous() for tensor in state.values())


def test_loading_twice_keeps_the_storage_and_follows_the_weights(layer):
    before, (packed, scales) = addresses(layer), random_weight(40, 96, seed=7)
    for _ in range(2):
        layer.load_state_dict({"weight": packed, "weight_scale": scales, "bias": -BIAS})
        oracle.assert_matches(layer(X), X, packed, scales, -BIAS, "w4a16")
    assert addresses(layer) == before


def test_typed_storage_loads_like_bytes(layer):
    packed, scales = random_weight(40, 96)
    typed = packed.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    assert torch.equal(MXFP4Linear.from_packed(*typed, BIAS, "w4a16")(X), layer(X))


@pytest.mark.parametrize(
    "transform",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer.float(),
        lambda layer: layer.to("cpu", torch.float32),
        lambda layer: layer.type(torch.float32),
    ],
    ids=["deepcopy", "pickle", "float", "to", "type"],
)
def test_copies_and_casts_keep_the_function(layer, transform):
    expected = layer(X)
    assert torch.equal(transform(layer)(X), expected)


def test_half_casts_the_bias_and_not_the_weights(layer):
    layer.half()
    assert (layer.bias.dtype, layer.weight.dtype) == (torch.float16, torch.float16)
    oracle.assert_matches(layer(X.half()), X.half(), *random_weight(40, 96), BIAS.half(), "w4a16")


@pytest.mark.parametrize("assign", [False, True])
def test_a_meta_layer_gives_shapes_and_then_loads(layer, assign):
    with torch.device("meta"):
        empty = MXFP4Linear.from_linear(nn.Linear(96, 40, dtype=torch.bfloat16), "w4a16")
    assert empty(X.to("meta")).shape == (3, 40)
    assert empty.state_dict()["weight"].shape == (40, 48)
    with pytest.raises(RuntimeError, match="assign=True"):
        empty.load_state_dict(layer.state_dict())
    if not assign:
        empty.to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict(), assign=assign)
    assert torch.equal(empty(X), layer(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(40, 96)}, r"uint8 codes of shape \[40, 48\]"),
        ({"weight_scale": torch.full((40, 3), 255, dtype=torch.uint8)}, "scale byte 255"),
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"weight_scale": [1, 2]}, "weight_scale is a list"),
        ({"input_scale": torch.zeros(1)}, "not a positive finite number"),
        ({"input_scale": torch.ones(40)}, "must be one float"),
        ({"input_rotation": torch.tensor([32])}, "saved with rotate=True"),
        ({"input_rotation": torch.eye(64)}, "not one that state_dict"),
        ({"bias": torch.ones(41)}, r"bias .* shape \[41\]"),
        ({"bias": torch.full((40,), torch.nan)}, "non-finite"),
    ],
)
def test_a_refused_load_changes_nothing(layer, change, message):
    expected = layer(X)
    packed, scales = random_weight(40, 96, seed=7)
    state = {"weight": packed, "weight_scale": scales, "bias": -BIAS} | change
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert torch.equal(layer(X), expected)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(3, 64), r"shape \[3, 64\].*in_features = 96"),
        (torch.ones(()), r"shape \[\]"),
        (torch.ones(3, 96, dtype=torch.float64), "dtype torch.float64"),
        (torch.ones(3, 96, dtype=torch.int64), "dtype torch.int64"),
        (torch.ones(3, 96).to_sparse(), "layout is torch.sparse_coo"),
        (torch.nested.nested_tensor([X, X[:2]], layout=torch.jagged), "layout is nested"),
        (torch.ones(3, 96, device="meta"), "device meta and the layer on cpu"),
    ],
)
def test_a_bad_input_names_the_layer(layer, x, message):
    with pytest.raises(MXFP4Error, match=rf"^mlp\.up_proj: .*{message}"):
        layer(x)


def test_bad_weights_name_the_layer():
    with pytest.raises(MXFP4Error, match=r"^Linear\(in_features=48.*multiple of 32"):
        MXFP4Linear.from_linear(nn.Linear(48, 8))
    broken = nn.Linear(32, 8)
    broken.weight.data[5, 6] = torch.nan
    with pytest.raises(MXFP4Error, match=r"^head: non-finite weight nan at row 5, column 6"):
        MXFP4Linear.from_linear(broken, name="head")
    with pytest.raises(MXFP4Error, match="unknown scheme 'w8a8'"):
        MXFP4Linear.from_linear(nn.Linear(32, 8), scheme="w8a8")


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: X @ weight.T,
        lambda weight: weight.data.add_(1),
        lambda weight: setattr(weight, "data", torch.zeros(40, 96, dtype=torch.bfloat16)),
        lambda weight: weight.data_ptr(),
    ],
    ids=["read", "update", "assign", "address"],
)
def test_weight_has_a_shape_but_refuses_to_pass_for_values(layer, use):
    assert (layer.weight.shape, layer.weight.dtype) == ((40, 96), torch.bfloat16)
    with pytest.raises(MXFP4Error, match=r"mlp\.up_proj: \.weight holds no values"):
        use(layer.weight)


def test_torchs_fused_encoder_path_does_not_skip_the_layer():
    encoder = nn.TransformerEncoderLayer(96, 2, 64, dropout=0, batch_first=True)
    encoder.linear1 = MXFP4Linear.from_linear(encoder.linear1)
    x = X.float()[None]
    expected = encoder(x)
    with torch.no_grad():
        torch.testing.assert_close(encoder.eval()(x), expected)


def test_autocast_casts_the_input_and_nothing_else(layer):
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(X.float())
    assert torch.equal(y, layer(X))


def test_reference_holds_only_a_slice_of_the_weight_in_float(monkeypatch):
    monkeypatch.setenv("MXFP4_LINEAR_BACKEND", "reference")

    class LargestFloat(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                self.elements = max(self.elements, result.numel())
            return result

    weight = MXFP4Linear.from_packed(*random_weight(4096, 4096)).packed_weight
    with LargestFloat() as seen:
        execute.run(random_input(1, 4096), weight, None, Operation(W4A4))
    assert 4096 < seen.elements <= 4096 * 4096 // 16


def test_an_unknown_or_unusable_forced_backend_is_an_error(layer, monkeypatch):
    monkeypatch.setenv("MXFP4_LINEAR_BACKEND", "fastest")
    with pytest.raises(MXFP4Error, match="MXFP4_LINEAR_BACKEND=fastest: unknown backend"):
        layer(X)
    monkeypatch.setenv("MXFP4_LINEAR_BACKEND", "cuda")
    with pytest.raises(MXFP4Error, match="needs an NVIDIA GPU"):
        layer(X)
