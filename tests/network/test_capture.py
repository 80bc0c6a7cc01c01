"""A captured `Network` computes what the model does, with the model's own parameters."""

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import monofast as mf
from monofast.network.activations import KINDS
from monofast.network.capture import capture, capture_relu_mlp
from monofast.ops.switch.reference import signed_weight


def output(network, x):
    x = network.input_activation.of(x)
    for index, layer in enumerate(network.layers):
        weight, bias, of = layer.weight, layer.bias, layer.activation.of
        plus, minus = weight.clamp(min=0), weight.clamp(max=0)
        if index == 0 and network.signed:
            columns, log_scale = network.signed
            x = linear(x, signed_weight(weight, log_scale, columns), bias)
        elif layer.switch == "input":
            x = linear(of(x), plus, bias) + linear(of(-x), minus)
        elif layer.switch == "output":
            x = of(linear(x, plus, bias)) - of(linear(x, minus, bias))
        else:
            x = of(linear(x, weight, bias))
    return x


def tensors_of(network):
    tensors = [tensor for layer in network.layers for tensor in (layer.weight, layer.bias)]
    return [t for t in tensors if t is not None] + ([network.signed[1]] if network.signed else [])


def tower(**options):
    return mf.SwitchMLP([1, 0, -1], (6, 5), **options).towers[0]


MODELS = {
    "one layer": lambda: nn.Linear(3, 2),
    "nested": lambda: nn.Sequential(
        nn.Sequential(nn.Linear(3, 6), nn.Tanh()), nn.Dropout(0.5), nn.Linear(6, 2, bias=False)
    ),
    "activations at both ends": lambda: nn.Sequential(nn.ELU(), nn.Linear(3, 2), nn.Sigmoid()),
    "merged activations": lambda: nn.Sequential(
        nn.Linear(3, 6), nn.LeakyReLU(0.5), nn.Identity(), nn.LeakyReLU(0.2), nn.Linear(6, 1)
    ),
    "FusedMLP": lambda: mf.FusedMLP(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 1)),
    "tower": tower,
    "tower with output switches": lambda: tower(activation="relu", switch="output"),
    "switch after linear": lambda: nn.Sequential(
        nn.Linear(3, 4), nn.ReLU(), mf.SwitchLinear(4, 4, activation="elu"), nn.Linear(4, 1)
    ),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]().double().eval()


@pytest.fixture
def x():
    return torch.randn(20, 3, dtype=torch.float64)


def test_the_network_computes_what_the_model_does(model, x):
    torch.testing.assert_close(output(capture(model).network, x), model(x))


@pytest.mark.parametrize("name", KINDS)
def test_every_activation_of_the_table_is_captured(name, x):
    model = nn.Sequential(nn.Linear(3, 6), KINDS[name].module(), nn.Linear(6, 1)).double()
    network = capture(model).network
    assert [layer.activation.name for layer in network.layers] == [name, "identity"]
    torch.testing.assert_close(output(network, x), model(x))


def test_the_layers_are_the_users_modules_and_parameters(model):
    network = capture(model).network
    layers = network.layers
    assert [layer.module for layer in layers] == [
        m for m in model.modules() if hasattr(m, "weight")
    ]
    for layer in layers:
        assert layer.weight is layer.module.weight and layer.bias is layer.module.bias
    assert {*map(id, tensors_of(network))} == {*map(id, model.parameters())}


@torch.no_grad()
def test_writing_to_a_layer_changes_the_model(model, x):
    network = capture(model).network
    for tensor in tensors_of(network):
        before = model(x)
        tensor.add_(0.1 * torch.rand_like(tensor))
        assert not torch.equal(model(x), before)
        torch.testing.assert_close(model(x), output(network, x))


def test_a_compiled_model_gives_the_modules_inside_it():
    model = MODELS["nested"]()
    assert capture(torch.compile(model, backend="eager")).network.layers[-1].module is model[-1]


def test_each_tower_of_a_switch_mlp_has_its_signs_and_its_switches():
    model = mf.SwitchMLP([[1, 0, -1], [0, 1, 1]], (6, 5), 2, activation=nn.Softplus(2))
    for own, signs in zip(model.towers, model.monotone, strict=True):
        network = capture(own).network
        first, *switches = network.layers
        assert (network.signed[0].signs, first.switch) == (signs, None)
        assert [(s.switch, s.activation.label) for s in switches] == [
            ("input", "softplus(2.0)")
        ] * 2


def test_the_closed_form_gets_identity_layers_that_belong_to_no_module(x):
    model = nn.Sequential(nn.ReLU(), nn.Linear(3, 2), nn.LeakyReLU(0.1)).double()
    network = capture_relu_mlp(model).network
    assert [layer.module for layer in network.layers] == [None, model[1], None]
    torch.testing.assert_close(output(network, x), model(x))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked(module):
    module.register_forward_hook(lambda _, __, y: -y)
    return module


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda: [nn.PReLU()], "PReLU cannot be fused"),
        (lambda: [Doubled(3, 3)], "Doubled cannot be fused"),
        (lambda: [hooked(nn.ReLU())], "ReLU has hooks"),
        (lambda: [nn.Tanh(), nn.Sigmoid()], "Sigmoid follows another activation"),
        (lambda: [mf.SwitchLinear(3, 3), nn.ReLU()], "ReLU follows another activation"),
        (lambda: [tower()], "SignedLinear is signed"),
    ],
)
def test_what_may_compute_something_else_is_refused_with_a_reason(middle, reason):
    network, found = capture(nn.Sequential(nn.Linear(3, 3), *middle(), nn.Linear(3, 1)))
    assert network is None and reason in found
