"""A switch layer's state dict loads only into the function that it was trained for."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import monofast as mf
from tests.layers.checks import through_safetensors

NAMES = ["age", "debt", "pay"]
BUILDS = {
    "layer": lambda **options: mf.SwitchLinear(3, 4, **options),
    "network": lambda **options: mf.SwitchMLP([1, 0, 0], (4, 4), **options),
}
TRIPS = {
    "plain": lambda state: state,
    "safetensors": through_safetensors,
    "float16": lambda state: {key: value.half() for key, value in state.items()},
    "bfloat16": lambda state: {key: value.bfloat16() for key, value in state.items()},
    "mean": lambda state: {key: torch.stack([value] * 3).mean(0) for key, value in state.items()},
    "in place": lambda state: {key: value.clone().mul_(0.9) for key, value in state.items()},
}


def assert_refused(model, state, message):
    before = copy.deepcopy(model.state_dict())
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state, strict=strict)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ({"activation": "relu"}, {"activation": "tanh"}),
        ({"activation": "elu"}, {"activation": "selu"}),
        ({"activation": nn.CELU(0.25)}, {"activation": nn.CELU(1)}),
        ({"activation": nn.CELU(0.5)}, {"activation": nn.ELU(0.5)}),
        ({"activation": nn.LeakyReLU(0.01)}, {"activation": nn.LeakyReLU(0.01001)}),
        ({"activation": nn.Softplus(1)}, {"activation": nn.Softplus(2)}),
        ({"switch": "input"}, {"switch": "output"}),
    ],
)
def test_another_activation_or_switch_is_refused_before_any_copy(build, trip, saved, other):
    state = trip(build(**saved).state_dict())
    build(**saved).load_state_dict(state)
    assert_refused(build(**other), state, "saved with activation=.*but this one has")


@pytest.mark.parametrize(
    ("saved", "same"),
    [
        ({"activation": "elu"}, {"activation": nn.CELU(1)}),
        ({"activation": "relu"}, {"activation": nn.LeakyReLU(0)}),
        ({"activation": "softplus"}, {"activation": nn.Softplus()}),
        ({"activation": nn.CELU(0.1)}, {"activation": nn.CELU(np.float32(0.1))}),
        ({"activation": "identity"}, {"activation": nn.LeakyReLU(1), "switch": "output"}),
    ],
)
def test_the_same_function_loads_however_it_is_spelled(saved, same):
    BUILDS["layer"](**same).load_state_dict(BUILDS["layer"](**saved).state_dict())


@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
def test_names_are_compared_where_both_sides_have_them(trip):
    def build(names):
        return nn.Sequential(BUILDS["network"](feature_names=names))

    state = trip(build(NAMES).state_dict())
    assert_refused(build(["age", "pay", "debt"]), state, "in another order")
    build(np.array(NAMES)).load_state_dict(state)
    build(None).load_state_dict(state)
    build(NAMES).load_state_dict(trip(build(None).state_dict()))


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_weights_without_a_record_load_strictly(build):
    weights, model = dict(build(activation="tanh").named_parameters()), build()
    model.load_state_dict(weights)
    assert all(map(torch.equal, model.parameters(), weights.values()))
    assert weights.keys() == dict(model.named_parameters()).keys()


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_an_average_over_different_activations_is_refused(share):
    one, two = (BUILDS["layer"](activation=name).state_dict() for name in ("relu", "tanh"))
    mixed = {key: share * one[key] + (1 - share) * two[key] for key in one}
    with pytest.raises(RuntimeError, match="the state dict of this SwitchLinear"):
        BUILDS["layer"]().load_state_dict(mixed)


def test_the_saved_form_is_stable():
    bits = mf.SwitchLinear(1, 1, activation=nn.CELU(0.25)).state_dict()["_extra_state"]
    assert np.packbits(bits.numpy() > 0).tobytes() == b"celu(0.25) input".ljust(32)
