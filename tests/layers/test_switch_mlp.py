import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import monofast as mf
from tests import backends, oracle
from tests.layers.checks import MATRIX, assert_keeps_scale, assert_ordered, scrambled
from tests.ops.switches import ACTIVATIONS, SWITCHES, formula, skip_unless_fused


def fit(model, x, y, steps, learning_rate=1e-2):
    """The fraction of the variance of `y` that is left after plain Adam."""
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for step in range(steps):
        rows = slice(step * 64 % len(x), step * 64 % len(x) + 64)
        optimizer.zero_grad()
        F.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return (F.mse_loss(model(x), y) / y.var()).item()


@st.composite
def signs(draw):
    row = st.lists(st.sampled_from([-1, 0, 1]), min_size=(n := draw(st.integers(1, 6))), max_size=n)
    return draw(st.lists(row, min_size=1, max_size=3))


@given(
    monotone=signs(),
    hidden=st.lists(st.integers(1, 40), max_size=3),
    activation=st.sampled_from(ACTIVATIONS),
    switch=st.sampled_from(SWITCHES),
    scale=st.sampled_from([0.1, 1.0, 1e6]),
)
def test_no_slope_has_the_wrong_sign_for_any_parameters(
    monotone, hidden, activation, switch, scale
):
    torch.manual_seed(sum(hidden))
    model = mf.SwitchMLP(monotone, hidden, len(monotone), activation=activation, switch=switch)
    model = scrambled(model.double(), scale)
    x = torch.randn(50, len(monotone[0]), dtype=torch.float64)
    assert (oracle.signed_partials(model, x, monotone) >= 0).all()


