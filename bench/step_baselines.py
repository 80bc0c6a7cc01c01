"""Whole training steps without monofast. Each function returns one step on a fixed batch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

# The settings of the primal-dual paper.
T, ALPHA, DUAL_LR, PROBES = 1e-4, 0.1, 10.0, 128

Step = Callable[[], None]
Hinge = Callable[[nn.Module], Tensor]
"""Draws probes and returns the model's mean hinges at the margin `T`."""


def descent_step(optimizer: Optimizer, loss: Callable[[], Tensor]) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def handwritten_step(
    model: nn.Module, optimizer: Optimizer, x: Tensor, y: Tensor, hinge: Hinge
) -> Step:
    mu = torch.zeros_like(hinge(model))

    def step() -> None:
        optimizer.zero_grad()
        excess = hinge(model) - ALPHA * T
        (F.mse_loss(model(x), y) + mu @ excess).backward()
        optimizer.step()
        mu.add_(excess.detach(), alpha=DUAL_LR).clamp_(min=0)

    return step


def cooper_step(model: nn.Module, optimizer: Optimizer, x: Tensor, y: Tensor, hinge: Hinge) -> Step:
    import cooper

    class Problem(cooper.ConstrainedMinimizationProblem):
        def __init__(self) -> None:
            super().__init__()
            mu = cooper.multipliers.DenseMultiplier(len(hinge(model)), None, x.device, x.dtype)
            self.monotone = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=mu)

        def compute_cmp_state(self) -> cooper.CMPState:
            state = cooper.ConstraintState(violation=hinge(model) - ALPHA * T)
            loss = F.mse_loss(model(x), y)
            return cooper.CMPState(loss=loss, observed_constraints={self.monotone: state})

    problem = Problem()
    dual = torch.optim.SGD(problem.dual_parameters(), lr=DUAL_LR, maximize=True)
    both = cooper.optim.SimultaneousOptimizer(
        cmp=problem, primal_optimizers=optimizer, dual_optimizers=dual
    )

    def step() -> None:
        both.roll()

    return step
