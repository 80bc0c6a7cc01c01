"""Missing values, and probes at which the model or its gradient is undefined."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.fallback.models import Model, constrain, falling, gradients, hinge, mlp, train

IMPUTERS = {
    "nan_to_num": lambda x: x.nan_to_num(0.5),
    "masked_fill": lambda x: x.masked_fill(x.isnan(), 0.5),
    "self-comparison": lambda x: torch.where(x != x, 0.5, x),
}


def with_blanks(rows, column=1):
    x = torch.rand(rows, 2)
    x[::4, column] = torch.nan
    return x


@pytest.mark.parametrize("name", IMPUTERS)
def test_the_hinge_is_that_of_the_imputed_rows(name):
    model, x = Model(lambda m, x: m.net(IMPUTERS[name](x)), net=mlp(2)), with_blanks(16)
    found = hinge(constrain(model, bounds=(0, 1), t=1.0), x, x)
    filled = x.nan_to_num(0.5).requires_grad_()
    (partials,) = torch.autograd.grad(model.net(filled).sum(), filled, create_graph=True)
    expected = (1 - partials[:, 0]).relu().mean()
    assert_close(found, expected)
    assert_close(gradients(found, model), gradients(expected, model))


def test_the_box_leaves_missing_values_out():
    constraint = constrain(Model(lambda m, x: m.net(x.nan_to_num()), net=mlp(2)))
    constraint(torch.tensor([[1, torch.nan], [torch.nan, 5], [3, 7]])).backward()
    constraint.step()
    assert constraint.box.tolist() == [[1, 5], [3, 7]]


def test_a_missing_value_that_the_model_does_not_handle_shows_in_the_term():
    assert constrain(Model(lambda m, x: m.net(x), net=mlp(2)))(with_blanks(16)).isnan()


@pytest.mark.parametrize(
    ("transform", "batch"),
    [
        (lambda x: x.nan_to_num(0.5), lambda n: with_blanks(n, 0)),
        (lambda x: x.log1p().nan_to_num(), with_blanks),
        (torch.sqrt, lambda n: (torch.rand(n, 2) - torch.tensor([0, 0.3])).relu()),
    ],
    ids=["constrained column", "imputed after a logarithm", "square root of zero"],
)
def test_training_stays_finite_and_monotone(transform, batch):
    model = Model(lambda m, x: m.net(transform(x)), net=mlp(2))
    train(model, batch, lambda x: (x[:, 1:] - x[:, :1]).nan_to_num())
    assert falling(model, batch(1000) * 0.95, [0.05, 0]) <= 0.03


@pytest.mark.parametrize(
    ("function", "bad", "partial"),
    [
        (lambda m, x: m.a * (x[:, 1] - x[:, 0]).log(), [1.0, 0.5], 2.0),
        (lambda m, x: -m.a * x[:, 0] * x[:, 1].sqrt(), [0.5, 0.0], 1.0),
    ],
    ids=["undefined output", "infinite partial in a free column"],
)
def test_an_undefined_probe_is_dropped(function, bad, partial):
    model, x = Model(function, a=nn.Parameter(torch.ones(()))), torch.tensor([[0.5, 1.0]] * 3)
    found = hinge(constrain(model, bounds=(0, 1)), x, torch.cat([torch.tensor([bad]), x]))
    assert found.item() == pytest.approx((0.05 + partial) * 3 / 4)
    assert gradients(found, model)[0].item() == pytest.approx(partial * 3 / 4)


def test_a_model_that_is_undefined_everywhere_gives_nan():
    model = Model(lambda m, x: m.net(x) * torch.nan, net=mlp(2))
    assert constrain(model)(torch.rand(8, 2)).isnan()
