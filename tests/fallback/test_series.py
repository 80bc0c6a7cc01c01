"""A model of series keeps its shape, and a sign holds at every step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import monofast as mf
from tests.fallback.models import Model, constrain, falling, gradients, hinge, mlp, train


def recurrent(kind, pick, **options):
    rnn = kind(2, 4, **options)
    out = nn.Linear(4 * (1 + rnn.bidirectional), 1)
    return Model(lambda m, x: m.out(pick(m.rnn(x)[0])), rnn=rnn, out=out)


def convolutional(*middle):
    layers = nn.Sequential(nn.Conv1d(2, 4, 2, padding=1), *middle, nn.Tanh(), nn.Conv1d(4, 1, 1))
    return Model(lambda m, x: m.layers(x.mT).mean(2), layers=layers)


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    layers = nn.Sequential(nn.Linear(2, 4), layer, nn.Linear(4, 1))
    return Model(lambda m, x: m.layers(x).mean(1), layers=layers)


ONE_OUTPUT = {
    "lstm": lambda: recurrent(nn.LSTM, lambda h: h[:, -1], batch_first=True),
    "time first": lambda: recurrent(nn.GRU, lambda h: h[-1]),
    "convolution": convolutional,
    "instance norm": lambda: convolutional(nn.InstanceNorm1d(4)),
    "transformer": transformer,
    "flattened": lambda: nn.Sequential(nn.Flatten(), *mlp(6)),
}


@pytest.mark.parametrize("samples", [1, 3, 5])  # Three samples look like the three steps.
@pytest.mark.parametrize("name", ONE_OUTPUT)
def test_the_hinge_sums_over_the_steps(name, samples):
    model = ONE_OUTPUT[name]().double()
    series = torch.rand(samples, 3, 2, dtype=torch.float64)
    x = series.transpose(0, 1) if name == "time first" else series
    found = hinge(constrain(model, bounds=(0, 2)), x, series)

    leaf = x.clone().requires_grad_()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        (partials,) = torch.autograd.grad(model.eval()(leaf).sum(), leaf, create_graph=True)
    expected = (0.05 / 3 - 2 * partials[..., 0]).relu().sum() / samples
    assert_close(found, expected)
    assert_close(gradients(found, model), gradients(expected, model))


def test_partials_are_those_of_each_step_in_its_own_features():
    model = recurrent(nn.GRU, lambda h: h, batch_first=True, bidirectional=True).double()
    x = torch.rand(4, 3, 2, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(model, x)
    assert_close(mf.input_partials(model, x), torch.einsum("btobtf->btof", jacobian))


def test_a_row_wise_model_is_still_flattened():
    model, x = Model(lambda m, x: m.net(x), net=mlp(2)), torch.rand(4, 3, 2)
    assert_close(constrain(model)(x), constrain(model)(x.flatten(0, 1)))


def test_the_length_may_change_between_batches():
    constraint = constrain(recurrent(nn.LSTM, lambda h: h, batch_first=True))
    for shape in [(1, 1), (4, 1), (1, 4), (4, 4), (3, 7)]:
        assert constraint(torch.rand(*shape, 2)).isfinite()


def test_probes_must_be_whole_series():
    with pytest.raises(ValueError, match=r"probes must be \[points, 3, 2\]"):
        constrain(convolutional())(torch.rand(4, 3, 2), torch.rand(5, 2))


def test_training_removes_a_delayed_violation():
    def target(x):  # Feature 0 raises the output now, and lowers it one step later.
        return x[..., :1] - F.pad(x[:, :-1, :1], (0, 0, 1, 0))

    model = recurrent(nn.GRU, lambda h: h, batch_first=True)
    train(model, lambda n: torch.rand(n, 3, 2), target)
    x = torch.rand(500, 3, 2) * 0.9
    for step in torch.eye(3):
        assert falling(model, x, step[:, None] * torch.tensor([0.1, 0])) <= 0.03
