"""The default rule for mu and t: its steps as docs/method.md states them, and runs that need it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import monofast as mf
from tests import oracle

SIGNS = [[1, 0, -1]]
WIDTH = 2.0


def fixed_network(device, alpha=0.01, **settings):
    """A float64 network that the optimizer leaves as it is, its twin, and a constraint on it."""
    model, x, twin, _ = oracle.Case([3, 16, 8, 1], 400).build(torch.float64, device)
    constraint = mf.MonotoneConstraint(
        model, SIGNS, alpha, bounds=(0, WIDTH), sources="box", **settings
    )
    return model, twin, mf.PrimalDual(torch.optim.SGD(model.parameters(), lr=0), constraint), x


def slopes_of(twin, points):
    return WIDTH * oracle.signed_partials(twin, points.cpu(), SIGNS).detach()


def with_violations(twin, x, count, total=200):
    """`total` rows of `x`, of which `count` violate the first constraint."""
    wrong = (slopes_of(twin, x)[:, 0] < 0).to(x.device)
    parts = [(x[wrong], count), (x[~wrong], total - count)]
    return torch.cat([rows[torch.arange(n) % len(rows)] for rows, n in parts])


def step(model, optimizer, probes):
    optimizer.zero_grad()
    (model(probes).square().mean() + optimizer.constraints[0](probes, probes=probes)).backward()
    optimizer.step()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu()[0], expected.expand(2), rtol=1e-9, atol=0)


@pytest.mark.parametrize("alpha", [0, 0.002, 0.01, 0.05, 0.4])
def test_the_updates_by_hand(device, alpha):
    model, twin, optimizer, x = fixed_network(device, alpha)
    (constraint,) = optimizer.constraints
    goal, unit = alpha * min(0.005 + alpha, 0.25), max(alpha, 0.01)

    def factor(violating, most):
        return (0.015 * (violating.clamp(max=most * unit) - goal) / unit).exp()

    means = []
    for n, count in enumerate([30, 0, 1, 200, 3, 0, *[150] * 70, 0, 0]):
        probes = with_violations(twin, x, count)
        step(model, optimizer, probes)

        y = twin(probes.cpu())
        violating = (slopes_of(twin, probes) < 0).double().mean(0)
        if n == 0:
            weights = list(twin.parameters())
            grads = oracle.gradients(y.square().mean(), torch.ones(()), weights)
            size = torch.cat([(w * g).flatten() for w, g in zip(weights, grads, strict=True)])
            mu = first = (0.1 * size.norm() / y.square().mean().sqrt()).detach()
            margin, spread, rate = y.new_tensor(0.05), y.std(correction=0).detach(), violating
        else:
            mu = mu * factor(violating, torch.where(mu > 200 * first, 0.5, 6).double())
            margin = (margin * factor(violating, 6)).clamp(0.05, 0.35)
            deviation = (y - means[-1]).square().mean().sqrt().detach()
            spread = spread + max(1 / (n + 1), 0.05) * (deviation - spread)
            rate = rate + max(1 / (n + 1), 0.1) * (violating - rate)
        means.append(y.mean())
        assert_close(constraint.first_mu, first)
        assert_close(constraint.mu, mu)
        assert_close(constraint.t, margin * spread)
        assert_close(constraint.violation_rate, rate)


@pytest.mark.parametrize(("count", "limit"), [(0, 0.01), (200, 1e6)])
def test_mu_stays_within_limits_of_its_first_value(device, count, limit):
    model, twin, optimizer, x = fixed_network(device)
    (constraint,) = optimizer.constraints
    probes = with_violations(twin, x, count)
    step(model, optimizer, probes)
    constraint.mu.copy_(limit * constraint.first_mu)
    step(model, optimizer, probes)
    assert constraint.mu[0, 0].item() == pytest.approx(limit * constraint.first_mu[0, 0].item())


@pytest.mark.parametrize(
    ("count", "mu", "weight"),
    [(2, 100, 100), (6, 100, 100), (12, 100, 50), (200, 100, 3), (200, 10, 1), (200, 0.5, 0.5)],
)
def test_many_active_probes_share_the_force_of_a_few(device, count, mu, weight):
    """`mu` and `weight` are in units of the first mu; `count` of 200 probes are active."""
    model, twin, optimizer, x = fixed_network(device, t=1e-9)
    (constraint,) = optimizer.constraints
    x = x[(slopes_of(twin, x)[:, 0] != 0).to(x.device)]
    probes = with_violations(twin, x, count)
    constraint.first_mu.fill_(3)
    constraint.mu.copy_(torch.tensor([[3 * mu, 0]]))
    term = constraint(probes, probes=probes)

    hinge = (1e-9 - WIDTH * oracle.signed_partials(twin, probes.cpu(), SIGNS)[:, 0]).relu().mean()
    expected, upstream = 3 * weight * (hinge - 0.01 * 1e-9), torch.ones(())
    oracle.assert_matches(term, expected, torch.float64)
    oracle.assert_matches(
        oracle.gradients(term, upstream, model.parameters()),
        oracle.gradients(expected, upstream, twin.parameters()),
        torch.float64,
    )


def opposed(seed, offset=0.0):
    """Data that fall where the constraint asks for a rise, and a network to fit them.

    A constant leaves a squared error of 1.5, and the best monotone fit leaves 1.
    """
    torch.manual_seed(seed)
    x = torch.randn(6000, 4)
    y = offset - x[:, :1] + torch.sin(2 * x[:, 1:2]) + 0.1 * torch.randn(6000, 1)
    layers = [nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1)]
    return nn.Sequential(*layers), x, y


def train(model, inner, x, y, steps, scale=1):
    """Returns the violating share of 2000 held-out rows, at every 50th step."""
    constraint = mf.MonotoneConstraint(model, [1, 0, 0, 0])
    optimizer, rates = mf.PrimalDual(inner, constraint), []
    batches = torch.randint(2000, len(x), (steps, 256), generator=torch.Generator().manual_seed(0))
    for n, rows in enumerate(batches, 1):
        optimizer.zero_grad()
        (scale * F.mse_loss(model(x[rows]), y[rows]) + constraint(x[rows])).backward()
        optimizer.step()
        if n % 50 == 0:
            slopes = oracle.partials(oracle.exact(model), x[:2000].double())[:, 0, 0]
            rates.append((slopes < 0).double().mean())
    return torch.stack(rates)


@pytest.mark.parametrize("scale", [2.0**-10, 2.0**8])
@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_the_scale_of_the_loss_does_not_change_the_weights(kind, scale):
    """Adam's `eps` and SGD's rate are in the gradient's units, so they are scaled with it."""
    model, x, y = opposed(0)
    twin = copy.deepcopy(model)
    for network, factor in [(model, 1), (twin, scale)]:
        if kind == "Adam":
            inner = torch.optim.Adam(network.parameters(), 1e-2, eps=1e-8 * factor)
        else:
            inner = torch.optim.SGD(network.parameters(), 1e-2 / factor, momentum=0.9)
        train(network, inner, x, y, 200, factor)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


@pytest.mark.parametrize("seed", range(2))
def test_a_summed_loss_on_opposed_data_is_held(threads, seed):
    threads(1)
    model, x, y = opposed(seed)
    rates = train(model, torch.optim.Adam(model.parameters(), 2e-3), x, y, 2000, scale=256)
    assert rates[6:].mean() <= 0.01
    assert F.mse_loss(model(x), y) < 1.3


@pytest.mark.parametrize("seed", range(4))
def test_sgd_with_momentum_neither_diverges_nor_collapses(threads, seed):
    threads(1)
    model, x, y = opposed(seed)
    rates = train(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), x, y, 2000)
    assert rates[6:].mean() <= 0.01
    assert F.mse_loss(model(x), y) < 1.3
