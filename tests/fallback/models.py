"""Small models, and the oracles that the tests of the autograd route share."""

import torch
import torch.nn.functional as F
from torch import nn

import monofast as mf


class Model(nn.Module):
    """A module with the given members, whose forward pass is `function(self, x)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def mlp(inputs, *middle, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def constrain(model, monotone=(1, 0), **options):
    """Returns a constraint with one source, whose term is the plain hinge minus `alpha * t`."""
    options = {"sources": "rows", "t": 0.05, "dual_lr": 1.0, **options}
    constraint = mf.MonotoneConstraint(model, monotone, **options)
    constraint.mu.fill_(1)
    return constraint


def hinge(constraint, x, probes=None):
    return constraint(x, probes) + constraint.alpha * constraint.t.sum()


def gradients(value, model):
    return torch.autograd.grad(value, [*model.parameters()], materialize_grads=True)


def train(model, batch, target, steps=200):
    """Trains under the default constraint on feature 0, and returns the deployed model."""
    constraint = mf.MonotoneConstraint(model, [1, 0])
    optimizer = mf.PrimalDual(torch.optim.Adam(model.parameters(), 2e-2), constraint)
    for _ in range(steps):
        x = batch(64)
        optimizer.zero_grad()
        (F.mse_loss(model(x), target(x)) + constraint(x)).backward()
        optimizer.step()
    assert all(p.isfinite().all() for p in model.parameters())
    return model.eval()


def falling(model, x, step):
    """Returns the fraction of samples in which an output falls when `step` is added to `x`."""
    with torch.no_grad():
        rise = model(x + torch.as_tensor(step)) - model(x)
    assert rise.isfinite().all()
    return (rise < -1e-5).reshape(len(x), -1).any(1).float().mean().item()
