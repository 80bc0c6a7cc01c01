"""Primary frequency control on the IEEE 39-bus system, after Cui, Jiang and Zhang (2023)."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

Policy = Callable[[Tensor], Tensor]
"""Frequency deviations `[scenarios, buses]` to bounded actions of the same shape."""

TRAINING_STEPS = 200


class Trajectory(NamedTuple):
    """Each `[steps, scenarios, buses]`: the action of a step, and the state that it leads to."""

    omega: Tensor
    action: Tensor
    theta: Tensor

    def cost(self, action_weight: float) -> Tensor:
        """The largest deviation plus the weighted effort, summed over buses, per scenario."""
        return (self.omega.abs().amax(0) + action_weight * self.action.abs().sum(0)).sum(-1).mean()


class PowerGrid(NamedTuple):
    """The system reduced to its generator buses, with angles in rad and frequencies in Hz."""

    dt: Tensor
    inertia: Tensor
    damping: Tensor
    susceptance: Tensor
    power: Tensor
    max_action: Tensor
    equilibrium: Tensor
    droop_gain: Tensor

    @staticmethod
    def read(path: Path, dtype: torch.dtype = torch.float32) -> "PowerGrid":
        values = json.loads(path.read_text(encoding="utf-8"))
        keys = ("dt", "M", "D", "B", "Pm", "u_max", "theta_equilibrium", "linear_droop_gain")
        if missing := [key for key in keys if key not in values]:
            raise ValueError(f"{path} lacks the keys {missing}")
        return PowerGrid(*(torch.tensor(values[key], dtype=dtype) for key in keys))

    @property
    def buses(self) -> int:
        return len(self.inertia)

    def simulate(self, policy: Policy, disturbance: Tensor) -> Trajectory:
        """Explicit Euler from the equilibrium, under `[steps, scenarios, buses]` of extra power."""
        theta = self.equilibrium.expand_as(disturbance[0])
        omega = torch.zeros_like(theta)
        gain, turn = self.dt / self.inertia, 2 * math.pi * self.dt.item()
        coupling = self.susceptance.T
        history = []
        for power in self.power + disturbance:
            action = policy(omega)
            sin, cos = theta.sin(), theta.cos()
            flow = sin * (cos @ coupling) - cos * (sin @ coupling)  # Σ_j B_ij sin(θ_i − θ_j)
            theta = theta.add(omega, alpha=turn)
            omega = omega.addcmul(gain, power - self.damping * omega - action - flow)
            history.append((omega, action, theta))
        return Trajectory(*map(torch.stack, zip(*history, strict=True)))

    def random_disturbance(self, scenarios: int, generator: torch.Generator) -> Tensor:
        """Three load steps per scenario on average, each on from the start for up to a second."""
        size = torch.zeros(scenarios, self.buses, dtype=self.power.dtype)
        last_step = torch.zeros(scenarios, self.buses, dtype=torch.long)
        for _ in range(3):
            scenario, bus, end = (
                torch.randint(count, (scenarios,), generator=generator)
                for count in (scenarios, self.buses, 100)
            )
            draw = torch.rand(scenarios, generator=generator, dtype=size.dtype)
            size[scenario, bus], last_step[scenario, bus] = 2 * draw - 1, end
        return size * (torch.arange(TRAINING_STEPS)[:, None, None] <= last_step)

    def test_disturbance(self) -> Tensor:
        """The published test: three buses lose their net power after half a second."""
        disturbance = torch.zeros(700, 1, self.buses, dtype=self.power.dtype)
        lost = [2, 3, 8]
        disturbance[50:, :, lost] = -self.power[lost]
        return disturbance
