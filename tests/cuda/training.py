"""A seeded training step that uses every fused kernel."""

import torch

import monofast as mf
from tests import oracle


def assert_same_training(actual, expected):
    """For two states that differ by the order of their float32 sums."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


class Trainer:
    def __init__(self, device, inputs=5, rows=100, optimizer=torch.optim.SGD, **options):
        torch.manual_seed(0)
        self.model = oracle.mlp(inputs, 24, 20, 2, kind=mf.FusedMLP).to(device)
        self.head = torch.nn.Sequential(
            mf.SwitchLinear(2, 4, activation="elu", switch="output"),
            mf.SwitchMLP([1, 0, -1, 1], (16, 8)),
        ).to(device)
        self.x = torch.randn(rows, inputs).to(device)
        self.y = torch.randn(rows, 1).to(device) / rows
        self.constraint = mf.MonotoneConstraint(
            self.model, [1] * (inputs - 2) + [0, -1], n_probes=40
        )
        self.constraint.mu.fill_(0.1)
        self.parameters = [*self.model.parameters(), *self.head.parameters()]
        inner = optimizer(self.parameters, lr=1e-3, **options)
        self.optimizer = mf.PrimalDual(inner, self.constraint)

    def loss(self):
        return (self.head(self.model(self.x)) * self.y).sum() + self.constraint(self.x)

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    def state_after(self, steps):
        for _ in range(steps):
            self.step()
        return self.state()

    def state(self):
        """A copy, on the host, of all that a step changes."""
        tensors = [*self.parameters, *(parameter.grad for parameter in self.parameters)]
        state = self.constraint.state_dict() | dict(enumerate(tensors))
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
