"""A state holds all that the weights need: rotation and static scales too."""

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from mxfp4_linear import MXFP4Linear
from mxfp4_linear.migrate import mark_rotated
from tests import oracle
from tests.oracle import random_input, random_weight

X, WEIGHT, SCALE = random_input(3, 96), random_weight(40, 96), torch.tensor([0.0123])

pytestmark = pytest.mark.filterwarnings("error")


def rotated(rotate=True):
    return MXFP4Linear.from_packed(*WEIGHT, rotate=rotate)


def static(scheme="w4a8"):
    return MXFP4Linear.from_packed(*WEIGHT, None, scheme, input_scale=SCALE)


def empty(**options):
    return MXFP4Linear(96, 40, bias=False, **options)


def test_rotation_survives_a_safetensors_file():
    state, layer = load(save(rotated().state_dict())), empty(rotate=True)
    layer.load_state_dict(state)
    assert torch.equal(layer(X), rotated()(X))
    with pytest.raises(RuntimeError, match="saved with rotate=True"):
        empty().load_state_dict(state, strict=False)


@pytest.mark.parametrize(("make", "scheme"), [(rotated, None), (static, "w4a8")])
def test_from_safetensors_reads_a_saved_state_whole(make, scheme, tmp_path):
    (tmp_path / "layer.safetensors").write_bytes(save(make().state_dict()))
    layer = MXFP4Linear.from_safetensors(tmp_path / "layer.safetensors", scheme=scheme)
    assert torch.equal(layer(X), make()(X))


def test_unrotated_weights_do_not_load_into_a_rotated_layer():
    model = nn.Sequential(empty(rotate=True))
    with pytest.raises(RuntimeError, match=r"0\.weight: .*saved with rotate=False"):
        model.load_state_dict(nn.Sequential(rotated(False)).state_dict(), strict=False)
    assert not model(X).any()


@pytest.mark.parametrize("keeps_version", [False, True])
def test_a_state_that_cannot_say_is_refused_until_it_is_marked(keeps_version):
    state, layer = rotated().state_dict(), empty(rotate=True)
    del state["input_rotation"]
    state._metadata[""]["version"] = 1
    with pytest.raises(RuntimeError, match=r"do not say that they are rotated.*mark_rotated"):
        layer.load_state_dict(state if keeps_version else dict(state), strict=False)
    assert not layer(X).any()
    layer.load_state_dict(mark_rotated(state, layer))
    assert torch.equal(layer(X), rotated()(X))


def test_a_static_scale_travels_with_the_state_and_reloads_in_place():
    layer = empty(scheme="w4a8")
    layer.load_state_dict(load(save(static().state_dict())))
    oracle.assert_matches(layer(X), X, *WEIGHT, scheme="w4a8", static_scale=SCALE)
    address = layer.input_scale.data_ptr()
    layer.load_state_dict(static().state_dict() | {"input_scale": torch.tensor(0.5)})
    assert (layer.input_scale.data_ptr(), layer.input_scale.item()) == (address, 0.5)
    with pytest.raises(RuntimeError, match="input_scale is missing"):
        layer.load_state_dict(rotated(False).state_dict())


@pytest.mark.parametrize("cast", [nn.Module.bfloat16, lambda layer: layer.type(torch.float16)])
def test_a_cast_does_not_round_a_static_scale(cast):
    assert torch.equal(cast(static()).input_scale, SCALE)


def test_a_static_scale_is_in_force_only_where_tokens_are_scaled():
    layer = static("w4a16")
    oracle.assert_matches(layer(X), X, *WEIGHT, scheme="w4a16")
    layer.scheme = "w4a8"
    oracle.assert_matches(layer(X), X, *WEIGHT, scheme="w4a8", static_scale=SCALE)
