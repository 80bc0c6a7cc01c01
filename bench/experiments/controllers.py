"""One controller per bus, from its frequency deviation to its action."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.experiments.power_grid import Policy, PowerGrid

OMEGA_SCALE = 0.1
"""Hz per unit of a network's input."""
OMEGA_LIMIT = 1.0
"""The controllers are tabulated, constrained and audited up to this deviation, in Hz."""


class Controllers(nn.Module):
    """Turns any `response` into an action that is bounded, zero at rest and of omega's sign."""

    def __init__(self, grid: PowerGrid) -> None:
        super().__init__()
        self.max_action = grid.max_action

    def response(self, omega: Tensor) -> Tensor:
        raise NotImplementedError

    def project(self) -> None:
        """Restores any bounds on the parameters after a step."""

    def forward(self, omega: Tensor) -> Tensor:
        response = self.response(torch.cat([omega, torch.zeros_like(omega[:1])]))
        return (response[:-1] - response[-1]).clamp(
            -self.max_action * (omega < 0), self.max_action * (omega > 0)
        )

    def tabulated(self, knots_per_side: int = 256) -> Policy:
        """A differentiable linear interpolant, so that a rollout calls each network only once.

        A controller has one input, so a few hundred knots stand in for the 120,000 states of a
        batch. They crowd toward zero, where the states are.
        """
        root = torch.linspace(-1, 1, 2 * knots_per_side + 1)[:, None]
        knots = OMEGA_LIMIT * root * root.abs()
        actions = self(knots.expand(-1, len(self.max_action)))
        slopes = actions.diff(dim=0) / knots.diff(dim=0)
        intercepts = actions[:-1] - slopes * knots[:-1]

        def policy(omega: Tensor) -> Tensor:
            with torch.no_grad():
                root = (omega.abs() / OMEGA_LIMIT).sqrt_().copysign_(omega)
                cell = root.add_(1).mul_(knots_per_side).long().clamp_(0, len(slopes) - 1)
            return intercepts.gather(0, cell).addcmul(slopes.gather(0, cell), omega)

        return policy


class LinearDroop(Controllers):
    def __init__(self, grid: PowerGrid) -> None:
        super().__init__(grid)
        self.gain = grid.droop_gain

    def response(self, omega: Tensor) -> Tensor:
        return self.gain * omega


class StackedReLU(Controllers):
    """The controller of Cui, Jiang and Zhang: on each side of zero, 20 pieces of squared slope."""

    def __init__(self, grid: PowerGrid, units: int = 20) -> None:
        super().__init__(grid)
        shape = (2, grid.buses, units)
        self.root_slope = nn.Parameter(torch.empty(shape).uniform_(-0.05, 0.05))
        self.root_length = nn.Parameter(torch.empty(shape).uniform_(0, 0.1))

    def response(self, omega: Tensor) -> Tensor:
        slope, length = self.root_slope**2, self.root_length**2
        bend = slope.diff(prepend=torch.zeros_like(slope[..., :1]))
        sides = torch.stack([omega, -omega], dim=1)[..., None]
        above, below = (bend * (sides - (length.cumsum(-1) - length)).relu()).sum(-1).unbind(1)
        return above - below

    @torch.no_grad()
    def project(self) -> None:
        self.root_length *= (0.2 / self.root_length.norm(dim=1, keepdim=True)).clamp(max=1)


class Networks(Controllers):
    """A separate one-input network at each bus."""

    def __init__(self, grid: PowerGrid, network: Callable[[], nn.Module]) -> None:
        super().__init__(grid)
        self.networks = nn.ModuleList(network() for _ in range(grid.buses))

    def response(self, omega: Tensor) -> Tensor:
        inputs = (omega / OMEGA_SCALE).split(1, dim=1)
        return torch.cat([net(x) for net, x in zip(self.networks, inputs, strict=True)], dim=1)
