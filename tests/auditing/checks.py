"""Helpers that the audit's tests share."""

from itertools import pairwise

import torch
from torch import nn


def rows(count=500, features=3, seed=0, dtype=torch.float32):
    """Uniform rows whose box is exactly the unit cube."""
    x = torch.rand(count, features, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    x[0], x[1] = 0, 1
    return x


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


class Function(nn.Module):
    """A function as a module, which the audit can also evaluate in float64."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_genuine(model, report):
    """Every counterexample holds when the model is called again, and lies in the box."""
    assert report.counterexamples and not report.ok
    for example in report.counterexamples:
        pair = torch.stack([example.x_low, example.x_high])
        assert (pair[0] != pair[1]).nonzero().flatten().tolist() == [example.feature]
        assert pair[0, example.feature] < pair[1, example.feature]
        assert ((report.box[0] <= pair) & (pair <= report.box[1])).all()
        with torch.no_grad():
            low, high = torch.as_tensor(model(pair)).reshape(2, -1)[:, example.output].tolist()
        assert (low, high) == (example.y_low, example.y_high)
        assert example.sign * (low - high) == example.drop > 0


class Cancelling(nn.Module):
    """Monotone in exact arithmetic, and mostly flat, but computed from terms that cancel."""

    def __init__(self, depth, width, features=3):
        super().__init__()
        torch.manual_seed(depth)
        sizes = [features] + [width] * depth
        self.layers = nn.ModuleList(map(nn.Linear, sizes, [*sizes[1:], 1]))
        with torch.no_grad():
            for layer in self.layers:
                layer.weight.mul_(3 / layer.in_features**0.5)

    def forward(self, x):
        x = x.clamp(0.3, 0.6) + 1e-4 * x
        for layer in self.layers:
            even, odd = x.abs() / 2, x / 2
            x = even @ layer.weight.T + odd @ layer.weight.abs().T + layer.bias
        return x
