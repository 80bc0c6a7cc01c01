"""A model that holds one of each module with saved state, and its training loop."""

import torch
from torch import nn

import monofast as mf

SIGNS = [1, 0, -1]
BOUNDS = (-0.1, 0.7)
LAYERS = ("switch", "layer", "net")


def parts(signs=SIGNS, activation="elu", names="abc", seed=63):
    net = mf.FusedMLP(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
    return {
        "switch": mf.SwitchMLP(SIGNS, (4,), feature_names=names),
        "layer": mf.SwitchLinear(3, 1, activation=activation, switch="output"),
        "net": net,
        "constraint": mf.MonotoneConstraint(net, signs, bounds={2: BOUNDS}, seed=seed, n_probes=8),
    }


def holder(**options):
    return nn.ModuleDict(parts(**options))


def loss_of(model, x):
    return sum(getattr(model, name)(x).square().mean() for name in LAYERS) + model.constraint(x)


def train(model, steps=3):
    optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), 0.01), model.constraint)
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        x = torch.randn(8, 3, generator=generator)
        loss = loss_of(model, x.to(model.layer.weight.dtype))
        assert loss.isfinite()
        loss.backward()
        optimizer.step()
    return model


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
