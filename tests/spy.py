"""A model that shows which probes a constraint drew."""

from torch import nn


class Spy(nn.Module):
    """A linear model that keeps the rows it was last called on."""

    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, 1)

    def forward(self, x):
        self.seen = x.detach().cpu()
        return self.linear(x)