@pytest.mark.parametrize("hidden", [(), (7,), (33, 70, 9), (300, 300)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_relu_keeps_order_exactly(device, dtype, hidden):
    model = mf.SwitchMLP(MATRIX, hidden, 3, activation="relu", device=device, dtype=dtype)
    x = torch.randn(37, 4, device=device, dtype=dtype)
    skip_unless_fused(dtype, device, *[max(hidden, default=4)] * 2)
    for scale in (0.3, 1e5):
        for step in (torch.finfo(dtype).eps, 1.0):
            assert_ordered(scrambled(model, scale), x, step)


@pytest.mark.parametrize("switch", SWITCHES)
def test_training_against_the_signs_cannot_turn_them(switch):
    model, x = mf.SwitchMLP([1, 0, -1], (16, 16), switch=switch), torch.randn(256, 3)
    assert fit(model, x, x @ torch.tensor([[-1.0], [1.0], [1.0]]), 150) > 0.6
    assert_ordered(model.double(), x.double())


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("activation", ["relu", "elu"])
@pytest.mark.parametrize("frozen", ["nothing", "0.", "weight"])
def test_matches_the_formula_layer_by_layer(device, frozen, activation, switch):
    model = mf.SwitchMLP([1, 0, -1], (9, 20), 2, activation=activation, switch=switch)
    twin = oracle.exact(scrambled(model, 0.3))
    x = torch.randn(3, 11, 3, requires_grad=frozen == "nothing")
    first, *switches = twin.towers[0]
    exact_x = x.detach().double().requires_grad_(x.requires_grad)
    for network in (model.to(device), twin):
        for name, parameter in network.towers[0].named_parameters():
            parameter.requires_grad_(frozen not in name)
    expected = F.linear(exact_x, first.signed_weight(), first.bias)
    for layer in switches:
        expected = formula(expected, layer.weight, layer.bias, layer.activation.name, switch)
    upstream = torch.randn(3, 11, 2)
    with backends.assert_runs(device, backends.both_passes("switch")):
        actual = model(x.to(device))
        gradients = oracle.gradients(actual, upstream, [x, *model.parameters()])
    oracle.assert_matches(
        [actual, *gradients],
        [expected, *oracle.gradients(expected, upstream, [exact_x, *twin.parameters()])],
        torch.float32,
    )
    with torch.no_grad():
        assert torch.equal(model(x.to(device)), actual)


@pytest.mark.parametrize("switch", SWITCHES)
def test_twice_differentiable(switch):
    model = scrambled(mf.SwitchMLP([1, 0, -1], (3, 2), switch=switch, dtype=torch.float64), 0.5)
    parameters = dict(model.named_parameters())

    def forward(x, *values):
        return torch.func.functional_call(model, dict(zip(parameters, values, strict=True)), x)

    inputs = (torch.randn(2, 3, dtype=torch.float64, requires_grad=True), *parameters.values())
    assert torch.autograd.gradcheck(forward, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(forward, inputs)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (300, 40)], ids=str)
def test_the_first_layer_is_its_documented_matrix(device, dtype, shape):
    signs = torch.randint(-1, 2, shape[:1])
    model = scrambled(mf.SwitchMLP(signs, (), shape[1]), 0.2).to(dtype)
    twin, x = oracle.exact(model).towers[0][0], torch.randn(9, shape[0]).to(dtype)
    gains = 1000 / (1 + 999 * torch.exp(-5 * twin.gain))
    free = twin.weight * 0.4 / (signs == 0).sum().clamp(min=1).double().sqrt()
    matrix = torch.where(signs == 0, free, twin.weight.abs() * signs) * gains
    expected = F.linear(x.double(), matrix, twin.bias)
    upstream = torch.randn_like(expected).to(dtype)
    fused = not backends.is_cuda(device) or (dtype != torch.float64 and max(shape) <= 128)
    with backends.assert_runs(device, backends.both_passes("switch") if fused else ()):
        actual = model.to(device)(x.to(device))
        gradients = oracle.gradients(actual, upstream, model.parameters())
    oracle.assert_matches(
        [actual, *gradients],
        [expected, *oracle.gradients(expected, upstream, twin.parameters())],
        dtype,
    )


def test_zero_weights_in_the_first_layer_learn():
    model = mf.SwitchMLP([1, 0, -1], (4,))
    weight = nn.init.zeros_(model.towers[0][0].weight)
    model(torch.rand(20, 3)).sum().backward()
    assert (weight.grad.abs().sum(0) > 0).all()


def test_a_hook_on_a_layer_runs_and_changes_no_result():
    model, x, seen = mf.SwitchMLP([1, 0], (8, 8)), torch.randn(5, 2), []
    before = model(x)
    model.towers[0][1].register_forward_hook(lambda *call: seen.append(call[2].shape))
    oracle.assert_matches(model(x), before, torch.float32)
    assert seen == [(5, 8)]


@pytest.mark.parametrize("switch", SWITCHES)
def test_fits_a_function_that_no_convex_network_can(switch):
    """With `|W|` and ReLU a network is convex, so f(0) <= (f(-1) + f(1)) / 2 in the first input."""
    x = torch.rand(1024, 1) * 6 - 3

    def stairs(x):
        return torch.tanh(4 * (x + 0.5)) + torch.tanh(4 * (x - 2))

    model = mf.SwitchMLP([1], (32, 32), switch=switch)
    assert fit(model, x, stairs(x), 500) < 0.005
    low, middle, high, higher = model(torch.tensor([[-1.5], [0.0], [1.5], [3.0]]))[:, 0]
    assert middle > (low + high) / 2 + 0.7
    assert high < (middle + higher) / 2 - 0.7


def test_a_free_feature_rises_and_falls_and_sets_the_slope_of_a_constrained_one():
    x = torch.rand(1024, 3) * 2 - 1
    y = (x[:, 1] * (1.1 + torch.cos(3 * x[:, 0])) + 2 * x[:, 0] ** 2 - x[:, 2])[:, None]
    model = mf.SwitchMLP({"dose": 1, "age": -1}, (32, 32), feature_names=["site", "dose", "age"])
    assert fit(model, x, y, 600) < 0.02  # the best sum of one function per feature leaves 0.12
    assert_ordered(model, x)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("hidden", [[16], [16] * 16, [1024], [128] * 16, [256, 64, 16]], ids=len)
def test_a_new_network_keeps_the_scale_of_its_signal(hidden, switch):
    for monotone in ([1], [-1] * 64, [1, 1, *[0] * 30]):
        model = mf.SwitchMLP(monotone, hidden, switch=switch)
        for size in (0.1, 1.0, 10.0):
            assert_keeps_scale(model, len(monotone), size)


def test_so_does_the_widest_and_deepest():
    assert_keeps_scale(mf.SwitchMLP([1] * 16, [1024] * 16), 16)


def test_twelve_layers_of_256_train_with_plain_adam():
    x = torch.randn(1024, 4)
    y = (torch.tanh(3 * x[:, 0]) + x[:, 1].relu() - torch.sigmoid(4 * x[:, 2] + x[:, 3]))[:, None]
    model = mf.SwitchMLP([1, 1, -1, 0], [256] * 12)
    assert fit(model, x, y, 300, 1e-3) < 0.05  # a linear fit leaves about 0.2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"monotone": {0: 1}}, ValueError, "needs in_features= or feature_names="),
        ({"monotone": [1, 2]}, ValueError, "use -1, 0 or"),
        ({"monotone": MATRIX}, ValueError, "3 rows, but the model has 1 outputs"),
        ({"in_features": 3}, ValueError, "2 signs for 3 features"),
        ({"hidden": 8}, TypeError, "hidden must be a sequence"),
        ({"hidden": (8, 0)}, ValueError, "every width in hidden must be at least 1"),
        ({"out_features": 1.5}, TypeError, "out_features must be an integer"),
        ({"activation": "silu", "hidden": ()}, ValueError, "decreases"),
        ({"switch": "pre", "hidden": ()}, ValueError, "switch must be"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        mf.SwitchMLP(**{"monotone": [1, 0], "hidden": (8,), **arguments})


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(4, 3), ValueError, "input has 3 features, but the model takes 2"),
        (torch.ones(4, 2).long(), TypeError, "floating-point dtype"),
        (torch.ones(4, 2).double(), TypeError, "has dtype torch.float64"),
    ],
)
def test_bad_inputs_are_named(x, error, message):
    with pytest.raises(error, match=message):
        mf.SwitchMLP([1, 0], (8,))(x)


@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 0, 4), (2, 5, 4)])
def test_leading_dimensions_are_kept(shape):
    assert mf.SwitchMLP(MATRIX, (8,), 3)(torch.ones(shape)).shape == (*shape[:-1], 3)
