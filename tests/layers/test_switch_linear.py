import pytest
import torch
from torch import nn

import monofast as mf
from tests import backends, oracle
from tests.layers.checks import assert_keeps_scale
from tests.ops.switches import SWITCHES, formula


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("bias", [True, False])
def test_is_the_formula_on_the_parameters_of_a_linear(device, bias, switch):
    layer = mf.SwitchLinear(5, 3, bias, nn.ELU(0.5), switch, device=device, dtype=torch.float64)
    linear = nn.Linear(5, 3, bias, device=device, dtype=torch.float64)
    layer.load_state_dict(linear.state_dict())
    x = torch.randn(2, 4, 5, device=device, dtype=torch.float64)
    expected = formula(x, linear.weight, linear.bias, nn.ELU(0.5), switch)
    with backends.assert_runs(device, backends.switch_kernels([5, 3], x.dtype, device, False)):
        oracle.assert_matches(layer(x), expected, torch.float64)


def test_a_later_change_to_the_activation_module_does_not_reach_the_layer():
    activation = nn.LeakyReLU(0.1)
    layer, x = mf.SwitchLinear(4, 4, activation=activation), torch.randn(9, 4)
    before = layer(x)
    activation.negative_slope = -1.0
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "selu", "softplus", "tanh"])
@pytest.mark.parametrize("width", [16, 17, 128])
def test_a_new_stack_keeps_the_scale_of_its_signal(width, activation, switch):
    layers = [mf.SwitchLinear(width, width, True, activation, switch) for _ in range(16)]
    for depth in (1, 4, 16):
        assert_keeps_scale(nn.Sequential(*layers[:depth]), width)


@pytest.mark.parametrize("widths", [[1024] * 17, [16, 1024, 100, 16], [33, 64, 1]], ids=len)
def test_wide_and_uneven_stacks_keep_the_scale_too(widths):
    assert_keeps_scale(nn.Sequential(*map(mf.SwitchLinear, widths, widths[1:])), widths[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"in_features": -1}, "in_features must not be negative"),
        ({"activation": "gelu"}, "decreases"),
        ({"switch": "post"}, "switch must be 'input' or 'output'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        mf.SwitchLinear(**{"in_features": 2, "out_features": 2, **arguments})


@pytest.mark.parametrize("activation", ["tanh", nn.Tanh()], ids=str)
def test_an_activation_in_the_place_of_bias_is_refused(activation):
    with pytest.raises(TypeError, match="pass that as activation="):
        mf.SwitchLinear(2, 2, activation)
